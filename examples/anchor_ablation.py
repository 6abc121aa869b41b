"""Ablations of the anchor mixture, one design choice each. anchor_ablation.toml runs them."""

import roma
import torch
from torch import Tensor, nn

from harness import bingham
from harness_methods.anchors import (
    AXIS_ROTATION,
    LOG_CONCENTRATIONS,
    LOGIT,
    MODE_OFFSET,
    AnchorMixture,
)


class Variant(AnchorMixture):
    def prepare(self, targets: Tensor) -> None:
        super().prepare(targets)
        with torch.no_grad():
            self.apply_ablation()

    def apply_ablation(self) -> None:
        """Modify the initialized model in place."""


class Untied(Variant):
    """An output of 1 moves a component by 90°, as in a plain mixture, so anchors have no effect."""

    def apply_ablation(self) -> None:
        self.gains[MODE_OFFSET] = 1


class RandomAnchors(Variant):
    """The anchors are uniform random rotations instead of evenly spread ones."""

    def apply_ablation(self) -> None:
        frames = bingham.body_frame(roma.random_unitquat(self.start.shape[1]))
        self.place(self.start[LOGIT], frames, self.start[LOG_CONCENTRATIONS].T.exp())


class NoOffsets(Variant):
    """Each component's mode is fixed at its anchor."""

    def apply_ablation(self) -> None:
        self.gains[MODE_OFFSET] = 0


class NoTurn(Variant):
    """The components' axes cannot rotate."""

    def apply_ablation(self) -> None:
        self.gains[AXIS_ROTATION] = 0


class NothingShared(Variant):
    """No outputs are shared among the components."""

    def apply_ablation(self) -> None:
        for parameter in self.shared.parameters():
            parameter.zero_().requires_grad_(False)


class NoHiddenLayer(Variant):
    """The output layers read the image features directly."""

    def apply_ablation(self) -> None:
        self.hidden = nn.Sequential()


class Round(AnchorMixture):
    """Each component is isotropic: all three axes use the first log-concentration."""

    def numbers(self, inputs: Tensor | None) -> Tensor:
        return super().numbers(inputs)[:, [0, 1, 2, 3, 4, 4, 4, 7, 8, 9]]


class HalfTheKernels(AnchorMixture):
    """Half of the default number of components."""

    def __init__(self, features: int = 0) -> None:
        super().__init__(features, kernels=96)
