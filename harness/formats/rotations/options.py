"""The options `convention` and `columns`: parsing them, and suggesting values that work.

Every suggestion is verified by applying it to a sample of the table.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from harness.formats.rotations.column_names import (
    ColumnGroup,
    normalize_column_name,
    parse_angle_unit,
)
from harness.formats.rotations.columns import (
    MATRIX,
    POSE_OFFSETS,
    QUATERNION,
    ColumnSelector,
    Selection,
    UndeterminedError,
    sort_group_columns,
)
from harness.formats.rotations.conventions import Convention
from harness.formats.rotations.errors import Hint, OptionValue, RotationOptionError
from harness.formats.rotations.table import Table
from harness.utils.errors import InputError, make_unknown_name_error

POSITIONAL_FORMATS = {
    "tum": (Convention("xyzw"), [4, 5, 6, 7]),
    "euroc": (QUATERNION, [4, 5, 6, 7]),
    "kitti": (MATRIX, POSE_OFFSETS),
}
"""The convention and column indices of the formats that the option `convention` may name."""

SUGGESTED_CONVENTIONS = {
    "wxyz": "scalar first",
    "xyzw": "scalar last",
    "matrix": "",
    "ZYX": "yaw, pitch and roll",
    "xyz": "roll, pitch and yaw",
    "rotvec": "axis times angle",
    "quatvec": "x, y, z of a quaternion with w ≥ 0, as Android writes",
}
"""The kinds to suggest, and their meanings."""

MAX_HINT_COUNT = 8


def select_columns(table: Table, convention: str | None, columns: Sequence[str]) -> Selection:
    """Return the rotation's convention and columns.

    Args:
        convention: The user's convention or format name, if any.
        columns: The user's columns, by name or 1-based number, if any.

    Raises:
        RotationOptionError: If the options are insufficient or contradict the header.
    """
    selector = ColumnSelector(table)
    indices = user_indices = _resolve_columns(table, columns)
    requested: Convention | None
    if format_layout := POSITIONAL_FORMATS.get((convention or "").lower()):
        requested, indices = format_layout[0], indices or format_layout[1]
        if len(table.names) <= max(indices):
            raise InputError(
                f"the format {convention} needs at least {max(indices) + 1} columns, "
                f"got {len(table.names)}"
            )
    else:
        requested = Convention.from_string(convention) if convention else None
    try:
        return selector.select_rotation(requested, indices)
    except UndeterminedError as error:
        hints = _iterate_hints(selector, error.groups, requested, user_indices)
        generic_hint = Hint({"columns": None, "convention": None}, "for the rotation's columns")
        raise RotationOptionError(
            str(error), list(islice(hints, MAX_HINT_COUNT)) or [generic_hint]
        ) from None


def _resolve_columns(table: Table, columns: Sequence[str]) -> list[int]:
    """Convert 1-based numbers, exact names or normalized names to indices."""
    numbers = [str(index + 1) for index in range(len(table.names))]
    normalized_names = [normalize_column_name(name) or None for name in table.names]
    indices = []
    for column in map(str.strip, columns):
        matches = (
            [index for index, number in enumerate(numbers) if number == column.lstrip("0")]
            or [index for index, name in enumerate(table.names) if name and name == column]
            or [i for i, n in enumerate(normalized_names) if n == normalize_column_name(column)]
        )
        if not matches and (column.isdecimal() or not any(table.names)):
            raise InputError(f"expected a column number from 1 to {len(numbers)}, got {column!r}")
        if not matches:
            raise make_unknown_name_error("column", column, filter(None, table.names))
        if len(matches) > 1:
            choices = ", ".join(numbers[index] for index in matches[:10])
            raise InputError(f"the columns {choices} are all named {column!r}; select by number")
        if matches[0] in indices:
            raise InputError(f"expected distinct columns, got {column!r} twice")
        indices.append(matches[0])
    return indices


def _iterate_hints(
    selector: ColumnSelector,
    groups: Sequence[ColumnGroup],
    requested: Convention | None,
    columns: list[int],
) -> Iterator[Hint]:
    """Yield, for each valid reading of `groups`, the fewest options to add that select it."""
    previous_selections = []
    for group in groups[: 4 * MAX_HINT_COUNT]:
        for selection, meaning in _list_readings(selector, group, requested):
            if selection in previous_selections:
                continue
            previous_selections.append(selection)
            options: dict[str, OptionValue] = {
                "columns": [_get_reference(selector.table, i) for i in selection.columns],
                "convention": selection.convention.to_string(),
            }
            formats = [name for name, layout in POSITIONAL_FORMATS.items() if layout == selection]
            if formats and not columns and not any(selector.table.names):
                options = {"convention": formats[0]}
            elif selector.try_select_rotation(selection.convention, columns) == selection:
                del options["columns"]
            elif selector.try_select_rotation(requested, selection.columns) == selection:
                del options["convention"]
            yield Hint(options, meaning)


def _list_readings(
    selector: ColumnSelector, group: ColumnGroup, requested: Convention | None
) -> list[tuple[Selection, str]]:
    """Return the valid selections of `group` and their meanings, with `requested` if possible."""
    suggested = {"opk": {"XYZ": ""}, "quaternion": {"wxyz": ""}}.get(
        group.kind, SUGGESTED_CONVENTIONS
    )
    if group.kind != "indexed":  # For named angles, "xyz" is the same reading as "ZYX".
        suggested = {kind: meaning for kind, meaning in suggested.items() if kind != "xyz"}
    for kinds in {requested.kind: ""} if requested else {}, suggested:
        readings = []
        for kind, kind_meaning in kinds.items():
            for columns, order_meaning in _list_orders(
                group, Convention(kind), kinds is not suggested
            ):
                for unit in _list_units(selector, Convention(kind), columns, requested):
                    selection = selector.try_select_rotation(Convention(kind, unit), columns)
                    if selection and selector.is_valid(selection):
                        readings.append((selection, order_meaning or kind_meaning))
        if readings:
            return readings
    return []


def _list_orders(
    group: ColumnGroup, convention: Convention, is_requested: bool
) -> list[tuple[list[int], str]]:
    """Return the plausible orders of the columns of `group` for `convention`, with meanings."""
    if columns := sort_group_columns(group, convention):
        return [(columns, "")]
    axes = convention.kind.lower()
    if not is_requested or len(axes) != 3 or group.kind not in ("ypr", "opk", "euler", "axes"):
        return []
    if axes[0] == axes[2]:
        return [(sorted(group.columns), "in the file's order")]
    if group.kind == "opk":
        return [([group.columns["xyz".index(axis)] for axis in axes], "")]
    return [
        ([group.columns[ypr_axes.index(axis)] for axis in axes], f"yaw about {ypr_axes[0]}")
        for ypr_axes in ("zyx", "yxz")
    ]


def _list_units(
    selector: ColumnSelector,
    convention: Convention,
    columns: list[int],
    requested: Convention | None,
) -> list[str]:
    units = selector.get_units(columns) - {""}
    if not convention.has_angles:
        return [] if units else [""]
    if units:
        return ["gon", "deg"] if units == {"grad"} else sorted(units)
    if requested and requested.unit:
        return [requested.unit]
    default_units = ["deg"] if selector.has_large_angles(columns) else ["rad", "deg"]
    title_unit = parse_angle_unit(selector.table.title).replace("grad", "gon")
    return [title_unit, *default_units] if title_unit else default_units


def _get_reference(table: Table, column: int) -> str:
    """Return the name of `column` if it is unique and simple, or else its 1-based number."""
    name = table.names[column]
    is_simple = name[:1].isalpha() and name.isprintable() and not {*name} & {*",; ()"}
    return name if is_simple and table.names.count(name) == 1 else str(column + 1)
