"""An example method. Check it with: python -m harness check my_method.py:MyMethod"""

import roma
import torch

import harness


class Density(harness.RotationDistribution):
    """A Cauchy-like density around a quaternion m: p = w / (w² + (1 − w²) (1 − (q · m)²))²."""

    def __init__(self, inputs, center, width):
        super().__init__(inputs, like=center)
        self.center = center
        self.width = width

    def log_prob(self, value):
        squared_sine = 1 - (roma.rotmat_to_unitquat(value) * self.center).sum(-1) ** 2
        return self.width.log() - 2 * (self.width**2 + (1 - self.width**2) * squared_sine).log()


class MyMethod(harness.Method):
    def __init__(self, features: int = 0, narrowest: float = 0.02):
        super().__init__()
        self.min_width = narrowest
        self.start = torch.nn.Parameter(torch.randn(5) / 4)  # A quaternion and a width logit.
        self.head = torch.nn.Linear(features, 5, bias=False) if features else None

    def forward(self, inputs):
        parameters = self.start if inputs is None else self.start + self.head(inputs)
        width = self.min_width + (2 * parameters[..., 4]).sigmoid()
        return Density(inputs, roma.quat_normalize(parameters[..., :4]), width)
