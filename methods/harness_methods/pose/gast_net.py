"""GAST-Net (Liu et al. 2020a). Its layers take joint-major tensors `(17, B, T, C)`."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from harness.skeleton.joints import JOINT_COUNT, MIRROR_INDICES, PARENT_INDICES
from harness_methods.layers.linear import Linear
from harness_methods.pose.layers.graph_conv import BONE_EDGES, GraphConv, compute_attention_term
from harness_methods.pose.layers.temporal import (
    BatchNorm,
    TemporalBlock,
    create_dense_block,
    unfold_frames,
)
from harness_methods.pose.lifter import Ablation, DropProbability, Lifter, LossWeight, Size

HEAD_COUNT = 4

SYMMETRY_EDGES = [(joint, mirror) for joint, mirror in enumerate(MIRROR_INDICES) if joint != mirror]

CONNECTION_EDGES = BONE_EDGES + [
    (joint, PARENT_INDICES[PARENT_INDICES[joint]])
    for joint in range(JOINT_COUNT)
    if joint not in PARENT_INDICES
]
"""The bones, and an edge to each leaf joint from its grandparent."""


class GlobalAttention(nn.Module):
    """Multi-head attention among the joints of a frame, plus a learned adjacency matrix.

    Attributes:
        theta, phi, g: The query, key and value projections.
        w: Each head's score vector, as a query half and a key half.
        table: Each head's learned adjacency matrix, which is added to its attention weights.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.theta = Linear(width, width).init_kaiming()
        self.phi = Linear(width, width).init_kaiming()
        self.g = Linear(width, width).init_kaiming()
        scale = (HEAD_COUNT / width) ** 0.5
        self.w = nn.Parameter(torch.randn(2, HEAD_COUNT, width // HEAD_COUNT) * scale)
        self.table = nn.Parameter(torch.zeros(HEAD_COUNT, JOINT_COUNT, JOINT_COUNT))

    def forward(self, x: Tensor) -> Tensor:
        features = x.flatten(1, -2)
        query_term = compute_attention_term(self.theta, self.w[0], features)
        key_term = compute_attention_term(self.phi, self.w[1], features)
        # With the key joint as dimension 0, the softmax vectorizes over long contiguous rows.
        attention = nn.functional.leaky_relu(key_term[:, None] + query_term, 0.2).softmax(0)
        weights = attention.permute(2, 3, 1, 0).contiguous() + self.table
        values = self.g(features).view(JOINT_COUNT, -1, x.shape[-1] // HEAD_COUNT).transpose(0, 1)
        return torch.bmm(weights.flatten(0, 1), values).transpose(0, 1).reshape(x.shape)


class GraphAttentionBlock(nn.Module):
    """Local and global attention in parallel. The output has `2 * width` channels.

    Attributes:
        convolutions: The local branch's graph convolutions, on the symmetry and connection graphs.
        near: Merges their outputs.
        far: The global branch.
        join: Merges the input and both branches.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Sequential(
                GraphConv(width, width, edges, per_channel=True), BatchNorm(width, relu=True)
            )
            for edges in (SYMMETRY_EDGES, CONNECTION_EDGES)
        )
        self.near = create_dense_block(2 * width, width, dropout)
        self.far = nn.Sequential(GlobalAttention(width), create_dense_block(width, width, dropout))
        self.join = create_dense_block(3 * width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        local_features = self.near(torch.cat([layer(x) for layer in self.convolutions], -1))
        output: Tensor = self.join(torch.cat([x, local_features, self.far(x)], -1))
        return output


class GastNet(Lifter):
    """Graph attention blocks that alternate with temporal convolutions of each joint.

    Args:
        width: The number of channels at the first level. Each level doubles it.
        levels: The number of graph attention blocks. The receptive field is 3^levels frames.
    """

    small = {"width": 4, "levels": 2, "classifier": 8}

    def __init__(
        self,
        ablation: Ablation = "d",
        width: Annotated[Size, Field(multiple_of=HEAD_COUNT)] = 128,
        levels: Annotated[int, Field(ge=1, le=5)] = 3,
        dropout: DropProbability = 0.05,
        classifier: Size = 128,
        bce: LossWeight = 1.0,
    ) -> None:
        super().__init__(ablation, classifier, bce)
        self.context = 3**levels // 2
        self.norm = BatchNorm(self.inputs)
        self.stem = nn.Sequential(
            Linear(3 * self.inputs, width, bias=False).init_kaiming(), BatchNorm(width, relu=True)
        )
        self.graphs = nn.ModuleList(
            GraphAttentionBlock(width * 2**level, dropout) for level in range(levels)
        )
        self.temporals = nn.ModuleList(
            TemporalBlock(width * 2**level, dilation=3**level, dropouts=(0.0, dropout))
            for level in range(1, levels)
        )
        self.head = Linear(width * 2**levels, self.outputs, bias=False)

    def lift(self, x: Tensor) -> Tensor:
        is_single_window = x.shape[1] == 2 * self.context + 1
        x = self.norm(x.permute(2, 0, 1, 3))
        x = self.stem(unfold_frames(x, dilation=1, strided=is_single_window))
        for level, graph_block in enumerate(self.graphs):
            if level > 0:
                x = self.temporals[level - 1](x, strided=is_single_window)
            x = graph_block(x)
        return self.head.forward(x).permute(1, 2, 0, 3)
