"""The proposal distributions of the mass audit. Their densities are known exactly.

Each is a batch of mixtures of angular central Gaussians on unit quaternions. The default proposal
has isotropic components. The adapted proposal has components shaped like the neighborhoods of the
prediction's samples, so it resolves ridges and peaks that are too narrow for the default.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import roma
import torch
from torch import Tensor

from harness.core.distribution import RotationDistribution
from harness.geometry.angular_gaussian import CHUNK_SIZE, sample_angular_gaussian_mixture

PROPOSAL_WIDTHS = (1.0, 0.25, 0.08, 0.025, 0.008, 0.0025, 0.0008)

CENTER_COUNT = 128
"""The default proposal has this many labels, repeated if necessary, and samples as centers."""

NEAREST_CENTER_COUNT = 4
"""The number of centers in the lower bound on the default proposal's density."""

ADAPTED_CENTER_COUNT = 2048
MIN_ADAPTED_CENTERS_PER_EXAMPLE = 512
NEIGHBOR_COUNTS = (5, 12)
"""Each center has one component for each count, with the covariance of that many neighbors."""

MIN_WIDTH = 2.5e-7
"""About the resolution of a float32 rotation. It bounds the covariances' condition numbers."""

MAX_LABEL_WIDTH = 1e-2


class Proposal(Protocol):
    """`B` distributions on unit quaternions, with densities relative to the uniform one."""

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Return quaternions `(count, B, 4)` and their densities `(count, B)`."""

    def compute_held_out_density(self, quaternions: Tensor) -> Tensor:
        """Return a lower bound `(N, B)` on the density, without components centered on them.

        Args:
            quaternions: Held-out labels or new samples of the prediction, `(N, B, 4)`.
        """


def convert_to_quaternions(rotations: Tensor, prediction: RotationDistribution) -> Tensor:
    """Return `rotations` `(*, B, 3, 3)` as quaternions `(N, B, 4)` in float64."""
    rotations = rotations.reshape(-1, prediction.batch_shape.numel(), 3, 3)
    quaternions: Tensor = roma.rotmat_to_unitquat(rotations.double())
    return quaternions


class AngularGaussianMixture:
    """`B` mixtures of equally weighted components with `covariances` `(C, B, 4, 4)`."""

    def __init__(self, covariances: Tensor) -> None:
        variances, axes = torch.linalg.eigh(covariances)
        self.factors: Tensor = axes * variances.sqrt()[..., None, :]
        # A component's density is det(Σ)^(-1/2) (qᵀ Σ⁻¹ q)^-2. The first factor is folded into Σ⁻¹.
        scales = variances.prod(-1, keepdim=True) ** 0.25 / variances
        self.precisions: Tensor = ((axes * scales[..., None, :]) @ axes.mT).flatten(2)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        component_count, batch_size = self.factors.shape[:2]
        device = self.factors.device
        indices = torch.randint(component_count, (count, batch_size), device=device)
        factors = self.factors[indices, torch.arange(batch_size, device=device)]
        noise = torch.randn_like(factors[..., :1])
        quaternions = roma.quat_normalize((factors @ noise)[..., 0])
        return quaternions, self.compute_held_out_density(quaternions)

    def compute_held_out_density(self, quaternions: Tensor) -> Tensor:
        """Return the exact density `(N, B)`. The caller holds `quaternions` out of the centers."""
        products = (quaternions[..., None] * quaternions[..., None, :]).flatten(2).transpose(0, 1)
        precisions = self.precisions.permute(1, 2, 0)
        chunks = products.split(max(CHUNK_SIZE // self.precisions.shape[:2].numel(), 1), dim=1)
        return torch.cat([(chunk @ precisions).pow_(-2).mean(-1) for chunk in chunks], 1).T


@dataclass(frozen=True)
class DefaultProposal:
    """Components of each of `PROPOSAL_WIDTHS` around two sets of centers, each `(C, B, 4)`."""

    label_centers: Tensor
    sample_centers: Tensor

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        centers = torch.cat([self.label_centers, self.sample_centers])
        return sample_angular_gaussian_mixture(centers, PROPOSAL_WIDTHS, count)

    def compute_held_out_density(self, quaternions: Tensor) -> Tensor:
        """Return the density `(N, B)` due to the nearest samples and the uniform components."""
        cosines = torch.einsum("nbi,cbi->nbc", quaternions, self.sample_centers)
        sin_squared = (1 - cosines**2).topk(NEAREST_CENTER_COUNT, largest=False).values[..., None]
        widths = quaternions.new_tensor(PROPOSAL_WIDTHS[1:])
        densities = widths / (widths**2 + (1 - widths**2) * sin_squared) ** 2
        center_count = len(self.label_centers) + len(self.sample_centers)
        return (1 + densities.sum((-2, -1)) / center_count) / len(PROPOSAL_WIDTHS)


def create_default_proposal(prediction: RotationDistribution, labels: Tensor) -> DefaultProposal:
    """Center a proposal on random `labels` `(K, B, 3, 3)` and on samples of `prediction`."""
    labels = labels.reshape(-1, prediction.batch_shape.numel(), 3, 3)
    label_indices = torch.randperm(len(labels))[torch.arange(CENTER_COUNT) % len(labels)]
    return DefaultProposal(
        convert_to_quaternions(labels[label_indices], prediction),
        convert_to_quaternions(prediction.sample((CENTER_COUNT,)), prediction),
    )


def create_adapted_proposal(prediction: RotationDistribution, labels: Tensor) -> Proposal:
    """Fit a proposal to samples of `prediction`, and to `labels` `(K, B, 3, 3)`, if `K` > 0."""
    batch_size = prediction.batch_shape.numel()
    center_count = max(ADAPTED_CENTER_COUNT // batch_size, MIN_ADAPTED_CENTERS_PER_EXAMPLE)
    samples = convert_to_quaternions(prediction.sample((center_count,)), prediction)
    identity = torch.eye(4, dtype=samples.dtype, device=samples.device)
    covariances = [_compute_neighbor_covariances(samples) + MIN_WIDTH**2 * identity]

    # Isotropic components, including uniform ones, bound the weights in the density's tails.
    centers = samples[: center_count // 2, ..., None]
    widths = samples.new_tensor(PROPOSAL_WIDTHS)
    variances = widths[torch.arange(len(centers)) % len(widths), None, None, None] ** 2
    covariances.append((1 - variances) * centers * centers.mT + variances * identity)

    if len(labels):
        # The sampler may be approximate. Labels show a ridge's direction, but not its width.
        count = center_count // 4
        label_centers = convert_to_quaternions(labels, prediction)
        shapes = _compute_neighbor_covariances(label_centers[torch.randperm(len(labels))[:count]])
        shapes = shapes[torch.randint(len(shapes), (2 * count,))]
        log_widths = torch.empty_like(shapes[..., :1, :1])
        log_widths.uniform_(math.log(MIN_WIDTH), math.log(MAX_LABEL_WIDTH))
        covariances.append(shapes + (2 * log_widths).exp() * identity)
    return AngularGaussianMixture(torch.cat(covariances))


def _compute_neighbor_covariances(quaternions: Tensor) -> Tensor:
    """Return the second moments `(C, B, 4, 4)` of the neighborhoods of `quaternions` `(N, B, 4)`.

    `C` is `N` times the length of `NEIGHBOR_COUNTS`.
    """
    points = quaternions.transpose(0, 1)
    max_count = min(max(NEIGHBOR_COUNTS), len(quaternions))
    indices = (points @ points.mT).abs_().topk(max_count).indices
    neighbors = points[:, None].take_along_dim(indices[..., None], 2).transpose(0, 1)
    neighborhoods = [neighbors[:, :, :count] for count in NEIGHBOR_COUNTS]
    return torch.cat([group.mT @ group / group.shape[2] for group in neighborhoods])
