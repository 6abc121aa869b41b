"""The synthetic datasets of Liu et al. (2023): generated substitutes, or the authors' files."""

from functools import cached_property

import torch
from torch import Tensor

import harness
from harness.core.dataset import SplitName
from harness.geometry.symmetry import make_cyclic_group, make_octahedral_group
from harness_datasets.densities.base import FisherMixtureDataset, create_single_group_split
from harness_datasets.densities.synthetic_files import SyntheticFiles, estimate_modes

RING_POINT_COUNT = 3600
"""The number of rotations that discretize a continuous ring of modes."""


class SyntheticDataset(FisherMixtureDataset):
    """A dataset that is read from `path` if there is one, and generated otherwise.

    With files, `train` and `test` are upper limits, and the validation split is held out from the
    training file.

    Attributes:
        file_stem: The `NAME` in `NAME_train.npy` and `NAME_test.npy`.
    """

    about = (
        "Synthetic substitutes for the datasets of Liu et al., sampled from densities that are "
        "fitted so that their oracle log-likelihoods match the best published scores."
    )
    file_stem: str

    @cached_property
    def _files(self) -> SyntheticFiles | None:
        return None if self.path is None else SyntheticFiles(self.path, self.file_stem)

    def source(self) -> harness.Source:
        return self._files.get_source() if self._files else super().source()

    def prepare(self) -> None:
        if self._files:
            self.split("train")  # Rejects a file with too few rotations before any job starts.

    def split(self, name: SplitName) -> harness.Split:
        if not self._files:
            return super().split(name)
        rotations = self._files.get_rotations(name, self.counts["validation"])
        return create_single_group_split(rotations[: self.counts[name]])

    def log_density(self, rotations: Tensor) -> Tensor | None:
        return None if self._files else super().log_density(rotations)

    def modes(self) -> Tensor:
        if self._files:
            return estimate_modes(self.split("train").targets)
        return self.get_true_modes()

    def get_true_modes(self) -> Tensor:
        """Return the modes `(K, 3, 3)` of the generating density."""
        return super().modes()


class Peak(SyntheticDataset):
    """One sharp mode: a matrix Fisher distribution with F = 5000 I."""

    seed_key = "Peak"
    file_stem = "peak"

    def get_components(self) -> tuple[Tensor, Tensor]:
        return torch.eye(3)[None], torch.full((3,), 5000.0)


class Cone(SyntheticDataset):
    """One thin ring: the z axis has concentration 10,900, and the rotation about it is uniform."""

    seed_key = "Cone"
    file_stem = "cone"

    def get_components(self) -> tuple[Tensor, Tensor]:
        return torch.eye(3)[None], torch.tensor([0, 0, 10_900.0])

    def get_true_modes(self) -> Tensor:
        return make_cyclic_group((0, 0, 1), RING_POINT_COUNT)


class Cube(SyntheticDataset):
    """24 separate modes: matrix Fisher distributions with F = 100 R, for the cube's rotations R."""

    seed_key = "Cube"
    file_stem = "fisher24"

    def get_components(self) -> tuple[Tensor, Tensor]:
        return make_octahedral_group(), torch.full((3,), 100.0)


class Line(SyntheticDataset):
    """Three wide rings that cross at the identity: the x, y or z axis has concentration 13."""

    seed_key = "Line"
    file_stem = "line"

    def get_components(self) -> tuple[Tensor, Tensor]:
        return torch.eye(3).expand(3, 3, 3), 13 * torch.eye(3)

    def get_true_modes(self) -> Tensor:
        axes = torch.eye(3).tolist()
        return torch.cat([make_cyclic_group(axis, RING_POINT_COUNT) for axis in axes])
