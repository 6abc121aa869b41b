"""Summary statistics of a set of rotations."""

import numpy as np

from harness.formats.rotations.table import Array

GIMBAL_LOCK_ANGLES_DEG = (60, 75, 85, 89)


def compute_gimbal_lock_fractions(matrices: Array) -> dict[str, float]:
    """Return the fractions of `matrices` `(N, 3, 3)` that are near gimbal lock.

    For each `ANGLE` in `GIMBAL_LOCK_ANGLES_DEG`, the fraction whose middle Euler angle exceeds it
    in magnitude is returned under `lock_ANGLE` for `R = (Rx Ry Rz)ᵀ`, the convention of
    `geometry.euler`, and under `lock_opk_ANGLE` for `R = Rx Ry Rz`.
    """
    middle_angle_sines = {"lock": matrices[:, 2, 0], "lock_opk": matrices[:, 0, 2]}
    return {
        f"{prefix}_{angle}": float((np.abs(sines) > np.sin(np.radians(angle))).mean())
        for prefix, sines in middle_angle_sines.items()
        for angle in GIMBAL_LOCK_ANGLES_DEG
    }
