"""Initial components for the anchor mixture: spread evenly over SO(3), or fitted by EM."""

import math

import roma
import torch
from torch import Tensor

from harness import bingham
from harness_methods.mixtures.kmeans_init import (
    MAX_SAMPLE_COUNT,
    compute_squared_sine_distance,
    init_kmeans_plus_plus,
)

NEIGHBOR_FRACTION = 0.02
"""The fraction of the points, nearest to its center, that sets a component's initial shape."""

MIN_SAMPLES_PER_COMPONENT = 4
"""Limits the number of distinct components. Any further components are duplicates."""

MIN_CONCENTRATION = 0.1
"""The concentration of a nearly uniform component."""

MIN_VARIANCE = 4e-11
"""The inverse of the maximum concentration. The width is then 40 times float32's rounding error."""


def sample_super_fibonacci(count: int) -> Tensor:
    """Return evenly spread quaternions `(count, 4)`: the super-Fibonacci spiral of Alexa (2022)."""
    position = torch.arange(count, dtype=torch.float64)[:, None] + 0.5
    angles = 2 * math.pi * position / position.new_tensor([math.sqrt(2), 1.533751168755204])
    radii = torch.cat([position / count, 1 - position / count], 1).sqrt()
    return torch.view_as_real(torch.polar(radii, angles)).flatten(1)


def fit_mixture_em(
    rotations: Tensor, component_count: int, iteration_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a Bingham mixture to `rotations` `(N, 3, 3)` by stochastic EM from k-means++ centers.

    Gradient descent alone converges slowly on components with an aspect ratio of 1000. Components
    with few samples are shrunk toward a shared isotropic covariance. The last component is a
    nearly uniform background with weight 2 / N, which covers regions without training data.

    Returns:
        The arguments of `bingham.Mixture` for M = `component_count`: `logits` `(M,)`, `frames`
        `(M, 4, 4)` and `concentrations` `(M, 3)`.
    """
    rotation_count = len(rotations)
    distinct_count = min(component_count - 1, max(rotation_count // MIN_SAMPLES_PER_COMPONENT, 1))
    samples_per_component = max(rotation_count / distinct_count, MIN_SAMPLES_PER_COMPONENT)
    full_batch = _to_quaternions(rotations) if rotation_count <= MAX_SAMPLE_COUNT else None

    def sample_batch() -> Tensor:
        if full_batch is not None:
            return full_batch
        return _to_quaternions(rotations[torch.randint(rotation_count, (MAX_SAMPLE_COUNT,))])

    # Each component starts from the points near its center, and every point joins at least one.
    points = sample_batch()
    centers = init_kmeans_plus_plus(rotations, distinct_count).centers
    distances = compute_squared_sine_distance(points, centers.T)
    thresholds = distances.quantile(NEIGHBOR_FRACTION, 0).maximum(distances.amin(1, keepdim=True))
    scatter = _compute_scatter_matrices((distances <= thresholds).double(), points)

    for iteration in range(iteration_count):
        logits, frames, concentrations = _estimate_components(scatter, samples_per_component)
        log_peaks = logits - bingham.log_mass(concentrations)
        points = sample_batch()
        energies = bingham.compute_energies(points[None], frames[None], concentrations[None])[0]
        responsibilities = (log_peaks - energies).softmax(1)
        step_size = min(0.7, 2 * (1 - iteration / iteration_count) ** 2)
        scatter = scatter.lerp(_compute_scatter_matrices(responsibilities, points), step_size)
    logits, frames, concentrations = _estimate_components(scatter, samples_per_component)

    # Duplicates divide their component's weight, and the last one becomes the background.
    source_indices = torch.arange(component_count) % distinct_count
    logits = logits.log_softmax(0) - source_indices[:-1].bincount().log()
    logits = logits[source_indices]
    concentrations = concentrations[source_indices]
    logits[-1] = math.log(2 / rotation_count)
    concentrations[-1] = MIN_CONCENTRATION
    return logits, frames[source_indices], concentrations


def _to_quaternions(rotations: Tensor) -> Tensor:
    quaternions: Tensor = roma.rotmat_to_unitquat(rotations).double()
    return quaternions


def _compute_scatter_matrices(weights: Tensor, points: Tensor) -> Tensor:
    """Return `Σₙ wₙₘ qₙ qₙᵀ`, `(M, 4, 4)`, for `weights` `(N, M)` and quaternions `(N, 4)`."""
    return (weights.T @ (points[:, :, None] * points[:, None]).flatten(1)).view(-1, 4, 4)


def _estimate_components(
    scatter: Tensor, samples_per_component: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the M step: return logits, frames and concentrations for `scatter` `(M, 4, 4)`."""
    shrinkage = 1 / (1 + (samples_per_component / (2 * MIN_SAMPLES_PER_COMPONENT)) ** 3)
    variance_inflation = (samples_per_component + 1) / (samples_per_component - 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(scatter + MIN_VARIANCE * torch.eye(4))
    counts = eigenvalues.sum(1, keepdim=True)
    variances = eigenvalues[:, :3] / counts
    variances = variances.lerp(2 * variances.median(), shrinkage)
    # A concentration is half the precision along its axis, relative to that along the mode.
    half_precisions = 1 / (2 * variance_inflation * variances + MIN_VARIANCE)
    concentrations = half_precisions - counts / (2 * eigenvalues[:, 3:])
    logits = (counts[:, 0] + shrinkage * samples_per_component).log()
    return logits, eigenvectors.mT, concentrations.clamp_min(MIN_CONCENTRATION)
