"""The graph convolution of SemGCN and GAST-Net, for joint-major tensors `(17, *, C)`."""

import torch
from torch import Tensor, nn

from harness.skeleton.joints import JOINT_COUNT, PARENT_INDICES
from harness_methods.layers.linear import Linear, apply_linear

Edges = list[tuple[int, int]]
"""Directed edges as `(target joint, source joint)`. `GraphConv` adds the self-loops."""

BONE_EDGES: Edges = [
    edge
    for joint, parent in enumerate(PARENT_INDICES)
    if parent >= 0
    for edge in ((joint, parent), (parent, joint))
]


class GraphConv(nn.Module):
    """A graph convolution whose edge weights are a learned softmax over each joint's sources.

    Args:
        per_channel: Whether each output channel has separate edge weights. If so, there is no bias.

    Attributes:
        own: The weight matrix that is applied to the joint itself.
        others: The weight matrix that is applied to its neighbors.
        logits: One row per edge. The 17 self-loops come first.
    """

    target_indices: Tensor
    source_indices: Tensor

    def __init__(
        self, in_channels: int, out_channels: int, edges: Edges, per_channel: bool = False
    ) -> None:
        super().__init__()
        self_loops = [(joint, joint) for joint in range(JOINT_COUNT)]
        target_indices, source_indices = torch.tensor(self_loops + edges).T.contiguous()
        self.register_buffer("target_indices", target_indices, persistent=False)
        self.register_buffer("source_indices", source_indices, persistent=False)
        weights = nn.init.xavier_uniform_(torch.empty(2, in_channels, out_channels), gain=1.414)
        self.own = nn.Parameter(weights[0].T.contiguous())
        self.others = nn.Parameter(weights[1].T.contiguous())
        edge_count = len(target_indices)
        self.logits = nn.Parameter(torch.ones(edge_count, out_channels if per_channel else 1))
        bias = torch.empty(out_channels).uniform_(-(out_channels**-0.5), out_channels**-0.5)
        self.bias = None if per_channel else nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        edges = (self.target_indices, self.source_indices)
        shape = (JOINT_COUNT, JOINT_COUNT, self.logits.shape[1])
        adjacency = self.logits.new_full(shape, -torch.inf).index_put(edges, self.logits).softmax(1)
        self_features = apply_linear(x.flatten(1, -2), self.own)
        neighbor_features = apply_linear(x.flatten(1, -2), self.others)
        edge_weights = adjacency[edges][:, None]
        loops = slice(None, JOINT_COUNT)
        neighbors = slice(JOINT_COUNT, None)
        if self.bias is None:
            # Per-channel weights: gather one message per edge, and add it to its target.
            messages = neighbor_features.index_select(0, self.source_indices[neighbors])
            messages = messages * edge_weights[neighbors]
            output = self_features * edge_weights[loops]
            output.index_add_(0, self.target_indices[neighbors], messages)
        else:
            # Weights shared by all channels: one dense matrix multiplication sums the neighbors.
            neighbor_adjacency = adjacency[..., 0] - edge_weights[loops, 0, 0].diag()
            output = self.bias.addcmul(self_features, edge_weights[loops]).flatten(1)
            output = output.addmm(neighbor_adjacency, neighbor_features.flatten(1))
        return output.view(*x.shape[:-1], -1)


def compute_attention_term(layer: Linear, head_vectors: Tensor, x: Tensor) -> Tensor:
    """Return `w · layer(x)`, `(*, H)`, for each head's `w` and its `D` of the layer's outputs.

    An attention score `w · [θ(x_i), φ(x_j)]` is the sum of a term in `i` and a term in `j`. Folding
    `w` into the layer's weights avoids computing both the pairs and the outputs of θ and φ.

    Args:
        head_vectors: The vector `w` of each head, `(H, D)`.
    """
    weight = (head_vectors[..., None] * layer.weight.view(*head_vectors.shape, -1)).sum(1)
    bias = (head_vectors * layer.bias.view(head_vectors.shape)).sum(1)
    return nn.functional.linear(x, weight, bias)
