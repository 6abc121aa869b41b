"""The Euler angles `(ω, φ, κ)` of Sfikas et al., in radians: `R = (Rx(ω) Ry(φ) Rz(κ))ᵀ`."""

import math

import roma
import torch
from torch import Tensor

GIMBAL_LOCK_THRESHOLD = 1e-7
"""A rotation is in gimbal lock if `|cos φ|` is below this value."""


def euler_to_matrix(angles: Tensor) -> Tensor:
    """Convert `angles` `(*, 3)` to rotation matrices `(*, 3, 3)`."""
    matrix: Tensor = roma.euler_to_rotmat("XYZ", angles)
    return matrix.mT


def matrix_to_euler(matrix: Tensor) -> Tensor:
    """Convert `matrix` `(*, 3, 3)` to canonical angles `(*, 3)` in float64.

    Canonical angles have `|φ| ≤ π/2`, and `κ = 0` in gimbal lock.
    """
    row_x, row_y, row_z = matrix.double().unbind(-2)
    cos_phi = torch.hypot(row_x[..., 0], row_y[..., 0])
    is_locked = cos_phi < GIMBAL_LOCK_THRESHOLD
    kappa = torch.where(is_locked, 0.0, torch.atan2(-row_y[..., 0], row_x[..., 0]))
    # Undoing κ leaves the row (0, cos ω, sin ω). Near gimbal lock κ is dominated by rounding
    # error, which ω compensates for when it is computed from this row.
    omega_row = kappa.sin()[..., None] * row_x + kappa.cos()[..., None] * row_y
    omega = torch.atan2(omega_row[..., 2], omega_row[..., 1])
    phi = torch.atan2(row_z[..., 0], cos_phi)
    return torch.stack([omega, phi, kappa], -1)


def get_equivalent_angles(angles: Tensor) -> Tensor:
    """Return the other Euler angles `(*, 3)` of the same rotation: `(ω + π, π − φ, κ + π)`."""
    omega, phi, kappa = angles.unbind(-1)
    return torch.stack([omega + math.pi, math.pi - phi, kappa + math.pi], -1)


def torus_to_haar(log_density: Tensor, equivalent_log_density: Tensor, angles: Tensor) -> Tensor:
    """Convert a log-density on the torus of Euler angles to one on SO(3).

    Both are relative to the uniform distribution of their space.

    Args:
        log_density: The log-density on the torus at `angles`, `(*)`.
        equivalent_log_density: The same at `get_equivalent_angles(angles)`.
        angles: Euler angles `(*, 3)`.
    """
    log_volume = (math.pi * angles[..., 1].cos().abs().clamp_min(GIMBAL_LOCK_THRESHOLD)).log()
    return torch.logaddexp(log_density, equivalent_log_density) - log_volume.to(log_density.dtype)
