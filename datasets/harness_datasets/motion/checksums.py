"""Checksums of BVH motion that tolerate rounding, so that two conversions of a capture match.

A checksum consists of random projections of all joints' rotations and positions in all frames. If
two motions differ by a vector of norm `d`, each projection differs by a normal variable with the
standard deviation `d`.
"""

import numpy as np

from harness.formats.bvh import BvhMotion
from harness.utils.hashing import compute_digest

PROJECTION_COUNT = 4

TOLERANCE = 2e-3
"""Rounding to four decimals gives `d` < 3e-4 in the longest clips. Rotating one joint by 1° in one
frame gives `d` > 2e-2, which all projections miss with a probability of 2e-5."""

POSITION_SCALE = 0.1
"""Converts CMU's length unit, so that positions and rotations have similar rounding errors."""


def compute_motion_checksum(motion: BvhMotion) -> list[float]:
    """Return the projections, whose directions depend on the joints, frame rate and frame count."""
    rotations, positions = motion.compute_world_transforms()
    relative_positions = POSITION_SCALE * (positions - positions[:, :1])
    values = np.concatenate([rotations.ravel(), relative_positions.ravel()])
    hierarchy = [(joint.name, joint.parent) for joint in motion.joints]
    seed = int(compute_digest(hierarchy, motion.fps, len(motion.values))[:8], 16)
    # Unlike that of `Generator`, the stream of `RandomState` is the same in every NumPy version.
    directions = np.random.RandomState(seed).standard_normal((PROJECTION_COUNT, len(values)))
    return [round(float(projection), 4) for projection in directions @ values]


def matches_motion_checksum(motion: BvhMotion, expected: list[float]) -> bool:
    return np.allclose(compute_motion_checksum(motion), expected, rtol=0, atol=TOLERANCE)
