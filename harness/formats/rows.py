"""Streaming CSV and JSON encoders for rows of results.

Rows are passed in chunks, because a sweep can have a million of them.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic_core import to_json

Rows = Sequence[dict[str, Any]]

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text


def write_json_rows(chunks: Iterable[Rows]) -> Iterator[str]:
    """Yield the text of one JSON array of all the rows. Each chunk must be nonempty."""
    yield "["
    for index, rows in enumerate(chunks):
        if index > 0:
            yield ","
        yield to_json(rows, ensure_ascii=True)[1:-1].decode()
    yield "]\n"


def write_csv_rows(columns: Sequence[str], chunks: Iterable[Rows]) -> Iterator[str]:
    """Yield CSV text: the header, then the rows of each chunk.

    Strings are escaped with `escape_formula`, dicts are written as JSON, and `None` is empty.
    """
    yield _format_csv([columns])
    for rows in chunks:
        yield _format_csv(zip(*(_encode_column(rows, name) for name in columns), strict=True))


def _encode_column(rows: Rows, name: str) -> list[object]:
    """Return the cells of the column `name`.

    Consecutive rows of a run share most of their values, so a repeated object is encoded once.
    """
    cells: list[object] = []
    previous_value = None
    cell = None
    for row in rows:
        value = row[name]
        if value is not previous_value:
            previous_value = value
            cell = _encode_cell(value)
        cells.append(cell)
    return cells


def _encode_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    return json.dumps(value) if isinstance(value, dict) else value


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()
