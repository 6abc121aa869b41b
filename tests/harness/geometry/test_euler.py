"""Euler angle conversions, against the paper's equation and near gimbal lock."""

from math import cos, pi, sin

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from harness.geometry.euler import euler_to_matrix, get_equivalent_angles, matrix_to_euler

ANGLES = st.floats(-pi, pi)


def compute_reference_matrix(omega, phi, kappa):
    """Return the matrix of equation 2 in Sfikas et al."""
    x = [[1, 0, 0], [0, cos(omega), sin(omega)], [0, -sin(omega), cos(omega)]]
    y = [[cos(phi), 0, -sin(phi)], [0, 1, 0], [sin(phi), 0, cos(phi)]]
    z = [[cos(kappa), sin(kappa), 0], [-sin(kappa), cos(kappa), 0], [0, 0, 1]]
    x, y, z = torch.tensor([x, y, z], dtype=torch.float64)
    return z @ y @ x


@given(ANGLES, ANGLES, ANGLES)
@example(0.3, pi / 2, 1.1)
@example(0.3, -pi / 2, 1.1)
@example(pi, 0, -pi)
def test_euler_conversion_matches_paper_and_round_trips(omega, phi, kappa):
    matrix = compute_reference_matrix(omega, phi, kappa)
    angles = torch.tensor([omega, phi, kappa], dtype=torch.float64)
    canonical = matrix_to_euler(matrix)
    assert abs(canonical[1]) <= pi / 2
    for candidate in angles, get_equivalent_angles(angles), canonical:
        torch.testing.assert_close(euler_to_matrix(candidate), matrix, atol=3e-7, rtol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_matrix_to_euler_in_gimbal_lock_sets_kappa_to_zero(sign):
    angles = matrix_to_euler(compute_reference_matrix(0.3, sign * pi / 2, 1.1))
    assert angles.tolist() == pytest.approx([0.3 + sign * 1.1, sign * pi / 2, 0])


@pytest.mark.parametrize("lock_distance", [0, 1e-8, 1e-7, 1e-6, 1e-4])
def test_float32_matrices_near_gimbal_lock_round_trip(lock_distance):
    angles = torch.randn(200, 3)
    angles[:, 1] = pi / 2 - lock_distance
    matrix = euler_to_matrix(angles)
    assert (euler_to_matrix(matrix_to_euler(matrix)) - matrix).abs().max() < 2e-6
