"""The MLP head that maps image features to the parameters of a distribution."""

from torch import nn


def create_mlp_head(in_features: int, width: int, out_features: int) -> nn.Module:
    """Return an MLP with two hidden layers of `width` units, each with layer normalization."""
    return nn.Sequential(
        nn.Linear(in_features, width),
        nn.LayerNorm(width),
        nn.LeakyReLU(),
        nn.Linear(width, width),
        nn.LayerNorm(width),
        nn.LeakyReLU(),
        nn.Linear(width, out_features),
    )
