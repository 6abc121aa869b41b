"""Selection of the columns that contain the rotation, and of their convention.

The header decides what it states, and the options decide the rest. Values only locate a rotation
among columns that have no names. Anything else is an error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.formats.rotations.column_names import (
    UNIT_SPELLINGS,
    ColumnGroup,
    GroupKind,
    find_column_groups,
    find_missing_column,
    has_remark,
    normalize_column_name,
    parse_angle_unit,
    parse_other_unit,
)
from harness.formats.rotations.conventions import UNIT_NAMES, Convention, is_transposed_pose
from harness.formats.rotations.errors import (
    SUPPORTED_FORMATS,
)
from harness.formats.rotations.table import Table, parse_matrix_cells
from harness.utils.errors import InputError

MATRIX = Convention("matrix")
QUATERNION = Convention("wxyz")

POSE_OFFSETS = [0, 1, 2, 4, 5, 6, 8, 9, 10]
"""The rotation entries of a row-major 3×4 or 4×4 pose matrix."""

HEADER_CONVENTIONS = {"quaternion": "wxyz", "matrix": "matrix", "rotvec": "rotvec", "opk": "XYZ"}
"""The kinds of column groups that determine a convention, except for its unit."""

MAX_SEARCHED_COLUMN_COUNT = 1000
"""In a wider table, a rotation is not searched for by value."""

MAX_RADIANS = 6.3
"""Just above 2π. If no unit is stated, larger angles are not in radians."""


class Selection(NamedTuple):
    """A convention, and the column indices in its order. One column contains whole matrices."""

    convention: Convention
    columns: list[int]


class UndeterminedError(InputError):
    """The header and the options do not determine a selection. `groups` are the candidates."""

    def __init__(self, reason: str, groups: Sequence[ColumnGroup] = ()) -> None:
        super().__init__(reason)
        self.groups = groups


def sort_group_columns(group: ColumnGroup, convention: Convention) -> list[int] | None:
    """Return the columns of `group` in the order of `convention`, if the names determine it."""
    kind, columns = convention.kind, group.columns
    match group.kind:
        case "quaternion" if convention.is_quaternion:
            return [columns["wxyz".index(axis)] for axis in kind]
        case "ypr" if kind in ("ZYX", "xyz"):
            return columns if kind == "ZYX" else columns[::-1]
        case "opk" if kind in ("XYZ", "zyx"):
            return columns if kind == "XYZ" else columns[::-1]
        case "axes" | "euler" if sorted(kind.lower()) == ["x", "y", "z"]:
            return [columns["xyz".index(axis)] for axis in kind.lower()]
        case "axes" | "vector" if kind in ("rotvec", "quatvec"):
            return columns
        case "indexed" if len(columns) == convention.column_count:
            return columns
    return columns if group.kind == kind else None


class ColumnSelector:
    """Matches options against the column groups of one table."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.groups = [self._extract_rotation(group) for group in find_column_groups(table.names)]
        self.groups += [
            ColumnGroup("matrix", [column], True)
            for column, name in enumerate(table.names)
            if normalize_column_name(name) in ("r", "rotation", "matrix", "camrm2c")
            and np.isfinite(parse_matrix_cells(table.sample_cells[:, column])).any()
        ]

    def select_rotation(self, requested: Convention | None, columns: list[int]) -> Selection:
        """Return the selection for the options `requested` and `columns`, either of them empty."""
        if self.table.header_error and not columns:
            raise UndeterminedError(self.table.header_error)
        is_named = any(group.is_rotation for group in self.groups)
        if not is_named and not columns and (missing := find_missing_column(self.table.names)):
            raise UndeterminedError(f"the column {missing} is missing")
        if requested and columns:
            self._check_order(requested, columns)
            return self._resolve_unit(requested, columns)
        if requested:
            group = self._get_only_group(self._find_matching_groups(requested))
            columns = sort_group_columns(group, requested) or []
            if group.kind == "quaternion" and columns != sorted(columns):
                order = "".join("wxyz"[group.columns.index(i)] for i in sorted(columns))
                reason = f"the header has the order {order}, not {requested.kind}"
                raise UndeterminedError(reason, [group])
            if group.kind == "indexed" and len(columns) < 9 and columns != sorted(columns):
                reason = (
                    f"{self._format_columns(sorted(columns))} are not in the order of their indices"
                )
                raise UndeterminedError(reason, [group, group._replace(columns=sorted(columns))])
            return self._resolve_unit(requested, columns)

        if columns:
            kind: GroupKind = "matrix" if len(columns) in (1, 9) else "indexed"
            matches = [group for group in self.groups if {*group.columns} == {*columns}]
            matches = [group for group in matches if group.kind != "indexed"]
            group = matches[0] if matches else ColumnGroup(kind, columns, True)
        else:
            group = self._get_only_group(self._find_default_groups())
        if group.kind not in HEADER_CONVENTIONS:
            raise UndeterminedError(self._format_ambiguity(group), [group])
        return self._resolve_unit(Convention(HEADER_CONVENTIONS[group.kind]), group.columns, group)

    def try_select_rotation(
        self, requested: Convention | None, columns: list[int]
    ) -> Selection | None:
        try:
            return self.select_rotation(requested, columns)
        except InputError:
            return None

    def _find_default_groups(self) -> list[ColumnGroup]:
        """Return the candidates if no option is given."""
        named = [group for group in self.groups if group.is_rotation]
        # Omega, phi and kappa take precedence, because Metashape also exports the inverse matrix.
        for kinds in ["opk"], HEADER_CONVENTIONS, [group.kind for group in named]:
            if groups := [group for group in named if group.kind in kinds]:
                return groups
        matrices = self._find_by_value(MATRIX)
        if numbered := [group for group in matrices if group in self.groups]:
            return numbered
        quaternions = self._find_by_value(QUATERNION)
        unnamed = list(filter(self._is_unnamed, matrices))
        if unnamed and (len(self.table.names) in (9, 12, 16) or not quaternions):
            return [group._replace(kind="matrix") for group in unnamed]
        angles = self._find_by_value(Convention("rotvec"))
        return angles or matrices + quaternions

    def _find_matching_groups(self, requested: Convention) -> list[ColumnGroup]:
        """Return the candidates for the convention `requested`."""
        matches = [group for group in self.groups if sort_group_columns(group, requested)]
        if named := [group for group in matches if group.is_rotation]:
            return [group for group in named if group.kind in HEADER_CONVENTIONS] or named
        if named := [group for group in self.groups if group.is_rotation]:
            reason = (
                f"{self._format_columns(named[0].columns)} do not match {requested.to_string()}"
            )
            if named[0].kind == "quatvec":
                reason = self._format_ambiguity(named[0])
            raise UndeterminedError(reason, named + self._find_by_value(requested))
        located = self._find_by_value(requested)
        usable = [group for group in located if group in matches or self._is_unnamed(group)]
        if located and not usable:
            reason = (
                f"the names of {self._format_columns(located[0].columns)} do not state their order"
            )
            raise UndeterminedError(reason, located)
        return usable

    def _find_by_value(self, convention: Convention) -> list[ColumnGroup]:
        """Return the groups whose values can be rotations in `convention`.

        Quaternions and matrices are adjacent columns that satisfy their constraint. Three angles
        have no constraint, so they must be the only numeric columns.
        """
        width, count = len(self.table.names), convention.column_count
        if width > MAX_SEARCHED_COLUMN_COUNT:
            return []
        if width == count:
            windows = [list(range(width))]
        elif count == 3:
            numeric = np.flatnonzero(np.isfinite(self.table.sample).mean(0) >= 0.5).tolist()
            windows = [numeric] if len(numeric) == 3 else []
        else:
            spans = [range(start, width) for start in range(width - count + 1)]
            windows = [list(span[:count]) for span in spans]
            if convention == MATRIX:
                windows += [
                    self._select_pose_columns(list(span[:16])) for span in spans if len(span) > 10
                ]
            windows = [window for window in windows if self.is_valid(Selection(convention, window))]
        named = {frozenset(group.columns): group for group in self.groups}
        return [
            named.get(frozenset(window), ColumnGroup("indexed", window, False))
            for window in windows
        ]

    def _extract_rotation(self, group: ColumnGroup) -> ColumnGroup:
        """Reduce a group that may be a pose matrix to the columns of its rotation."""
        if len(group.columns) < 12:
            return group
        return group._replace(columns=self._select_pose_columns(group.columns))

    def _select_pose_columns(self, columns: list[int]) -> list[int]:
        """Return the rotation's columns. A 4×4 pose is transposed if it ends in a translation."""
        if len(columns) == 16 and is_transposed_pose(self.table.sample[:, columns]):
            columns = np.reshape(columns, (4, 4)).T.ravel().tolist()
        return [columns[offset] for offset in POSE_OFFSETS]

    def _get_only_group(self, groups: list[ColumnGroup]) -> ColumnGroup:
        if not groups:
            others = [group for group in self.groups if len(group.columns) == 3]
            reason = f"no rotation was identified in the {len(self.table.names)} columns"
            raise UndeterminedError(f"{reason} ({SUPPORTED_FORMATS})", others)
        if len(groups) > 1:
            raise UndeterminedError("several sets of columns may contain the rotation", groups)
        return groups[0]

    def _check_order(self, convention: Convention, columns: list[int]) -> None:
        """Reject `columns` if their number or their names contradict `convention`."""
        if len(columns) != convention.column_count and (convention, len(columns)) != (MATRIX, 1):
            raise UndeterminedError(
                f"{convention.to_string()} needs {convention.column_count} columns, "
                f"got {len(columns)}",
                [ColumnGroup("indexed", columns, True), *self.groups],
            )
        for group in self.groups:
            if group.kind == "indexed" or not {*group.columns} <= {*columns}:
                continue
            if convention.is_quaternion and group.kind in ("quatvec", "axes"):
                scalar = ({*columns} - {*group.columns}).pop()
                group = ColumnGroup("quaternion", [scalar, *group.columns], True)
            if sort_group_columns(group, convention) not in (None, columns):
                raise UndeterminedError(
                    f"the names of {self._format_columns(columns)} contradict that order "
                    f"for {convention.to_string()}",
                    [group],
                )

    def _resolve_unit(
        self, convention: Convention, columns: list[int], group: ColumnGroup | None = None
    ) -> Selection:
        """Return the selection with a unit: the header's, the option's or that of `group`."""
        if not convention.has_angles:
            return Selection(convention, columns)
        subject = self._format_columns(columns)
        units = self.get_units(columns) - {""}
        if len(units) > 1:
            raise InputError(f"{subject} must have one unit, got {' and '.join(sorted(units))}")
        stated = units.pop() if units else ""
        if stated not in ("", *UNIT_SPELLINGS):
            raise InputError(f"{subject} must be angles, but the header says they are in {stated}")
        unit = convention.unit or stated or (self._get_default_unit(group) if group else "")
        # "grad" is gon in English and French, and degrees in German.
        if unit and unit in {"grad": ("gon", "deg"), "": (unit,)}.get(stated, (stated,)):
            return Selection(Convention(convention.kind, unit), columns)
        if not stated:
            reason = f"{subject} do not determine the unit"
        elif unit == "grad":
            reason = f"the unit grad of {subject} may be gon or degrees"
        else:
            reason = (
                f"the header says that {subject} are in {UNIT_NAMES.get(stated, stated)}, "
                f"not {UNIT_NAMES.get(unit, unit)}"
            )
        matches = [item for item in self.groups if {*item.columns} == {*columns}]
        matches = [item for item in matches if sort_group_columns(item, convention) == columns]
        raise UndeterminedError(reason, matches or [ColumnGroup("indexed", columns, True)])

    def _get_default_unit(self, group: ColumnGroup) -> str:
        """Return the default unit of `group`, unless the values or any text suggest another."""
        unit = "deg" if group.kind == "opk" else "rad"
        is_plausible = (
            self.has_large_angles(group.columns) == (unit == "deg")
            and parse_angle_unit(self.table.title) in ("", unit)
            and not any(has_remark(self.table.names[column]) for column in group.columns)
        )
        return unit if is_plausible else ""

    def get_units(self, columns: list[int]) -> set[str]:
        """Return the units that the names or the cells state. "" is for a column without one."""
        names = [self.table.names[column] for column in columns]
        units = {parse_other_unit(name) or parse_angle_unit(name) for name in names}
        has_degree_signs = any("°" in str(cell) for cell in self.table.sample_cells[0, columns])
        return units | {"deg"} if has_degree_signs else units

    def has_large_angles(self, columns: list[int]) -> bool:
        return bool((np.abs(self.table.sample[:, columns]) > MAX_RADIANS).any())

    def _is_unnamed(self, group: ColumnGroup) -> bool:
        return not any(self.table.names[column] for column in group.columns)

    def is_valid(self, selection: Selection) -> bool:
        """Return whether at least half of the sampled rows that have values are rotations."""
        if len(selection.columns) == 1:
            values = parse_matrix_cells(self.table.sample_cells[:, selection.columns[0]])
        else:
            values = self.table.sample[:, selection.columns]
        valid_count = selection.convention.compute_valid_mask(values).sum()
        return bool(valid_count >= max(1, np.nan_to_num(values).any(1).sum() / 2))

    def _format_columns(self, columns: list[int]) -> str:
        return "the columns " + ", ".join(map(self.table.get_label, columns))

    def _format_ambiguity(self, group: ColumnGroup) -> str:
        subject = self._format_columns(group.columns)
        if group.kind == "quatvec":
            missing = find_missing_column([self.table.names[column] for column in group.columns])
            return f"{subject} are part of a quaternion, but the column {missing} is missing"
        if group.kind == "vector":
            return f"{subject} may be x, y, z of a quaternion, or axis times angle"
        unknowns = {3: "the axes and the unit", 4: "the quaternion's component order"}
        return f"{subject} do not determine {unknowns.get(len(group.columns), 'the convention')}"
