"""An example dataset without images. Its density is known, so its table has an oracle row."""

import math

import roma
import torch

import harness

SPLIT_SIZE = 2000


class Blob(harness.Dataset):
    """Normally distributed rotation vectors. `sigma` must be much smaller than π."""

    def __init__(self, path=None, sigma: float = 0.3):
        super().__init__(path)
        self.sigma = sigma

    def source(self):
        return harness.Source(name="generated", about="A generated blob.", fingerprint="1")

    def split(self, name):
        generator = torch.Generator().manual_seed(["train", "validation", "test"].index(name))
        vectors = self.sigma * torch.randn(SPLIT_SIZE, 3, generator=generator)
        groups = torch.zeros(SPLIT_SIZE, dtype=torch.long)
        return harness.Split(roma.rotvec_to_rotmat(vectors), groups=groups)

    def log_density(self, rotations):
        vectors = roma.rotmat_to_rotvec(rotations)
        log_normal = torch.distributions.Normal(0.0, self.sigma).log_prob(vectors).sum(-1)
        # The Jacobian determinant of the exponential map. SO(3) has the volume 8π².
        log_determinant = 2 * (vectors.norm(dim=-1) / (2 * math.pi)).sinc().log()
        return log_normal + math.log(8 * math.pi**2) - log_determinant
