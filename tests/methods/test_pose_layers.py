"""Compares the optimized layers of the pose backbones with their reference definitions."""

import pytest
import scipy.fft
import torch
from torch.nn import functional

from harness_methods.pose.gast_net import CONNECTION_EDGES, GlobalAttention
from harness_methods.pose.layers.graph_conv import GraphConv
from harness_methods.pose.layers.separable_conv import DepthwiseConv, Mish
from harness_methods.pose.layers.temporal import Dropout
from harness_methods.pose.poseformer_v2 import create_dct_matrix
from harness_methods.pose.semgcn import JOINT_PAIRS, NonLocalBlock


def concatenate_pairs(queries, keys):
    """Concatenate every query with every key along the channel dimension."""
    return torch.cat(torch.broadcast_tensors(queries[:, None], keys[None]), -1)


def test_dropout_zeros_entries_and_preserves_mean():
    output = Dropout(0.2)(torch.ones(333, 301))
    assert output.unique().tolist() == [0, 1.25]
    assert output.mean().item() == pytest.approx(1, abs=0.01)


def test_mish_matches_torch(assert_close_with_gradients):
    x = torch.linspace(-100, 100, 2001, requires_grad=True)
    assert_close_with_gradients(Mish()(x), functional.mish(x), x)


@pytest.mark.parametrize("frame_count", [3, 9])
@pytest.mark.parametrize("dilation", [1, 2, 3])
def test_depthwise_conv_matches_torch(assert_close_with_gradients, dilation, frame_count):
    x = torch.randn(2, frame_count, 5, requires_grad=True)
    layer = DepthwiseConv(5, dilation)
    padded = functional.pad(x.mT, (dilation - 1, dilation - 1), "replicate")
    weight = layer.weight.T[:, None]
    expected = functional.conv1d(padded, weight, stride=3, dilation=dilation, groups=5).mT
    assert_close_with_gradients(layer(x), expected, x, layer.weight)


@pytest.mark.parametrize("per_channel", [False, True])
def test_graph_conv_matches_dense_definition(assert_close_with_gradients, per_channel):
    layer = GraphConv(3, 4, CONNECTION_EDGES, per_channel)
    x = torch.randn(17, 2, 3)
    layer.logits.data.normal_()
    edges = (layer.target_indices, layer.source_indices)
    adjacency = torch.zeros(17, 17, 4).index_put(edges, layer.logits.exp())
    adjacency = adjacency / adjacency.sum(1, keepdim=True)
    identity = torch.eye(17)[..., None]
    expected = torch.einsum("jkc,kni,ci->jnc", adjacency * identity, x, layer.own)
    expected += torch.einsum("jkc,kni,ci->jnc", adjacency * (1 - identity), x, layer.others)
    if not per_channel:
        expected += layer.bias
    assert_close_with_gradients(layer(x), expected, layer.logits)


def test_global_attention_matches_pairwise_definition():
    x = torch.randn(17, 2, 8)
    layer = GlobalAttention(8)
    layer.table.data.normal_()
    layer.theta.bias.data.normal_()
    queries, keys, values = (
        projection(x).view(17, 2, 4, 2) for projection in (layer.theta, layer.phi, layer.g)
    )
    pairs = concatenate_pairs(queries, keys)
    scores = functional.leaky_relu((pairs * torch.cat([*layer.w], -1)).sum(-1), 0.2)
    weights = scores.softmax(1) + layer.table.permute(1, 2, 0)[:, :, None]
    expected = torch.einsum("ijnh,jnhd->inhd", weights, values).flatten(2)
    torch.testing.assert_close(layer(x), expected)


def test_non_local_block_matches_pairwise_definition():
    x = torch.randn(17, 2, 8)
    block = NonLocalBlock(8)
    block.out[1].weight.data.fill_(1)
    keys, values = block.keys(x)[torch.tensor(JOINT_PAIRS)].amax(1).chunk(2, -1)
    pairs = concatenate_pairs(block.theta(x), keys)
    attended = torch.einsum("ikn,knd->ind", (pairs @ block.w.flatten()).relu() / 9, values)
    torch.testing.assert_close(block(x), x + block.out(attended), atol=1e-4, rtol=0)


def test_dct_matrix_matches_scipy():
    x = torch.randn(27, dtype=torch.float64)
    torch.testing.assert_close(create_dct_matrix(27) @ x, torch.tensor(scipy.fft.dct(x.numpy())))
