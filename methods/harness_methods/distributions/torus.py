"""Converts a density on the 3-torus of Euler angles to a density on SO(3)."""

from collections.abc import Sequence

import torch
from torch import Tensor

import harness
from harness.core.distribution import chunked
from harness.geometry.euler import (
    euler_to_matrix,
    get_equivalent_angles,
    matrix_to_euler,
    torus_to_haar,
)


class TorusDistribution(harness.RotationDistribution):
    """A distribution defined by a density `t` of Euler angles, where `t = 1` is uniform.

    A subclass implements `log_density` and `sample_states`.
    """

    def log_density(self, angles: Tensor, /) -> Tensor:
        """Return `ln t`, `(S, B)`, at `angles` `(S, B, 3)`."""
        raise NotImplementedError

    def sample_states(self, sample_count: int) -> Tensor:
        """Sample Euler angles `(sample_count, B, 3)` from `t`."""
        raise NotImplementedError

    @chunked
    def log_prob(self, value: Tensor) -> Tensor:
        rotations, shape = self.flatten(value)
        angles = matrix_to_euler(rotations)
        sample_count = len(angles)
        log_densities = self.log_density(torch.cat([angles, get_equivalent_angles(angles)]))
        canonical = log_densities[:sample_count]
        equivalent = log_densities[sample_count:]
        return torus_to_haar(canonical, equivalent, angles).view(shape)

    @chunked
    def compute_torus_log_prob(self, value: Tensor) -> Tensor:
        """Return `ln t` at the canonical Euler angles. It is not comparable with `log_prob`."""
        rotations, shape = self.flatten(value)
        return self.log_density(matrix_to_euler(rotations)).view(shape)

    def rank(self, value: Tensor) -> Tensor:
        """Rank by `t`. The density on SO(3) is unbounded at gimbal lock, so its mode is there."""
        return self.compute_torus_log_prob(value)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        angles = self.sample_states(torch.Size(sample_shape).numel())
        return euler_to_matrix(angles).reshape(self._extended_shape(tuple(sample_shape)))
