"""Base classes of the unconditional datasets that are sampled from a known density."""

from functools import cached_property
from pathlib import Path

import roma
import torch
from torch import Tensor

import harness
from harness import bingham
from harness.config.validation import Count
from harness.core.dataset import SplitName
from harness.utils.seeding import fork_seeded_rng

DATA_VERSION = 1
"""Increment when the samples change, so that old results are not ranked with new ones."""


class AnalyticDensityDataset(harness.Dataset):
    """A dataset sampled from a density with a closed form.

    A subclass sets the attributes and implements `sample_rotations`, `log_density` and `modes`.

    Attributes:
        about: The description of the data in reports.
        seed_key: Seeds the samples. Changing it changes the data but not the fingerprint.
    """

    about: str
    seed_key: str

    def __init__(
        self,
        path: Path | None = None,
        train: Count = 60_000,
        validation: Count = 2_000,
        test: Count = 12_000,
    ) -> None:
        super().__init__(path)
        self.counts = {"train": train, "validation": validation, "test": test}

    def sample_rotations(self, count: int) -> Tensor:
        """Sample `(count, 3, 3)` rotations with torch's global generator."""
        raise NotImplementedError

    def source(self) -> harness.Source:
        if self.path is not None:
            raise harness.InputError(
                f"this dataset is always generated, so it takes no --data; got {self.path}"
            )
        return harness.Source(name="generated", about=self.about, fingerprint=str(DATA_VERSION))

    def split(self, name: SplitName) -> harness.Split:
        with fork_seeded_rng(self.seed_key, name):
            return create_single_group_split(self.sample_rotations(self.counts[name]))


def create_single_group_split(rotations: Tensor) -> harness.Split:
    return harness.Split(rotations.float(), torch.zeros(len(rotations), dtype=torch.long))


class FisherMixtureDataset(AnalyticDensityDataset):
    """An equally weighted mixture of matrix Fisher distributions, each with `F = R diag(s)`."""

    def get_components(self) -> tuple[Tensor, Tensor]:
        """Return the centers `R`, `(M, 3, 3)`, and the singular values `s`, `(M, 3)` or `(3,)`."""
        raise NotImplementedError

    @cached_property
    def _true_distribution(self) -> bingham.Mixture:
        centers, singular_values = (tensor.double() for tensor in self.get_components())
        frames = bingham.body_frame(roma.rotmat_to_unitquat(centers))
        concentrations = bingham.fisher_to_concentrations(singular_values).expand(len(frames), 3)
        return bingham.Mixture(frames.new_zeros(len(frames)), frames, concentrations)

    def sample_rotations(self, count: int) -> Tensor:
        return self._true_distribution.sample((count,))

    def log_density(self, rotations: Tensor) -> Tensor | None:
        return self._true_distribution.log_prob(rotations)

    def modes(self) -> Tensor:
        centers, _ = self.get_components()
        return centers
