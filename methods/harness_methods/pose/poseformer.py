"""PoseFormer (Zheng et al. 2021)."""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from harness.skeleton.joints import JOINT_COUNT
from harness_methods.layers.linear import Linear
from harness_methods.pose.layers.temporal import apply_to_windows
from harness_methods.pose.layers.transformer import (
    SpatialTransformer,
    TransformerBlock,
    WeightedSum,
    stack_blocks,
)
from harness_methods.pose.lifter import Ablation, Depth, DropProbability, Lifter, LossWeight, Size

ContextFrameCount = Annotated[int, Field(ge=0, le=364)]


class PoseFormer(Lifter):
    """A transformer over the joints of each frame, then one over the frames of each window.

    Args:
        width: The number of channels per joint. A frame has 17 times as many.
        context: The number of frames on each side of the predicted frame.
        drop_path: The probability that an example skips a residual branch of the last block.

    Attributes:
        times: The learned position embedding of each frame in a window.
    """

    small = {"width": 4, "heads": 2, "depth": 1, "context": 1, "classifier": 8}

    def __init__(
        self,
        ablation: Ablation = "d",
        width: Size = 32,
        depth: Depth = 4,
        heads: Depth = 8,
        context: ContextFrameCount = 13,
        drop_path: DropProbability = 0.1,
        classifier: Size = 128,
        bce: LossWeight = 1.0,
    ) -> None:
        super().__init__(ablation, classifier, bce)
        self.context = context
        window_size = 2 * context + 1
        frame_width = JOINT_COUNT * width
        self.spatial = SpatialTransformer(self.inputs, width, heads, depth, drop_path)
        self.times = nn.Parameter(torch.zeros(window_size, frame_width))
        create_block = partial(TransformerBlock, frame_width, heads)
        self.temporal = nn.Sequential(
            stack_blocks(create_block, frame_width, depth, drop_path),
            WeightedSum(window_size),
            nn.LayerNorm(frame_width),
            Linear(frame_width, JOINT_COUNT * self.outputs),
        )

    def lift(self, x: Tensor) -> Tensor:
        window_size = 2 * self.context + 1
        return apply_to_windows(self._lift_windows, self.training, (self.spatial(x), window_size))

    def _lift_windows(self, frame_tokens: Tensor) -> Tensor:
        output: Tensor = self.temporal(frame_tokens + self.times)
        return output
