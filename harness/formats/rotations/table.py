"""The table that every rotation format is converted to, and the parsing of its cells."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.utils.errors import InputError

Array = NDArray[Any]

MAX_ROW_COUNT = 10_000_000
MAX_COLUMN_COUNT = 20_000

SAMPLE_SIZE = 200
"""The number of rows from which a layout is detected."""

NUMBER_PATTERN = re.compile(
    r"[-+−]?((\d++(\.\d*+|,\d++)?|[.,]\d++)(e[-+]?\d++)?|nan|inf)°?", re.IGNORECASE
)


@dataclass
class Table:
    """Rows of cells.

    Attributes:
        names: The name of each column, or "" if it has none.
        rows: An array `(N, len(names))` of numbers or strings. A subclass may store other rows.
        row_numbers: The 1-based line number of each row in a text file, or else its position.
        skipped_lines: The numbers of the lines that are not rows, by reason.
        row_errors: Why a row is invalid whatever its values are, by row index.
        short_row_errors: The same for rows that lack cells, whose values may have shifted.
        header_error: Why a header is present but `names` does not use it.
        title: The text above the header.
    """

    names: list[str]
    rows: Any
    row_numbers: Array
    skipped_lines: dict[str, list[int]] = field(default_factory=dict)
    row_errors: dict[int, str] = field(default_factory=dict)
    short_row_errors: dict[int, str] = field(default_factory=dict)
    header_error: str = ""
    title: str = ""

    def __post_init__(self) -> None:
        check_table_size(len(self.rows), len(self.names))

    @classmethod
    def from_array(cls, rows: Array, names: list[str] | None = None) -> Table:
        return cls(names or [""] * rows.shape[1], rows, np.arange(len(rows)) + 1)

    def get_cells(self, row_indices: range, columns: list[int]) -> Array:
        """Return an array `(len(row_indices), len(columns))` of numbers or strings."""
        rows: Array = self.rows[row_indices.start : row_indices.stop : row_indices.step]
        return rows[:, columns]

    def get_numbers(self, row_indices: range, columns: list[int]) -> Array:
        """Return the cells of `get_cells` as float64, with NaN for those that are not numbers."""
        return parse_numbers(self.get_cells(row_indices, columns))

    def get_label(self, column: int) -> str:
        """Return the name of `column`, or its 1-based number if it has none."""
        return self.names[column] or str(column + 1)

    @cached_property
    def sample_cells(self) -> Array:
        """All cells of about `SAMPLE_SIZE` evenly spaced rows."""
        row_indices = range(0, len(self.rows), math.ceil(len(self.rows) / SAMPLE_SIZE))
        return self.get_cells(row_indices, list(range(len(self.names))))

    @cached_property
    def sample(self) -> Array:
        """`sample_cells` as numbers."""
        return parse_numbers(self.sample_cells)


def check_table_size(row_count: int, column_count: int) -> None:
    if not 0 < row_count <= MAX_ROW_COUNT:
        raise InputError(f"expected 1 to {MAX_ROW_COUNT:,} rows, got {row_count:,}")
    if not 0 < column_count <= MAX_COLUMN_COUNT:
        raise InputError(f"expected 1 to {MAX_COLUMN_COUNT:,} columns, got {column_count:,}")


def parse_numbers(cells: Array) -> Array:
    """Convert `cells` to float64. A comma is a decimal mark, and any other text becomes NaN."""
    try:
        return cells.astype(np.float64)
    except TypeError, ValueError, OverflowError:
        return np.fromiter(map(_parse_number, cells.flat), np.float64).reshape(cells.shape)


def parse_matrix_cells(cells: Array) -> Array:
    """Convert cells `(N,)` of nine space-separated numbers to `(N, 9)`. Others become NaN."""
    rows = [str(cell).split() for cell in cells]
    return parse_numbers(np.array([row if len(row) == 9 else [""] * 9 for row in rows], object))


def _parse_number(cell: object) -> float:
    try:
        return float(str(cell).replace(",", ".").replace("−", "-").removesuffix("°"))
    except ValueError:
        return math.nan
