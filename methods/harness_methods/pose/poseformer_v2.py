"""PoseFormerV2 (Zhao et al. 2023)."""

import math
from functools import partial

import torch
from torch import Tensor, nn

import harness
from harness.skeleton.joints import JOINT_COUNT
from harness_methods.layers.linear import Linear
from harness_methods.pose.layers.temporal import apply_to_windows
from harness_methods.pose.layers.transformer import (
    SpatialTransformer,
    TransformerBlock,
    WeightedSum,
    create_feed_forward,
    create_layer_norm,
    stack_blocks,
)
from harness_methods.pose.lifter import Ablation, Depth, DropProbability, Lifter, LossWeight, Size
from harness_methods.pose.poseformer import ContextFrameCount


def create_dct_matrix(size: int) -> Tensor:
    """Return the float64 matrix `(size, size)` of the unnormalized DCT-II."""
    index = torch.arange(size, dtype=torch.float64, device="cpu")
    return 2 * (math.pi * index[:, None] * (2 * index + 1) / (2 * size)).cos()


class FixedTokenMixer(nn.Module):
    """Multiplies tokens `(N, token_count, C)` from the left by a constant matrix."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        matrix = matrix.to(torch.get_default_device(), torch.get_default_dtype())
        self.register_buffer("matrix", matrix, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix @ x


class TimeFrequencyBlock(TransformerBlock):
    """A transformer block with a separate feed-forward branch for the second half of the tokens.

    Attributes:
        spectral: That branch, which operates in the frequency domain.
    """

    def __init__(self, width: int, head_count: int, drop_path: float, token_count: int) -> None:
        super().__init__(width, head_count, drop_path)
        self.split_index = token_count // 2
        dct_matrix = create_dct_matrix(token_count - self.split_index)
        self.spectral = nn.Sequential(
            create_layer_norm(width),
            FixedTokenMixer(dct_matrix),
            create_feed_forward(width),
            FixedTokenMixer(dct_matrix.inverse()),
        )

    def forward(self, x: Tensor) -> Tensor:
        first_half, second_half = self.apply_attention(x).tensor_split([self.split_index], 1)
        first_half = self.add_residual(first_half, self.feed(first_half))
        second_half = self.add_residual(second_half, self.spectral(second_half))
        return torch.cat([first_half, second_half], 1)


class PoseFormerV2(Lifter):
    """PoseFormer on a few central frames and the lowest DCT coefficients of the full window.

    Args:
        width: The number of channels per joint. A frame has 17 times as many.
        context: The number of frames on each side of the predicted frame.
        frames: The number of central frames that are kept. It must be odd.
        coefficients: The number of DCT coefficients that are kept.
        drop_path: The probability that an example skips a residual branch of the last block.

    Attributes:
        spectrum: Embeds each DCT coefficient as a token.
        places: The learned position embedding of each token.
        sums: Pool the coefficient tokens and the frame tokens, respectively.
    """

    small = {"width": 4, "heads": 2, "depth": 1, "context": 4, "classifier": 8}

    def __init__(
        self,
        ablation: Ablation = "d",
        width: Size = 32,
        depth: Depth = 4,
        heads: Depth = 8,
        context: ContextFrameCount = 13,
        frames: Size = 3,
        coefficients: Size = 3,
        drop_path: DropProbability = 0.1,
        classifier: Size = 128,
        bce: LossWeight = 1.0,
    ) -> None:
        super().__init__(ablation, classifier, bce)
        window_size = 2 * context + 1
        if frames % 2 == 0:
            raise harness.InputError(f"frames must be odd, got {frames}")
        if max(frames, coefficients) > window_size:
            raise harness.InputError(
                f"frames and coefficients must be at most 2 * context + 1 = {window_size}, "
                f"got frames={frames} and coefficients={coefficients}"
            )
        self.context = context
        self.central_frame_count = frames
        self.coefficient_count = coefficients
        frame_width = JOINT_COUNT * width
        token_count = coefficients + frames
        self.spatial = SpatialTransformer(self.inputs, width, heads, depth, drop_path)
        self.spectrum = nn.Sequential(
            FixedTokenMixer(create_dct_matrix(window_size)[:coefficients]),
            Linear(JOINT_COUNT * self.inputs, frame_width),
        )
        self.places = nn.Parameter(torch.zeros(token_count, frame_width))
        create_block = partial(TimeFrequencyBlock, frame_width, heads, token_count=token_count)
        self.blocks = stack_blocks(create_block, frame_width, depth, drop_path)
        self.sums = nn.ModuleList([WeightedSum(coefficients), WeightedSum(frames)])
        self.head = nn.Sequential(
            nn.LayerNorm(2 * frame_width), Linear(2 * frame_width, JOINT_COUNT * self.outputs)
        )

    def lift(self, x: Tensor) -> Tensor:
        margin = self.context - self.central_frame_count // 2
        frame_tokens = self.spatial(x[:, margin : x.shape[1] - margin])
        return apply_to_windows(
            self._lift_windows,
            self.training,
            (x.flatten(2), 2 * self.context + 1),
            (frame_tokens, self.central_frame_count),
        )

    def _lift_windows(self, keypoints: Tensor, frame_tokens: Tensor) -> Tensor:
        """Map the keypoints of full windows and the tokens of their central frames to poses."""
        tokens = self.blocks(torch.cat([self.spectrum(keypoints), frame_tokens], 1) + self.places)
        groups = tokens.split([self.coefficient_count, self.central_frame_count], 1)
        pooled = [pool(group) for pool, group in zip(self.sums, groups, strict=True)]
        output: Tensor = self.head(torch.cat(pooled, -1))
        return output
