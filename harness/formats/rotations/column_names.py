"""What the names in a header say: which columns belong together, in which order and unit.

Columns form a group if their names differ only in a component: an axis, an angle's name or an
index. The rest of the name is the stem, written here with `*` for the component, as in `q *`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Literal, NamedTuple

MAX_NAME_LENGTH = 200
"""A longer name has no component. This bounds the number of stems for each name."""

UNIT_SPELLINGS = {
    "deg": r"deg(ree)?s?",
    "rad": r"rad(ian)?s?",
    "gon": r"gons?|gradians?|grads",
    "grad": r"grad",
    "mrad": r"m(illi)?rad(ian)?s?",
    "cdeg": r"c(enti)?deg(ree)?s?",
    "mdeg": r"m(illi)?deg(ree)?s?",
    "arcmin": r"arc ?min(ute)?s?",
    "arcsec": r"arc ?sec(ond)?s?",
    "turn": r"turns?|rev(olution)?s?",
}
UNIT_PATTERN = re.compile(
    r"(?:(?<![a-z])|(?<=[xyz])|(?<=yaw)|(?<=pitch)|(?<=roll))(?:{})(?![a-z])".format(
        "|".join(f"(?P<{unit}>{spelling})" for unit, spelling in UNIT_SPELLINGS.items())
    )
)
REMARK_PATTERN = re.compile(r"[\[(](?!(?:[\d, ]+|[wxyz])[\])])([^\[\]()]*)[\])]")
"""Text in brackets, unless it is an index or an axis."""

SYMBOL_NAMES = str.maketrans(
    {"ω": "omega", "φ": "phi", "ϕ": "phi", "κ": "kappa", "°": " deg ", "º": " deg "}
)
COMPONENT_PATTERNS = {
    "axis": re.compile(r"[wxyz]"),
    "ypr": re.compile(r"yaw|pitch|roll"),
    "opk": re.compile(r"omega|phi|kappa"),
    "index": re.compile(r"\d+"),
}
COMPONENT_ALIASES = {"scalar": "w", "real": "w", "heading": "yaw"}
COMPLETE_COMPONENTS = [
    [*"wxyz"],
    ["yaw", "pitch", "roll"],
    ["omega", "phi", "kappa"],
    *([row + column for row in digits for column in digits] for digits in ("012", "123")),
]
QUATERNION_STEM_PATTERN = re.compile(r"\bquat|\bq \*")
ROTATION_STEM_PATTERN = re.compile(
    r"\b(rot|euler|angles?\b|orient|attitude|quat|rvec)|\bq \*|^r \*$"
)
DERIVED_STEM_PATTERN = re.compile(
    r"\b(rate|speed|vel(ocity)?|acc(el(eration)?|uracy)?|err(or)?|std|sd|sigma|var|cov(ariance)?)\b"
)
"""Stems of quantities that are derived from a rotation."""

type GroupKind = Literal[
    "quaternion", "matrix", "rotvec", "quatvec", "vector", "euler", "opk", "ypr", "axes", "indexed"
]


class ColumnGroup(NamedTuple):
    """Columns whose names differ only in their component.

    Attributes:
        kind: What the names say. "quatvec" is a quaternion without w, and "vector" is either
            that or a "rotvec". "euler" and "axes" are x, y and z of Euler angles and of anything.
            "indexed" is columns whose order is known, but not their meaning.
        columns: The indices, in the order w, x, y, z; yaw, pitch, roll; omega, phi, kappa; or by
            index. A matrix has 9 to 16, by rows, or 1 whose cells contain nine numbers each.
        is_rotation: Whether the names say that this is a rotation.
    """

    kind: GroupKind
    columns: list[int]
    is_rotation: bool


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase letters and digits, without its unit."""
    return "".join(_split_words(name))


def parse_angle_unit(name: str) -> str:
    """Return the key of `UNIT_SPELLINGS` for the angle unit that `name` states, or ""."""
    match = UNIT_PATTERN.search(_to_lowercase(name))
    return match.lastgroup or "" if match else ""


def parse_other_unit(name: str) -> str:
    """Return the unit of a length or a rate that `name` states in brackets, or ""."""
    remarks = map(str.strip, REMARK_PATTERN.findall(name.lower()))
    return next(filter(re.compile(r"[mck]?m|.*(/ ?s|s\^?-1).*").fullmatch, remarks), "")


def has_remark(name: str) -> bool:
    """Return whether `name` has text in brackets, which may be a unit."""
    return any(re.search(r"\w", remark) for remark in REMARK_PATTERN.findall(name.lower()))


def find_column_groups(names: Sequence[str]) -> list[ColumnGroup]:
    """Return the groups that have all components of a rotation, ordered by their first column."""
    groups = {}
    for (family, stem), members in _group_by_stem(names).items():
        # With duplicate names, as in X Y Z W X Y Z, a group may start at either end.
        for columns in *_split_at_duplicates(members), *_split_at_duplicates(members[::-1]):
            if group := _classify_group(family, stem, columns):
                has_other_unit = len(group.columns) == 3 and parse_other_unit(
                    names[group.columns[0]]
                )
                is_derived = has_other_unit or DERIVED_STEM_PATTERN.search(stem)
                is_rotation = group.is_rotation and not is_derived
                groups[*group.columns] = group._replace(is_rotation=is_rotation)
    return sorted(groups.values(), key=lambda group: min(group.columns))


def find_missing_column(names: Sequence[str]) -> str:
    """Return the name of a column that a rotation in `names` lacks, or ""."""
    for (_, stem), members in _group_by_stem(names).items():
        present = {component for component, _ in members}
        for components in COMPLETE_COMPONENTS:
            missing = {*components} - present
            is_vector = missing == {"w"} and not QUATERNION_STEM_PATTERN.search(stem)
            if len(missing) == 1 and present < {*components} and not is_vector:
                return stem.replace("*", missing.pop()).replace(" ", "")
    return ""


def _group_by_stem(names: Sequence[str]) -> dict[tuple[str, str], list[tuple[str, int]]]:
    """Return the pairs of a component and a column index, for each family and stem."""
    members_by_stem = defaultdict(list)
    for column, name in enumerate(names):
        for family, stem, component in _iterate_components(name):
            members_by_stem[family, stem].append((component, column))
    return members_by_stem


def _to_lowercase(name: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower().translate(SYMBOL_NAMES)


def _split_words(name: str) -> list[str]:
    """Return the words of `name`, without remarks and units. `[1][2]` becomes one word, 12."""
    text = UNIT_PATTERN.sub(" ", REMARK_PATTERN.sub(" ", _to_lowercase(name)))
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=\d)[\W_]+(?=\d)", "", text))


def _iterate_components(name: str) -> Iterator[tuple[str, str, str]]:
    """Yield every way to read `name` as a family of components, a stem and a component."""
    if len(name) > MAX_NAME_LENGTH:
        return
    words = [COMPONENT_ALIASES.get(word, word) for word in _split_words(name)]
    if {*words} & {"yaw", "pitch", "roll"} and {*words} & {"x", "y", "z"}:
        # In a name such as `Roll | Phi | X`, the axis is the component.
        angle_names = ("yaw", "pitch", "roll", "phi", "theta", "psi")
        words = ["euler", *(word for word in words if word not in angle_names)]
    text = " ".join(words)
    for family, pattern in COMPONENT_PATTERNS.items():
        for match in pattern.finditer(text):
            stem = " ".join(f"{text[: match.start()]} * {text[match.end() :]}".split())
            yield family, stem, match[0]


def _split_at_duplicates(members: Iterable[tuple[str, int]]) -> list[dict[str, int]]:
    """Split pairs of a component and a column into runs in which no component is repeated."""
    runs: list[dict[str, int]] = [{}]
    for component, column in members:
        if component in runs[-1]:
            runs.append({})
        runs[-1][component] = column
    return runs


def _classify_group(family: str, stem: str, columns: dict[str, int]) -> ColumnGroup | None:
    """Return the group of `columns`, which are keyed by component, if it is complete."""

    def select_columns(components: Iterable[str]) -> list[int]:
        indices = [columns.get(component, -1) for component in components]
        return [] if -1 in indices else indices

    is_rotation = bool(ROTATION_STEM_PATTERN.search(stem))
    if indices := select_columns(["yaw", "pitch", "roll"]):
        return ColumnGroup("ypr", indices, True)
    if indices := select_columns(["omega", "phi", "kappa"]):
        return ColumnGroup("opk", indices, True)
    if indices := select_columns("wxyz"):
        return ColumnGroup("quaternion", indices, True)
    if indices := select_columns("xyz"):
        if re.search(r"\b(rot ?vec|r ?vec)\b", stem):
            return ColumnGroup("rotvec", indices, True)
        if re.search(r"rotation ?vector", stem):
            return ColumnGroup("vector", indices, True)
        if QUATERNION_STEM_PATTERN.search(stem):
            return ColumnGroup("quatvec", indices, True)
        return ColumnGroup("euler" if "euler" in stem else "axes", indices, is_rotation)
    if family != "index" or len(columns) not in (3, 4, 9, 12, 16):
        return None
    for start in 0, 1:
        if indices := select_columns(str(start + offset) for offset in range(len(columns))):
            return ColumnGroup("indexed", indices, is_rotation)
        shape = {12: (3, 4), 16: (4, 4)}.get(len(columns), (3, 3))
        entries = product(*(range(start, start + size) for size in shape))
        if indices := select_columns(f"{row}{column}" for row, column in entries):
            return ColumnGroup("matrix", indices, True)
    return None
