"""Reading the selected columns of all rows, and finding the rows that are not rotations."""

import numpy as np

from harness.formats.rotations.columns import Selection
from harness.formats.rotations.errors import Hint, RotationOptionError, make_second_table_error
from harness.formats.rotations.table import Array, Table, parse_matrix_cells

CHUNK_ROW_COUNT = 500
"""The number of rows whose cells exist as strings at one time."""


def to_strings(cells: Array) -> list[str]:
    return [str(cell).strip() for cell in cells]


def read_columns(
    table: Table, number_columns: list[int], string_columns: list[int]
) -> tuple[Array, Array]:
    """Return the numbers in `number_columns` and the cells of `string_columns`, for all rows."""
    values, strings = [], []
    row_indices = range(len(table.rows))
    for start in row_indices[::CHUNK_ROW_COUNT]:
        chunk = row_indices[start : start + CHUNK_ROW_COUNT]
        if len(number_columns) == 1:
            values.append(parse_matrix_cells(table.get_cells(chunk, number_columns)[:, 0]))
        else:
            values.append(table.get_numbers(chunk, number_columns))
        no_cells = np.empty((len(chunk), 0))
        strings.append(table.get_cells(chunk, string_columns) if string_columns else no_cells)
    return np.concatenate(values), np.concatenate(strings)


def validate_rows(
    table: Table, selection: Selection, values: Array, skip_invalid: bool | None
) -> tuple[Array, float]:
    """Return the mask of the valid rows and their maximum drift, or raise for an invalid row."""
    drift, masks = selection.convention.validate_rows(values)
    is_valid = ~np.any(list(masks.values()), axis=0)
    # Shifted values violate the constraint of a quaternion or a matrix, but angles have none.
    row_errors = table.row_errors | (
        table.short_row_errors if selection.convention.has_angles else {}
    )
    is_valid[list(row_errors)] = False

    def get_row_cells(index: int) -> list[str]:
        return to_strings(table.get_cells(range(index, index + 1), selection.columns)[0])

    # The rows of a second table may be valid, so its header is never skipped.
    end = np.flatnonzero(np.isfinite(values).all(1)).max(initial=0)
    for index in np.flatnonzero(np.isnan(values[:end]).all(1)).tolist():
        words = {cell for cell in get_row_cells(index) if cell[:1].isalpha()}
        if len(words) > 1:
            raise make_second_table_error(table.row_numbers[index])
    if is_valid.all() or (skip_invalid and is_valid.any()):
        return is_valid, float(drift[is_valid].max())

    index = int(is_valid.argmin())
    if index in row_errors:
        reason = row_errors[index]
    elif np.isfinite(values[index]).all():
        reason = next(reason for reason, mask in masks.items() if mask[index])
    else:
        position = int(np.isfinite(values[index]).argmin()) % len(selection.columns)
        cell = get_row_cells(index)[position]
        expected = "9 finite numbers" if len(selection.columns) == 1 else "a finite number"
        reason = (
            f"column {table.get_label(selection.columns[position])} is "
            f"{repr(cell[:60]) if cell else 'empty'}, expected {expected}"
        )
    count = f"{np.count_nonzero(~is_valid):,} of {len(values):,} rows invalid"
    hints = [Hint({"skip_invalid": True})] if skip_invalid is False and is_valid.any() else []
    raise RotationOptionError(f"row {table.row_numbers[index]}: {reason} ({count})", hints)
