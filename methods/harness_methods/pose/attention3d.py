"""Attention3DHumanPose (Liu et al. 2020b)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from harness.skeleton.joints import JOINT_COUNT
from harness_methods.layers.linear import Linear
from harness_methods.pose.layers.separable_conv import (
    GROUP_COUNT,
    DepthwiseConv,
    GroupedPointwiseConv,
    Mish,
    subsample_frames,
)
from harness_methods.pose.layers.temporal import BatchNorm, Dropout, apply_to_windows
from harness_methods.pose.lifter import Ablation, DropProbability, Lifter, LossWeight, Size


def create_pointwise_block(in_channels: int, width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        Linear(in_channels, width, bias=False), BatchNorm(width), Mish(), Dropout(dropout)
    )


def create_downsampling_block(in_channels: int, width: int, dropout: float) -> nn.Sequential:
    """Return a separable convolution with a temporal stride of 3."""
    return nn.Sequential(
        DepthwiseConv(in_channels),
        BatchNorm(in_channels),
        *create_pointwise_block(in_channels, width, dropout),
    )


class KernelAttention(nn.Module):
    """A weighted sum of convolutions with three dilations, with softmax weights per channel.

    Attributes:
        choose: Predicts the logits of those weights from the temporal mean of the branches.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                DepthwiseConv(width, dilation),
                BatchNorm(width),
                GroupedPointwiseConv(width),
                BatchNorm(width),
                Mish(),
            )
            for dilation in (1, 2, 3)
        )
        self.choose = nn.Sequential(Linear(width, width // 8), Linear(width // 8, 3 * width))

    def forward(self, x: Tensor) -> Tensor:
        first, second, third = (branch(x) for branch in self.branches)
        logits = self.choose((first + second + third).mean(1))
        weights = logits.unflatten(1, (3, 1, -1)).softmax(1).unbind(1)
        output: Tensor = (first * weights[0]).addcmul(second, weights[1]).addcmul(third, weights[2])
        return output


class Attention3D(Lifter):
    """Strided convolutions, with attention over the frames and over the kernels' dilations.

    Args:
        levels: The number of temporal scales. The receptive field is 3^levels frames.

    Attributes:
        stems: For each level, embeds the keypoints, subsampled to that level's frame rate.
        gates: For each level, weights the frames by their similarity to the center frame.
        shortcuts: Connect each level to those at least two before it, by the key "source-target".
    """

    small = {"width": 16, "levels": 2, "classifier": 8}

    def __init__(
        self,
        ablation: Ablation = "d",
        width: Annotated[Size, Field(multiple_of=GROUP_COUNT)] = 1024,
        levels: Annotated[int, Field(ge=2, le=6)] = 5,
        dropout: DropProbability = 0.2,
        classifier: Size = 128,
        bce: LossWeight = 1.0,
    ) -> None:
        super().__init__(ablation, classifier, bce)
        window_size = 3**levels
        self.context = window_size // 2
        block_levels = range(levels - 1)
        self.stems = nn.ModuleList(
            create_downsampling_block(JOINT_COUNT * self.inputs, width, dropout)
            for _ in block_levels
        )
        frame_counts = [3 ** (levels - 1 - level) for level in block_levels]
        self.gates = nn.ModuleList(
            nn.Sequential(Linear(window_size, frame_count), BatchNorm(frame_count), nn.Sigmoid())
            for frame_count in frame_counts
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                KernelAttention(width),
                Dropout(dropout),
                create_pointwise_block(width, width, dropout),
            )
            for _ in block_levels
        )
        self.shortcuts = nn.ModuleDict()
        for level in block_levels:
            for source_level in range(level - 1):
                self.shortcuts[f"{source_level}-{level}"] = nn.Sequential(
                    *create_downsampling_block(width, width, dropout),
                    *create_pointwise_block(width, width, dropout),
                )
        self.head = Linear(width, JOINT_COUNT * self.outputs)

    def lift(self, x: Tensor) -> Tensor:
        window_size = 2 * self.context + 1
        return apply_to_windows(self._lift_windows, self.training, (x.flatten(2), window_size))

    def _lift_windows(self, x: Tensor) -> Tensor:
        """Map windows `(N, 3^levels, 17 inputs)` to their center poses `(N, 17 outputs)`."""
        joints = x.unflatten(-1, (JOINT_COUNT, -1))
        root_relative = (joints - joints[:, :, :1]).flatten(2)
        center_frame = root_relative[:, self.context, None]
        similarity = torch.cosine_similarity(root_relative, center_frame, dim=-1, eps=1e-6)
        hidden = self.stems[0](x)
        skips_and_gates: list[tuple[Tensor, Tensor]] = []
        for level, block in enumerate(self.blocks):
            gate = self.gates[level](similarity)[..., None]
            block_input = hidden
            if level > 0:
                block_input = block_input + self.stems[level](subsample_frames(x, 3**level))
            for source_level, (source_skip, source_gate) in enumerate(skips_and_gates[:-1]):
                stride = 3 ** (level - source_level - 2)
                source = subsample_frames(source_skip, stride)
                gated_source = source * subsample_frames(source_gate, stride)
                shortcut = self.shortcuts[f"{source_level}-{level}"](gated_source)
                block_input = block_input + subsample_frames(source, 3) + shortcut
            skip = subsample_frames(hidden, 3)
            skips_and_gates.append((skip, subsample_frames(gate, 3)))
            hidden = skip + block(gate * block_input)
        return self.head.forward(hidden[:, 0])
