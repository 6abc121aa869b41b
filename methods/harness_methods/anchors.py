"""The anchor mixture, this project's method: many Bingham components, each tied to an anchor."""

import math
from collections.abc import Sequence
from typing import Annotated

import roma
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

import harness
from harness import bingham
from harness_methods.layers.linear import Linear
from harness_methods.mixtures.em_init import MIN_VARIANCE, fit_mixture_em, sample_super_fibonacci
from harness_methods.mixtures.kmeans_init import compute_squared_sine_distance

# The parameters of a component, and their indices.
PARAMETERS_PER_COMPONENT = 10
LOGIT = 0
MODE_OFFSET = slice(1, 4)
LOG_CONCENTRATIONS = slice(4, 7)
AXIS_ROTATION = slice(7, 10)

WIDTH_ENERGY = 1.5
"""A component's width is the distance at which its log-density has dropped by this many nats.

Initially that is the distance to the nearest other anchor.
"""

LOGIT_GAIN = 2.0
AXIS_ROTATION_GAIN = 0.3


def _multiply_quaternions(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
    """Multiply XYZW quaternions that are given as one tensor per coordinate.

    With this layout, compiled code vectorizes over the components.
    """
    a, b, c, d = left
    x, y, z, w = right
    return [
        d * x + a * w + b * z - c * y,
        d * y - a * z + b * w + c * x,
        d * z + a * y - b * x + c * w,
        d * w - a * x - b * y - c * z,
    ]


def _to_unit_quaternion(x: Tensor, y: Tensor, z: Tensor) -> list[Tensor]:
    """Normalize the quaternion `(x, y, z, 1)`."""
    w = (1 + x * x + y * y + z * z).rsqrt()
    return [x * w, y * w, z * w, w]


def _decode_components(parameters: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, frames and concentrations that `bingham.Mixture` takes.

    Args:
        parameters: The parameters of `K` components for each image, `(B, 10, K)`.
        anchors: The quaternions `left` and `right`, `(2, 4, K)`, of each anchor's frame
            `x ↦ left · x · right`.
    """
    values = parameters.unbind(1)
    left, right = (quaternion.unbind() for quaternion in anchors)
    offset_left = _multiply_quaternions(left, _to_unit_quaternion(*values[MODE_OFFSET]))
    # The component's frame is x ↦ (offset_left · rotation) · x · (rotation⁻¹ · right), so the
    # rotation changes the axes and not the mode.
    rotation = _to_unit_quaternion(*values[AXIS_ROTATION])
    x, y, z, w = _multiply_quaternions(offset_left, rotation)
    mode = _multiply_quaternions(offset_left, right)
    inverse_rotation = [-rotation[0], -rotation[1], -rotation[2], rotation[3]]
    rotated_right = _multiply_quaternions(inverse_rotation, right)
    body_axes = ([w, z, -y, -x], [-z, w, x, -y], [y, -x, w, -z])
    rows = [*(_multiply_quaternions(axis, rotated_right) for axis in body_axes), mode]
    frames = torch.stack([row[coordinate] for coordinate in range(4) for row in rows], 1)
    concentrations = parameters[:, LOG_CONCENTRATIONS].clamp_max(-math.log(MIN_VARIANCE)).exp()
    return values[LOGIT], frames.unflatten(1, (4, 4)).permute(0, 3, 2, 1), concentrations.mT


def _compute_loss(parameters: Tensor, anchors: Tensor, quaternions: Tensor) -> Tensor:
    """Return the negative log-likelihood of `quaternions` `(B, S, 4)`.

    It uses the saddle-point approximation of the normalizers.
    """
    logits, frames, concentrations = _decode_components(parameters, anchors)
    log_peaks = logits - bingham.estimate_log_normalizer(concentrations.unbind(-1))
    log_terms = log_peaks[:, None] - bingham.compute_energies(quaternions, frames, concentrations)
    return logits.logsumexp(-1).mean() - log_terms.logsumexp(-1).mean()


class AnchorDistribution(bingham.Mixture):
    """A Bingham mixture whose `mode` is its most probable sample.

    Neighboring components overlap, so the heaviest one need not contain the mixture's mode.
    """

    mode = harness.RotationDistribution.mode


class AnchorMixture(harness.Method):
    """Bingham components on anchors that cover SO(3). This project's method.

    An image sets each component's weight, its offset from its anchor, and its shape.

    Args:
        kernels: The number of components.
        width: The width of the hidden layer after the image features.
        reach: How far a network output of 1 moves a component, as a fraction of its initial width.
        rounds: Without images, the number of EM iterations that fit the anchors to the data.

    Attributes:
        anchors: The two quaternions that define each anchor's frame, `(2, 4, K)`.
        start: The components' parameters for a network output of 0, `(10, K)`.
        gains: The change in those parameters per unit of network output, `(10, K)`.
        own: The output layer with separate outputs for each component.
        shared: The output layer whose outputs are added to those of every component.
        free: Replaces the network if there are no images, `(10, 1 + K)`. Column 0 is shared.
    """

    small = {"kernels": 16, "width": 16, "rounds": 10}
    replayable = True
    anchors: Tensor
    start: Tensor
    gains: Tensor

    def __init__(
        self,
        features: int = 0,
        kernels: Annotated[int, Field(ge=2, le=4096)] = 192,
        width: PositiveInt = 256,
        reach: PositiveFloat = 0.25,
        rounds: NonNegativeInt = 200,
    ) -> None:
        super().__init__()
        self.offset_gain = reach
        self.em_iteration_count = rounds
        self.loss_function = _compute_loss
        self.register_buffer("anchors", torch.empty(2, 4, kernels))
        self.register_buffer("start", torch.zeros(PARAMETERS_PER_COMPONENT, kernels))
        self.register_buffer("gains", torch.ones(PARAMETERS_PER_COMPONENT, kernels))

        modes = sample_super_fibonacci(kernels)
        distances = compute_squared_sine_distance(modes, modes.T).fill_diagonal_(1)
        concentrations = WIDTH_ENERGY / distances.amin(1, keepdim=True).expand(-1, 3)
        self.place(torch.zeros(kernels), bingham.body_frame(modes), concentrations)

        self.hidden = None
        if features:
            self.hidden = nn.Sequential(Linear(features, width), nn.LayerNorm(width), nn.SiLU())
            self.own = Linear(width, PARAMETERS_PER_COMPONENT * kernels)
            self.shared = Linear(width, PARAMETERS_PER_COMPONENT)
            for parameter in (*self.own.parameters(), *self.shared.parameters()):
                nn.init.normal_(parameter, std=1e-3)
        else:
            self.free = nn.Parameter(torch.zeros(PARAMETERS_PER_COMPONENT, kernels + 1))

    def place(self, logits: Tensor, frames: Tensor, concentrations: Tensor) -> None:
        """Set the anchors to these components, and scale each one's gains to its widths.

        Args:
            logits: `(K,)`.
            frames: `(K, 4, 4)`, as for `bingham.Mixture`.
            concentrations: `(K, 3)`.
        """
        modes = frames[:, 3]
        axes = bingham.body_frame(modes)[:, :3] @ frames[:, :3].mT
        axis_rotations = roma.rotmat_to_unitquat(axes * axes.det().sign()[:, None, None])
        left = roma.quat_product(modes, axis_rotations)
        right = roma.quat_conjugation(axis_rotations)
        self.anchors[:] = torch.stack([left, right]).mT
        self.start[LOGIT] = logits
        self.start[LOG_CONCENTRATIONS] = concentrations.T.log()

        widths = (WIDTH_ENERGY / concentrations.T.clamp_min(WIDTH_ENERGY)).sqrt()
        # The more elongated a component is across an axis, the less it rotates about that axis.
        aspect_ratios = widths.roll(1, 0) / widths.roll(2, 0)
        self.gains[LOGIT] = LOGIT_GAIN
        self.gains[MODE_OFFSET] = self.offset_gain * widths
        self.gains[AXIS_ROTATION] = AXIS_ROTATION_GAIN * aspect_ratios.minimum(1 / aspect_ratios)

    def prepare(self, targets: Tensor) -> None:
        """Without images, fit the anchors to the training rotations."""
        if self.hidden is None:
            self.place(*fit_mixture_em(targets, self.start.shape[1], self.em_iteration_count))

    def numbers(self, inputs: Tensor | None) -> Tensor:
        """Predict the components' parameters `(B, 10, K)`, with `B = 1` if there are no images.

        They are `start + gains · (per-component outputs + shared outputs)`.
        """
        if self.hidden is None:
            outputs = (self.free[:, 1:] + self.free[:, :1])[None]
        else:
            hidden = self.hidden(inputs)
            component_outputs = self.own(hidden).unflatten(1, (PARAMETERS_PER_COMPONENT, -1))
            outputs = component_outputs + self.shared(hidden)[..., None]
        return torch.addcmul(self.start, self.gains, outputs)

    def forward(self, inputs: Tensor | None) -> AnchorDistribution:
        logits, frames, concentrations = _decode_components(self.numbers(inputs), self.anchors)
        return AnchorDistribution(logits[0] if inputs is None else logits, frames, concentrations)

    def loss(self, inputs: Tensor | None, target: Tensor) -> Tensor:
        parameters = self.numbers(inputs)
        quaternions = roma.rotmat_to_unitquat(target).reshape(-1, len(parameters), 4)
        quaternions = quaternions.transpose(0, 1).contiguous()
        return self.loss_function(parameters, self.anchors, quaternions)

    def compile(self) -> None:
        if self.hidden is not None:
            self.loss_function = harness.compiled(_compute_loss)
