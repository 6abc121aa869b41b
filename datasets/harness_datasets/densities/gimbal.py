"""Rotations in and near gimbal lock (Sfikas et al. 2025)."""

import math
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from harness.config.validation import Count
from harness.geometry import euler
from harness_datasets.densities.base import AnalyticDensityDataset, FisherMixtureDataset

ABOUT = "Generated as described by Sfikas et al., with their σ² read as a standard deviation."

LOCK_ANGLES = torch.tensor([[0, math.pi / 2, 0], [0, -math.pi / 2, 0]], dtype=torch.float64)
"""The Euler angles (ω, φ, κ) of the two modes, both in gimbal lock."""


class GimbalDataset(AnalyticDensityDataset):
    """An equal mixture of two wrapped normal distributions of Euler angles, at `LOCK_ANGLES`.

    Attributes:
        sigma: The standard deviation of ω and κ in radians. That of φ is a tenth of it.
    """

    about = ABOUT
    sigma: float

    @property
    def _standard_deviations(self) -> Tensor:
        return self.sigma * LOCK_ANGLES.new_tensor([1, 0.1, 1])

    def sample_rotations(self, count: int) -> Tensor:
        means = LOCK_ANGLES[torch.randint(2, (count,))]
        return euler.euler_to_matrix(means + self._standard_deviations * torch.randn_like(means))

    def log_density(self, rotations: Tensor) -> Tensor:
        angles = euler.matrix_to_euler(rotations)
        return euler.torus_to_haar(
            self._compute_torus_log_density(angles),
            self._compute_torus_log_density(euler.get_equivalent_angles(angles)),
            angles,
        )

    def _compute_torus_log_density(self, angles: Tensor) -> Tensor:
        """Return the log-density `(*)` of `angles` `(*, 3)`, relative to uniform on the torus."""
        period_offsets = 2 * math.pi * torch.arange(-2, 3, dtype=torch.float64)[:, None, None]
        normal = torch.distributions.Normal(LOCK_ANGLES + period_offsets, self._standard_deviations)
        wrapped: Tensor = normal.log_prob(angles[..., None, None, :]).logsumexp(-3)
        return (wrapped + math.log(2 * math.pi)).sum(-1).logsumexp(-1) - math.log(2)

    def modes(self) -> Tensor:
        return euler.euler_to_matrix(LOCK_ANGLES)


class GimbalWide(GimbalDataset):
    """ω and κ have standard deviation 1, and φ has 0.1 about +90° or −90°."""

    seed_key = "Wide"
    sigma = 1.0


class GimbalNarrow(GimbalDataset):
    """ω and κ have standard deviation 0.1, and φ has 0.01 about +90° or −90°."""

    seed_key = "Narrow"
    sigma = 0.1


class Cluster(FisherMixtureDataset):
    """One isotropic cluster, 1.4° wide about each axis.

    Its oracle log-likelihood does not depend on its location.

    Args:
        phi: The pitch of its center in degrees. At 90 it is in gimbal lock.
    """

    about = ABOUT
    seed_key = "Cluster"

    def __init__(
        self,
        path: Path | None = None,
        phi: Annotated[float, Field(ge=-90, le=90)] = 0,
        train: Count = 60_000,
        validation: Count = 2_000,
        test: Count = 12_000,
    ) -> None:
        super().__init__(path, train, validation, test)
        self.phi = phi

    def get_components(self) -> tuple[Tensor, Tensor]:
        center = euler.euler_to_matrix(LOCK_ANGLES.new_tensor([[0, math.radians(self.phi), 0]]))
        return center, torch.full((3,), 800.0)
