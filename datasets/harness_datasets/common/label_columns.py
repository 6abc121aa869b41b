"""Finding the split column and the group column of a user-provided table, by names and values.

A group is an image's class or a clip's action. A column that may be one of the two is never ignored
silently: it is used, or an error asks for the option that decides.
"""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

import harness
from harness.core.dataset import SPLITS
from harness.utils.errors import make_unknown_name_error
from harness_datasets.common.split_names import NO_COLUMN, extract_words, find_split_name

type Columns = Mapping[str, Sequence[str]]
"""The cells of each column, by the column's name."""

ColumnOption = Annotated[str | None, Field(exclude_if=lambda name: name is None)]
"""A dataset option that names a column. Unless it is set, records and fingerprints omit it."""

HELD_OUT_WORDS = {
    *("test", "testing", "tst", "val", "validation", "dev"),
    *("eval", "evaluation", "holdout", "heldout"),
}
SPLIT_WORDS = {"train", "training", "trn", *HELD_OUT_WORDS}
SPLIT_COLUMN_WORDS = {"split", "splits", "set", "subset", "partition", "phase", "fold", "stage"}
MAX_SPLIT_VALUE_COUNT = 20
"""A column with more distinct values is a measurement or free text, and not a split."""

POSSIBLE_GROUP_WORDS = {"type", "kind", "group", "model", "shape", "target", "tag", "synset"}
BOOLEAN_VALUES = {"true", "false", "yes", "no"}
MAX_UNIQUE_GROUP_COUNT = 20
"""In a table with more rows, a column without repeated values identifies rows, and not groups."""


class GroupKind(NamedTuple):
    """What a table's groups are.

    Attributes:
        name: The standard name of their column. The option `NAME_column` selects another one.
        synonyms: The words that the names of such columns consist of.
    """

    name: str
    synonyms: tuple[str, ...]


CLASS = GroupKind("class", ("class", "cls", "category", "cat", "label", "object", "obj"))
ACTION = GroupKind("action", ("action", "activity", "class", "category", "label"))


class LabelColumns(NamedTuple):
    """The names of the split column and of the group column."""

    split: str | None = None
    group: str | None = None


DETECTED_COLUMNS = LabelColumns()
"""The request to detect both columns."""


def select_label_columns(
    columns: Columns, kind: GroupKind, requested: LabelColumns
) -> LabelColumns:
    """Return the label columns among `columns`, with `None` for one that the table lacks.

    Args:
        columns: The columns that have no other known meaning.
        requested: The user's options: a column's name, `NO_COLUMN`, or `None` for detection.

    Raises:
        InputError: If the choice is ambiguous, or a requested column does not exist.
    """
    split = _resolve_requested_column(columns, requested.split, "split")
    group = _resolve_requested_column(columns, requested.group, kind.name)
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    named_groups = [name for name in columns if _is_group_column(name, columns[name], kind)]
    split_candidates = {
        name: cells
        for name, cells in columns.items()
        if _is_possible_split_column(name, set(cells))
        # A class may be named "test tube", but a column of mostly split names is a split.
        and (name not in named_groups or _has_mostly_split_words(cells))
        and name != group
    }
    if requested.split is None:
        split = _select_split_column(split_candidates)
    if requested.group is None:
        remaining = {n: c for n, c in columns.items() if n not in (split, *split_candidates)}
        group = _select_group_column(remaining, kind)
    return LabelColumns(split, group)


def match_synonyms(name: str, synonyms: Collection[str]) -> bool:
    """Return whether `name` consists of `synonyms` and a suffix, as `object_class_id` does."""
    pattern = f"({'|'.join(synonyms)}){{1,3}}(e?s|name|type|id|idx|index|number|no)?"
    return re.fullmatch(pattern, "".join(extract_words(name))) is not None


def is_split_column_name(name: str) -> bool:
    return not (SPLIT_COLUMN_WORDS | SPLIT_WORDS).isdisjoint(extract_words(name))


def _resolve_requested_column(columns: Columns, requested: str | None, role: str) -> str | None:
    if requested is None or requested.lower() == NO_COLUMN:
        return None
    if requested in columns:
        return requested
    if name := _find_column(columns, requested):
        return name
    error = make_unknown_name_error("column", requested, columns)
    raise harness.InputError(f"data.{role}_column: {error}")


def _find_column(names: Collection[str], expected_name: str) -> str | None:
    return next((name for name in names if name.lower() == expected_name.lower()), None)


def _has_only_split_names(cells: Sequence[str]) -> bool:
    return all(map(find_split_name, set(cells) - {""}))


def _has_mostly_split_words(cells: Sequence[str]) -> bool:
    values = set(cells) - {""}
    split_values = [v for v in values if find_split_name(v) or v.lower() in SPLIT_WORDS]
    return 2 * len(split_values) > len(values)


def _is_possible_split_column(name: str, values: set[str]) -> bool:
    if name.lower() == "split":
        return True
    if len(values) > MAX_SPLIT_VALUE_COUNT:
        return False
    for words in map(extract_words, values):
        if not HELD_OUT_WORDS.isdisjoint([*words, "".join(words)]):
            return True
    # Among more values than there are splits, "train" is a vehicle.
    has_train_value = len(values) <= len(SPLITS) and "train" in map(find_split_name, values)
    return len(values) > 1 and (has_train_value or is_split_column_name(name))


def _select_split_column(candidates: Columns) -> str | None:
    if not candidates:
        return None
    if name := _find_column(candidates, "split"):
        return name
    valid_names = [name for name, cells in candidates.items() if _has_only_split_names(cells)]
    if len({tuple(map(find_split_name, candidates[name])) for name in valid_names}) > 1:
        raise _make_conflict_error(valid_names, "split")
    if valid_names:
        return valid_names[0]
    name, cells = next(iter(candidates.items()))
    raise harness.InputError(
        f"the column {name!r} may assign the splits, but has {_format_values(cells)}; write "
        f"train, validation or test in each row, or pass {_format_option('split', NO_COLUMN)} "
        "to split the rows automatically"
    )


def _is_group_column(name: str, cells: Sequence[str], kind: GroupKind) -> bool:
    is_row_id = MAX_UNIQUE_GROUP_COUNT < len(cells) == len(set(cells))
    return name.lower() == kind.name or (match_synonyms(name, kind.synonyms) and not is_row_id)


def _is_possible_group_column(name: str, cells: Sequence[str]) -> bool:
    """Return whether the cells repeat a few words, or a few numbers if `name` suggests it."""
    values = {cell.lower() for cell in set(cells)}
    if "" in values or not 1 < len(values) <= len(cells) / 2 or values <= BOOLEAN_VALUES:
        return False
    has_words = all(value[0].isalpha() for value in values)
    return has_words or not POSSIBLE_GROUP_WORDS.isdisjoint(extract_words(name))


def _select_group_column(columns: Columns, kind: GroupKind) -> str | None:
    if name := _find_column(columns, kind.name):
        return name
    if names := [name for name in columns if _is_group_column(name, columns[name], kind)]:
        # Columns such as `class_id` and `class_name` agree if their values correspond one to one.
        combination_count = len(set(zip(*(columns[name] for name in names), strict=True)))
        if any(len(set(columns[name])) != combination_count for name in names):
            raise _make_conflict_error(names, kind.name)
        return min(names, key=lambda name: columns[name][0].isdigit())
    for name, cells in columns.items():
        if _is_possible_group_column(name, cells):
            raise harness.InputError(
                f"the column {name!r} may be the {kind.name}: it has {_format_values(cells)}; "
                f"pass {_format_option(kind.name, name)} to use it, "
                f"or {_format_option(kind.name, NO_COLUMN)} to ignore it"
            )
    return None


def _make_conflict_error(names: Sequence[str], role: str) -> harness.InputError:
    return harness.InputError(
        f"the columns {' and '.join(map(repr, names))} may each be the {role}, and they differ; "
        f"pass {' or '.join(_format_option(role, name) for name in names)}"
    )


def _format_option(role: str, column_name: str) -> str:
    # `--set` would split a bare name at commas, and convert one such as `2` to a number.
    is_plain = column_name.isidentifier() and column_name not in ("true", "false", "null")
    value = column_name if is_plain else json.dumps(column_name, ensure_ascii=False)
    return f"--set {shlex.quote(f'data.{role}_column={value}')}"


def _format_values(cells: Sequence[str]) -> str:
    values = [repr(value[:30]) for value in dict.fromkeys(cells)]
    return f"the values {', '.join(values[:4])}{', …' if len(values) > 4 else ''}"
