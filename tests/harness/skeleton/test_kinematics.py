"""The pose angle convention, against SciPy."""

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from harness import Pose
from harness.skeleton.joints import MIRROR_INDICES
from harness.skeleton.kinematics import compute_heading


def sample_pose(*batch_shape):
    return Pose(math.pi * (2 * torch.rand(*batch_shape, 17, 3, dtype=torch.float64) - 1))


def test_pose_matrices_are_intrinsic_xyz_with_yxz_root():
    pose = sample_pose()
    expected = Rotation.from_euler("XYZ", pose.angles).as_matrix()
    expected[0] = Rotation.from_euler("YXZ", pose.angles[0, [1, 0, 2]]).as_matrix()
    np.testing.assert_allclose(pose.matrices, expected, atol=1e-12)


def test_from_matrices_returns_canonical_angles_that_round_trip():
    pose = sample_pose(50)
    # The first pose has its root and its first joint in gimbal lock.
    pose.angles[0, 0, 0] = math.pi / 2
    pose.angles[0, 1, 1] = math.pi / 2
    canonical = Pose.from_matrices(pose.matrices)
    torch.testing.assert_close(canonical.matrices, pose.matrices)
    torch.testing.assert_close(canonical.to_equivalent_angles().matrices, pose.matrices)

    middle_angles = torch.cat([canonical.angles[:, :1, 0], canonical.angles[:, 1:, 1]], 1)
    headings = canonical.angles[:, 0, 1]
    assert middle_angles.abs().max() <= math.pi / 2
    assert headings.abs().max() > 3
    torch.testing.assert_close(compute_heading(canonical.matrices)[1:], headings[1:])
    assert canonical.distance(pose.angles)[1:].max() < 1e-9


def test_mirrored_pose_has_reflected_positions():
    pose = sample_pose(3)
    expected = pose.positions[:, MIRROR_INDICES] * torch.tensor([-1, 1, 1])
    torch.testing.assert_close(pose.mirrored().positions, expected)


def test_compute_loss_is_mean_wrapped_angle_error():
    target = torch.zeros(2, 17, 3)
    loss = Pose(target + math.tau - 0.25).compute_loss(target)
    torch.testing.assert_close(loss, torch.tensor(0.25))
