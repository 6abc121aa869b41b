"""The symmetry groups: their orders, closure and orientations."""

import pytest
import roma
import torch
from scipy.spatial.transform import Rotation

from harness.geometry.symmetry import (
    GOLDEN_RATIO,
    make_conical_group,
    make_cylindrical_group,
    make_icosahedral_group,
    make_octahedral_group,
    make_tetrahedral_group,
)


def is_subset(subset, superset):
    return torch.cdist(subset.flatten(1), superset.flatten(1)).amin(1).max() < 1e-6


def make_scipy_group(name):
    return torch.from_numpy(Rotation.create_group(name).as_matrix())


@pytest.mark.parametrize(
    ("make_group", "order"),
    [
        (make_tetrahedral_group, 12),
        (make_octahedral_group, 24),
        (make_icosahedral_group, 60),
        (make_conical_group, 360),
        (make_cylindrical_group, 720),
    ],
)
def test_group_is_closed_and_has_expected_order(make_group, order):
    group = make_group()
    assert len(group) == order
    assert torch.equal(group[0], torch.eye(3, dtype=torch.float64))
    assert torch.pdist(group.flatten(1)).min() > 0.02
    assert is_subset((group[:: order // 12, None] @ group).flatten(0, 1), group)


def test_group_orientations_match_official_symsol():
    assert is_subset(make_scipy_group("O"), make_octahedral_group())

    z45 = roma.euler_to_rotmat("Z", torch.tensor([45.0], dtype=torch.float64), degrees=True)
    assert is_subset(z45 @ make_scipy_group("T") @ z45.T, make_tetrahedral_group())

    rectangle = [[x, y, 0] for x in (1, -1) for y in (GOLDEN_RATIO, -GOLDEN_RATIO)]
    cyclic_shifts = [corner[i:] + corner[:i] for corner in rectangle for i in range(3)]
    vertices = torch.tensor(cyclic_shifts, dtype=torch.float64)
    assert is_subset(make_icosahedral_group() @ vertices[0], vertices)
