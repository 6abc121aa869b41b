"""Three Bingham mixtures, which differ in the parameterization of their frames and in the loss.

A matrix Fisher distribution of a rotation is a Bingham distribution of its quaternion, so the
matrix Fisher mixture is one of them.
"""

from typing import Annotated

import roma
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

import harness
from harness import bingham
from harness_methods.layers.mlp import create_mlp_head
from harness_methods.mixtures.kmeans_init import (
    compute_squared_sine_distance,
    init_kmeans_plus_plus,
)

TRAINING_NODE_COUNT = 10
"""Quadrature nodes in training. The normalizer is within 0.005 nats, at a third of the cost."""

MAX_LOG_CONCENTRATION = 20.0
"""Corresponds to a width of 0.004°, the smallest that float32 rotations resolve."""

MIN_KMEANS_CENTER_COUNT = 64

# The columns of a component's raw parameters.
LOGIT = 0
LOG_CONCENTRATIONS = slice(1, 4)
MODE = slice(4, 8)
FRAME_PARAMETERS = slice(8, None)


class MixtureMethod(harness.Method):
    """The base class of the Bingham mixtures. A subclass implements `compute_frames`.

    Each component has a logit, three log-concentrations, an unnormalized quaternion for its mode,
    and `frame_parameter_count` values that orient its axes.

    Attributes:
        start: These raw parameters, one row per component.
        head: Predicts an offset to `start` from the image features. `None` without images.
    """

    small = {"components": 4, "width": 16}
    replayable = True

    def __init__(
        self, features: int, component_count: int, width: int, frame_parameter_count: int
    ) -> None:
        super().__init__()
        column_count = FRAME_PARAMETERS.start + frame_parameter_count
        self.start = nn.Parameter(0.1 * torch.randn(component_count, column_count))
        self.head = create_mlp_head(features, width, self.start.numel()) if features else None

    def compute_frames(self, mode: Tensor, frame_parameters: Tensor) -> Tensor:
        """Return orthonormal frames `(*, 4, 4)`: three axes, then the unit quaternion `mode`."""
        raise NotImplementedError

    def compute_concentrations(self, positive_values: Tensor) -> Tensor:
        """Map positive values `(*, 3)` to concentrations. The default makes them ascending."""
        return positive_values.cumsum(-1)

    def prepare(self, targets: Tensor) -> None:
        """Without images, initialize each component to the size and spread of a k-means++ cluster.

        If there are more clusters than components, the first component absorbs the extra ones.
        """
        if self.head is not None:
            return
        parameters = self.start.data
        component_count = len(parameters)
        points, centers, distances, assignments = init_kmeans_plus_plus(
            targets, max(component_count, MIN_KMEANS_CENTER_COUNT)
        )
        is_extra = assignments >= component_count
        distances_to_first = compute_squared_sine_distance(points, centers[0])
        distances = torch.where(is_extra, distances_to_first, distances)
        assignments[is_extra] = 0
        # Each cluster gets one pseudo-observation at the mean distance, so that a cluster with a
        # single point has a finite concentration.
        counts = assignments.bincount(minlength=component_count) + 1
        mean_distance = distances[~is_extra].mean()
        distance_sums = assignments.bincount(distances, component_count) + mean_distance
        parameters[:, LOGIT] = counts.log()
        parameters[:, LOG_CONCENTRATIONS] = (counts / distance_sums).log()[:, None]
        parameters[:, MODE] = centers[:component_count]
        parameters[:, FRAME_PARAMETERS] = torch.randn_like(parameters[:, FRAME_PARAMETERS])

    def predict_mixture(
        self, inputs: Tensor | None, node_count: int, unit_concentrations: bool = False
    ) -> bingham.Mixture:
        """Return the mixture for `inputs`.

        Args:
            node_count: The number of quadrature nodes for the normalizer.
            unit_concentrations: Whether to replace all concentrations with 1.
        """
        parameters: Tensor = self.start
        if self.head is not None:
            parameters = parameters + self.head(inputs).unflatten(-1, parameters.shape)
        logits, log_values, mode, frame_parameters = parameters.tensor_split(
            [LOG_CONCENTRATIONS.start, MODE.start, FRAME_PARAMETERS.start], -1
        )
        positive_values = log_values.clamp_max(MAX_LOG_CONCENTRATION).exp()
        concentrations = self.compute_concentrations(positive_values)
        frames = self.compute_frames(roma.quat_normalize(mode), frame_parameters)
        if unit_concentrations:
            concentrations = torch.ones_like(concentrations)
        return bingham.Mixture(logits[..., 0], frames, concentrations, node_count)

    def forward(self, inputs: Tensor | None) -> bingham.Mixture:
        return self.predict_mixture(inputs, bingham.QUADRATURE_NODE_COUNT)

    def loss(self, inputs: Tensor | None, target: Tensor) -> Tensor:
        """Return the negative log-likelihood. Only the last stage learns concentrations."""
        is_last_stage = self.stage >= len(self.stages) - 1
        mixture = self.predict_mixture(
            inputs, TRAINING_NODE_COUNT, unit_concentrations=not is_last_stage
        )
        return -mixture.log_prob(target).mean()


class FisherMixture(MixtureMethod):
    """A mixture of matrix Fisher distributions (Mohlin et al. 2020), each `F = U diag(s) Vᵀ`.

    Args:
        components: The number of mixture components.
        width: The width of the two hidden layers after the image features.
    """

    def __init__(
        self, features: int = 0, components: PositiveInt = 64, width: PositiveInt = 512
    ) -> None:
        super().__init__(features, components, width, frame_parameter_count=4)

    def compute_frames(self, mode: Tensor, frame_parameters: Tensor) -> Tensor:
        """Rotate the mode's body axes by the quaternion `frame_parameters`."""
        axes, mode_row = bingham.body_frame(mode).split([3, 1], -2)
        rotation = roma.unitquat_to_rotmat(roma.quat_normalize(frame_parameters))
        return torch.cat([(rotation[..., None] * axes[..., None, :, :]).sum(-2), mode_row], -2)

    def compute_concentrations(self, positive_values: Tensor) -> Tensor:
        return positive_values


class Bingham(MixtureMethod):
    """A small mixture of Bingham distributions with learned frames (Gilitschenski et al. 2020).

    Args:
        components: The number of mixture components.
        width: The width of the two hidden layers after the image features.
        frozen: With images, the fraction of the steps in which all concentrations are fixed at 1.
    """

    def __init__(
        self,
        features: int = 0,
        components: PositiveInt = 4,
        width: PositiveInt = 512,
        frozen: Annotated[float, Field(ge=0, le=0.9)] = 0.42,
    ) -> None:
        super().__init__(features, components, width, frame_parameter_count=12)
        if features and frozen:
            self.stages = (frozen, 1 - frozen)
            self.stage = 1

    def compute_frames(self, mode: Tensor, frame_parameters: Tensor) -> Tensor:
        """Orthonormalize three 4-vectors against the mode by the Gram-Schmidt process."""
        basis = [mode]
        for vector in frame_parameters.chunk(3, -1):
            for _ in range(2):  # One pass is inaccurate for nearly parallel vectors.
                for row in basis:
                    vector = vector - (vector * row).sum(-1, keepdim=True) * row
            basis.append(roma.quat_normalize(vector))
        return torch.stack([*basis[1:], mode], -2)


class BinghamMixture(MixtureMethod):
    """A large mixture of Bingham distributions whose modes fix their frames (Deng et al. 2022).

    Args:
        components: The number of mixture components.
        width: The width of the two hidden layers after the image features.
        winner: The loss weight of the relaxed winner-takes-all term, relative to the likelihood.
    """

    def __init__(
        self,
        features: int = 0,
        components: PositiveInt = 50,
        width: PositiveInt = 512,
        winner: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(features, components, width, frame_parameter_count=0)
        self.winner_weight = winner

    def compute_frames(self, mode: Tensor, frame_parameters: Tensor) -> Tensor:
        return bingham.body_frame(mode)

    def loss(self, inputs: Tensor | None, target: Tensor) -> Tensor:
        """Return the negative log-likelihood plus the relaxed winner-takes-all term."""
        mixture = self.predict_mixture(inputs, TRAINING_NODE_COUNT)
        component_count = len(self.start)
        log_probs = mixture.compute_component_log_probs(mixture.flatten(target)[0])
        best_term = (0.95 - 1 / component_count) * log_probs.amax(-1)
        winner_term = best_term + 0.05 / component_count * log_probs.mean(-1)
        log_likelihood = (log_probs + mixture.log_weights).logsumexp(-1)
        return -(log_likelihood + self.winner_weight * winner_term).mean()
