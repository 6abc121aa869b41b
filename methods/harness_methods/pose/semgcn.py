"""SemGCN (Zhao et al. 2019) with non-local blocks, on joint-major tensors `(17, N, C)`."""

import torch
from torch import Tensor, nn

from harness_methods.layers.linear import Linear
from harness_methods.pose.layers.graph_conv import BONE_EDGES, GraphConv, compute_attention_term
from harness_methods.pose.layers.temporal import BatchNorm
from harness_methods.pose.lifter import Ablation, Depth, Lifter, LossWeight, Size

JOINT_PAIRS = [(2, 3), (5, 6), (1, 4), (0, 7), (8, 10), (15, 16), (12, 13), (11, 14), (9, 9)]
"""Each pair is max-pooled to one key. The neck, which the authors' skeleton lacks, is unpaired."""

FRAME_CHUNK_SIZE = 256
"""Frames per forward pass in evaluation on a CPU, chosen so that activations fit in its cache."""


class NonLocalBlock(nn.Module):
    """A residual block in which each joint attends to the pooled `JOINT_PAIRS` of its frame.

    Attributes:
        theta: The query projection.
        keys: The key and value projections φ and g, concatenated.
        w: The score vector, as a query half and a key half.
        out: The output projection. Its normalization is initialized to output zeros.
    """

    pair_indices: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        inner_width = max(width // 2, 1)
        self.theta = Linear(width, inner_width).init_kaiming()
        self.keys = Linear(width, 2 * inner_width).init_kaiming()
        self.w = nn.Parameter(torch.randn(2, inner_width) * inner_width**-0.5)
        output_norm = BatchNorm(width)
        nn.init.zeros_(output_norm.weight)
        self.out = nn.Sequential(Linear(inner_width, width).init_kaiming(), output_norm)
        pair_indices = torch.tensor(JOINT_PAIRS).T.flatten()
        self.register_buffer("pair_indices", pair_indices, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.keys(x).index_select(0, self.pair_indices).chunk(2)
        # The elementwise maximum, in a form with a faster backward pass.
        keys, values = (first + (second - first).relu()).chunk(2, -1)
        scores = (
            compute_attention_term(self.theta, self.w[:1], x).transpose(0, 1)  # the query's term
            + (keys @ self.w[1]).T[:, None]  # the key's term
        )
        attended = torch.bmm(scores.relu().contiguous() / len(JOINT_PAIRS), values.transpose(0, 1))
        output: Tensor = x + self.out(attended.transpose(0, 1))
        return output


def create_graph_block(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        GraphConv(in_channels, out_channels, BONE_EDGES), BatchNorm(out_channels, relu=True)
    )


class SemGCN(Lifter):
    """Graph convolutions on a single frame, without temporal context."""

    small = {"width": 8, "depth": 1, "classifier": 8}

    def __init__(
        self,
        ablation: Ablation = "d",
        width: Size = 128,
        depth: Depth = 4,
        classifier: Size = 128,
        bce: LossWeight = 1.0,
    ) -> None:
        super().__init__(ablation, classifier, bce)
        self.stem = nn.Sequential(*create_graph_block(self.inputs, width), NonLocalBlock(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(*create_graph_block(width, width), *create_graph_block(width, width))
            for _ in range(depth)
        )
        self.attentions = nn.ModuleList(NonLocalBlock(width) for _ in range(depth))
        self.head = GraphConv(width, self.outputs, BONE_EDGES)

    def lift(self, x: Tensor) -> Tensor:
        frames = x.flatten(0, 1).transpose(0, 1)
        chunks = [frames] if self.training or not x.is_cpu else frames.split(FRAME_CHUNK_SIZE, 1)
        return torch.cat([self._lift_frames(chunk).transpose(0, 1) for chunk in chunks])

    def _lift_frames(self, x: Tensor) -> Tensor:
        """Map `(17, N, inputs)` to `(17, N, outputs)`."""
        x = self.stem(x)
        for block, attention in zip(self.blocks, self.attentions, strict=True):
            x = attention(x + block(x))
        return self.head.forward(x)
