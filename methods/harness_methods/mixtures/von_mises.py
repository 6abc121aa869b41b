"""Von Mises mixtures of the Euler angles (Prokudin et al. 2018)."""

import math
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.distributions import Categorical, VonMises
from torch.special import i0e

import harness
from harness.geometry.euler import matrix_to_euler
from harness_methods.distributions.torus import TorusDistribution
from harness_methods.layers.mlp import create_mlp_head

MIN_LOG_CONCENTRATION = -9
MAX_LOG_CONCENTRATION = 18.0

CHUNK_SIZE = 8192
"""The number of rotations that are evaluated at a time, over all images."""


class VonMisesDistribution(TorusDistribution):
    """A product of three marginals, each a mixture of `M` von Mises densities and a uniform one.

    Args:
        parameters: `(B, 3, M, 4)`. Each component has a logit, `ln κ`, and a vector `(x, y)` that
            points to its mean angle.
        uniform_weight: The weight of the uniform density in each marginal.
    """

    def __init__(self, inputs: Tensor | None, parameters: Tensor, uniform_weight: float) -> None:
        super().__init__(inputs, like=parameters)
        logits, log_kappa, x, y = parameters.unbind(-1)
        self.log_weights = logits.log_softmax(-1)
        self.centers = torch.atan2(y, x)
        self.kappa = log_kappa.clamp(MIN_LOG_CONCENTRATION, MAX_LOG_CONCENTRATION).exp()
        self.uniform_weight = uniform_weight

    def log_density(self, angles: Tensor) -> Tensor:
        log_peaks = self.log_weights - i0e(self.kappa).log() + math.log1p(-self.uniform_weight)
        log_densities = []
        for chunk in angles.to(self.dtype).split(max(CHUNK_SIZE // len(log_peaks), 1)):
            energies = 2 * self.kappa * ((chunk[..., None] - self.centers) / 2).sin() ** 2
            log_mixture = (log_peaks - energies).logsumexp(-1)
            log_uniform = torch.full_like(log_mixture, self.uniform_weight).log()
            log_densities.append(log_mixture.logaddexp(log_uniform).sum(-1))
        return torch.cat(log_densities)

    def sample_states(self, sample_count: int) -> Tensor:
        indices = Categorical(logits=self.log_weights).sample((sample_count,))[..., None]
        centers = self.centers[None].take_along_dim(indices, -1)
        kappa = self.kappa[None].take_along_dim(indices, -1)
        angles = VonMises(centers, kappa).sample()[..., 0]
        uniform_angles = 2 * math.pi * torch.rand_like(angles)
        return torch.where(torch.rand_like(angles) < self.uniform_weight, uniform_angles, angles)


class VonMisesMixture(harness.Method):
    """An independent von Mises mixture for each Euler angle (Prokudin et al. 2018).

    Args:
        components: The number of mixture components for each angle.
        width: The width of the two hidden layers after the image features.
        uniform: The weight of the uniform distribution in each angle's mixture.

    Attributes:
        start: The raw parameters of the components. The head predicts an offset to them.
    """

    small = {"components": 3, "width": 16}
    replayable = True

    def __init__(
        self,
        features: int = 0,
        components: PositiveInt = 10,
        width: PositiveInt = 512,
        uniform: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    ) -> None:
        super().__init__()
        self.uniform_weight = uniform
        self.start = nn.Parameter(0.1 * torch.randn(3, components, 4))
        self.head = create_mlp_head(features, width, self.start.numel()) if features else None

    def prepare(self, targets: Tensor) -> None:
        """Without images, fit each component's center and width to a quantile bin of its angle."""
        if self.head is not None:
            return
        sorted_angles = matrix_to_euler(targets).sort(0).values
        component_count = self.start.shape[1]
        indices = torch.linspace(0, len(sorted_angles) - 1, 2 * component_count + 1).long()
        bin_widths = sorted_angles[indices[::2]].T.diff()
        centers = sorted_angles[indices[1::2]].T
        widths = bin_widths + bin_widths.median(-1, keepdim=True).values
        log_kappa = -2 * (widths / 2).clamp_min(1e-3).log()
        self.start.data[..., 1:] = torch.stack([log_kappa, centers.cos(), centers.sin()], -1)

    def forward(self, inputs: Tensor | None) -> VonMisesDistribution:
        parameters = self.start[None]
        if self.head is not None:
            parameters = parameters + self.head(inputs).unflatten(-1, self.start.shape)
        return VonMisesDistribution(inputs, parameters, self.uniform_weight)

    def loss(self, inputs: Tensor | None, target: Tensor) -> Tensor:
        """Return the sum of the three angles' negative log-likelihoods."""
        return -self.forward(inputs).compute_torus_log_prob(target).mean()
