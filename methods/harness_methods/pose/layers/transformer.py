"""The transformer layers of PoseFormer and PoseFormerV2."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import harness
from harness.skeleton.joints import JOINT_COUNT
from harness_methods.layers.linear import Linear


def create_layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6)


def create_feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(Linear(width, 2 * width), nn.GELU(), Linear(2 * width, width))


class TransformerBlock(nn.Module):
    """Pre-norm self-attention and a feed-forward network, on tokens `(N, token_count, width)`.

    Args:
        drop_path: The probability that a training example skips each residual branch.

    Attributes:
        out: The output projection of the attention.
        feed: The feed-forward branch.
    """

    def __init__(self, width: int, head_count: int, drop_path: float) -> None:
        super().__init__()
        if width % head_count:
            raise harness.InputError(
                f"heads must be a divisor of width={width}, got heads={head_count}"
            )
        self.head_count = head_count
        self.drop_path = drop_path
        self.qkv = nn.Sequential(create_layer_norm(width), Linear(width, 3 * width))
        self.out = Linear(width, width)
        self.feed = nn.Sequential(create_layer_norm(width), create_feed_forward(width))

    def add_residual(self, x: Tensor, residual: Tensor) -> Tensor:
        """Return `x + residual`, with stochastic depth in training."""
        if not (self.training and self.drop_path):
            return x + residual
        return x.addcmul(residual, nn.functional.dropout(x.new_ones(len(x), 1, 1), self.drop_path))

    def apply_attention(self, x: Tensor) -> Tensor:
        """Return `x` plus the output of the attention branch."""
        qkv = self.qkv(x).unflatten(-1, (3, self.head_count, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.add_residual(x, self.out(attended.transpose(1, 2).flatten(2)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.apply_attention(x)
        return self.add_residual(x, self.feed(x))


def stack_blocks(
    create_block: Callable[[float], nn.Module], width: int, depth: int, max_drop_path: float
) -> nn.Module:
    """Return `depth` blocks followed by layer normalization.

    `create_block` receives a drop path probability that rises linearly from 0 to `max_drop_path`.
    """
    blocks = [create_block(max_drop_path * index / max(depth - 1, 1)) for index in range(depth)]
    return nn.Sequential(*blocks, create_layer_norm(width))


class SpatialTransformer(nn.Module):
    """Attention over the joints of each frame: `(B, T, 17, in_channels)` to `(B, T, 17 width)`.

    Frames are independent, so all windows of a clip can share the output.

    Attributes:
        places: The learned position embedding of each joint.
    """

    def __init__(
        self, in_channels: int, width: int, head_count: int, depth: int, max_drop_path: float
    ) -> None:
        super().__init__()
        self.embed = Linear(in_channels, width)
        self.places = nn.Parameter(torch.zeros(JOINT_COUNT, width))
        create_block = partial(TransformerBlock, width, head_count)
        self.blocks = stack_blocks(create_block, width, depth, max_drop_path)

    def forward(self, x: Tensor) -> Tensor:
        tokens: Tensor = self.blocks(self.embed(x.flatten(0, 1)) + self.places)
        return tokens.view(*x.shape[:2], -1)


class WeightedSum(nn.Linear):
    """A learned weighted sum of tokens: `(N, token_count, C)` to `(N, C)`."""

    def __init__(self, token_count: int) -> None:
        super().__init__(token_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight.T).sum(1) + self.bias
