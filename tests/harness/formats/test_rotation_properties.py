"""Seeded property tests: a random table gives its own rotations or an error, never others."""

import contextlib
import random
from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from harness import InputError
from harness.formats.rotations.errors import RotationOptionError
from harness.formats.rotations.reader import read_rotations

ROW_COUNT = 8
CASE_COUNT = 100
UNITS = {
    "deg": (180 / np.pi, [" (deg)", " [°]", "_deg", " (degrees)"]),
    "rad": (1, [" (rad)", "_rad", " [radians]"]),
    "gon": (200 / np.pi, [" [gon]", " (grad)"]),
    "mrad": (1000, [" (mrad)"]),
}
AXIS_TEMPLATES = ["q{}", "Quat_{}", "pose.orientation.{}", "{}", "{}_rot", "q[{}]", "imu2 q{} raw"]
MATRIX_TEMPLATES = ["r{}{}", "Mat[{}][{}]", "R_{}_{}", "cam1_m{}{}"]
ANGLE_TEMPLATES = ["{}", "{}_angle", "imu.{}", "Angle {}"]
OTHER_NAMES = ["time", "frame", "score", "temperature", "acc_x", "acc_y", "acc_z", "counter"]
UNKNOWN_NAMES = ["a", "b c", "λ", "v[7]", "left", "it's", "data", "data", "Unnamed: 3", "c/d"]
TITLES = ["", "", "Survey of 3 May 2024\n", "# rate: 100 Hz\n", "Rate:{0}100{0}Hz\n\n"]


class RandomTable(NamedTuple):
    """A file's text, its rotations, and the options that describe it."""

    text: str
    matrices: np.ndarray
    convention: str
    columns: list[str]


def generate_columns(rng, rotations):
    """Return a convention, and truthful names and values of its columns, in its order."""
    kind = rng.choice(["wxyz", "xyzw", "matrix", "ZYX", "XYZ", "rotvec"])
    if kind in ("wxyz", "xyzw"):
        template = rng.choice(AXIS_TEMPLATES)
        values = rotations.as_quat(scalar_first=kind == "wxyz")
        return kind, [template.format(axis) for axis in kind], values
    if kind == "matrix":
        template, digits = rng.choice(MATRIX_TEMPLATES), rng.choice(["012", "123"])
        names = [template.format(row, column) for row in digits for column in digits]
        return kind, names, rotations.as_matrix().reshape(-1, 9)
    unit = rng.choice(list(UNITS))
    scale, suffixes = UNITS[unit]
    if kind == "rotvec":
        names, radians = [f"rotvec_{axis}" for axis in "xyz"], rotations.as_rotvec()
    else:
        words = ["yaw", "pitch", "roll"] if kind == "ZYX" else ["omega", "phi", "kappa"]
        words = rng.choice([words, [f"rot_{axis}" for axis in kind.lower()]])
        template = rng.choice(ANGLE_TEMPLATES)
        names, radians = [template.format(word) for word in words], rotations.as_euler(kind)
    suffix = rng.choice(suffixes)
    return f"{kind}:{unit}", [name + suffix for name in names], radians * scale


def generate_table(seed, has_truthful_names):
    rng, numpy_rng = random.Random(seed), np.random.default_rng(seed)
    rotations = Rotation.random(ROW_COUNT, rng=numpy_rng)
    if rng.random() < 0.3:  # Near the identity, many wrong columns also satisfy the constraints.
        rotations = Rotation.from_rotvec(numpy_rng.normal(0, 0.01, (ROW_COUNT, 3)))
    convention, names, values = generate_columns(rng, rotations)
    column_count = len(names)
    if not has_truthful_names:
        names = rng.sample(UNKNOWN_NAMES, column_count)
    other_names = rng.sample(OTHER_NAMES, rng.randrange(5))
    other_values = numpy_rng.normal(0, rng.choice([0.01, 50]), (ROW_COUNT, len(other_names)))
    names, values = names + other_names, np.hstack([values, other_values])
    order = rng.sample(range(len(names)), len(names))

    separator = rng.choice([",", ", ", ";", "\t", "|", " ", "   "])
    change_case = rng.choice([str, str.upper, str.title])
    names = [change_case(names[index]) for index in order]
    if separator.isspace() and separator != "\t":
        names = [f'"{name}"' for name in names]
    number_format = rng.choice([".9f", ".9e"])
    decimal_mark = "." if "," in separator else rng.choice(".,")
    lines = [
        separator.join(format(value, number_format).replace(".", decimal_mark) for value in row)
        for row in values[:, order]
    ]
    header = (
        rng.choice(TITLES).format(separator) + rng.choice(["", "", "# "]) + separator.join(names)
    )
    columns = [str(order.index(index) + 1) for index in range(column_count)]
    return RandomTable("\n".join([header, *lines]), rotations.as_matrix(), convention, columns)


def assert_expected_rotations(path, table, convention=None, columns=()):
    actual = read_rotations(path, convention, columns).matrices
    np.testing.assert_allclose(actual, table.matrices, atol=1e-6, err_msg=table.text)


@pytest.mark.parametrize("has_truthful_names", [True, False])
def test_random_tables_give_their_rotations_or_an_error(tmp_path, has_truthful_names):
    path = tmp_path / "table.csv"
    for seed in range(CASE_COUNT):
        table = generate_table(seed, has_truthful_names)
        path.write_text(table.text, encoding="utf-8")
        assert_expected_rotations(path, table, table.convention, table.columns)
        for options in (None, ()), (table.convention, ()), (None, table.columns):
            with contextlib.suppress(InputError):
                assert_expected_rotations(path, table, *options)


def test_options_that_contradict_a_random_header_give_errors_whose_hints_correct_them(tmp_path):
    path = tmp_path / "table.csv"
    for seed in range(CASE_COUNT):
        table = generate_table(seed, has_truthful_names=True)
        path.write_text(table.text, encoding="utf-8")
        kind, _, unit = table.convention.partition(":")
        contradictions = [{"convention": table.convention, "columns": table.columns[::-1]}]
        if unit:
            other_convention = f"{kind}:{'deg' if unit == 'rad' else 'rad'}"
            contradictions.append({"convention": other_convention, "columns": table.columns})
        for options in contradictions:
            with pytest.raises(RotationOptionError) as raised:
                read_rotations(path, **options)
            assert_expected_rotations(path, table, **options | raised.value.hints[0].options)
