"""Rotation conventions: how a row of numbers maps to a rotation matrix.

Matrices act on column vectors. Rotations are never inverted, so they keep the direction of the
source, such as world-to-camera.
"""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from harness.formats.rotations.table import Array
from harness.utils.errors import InputError

RADIANS_PER_UNIT = {
    "deg": np.pi / 180,
    "rad": 1.0,
    "gon": np.pi / 200,
    "mrad": 1e-3,
    "cdeg": np.pi / 18_000,
    "mdeg": np.pi / 180_000,
    "arcmin": np.pi / 10_800,
    "arcsec": np.pi / 648_000,
    "turn": 2 * np.pi,
}
UNIT_NAMES = {"deg": "degrees", "rad": "radians"}

MAX_DRIFT = 0.05
"""The tolerance on the entries of `RᵀR − I`, and on `|q| − 1`. Real labels reach 0.01."""

MAX_MAGNITUDE = 2e6


@dataclass(frozen=True)
class Convention:
    """A parameterization of rotations.

    Attributes:
        kind: "wxyz", "xyzw", "quatvec" (x, y and z of a unit quaternion with w ≥ 0), "matrix",
            "rotvec", or three Euler axes in SciPy's notation.
        unit: For Euler angles and rotation vectors, a key of `RADIANS_PER_UNIT`, or "" if it is
            not determined yet.
    """

    kind: str
    unit: str = ""

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse `KIND` or `KIND:UNIT`. "opk" is an alias of "XYZ", and "rotvec" of "rotvec:rad"."""
        kind, _, unit = (part.strip() for part in text.partition(":"))
        unit = re.sub(r"(ree|ian)?s?$", "", unit.lower())
        if kind.lower() == "opk":
            kind = "XYZ"
        elif len(kind) > 3:  # Only Euler axes are case-sensitive.
            kind = kind.lower()
        is_euler = re.fullmatch(r"[xyz]{3}|[XYZ]{3}", kind) and kind[0] != kind[1] != kind[2]
        is_known_kind = is_euler or kind in ("wxyz", "xyzw", "quatvec", "matrix", "rotvec")
        if not is_known_kind or unit not in ("", *RADIANS_PER_UNIT):
            raise InputError(
                f"unknown convention {text!r}; expected wxyz, xyzw or quatvec for quaternions; "
                "matrix; rotvec; Euler axes and a unit, as in ZYX:deg, with uppercase axes for "
                "intrinsic rotations; or a format: tum, euroc, kitti or colmap"
            )
        if kind == "rotvec":
            return cls(kind, unit or "rad")
        return cls(kind, unit if is_euler else "")

    def to_string(self) -> str:
        """Return the inverse of `from_string`."""
        return f"{self.kind}:{self.unit}" if self.unit else self.kind

    @property
    def column_count(self) -> int:
        return {"wxyz": 4, "xyzw": 4, "matrix": 9}.get(self.kind, 3)

    @property
    def is_quaternion(self) -> bool:
        return self.kind in ("wxyz", "xyzw")

    @property
    def has_angles(self) -> bool:
        return self.column_count == 3 and self.kind != "quatvec"

    def __str__(self) -> str:
        if self.kind == "matrix":
            return "matrices by rows"
        if self.kind == "quatvec":
            return "x, y, z of quaternions with w ≥ 0"
        if self.is_quaternion:
            return f"quaternions ({', '.join(self.kind)})"
        unit = UNIT_NAMES.get(self.unit, self.unit)
        if self.kind == "rotvec":
            return f"rotation vectors in {unit}"
        factors = [
            f"R{axis}({angle})" for axis, angle in zip(self.kind.lower(), "abc", strict=True)
        ]
        product = " ".join(factors if self.kind.isupper() else reversed(factors))
        return f"angles a, b, c in {unit}, for {product}"

    def validate_rows(self, values: Array) -> tuple[Array, dict[str, Array]]:
        """Check that each row of `values` `(N, column_count)` is a rotation.

        Returns:
            The drift of each row from its constraint, which is `max |RᵀR − I|` for a matrix and
            `||q| − 1|` for a quaternion, and a mask of the invalid rows for each reason.
        """
        is_in_range = (np.abs(values) <= MAX_MAGNITUDE).all(1)
        masks = {f"a value is not finite or exceeds {MAX_MAGNITUDE:,.0f}": ~is_in_range}
        if not is_in_range.all():
            values = np.where(is_in_range[:, None], values, 0)
        if self.has_angles:
            return np.zeros(len(values)), masks
        if self.kind == "matrix":
            matrices = values.reshape(-1, 3, 3)
            drift = np.abs(matrices.mT @ matrices - np.eye(3)).max((1, 2))
            determinants = (np.cross(matrices[:, 0], matrices[:, 1]) * matrices[:, 2]).sum(1)
            masks["the matrix is a reflection (negative determinant)"] = determinants < 0
            reason = f"the matrix is scaled or sheared (orthogonality error above {MAX_DRIFT})"
        else:
            drift = np.linalg.norm(values, axis=1) - 1
            if self.is_quaternion:
                masks["the quaternion is zero"] = ~values.any(1)
            drift = np.abs(drift) if self.is_quaternion else drift.clip(0)
            reason = f"the quaternion's norm differs from 1 by more than {MAX_DRIFT}"
        return drift, masks | {reason: drift > MAX_DRIFT}

    def compute_valid_mask(self, values: Array) -> Array:
        """Return which rows of `values` `(N, column_count)` are rotations."""
        return ~np.any(list(self.validate_rows(values)[1].values()), axis=0)

    def to_matrices(self, values: Array, max_drift: float) -> Array:
        """Return the rotations `(N, 3, 3)` nearest to `values`, whose rows must be valid."""
        if self.kind == "matrix":
            return _orthogonalize_matrices(values.reshape(-1, 3, 3), max_drift)
        if self.kind == "quatvec":
            values = np.column_stack([values, np.sqrt((1 - (values**2).sum(1)).clip(0))])
        if not self.has_angles:
            return Rotation.from_quat(values, scalar_first=self.kind == "wxyz").as_matrix()
        radians = values * RADIANS_PER_UNIT[self.unit]
        if self.kind == "rotvec":
            return Rotation.from_rotvec(radians).as_matrix()
        return Rotation.from_euler(self.kind, radians).as_matrix()


def is_transposed_pose(poses: Array) -> bool:
    """Return whether `poses` `(N, 16)` have their translation in the last row, not column."""
    poses = poses[np.isfinite(poses).all(1) & poses.any(1)].reshape(-1, 4, 4)
    is_last_column_unit = np.allclose(poses[:, :, 3], [0, 0, 0, 1], atol=1e-5)
    return is_last_column_unit and not np.allclose(poses[:, 3, :3], 0, atol=1e-5)


def _orthogonalize_matrices(matrices: Array, max_drift: float) -> Array:
    """Return the orthogonal polar factors of `matrices` `(N, 3, 3)` by Newton-Schulz iteration.

    SciPy's `Rotation.from_matrix` is at least 4 times slower. It also changes the last bits of the
    result, even for exact rotations, and `fit` names an array's file by a digest of those bits.
    """
    error_bound = max_drift
    while error_bound > 1e-14:
        matrices = matrices @ (1.5 * np.eye(3) - matrices.mT @ matrices / 2)
        error_bound = 3 * error_bound**2  # Convergence is quadratic.
    return matrices
