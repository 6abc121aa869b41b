"""Frame rate conversion."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from harness.skeleton.resampling import compute_frame_positions, interpolate_rotations


def make_uniform_rotation(seconds):
    return torch.tensor(Rotation.from_rotvec(np.outer(seconds, [9, 30, 0])).as_matrix())


@pytest.mark.parametrize(("source_fps", "expected_count"), [(120, 3), (24, 11), (30, 9)])
def test_interpolate_rotations_preserves_constant_angular_velocity(source_fps, expected_count):
    source = make_uniform_rotation(np.arange(9) / source_fps)
    actual = interpolate_rotations(source, compute_frame_positions(9, source_fps, 30))
    torch.testing.assert_close(actual, make_uniform_rotation(np.arange(expected_count) / 30))
