"""Parsing of text tables: the separator, the header, and which lines are rows.

Every line is either a row or listed in `Table.skipped_lines` with its reason.
"""

import contextlib
import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress, islice, repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from harness.formats.rotations.column_names import find_column_groups, parse_angle_unit
from harness.formats.rotations.errors import SUPPORTED_FORMATS, make_second_table_error
from harness.formats.rotations.table import (
    MAX_COLUMN_COUNT,
    NUMBER_PATTERN,
    SAMPLE_SIZE,
    Array,
    Table,
)
from harness.utils.errors import InputError

WHITESPACE = " "
"""The separator value that stands for any run of whitespace."""

SEPARATORS = ("\t", ";", ",", "|", WHITESPACE)
MAX_SAMPLE_LINE_LENGTH = 20_000

HEAD_SIZE = 400
"""The number of leading lines, not counting comments, in which the header is searched for."""

EMPTY_PATTERN = re.compile(r'[\s,;|"`=]*+$')
COMMENT_PATTERN = re.compile(r'[ \t"]*+(?:#|%|//)[#%/]*+')
MISSING_PATTERN = re.compile(r"(?i:#?n/?a|#nv|null|none)|#[A-Z/0]+[!?]|#{3,}")
"""Placeholders for a missing number, including the error values of spreadsheets."""

UNIT_PATTERN = re.compile(r"[\[(].*[\])]|[mkuµn]?(s|m|g|t|pa|hz)|\w+/s.*|-|%", re.IGNORECASE)
SUMMARY_WORDS = r"(grand |sub)?totals?|sum|mean|average|avg|median|std|st\.? ?dev|standard dev\w*"
SUMMARY_PATTERN = re.compile(rf"({SUMMARY_WORDS})(\.? [a-z]+)?\.?( \(.*\))?:?", re.IGNORECASE)
FINAL_SUMMARY_PATTERN = re.compile(
    rf"{SUMMARY_PATTERN.pattern}|(min(imum)?|max(imum)?|count|range|rmse?|sd|var(iance)?|overall"
    r"|summe|gesamt|mittelwert|moyenne|somme|promedio|totale?|\d\d%):?",
    re.IGNORECASE,
)
"""Labels of summary rows. Those that may also be names count only at the end of a table."""

NUMBER_INITIALS = frozenset("+-.0123456789")


class _Dialect(NamedTuple):
    separator: str
    quote: str

    def split_lines(self, lines: Iterable[str]) -> list[list[str]]:
        """Split lines into cells. After an unclosed quote, lines are merged."""
        if self.separator == WHITESPACE:
            lines = (" ".join(line.split()) for line in lines)
        reader = csv.reader(
            lines, delimiter=self.separator, quotechar=self.quote, skipinitialspace=True
        )
        try:
            return list(reader)
        except csv.Error as error:
            raise InputError(f"cannot parse the file as a table: {error}") from None

    def split_line(self, line: str) -> list[str]:
        return [cell.strip() for cell in self.split_lines([line])[0][: MAX_COLUMN_COUNT + 1]]


class _Header(NamedTuple):
    """The column names, the indices of the header's lines, and why it does not fit the rows."""

    names: list[str]
    line_indices: list[int]
    error: str = ""


@dataclass(kw_only=True)
class TextTable(Table):
    """A table whose `rows` are lines. They are split on demand, which also fills `row_errors`.

    Attributes:
        has_spaced_names: Whether the first cell may contain the separator, which is whitespace.
        ends_with_number: Whether the last column is numeric. If it is text, it is optional.
    """

    dialect: _Dialect
    has_spaced_names: bool
    ends_with_number: bool

    def get_cells(self, row_indices: range, columns: list[int]) -> Array:
        lines = self.rows[row_indices.start : row_indices.stop : row_indices.step]
        rows = self.dialect.split_lines(lines)
        if len(rows) != len(lines):
            index = next(
                i for i, row in enumerate(rows) if [row] != self.dialect.split_lines([lines[i]])
            )
            line_number = self.row_numbers[row_indices[index]]
            raise InputError(f"row {line_number}: a quotation mark is not closed on its line")
        if {*map(len, rows)} == {len(self.names)}:
            cells = list(map(itemgetter(*columns), rows))
        else:
            rows = list(map(self._fit_row, row_indices, rows, strict=True))
            cells = [[row[i] if i < len(row) else "" for i in columns] for row in rows]
        return np.array(cells, object).reshape(len(rows), len(columns))

    def get_numbers(self, row_indices: range, columns: list[int]) -> Array:
        """Parse regular rows with NumPy, which is three times as fast as splitting them."""
        lines = self.rows[row_indices.start : row_indices.stop : row_indices.step]
        delimiter = self.dialect.separator.strip(WHITESPACE) or None
        if delimiter:
            cell_counts = {count + 1 for count in {*map(str.count, lines, repeat(delimiter))}}
        else:
            cell_counts = {len(line.split()) for line in lines}
        if cell_counts == {len(self.names)} and self.dialect.quote not in "".join(lines):
            with contextlib.suppress(ValueError):
                return np.loadtxt(
                    lines, comments=None, delimiter=delimiter, usecols=columns, ndmin=2
                )
        return super().get_numbers(row_indices, columns)

    def _fit_row(self, row_index: int, cells: list[str]) -> list[str]:
        """Return the cells of a row, and record an error if they may be in the wrong columns."""
        surplus_count = len(cells) - len(self.names)
        is_whitespace = self.dialect.separator == WHITESPACE
        # A name that ends in a decimal number indicates a surplus cell.
        is_name_split = self.has_spaced_names and surplus_count > 0
        if is_name_split and not re.fullmatch(r"[-+]?\d+[.,]\d+", cells[surplus_count]):
            return [" ".join(cells[: surplus_count + 1]), *cells[surplus_count + 1 :]]
        error = f"expected {len(self.names)} cells, got {len(cells)}"
        if "".join(cells[len(self.names) :]).strip() or (is_whitespace and surplus_count):
            self.row_errors[row_index] = error
        elif surplus_count < 0 and self.ends_with_number:
            self.short_row_errors[row_index] = error
        return cells


def parse_text_table(text: str) -> TextTable:
    """Find the header and the rows of `text`. The rows are not validated yet."""
    lines = text.removesuffix("\n").split("\n")
    head_indices = list(
        islice((i for i, line in enumerate(lines) if _is_row_candidate(line)), HEAD_SIZE)
    )
    spread_indices = range(0, len(lines), 1 + len(lines) // HEAD_SIZE)
    # The second sample is for a recording whose first rows have no values.
    for indices in head_indices, [i for i in spread_indices if _is_row_candidate(lines[i])]:
        dialect = _detect_dialect([lines[i][:MAX_SAMPLE_LINE_LENGTH] for i in indices])
        head = {i: dialect.split_line(lines[i]) for i in sorted({*head_indices, *indices})}
        numeric_rows = {i: cells for i, cells in head.items() if _count_numbers(cells) >= 3}
        data_rows = {i: row for i, row in numeric_rows.items() if not _is_index_header(row)}
        numeric_rows = data_rows or numeric_rows
        if numeric_rows:
            break
    else:
        raise InputError(f"the file has no rows of numbers; {SUPPORTED_FORMATS}")

    # The rows that have numbers in the most common columns are the body. A few titles may look
    # the same, so the search for a header is repeated with a later start of the body.
    signatures = {i: tuple(map(_is_number, cells)) for i, cells in numeric_rows.items()}
    signature = Counter(signatures.values()).most_common(1)[0][0]
    body_indices = [i for i in signatures if signatures[i] == signature][:4]
    body_index = body_indices[0]
    header, later_header = (
        _find_header(lines, min(index, head_indices[-1] + 1), dialect, numeric_rows)
        for index in (body_index, body_indices[-1])
    )
    if (
        not header.names
        and len({*later_header.names}) >= 3
        and later_header.line_indices[0] in head
    ):
        header, body_index = later_header, body_indices[-1]
    is_comment = any(COMMENT_PATTERN.match(lines[i]) for i in header.line_indices[:1])
    if header.line_indices and not is_comment:
        start = header.line_indices[-1] + 1
    else:
        start = next(i for i in head if i == body_index or _is_similar_to_row(head[i], signature))
    first_row = next(cells for i, cells in numeric_rows.items() if i >= min(start, body_index))

    names = [] if header.error else header.names
    has_spaced_names = (
        dialect.separator == WHITESPACE and bool(names) and not _is_number(first_row[0])
    )
    # As in TUM files, a comment may name only the leading columns.
    is_partial = is_comment and dialect.separator == WHITESPACE and not has_spaced_names
    width = len(signature) if is_partial or not names else len(names)

    skipped, row_errors = _classify_lines(lines, start, header, dialect, _is_number(first_row[0]))
    is_row = np.ones(len(lines), bool)
    is_row[list(skipped)] = False
    line_indices = np.flatnonzero(is_row)
    skipped_lines = defaultdict(list)
    for index, reason in sorted(skipped.items()):
        skipped_lines[reason].append(index + 1)
    return TextTable(
        names=(names + [""] * width)[:width],
        rows=list(compress(lines, is_row.tolist())),
        row_numbers=line_indices + 1,
        skipped_lines=dict(skipped_lines),
        row_errors={int(line_indices.searchsorted(i)): error for i, error in row_errors.items()},
        header_error=header.error,
        title="\n".join(lines[: min(header.line_indices, default=start)]),
        dialect=dialect,
        has_spaced_names=has_spaced_names,
        ends_with_number=any(signature[width - 1 : width]),
    )


def _is_row_candidate(line: str) -> bool:
    """Return false for an empty line, and for a comment whose prefix is followed by a space."""
    match = COMMENT_PATTERN.match(line)
    return not EMPTY_PATTERN.match(line) and not (match and line[match.end() :][:1] in " \t")


def _is_number(cell: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(cell) or MISSING_PATTERN.fullmatch(cell))


def _count_numbers(cells: list[str]) -> int:
    """Count the numbers in a row of several cells. A cell may contain a whole 3×3 matrix."""
    cell_tokens = map(str.split, cells if len(cells) > 1 else [])
    return sum(
        len(tokens)
        for tokens in cell_tokens
        if len(tokens) in (1, 9) and all(map(_is_number, tokens))
    )


def _is_index_header(cells: list[str]) -> bool:
    """Return whether the numbers in `cells` are 0, 1, 2, ..., the default names of pandas."""
    numbers = list(filter(_is_number, cells))
    return len(numbers) >= 3 and numbers == [str(index) for index in range(len(numbers))]


def _is_similar_to_row(cells: list[str], signature: tuple[bool, ...]) -> bool:
    """Return whether `cells` may be a damaged row, given which cells of a row are numbers."""
    number_count = _count_numbers(cells)
    word_count = sum(bool(cell) and not _is_number(cell) for cell in cells)
    is_similar = len(cells) == len(signature) and 2 * number_count >= sum(signature)
    return number_count > 0 and (is_similar or word_count <= signature.count(False))


def _detect_dialect(lines: list[str]) -> _Dialect:
    """Return the first separator that yields at least half as many numeric rows as any other."""
    lines = lines[:: max(1, len(lines) // SAMPLE_SIZE)]
    quote = "'" if any(re.match(r"'[^']*'[\s,;|]", line) for line in lines) else '"'
    dialects = [_Dialect(separator, quote) for separator in SEPARATORS]
    counts = [sum(_count_numbers(d.split_line(line)) >= 3 for line in lines) for d in dialects]
    return next(d for d, count in zip(dialects, counts, strict=True) if 2 * count >= max(counts))


def _find_header(
    lines: list[str], end: int, dialect: _Dialect, numeric_rows: dict[int, list[str]]
) -> _Header:
    """Select the header among the lines before `end`. It may be a comment.

    A line that fits the rows below it is preferred, then one that names a rotation, then the last.
    """
    best, best_rank = _Header([], []), (False, False, False, False)
    previous_cells: list[str] = []
    for index in range(max(0, end - 3 * HEAD_SIZE), end):
        if index in numeric_rows and all(best_rank[:2]):
            break
        if EMPTY_PATTERN.match(lines[index]):
            continue
        row_index = next(i for i in numeric_rows if i > index)
        rows = list(islice((row for i, row in numeric_rows.items() if i > index), 5))
        is_comment = bool(COMMENT_PATTERN.match(lines[index]))
        cells = _split_header(lines[index], dialect, len(rows[0]))
        names, previous_cells = _add_group_titles(cells, previous_cells), cells
        words = [cell for cell in cells if cell]
        is_rotation = any(group.is_rotation for group in find_column_groups(names))
        is_text = not _count_numbers(cells) and not is_rotation
        if is_text and len(cells) == len(best.names) and _is_unit_row(words):
            pairs = zip(best.names, (unit.strip("[]()") for unit in cells), strict=True)
            names = [f"{name} ({unit})" if unit else name for name, unit in pairs]
            best = _Header(names, [*best.line_indices, index], best.error)
            continue
        if is_text and words and not re.search(r"\w", "".join(words)):  # A horizontal rule.
            best = best._replace(line_indices=best.line_indices and [*best.line_indices, index])
            continue
        # A line such as `Quat W Quat X ...` names a rotation, but its names cannot be separated.
        word_groups = find_column_groups(re.findall(r"\w+", lines[index][:1000]))
        is_unsplit = is_text and any(group.is_rotation for group in word_groups)
        if _is_index_header(cells) and not all(best_rank[::3]) and "." in "".join(rows[0]):
            names = ["" if _is_number(name) else name for name in names]
        elif (
            not is_rotation
            and not is_unsplit
            and (not is_text or len(words) < min(3, len(rows[0])))
        ):
            continue
        fits = any(_is_aligned(cells, row, dialect, is_rotation, is_comment) for row in rows)
        is_full = 2 * len(words) > len(cells)
        is_rotation |= is_unsplit and not fits
        rank = (fits, is_rotation, is_full, not is_comment)
        if (fits or is_rotation) and rank >= best_rank:
            error = (
                f"the header on line {index + 1} has {len(cells)} names, "
                f"but line {row_index + 1} has {len(rows[0])} cells"
            )
            is_integers = dialect.separator == "," and "." not in "".join(rows[0])
            if is_integers and len(rows[0]) >= len(cells) + 3:
                raise InputError(f"{error}; with decimal commas, separate cells by semicolons")
            best, best_rank = _Header(names, [index], "" if fits else error), rank
        elif is_text and not is_comment and len({*words}) >= len({*best.names} - {""}) > 0:
            best = best._replace(line_indices=[*best.line_indices, index])  # Descriptions.
    return best


def _split_header(line: str, dialect: _Dialect, row_width: int) -> list[str]:
    """Split a header, which as a comment may have a label and another separator than the rows."""
    if match := COMMENT_PATTERN.match(line):
        opening_quote = '"' if '"' in match[0] else ""
        line = opening_quote + re.sub(r"^ *(\w+: )?", "", line[match.end() :])
    # A unit in brackets belongs to the preceding name.
    unspaced_line = re.sub(r"(?<! ) ++(?=[\[(])", "", line)
    splits = [
        dialect._replace(separator=separator).split_line(
            unspaced_line if separator == WHITESPACE else line
        )
        for separator in (dialect.separator, ",", WHITESPACE)
    ]
    if len(splits[0]) >= 3 and dialect.separator != WHITESPACE:
        return splits[0]
    return min(splits, key=lambda cells: (len(cells) < 2, abs(len(cells) - row_width)))


def _add_group_titles(names: list[str], above: list[str]) -> list[str]:
    """Prefix duplicate `names` with the titles in the line `above` that span several columns."""
    words = list(filter(None, names))
    if len(above) != len(names) or len({*words}) == len(words):
        return names
    title_counts = Counter(above)
    return [
        f"{title} {name}".strip() if title_counts[title] > 1 else name
        for title, name in zip(above, names, strict=True)
    ]


def _is_unit_row(words: list[str]) -> bool:
    units = [word for word in words if UNIT_PATTERN.fullmatch(word) or parse_angle_unit(word)]
    return 2 * len(units) >= len(words) > 0


def _is_aligned(
    names: list[str], row: list[str], dialect: _Dialect, is_rotation: bool, is_comment: bool
) -> bool:
    """Return whether `names` align with the cells of `row`."""
    if dialect.separator != WHITESPACE:
        return not any(row[len(names) :]) and (is_rotation or not any(names[len(row) :]))
    # A first cell that is a name may contain spaces.
    may_be_longer = is_rotation and (is_comment or not _is_number(row[0]))
    return len(row) == len(names) or (may_be_longer and len(row) > len(names))


def _classify_lines(
    lines: list[str], start: int, header: _Header, dialect: _Dialect, starts_with_number: bool
) -> tuple[dict[int, str], dict[int, str]]:
    """Return why lines are skipped, and why other lines are invalid rows, both by line index.

    Args:
        start: The index of the first line that may be a row.
        starts_with_number: Whether the first cell of a row is a number.
    """
    skipped = {i: "empty" if EMPTY_PATTERN.match(lines[i]) else "title" for i in range(start)}
    skipped |= dict.fromkeys(header.line_indices, "header")
    header_lines = {lines[index] for index in header.line_indices}
    header_words = sorted(re.findall(r"\w+", " ".join(header_lines)))
    summary_start = re.compile(rf"[\s,;|\"']*+({SUMMARY_WORDS})", re.IGNORECASE)
    errors = {}
    for index in [i for i in range(start, len(lines)) if lines[i][:1] not in NUMBER_INITIALS]:
        line = lines[index]
        if EMPTY_PATTERN.match(line):
            skipped[index] = "empty"
        elif line in header_lines:
            skipped[index] = "header"
        elif COMMENT_PATTERN.match(line) and _is_comment(line, dialect, starts_with_number):
            skipped[index] = "comment"
            if header_words and sorted(re.findall(r"\w+", line)) == header_words:
                raise make_second_table_error(index + 1)
        elif summary_start.match(line):
            label = next(filter(None, dialect.split_line(line)))
            if SUMMARY_PATTERN.fullmatch(label):
                errors[index] = f"{label!r} labels a summary, not a rotation"

    last_indices = (i for i in range(len(lines) - 1, start - 1, -1) if i not in skipped)
    last_rows = {i: dialect.split_line(lines[i]) for i in islice(last_indices, SAMPLE_SIZE)}
    cell_counts = Counter(cell for cells in last_rows.values() for cell in cells)
    for index, cells in last_rows.items():
        # A label that other rows also have is data, such as a class.
        if any(cell_counts[cell] == 1 and FINAL_SUMMARY_PATTERN.fullmatch(cell) for cell in cells):
            skipped[index] = "summary"
            errors.pop(index, None)
        elif (
            starts_with_number
            and re.fullmatch(r"[^\W\d]\D*", cells[0])
            and not _is_number(cells[0])
        ):
            errors[index] = f"expected a number in column 1 as in the first row, got {cells[0]!r}"
        else:
            break
    return skipped, errors


def _is_comment(line: str, dialect: _Dialect, starts_with_number: bool) -> bool:
    """Return whether a line with a comment prefix is not a row that starts with `#N/A` or `#7`."""
    cells = dialect.split_line(line)
    is_row = _count_numbers(cells) >= 3 and (_is_number(cells[0]) or not starts_with_number)
    return not (is_row and _is_row_candidate(line))
