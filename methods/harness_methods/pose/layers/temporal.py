"""Temporal convolutions, normalization and dropout for tensors of shape `(*, T, C)`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from harness_methods.layers.linear import Linear

WINDOW_CHUNK_SIZE = 64
"""Windows per forward pass in evaluation, chosen so that the activations fit in the cache."""


class BatchNorm(nn.BatchNorm1d):
    """Batch normalization over all dimensions but the last, optionally followed by a ReLU."""

    def __init__(self, channel_count: int, relu: bool = False) -> None:
        super().__init__(channel_count)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        normalized = super().forward(x.reshape(-1, x.shape[-1]))
        return (normalized.relu_() if self.relu else normalized).view(x.shape)


class Dropout(nn.Dropout):
    """Dropout that on a CPU derives four mask entries from each random 64-bit integer.

    Sampling the mask is most of the cost there.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        bits = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        samples = bits.view(torch.int16)[: x.numel()].view(x.shape).to(x.dtype)
        threshold = round(self.p * 2**16) - 2**15
        return x * samples.ge_(threshold).div_(1 - self.p)


def create_dense_block(in_channels: int, out_channels: int, dropout: float = 0.0) -> nn.Sequential:
    """Return a 1×1 convolution without bias, followed by batch normalization, ReLU and dropout."""
    return nn.Sequential(
        Linear(in_channels, out_channels, bias=False),
        BatchNorm(out_channels, relu=True),
        Dropout(dropout),
    )


def unfold_frames(x: Tensor, dilation: int, strided: bool) -> Tensor:
    """Concatenate the three frames under a temporal kernel: `(*, T, C)` to `(*, T', 3 C)`.

    Args:
        strided: Whether to use a stride of 3 instead of `dilation`. If the network outputs a
            single frame, a stride at every level reads the same frames as the dilations do, and
            skips the activations that the output does not depend on.
    """
    if strided:
        return x.reshape(*x.shape[:-2], -1, 3 * x.shape[-1])
    length = x.shape[-2] - 2 * dilation
    return torch.cat([x.narrow(-2, tap * dilation, length) for tap in range(3)], -1)


class TemporalBlock(nn.Module):
    """The residual block of VideoPose3D and GAST-Net.

    Attributes:
        inner: The residual branch: a convolution of size 3, then one of size 1.
    """

    def __init__(self, width: int, dilation: int, dropouts: tuple[float, float]) -> None:
        super().__init__()
        self.dilation = dilation
        self.inner = nn.Sequential(
            *create_dense_block(3 * width, width, dropouts[0]),
            *create_dense_block(width, width, dropouts[1]),
        )

    def forward(self, x: Tensor, strided: bool) -> Tensor:
        unfolded = unfold_frames(x, self.dilation, strided)
        residual: Tensor = self.inner(unfolded)
        center_frames = unfolded.chunk(3, -1)[1]
        return residual + center_frames


def apply_to_windows(
    network: Callable[..., Tensor], training: bool, *sequences: tuple[Tensor, int]
) -> Tensor:
    """Apply `network` to the sliding window around each of `T` frames.

    Args:
        network: Maps one tensor `(N, window_size, C)` per sequence to `(N, out_channels)`.
        training: If true, all windows form one batch. Otherwise they are processed in chunks.
        sequences: Pairs of a tensor `(B, T + window_size − 1, C)` and its `window_size`.

    Returns:
        `(B, T, out_channels)`.
    """
    windows = [sequence.unfold(1, window_size, 1).mT for sequence, window_size in sequences]
    batch_size, frame_count = windows[0].shape[:2]
    if training or frame_count == 1:
        output = network(*(tensor.flatten(0, 1) for tensor in windows))
        return output.view(batch_size, frame_count, -1)
    frames_per_chunk = max(1, WINDOW_CHUNK_SIZE // batch_size)
    chunks = zip(*(tensor.split(frames_per_chunk, 1) for tensor in windows), strict=True)
    outputs = [network(*(tensor.flatten(0, 1) for tensor in chunk)) for chunk in chunks]
    return torch.cat([output.unflatten(0, (batch_size, -1)) for output in outputs], 1)
