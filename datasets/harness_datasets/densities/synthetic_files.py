"""Rotations in the layout of Liu et al.: `NAME_train.npy` and `NAME_test.npy`, each `(N, 3, 3)`."""

import hashlib
from pathlib import Path

import numpy as np
import roma
import torch
from torch import Tensor

import harness
from harness.core.dataset import SplitName
from harness.utils.hashing import compute_digest
from harness_datasets.common.archive import Archive

FILE_STEMS = ("peak", "cone", "fisher24", "line")
ORTHOGONALITY_TOLERANCE = 1e-3
MAX_ROTATION_COUNT = 10_000_000


class SyntheticFiles:
    """The training and test file of one dataset, from a directory or a zip file."""

    def __init__(self, path: Path, file_stem: str) -> None:
        self.archive = Archive(path, f"{file_stem}_train.npy")
        self.train_rotations = self._read_rotations(f"{file_stem}_train.npy")
        self.test_rotations = self._read_rotations(f"{file_stem}_test.npy")
        # Single rotations may repeat, because a discretized density yields equal samples.
        if self.train_rotations[: len(self.test_rotations)].equal(
            self.test_rotations[: len(self.train_rotations)]
        ):
            raise harness.InputError(
                f"{path}: {file_stem}_train.npy and {file_stem}_test.npy start with the same "
                "rotations; expected independent samples"
            )

    def get_source(self) -> harness.Source:
        """Hash the files of all four datasets, so that their results share one table."""
        names = [f"{stem}_{split}.npy" for stem in FILE_STEMS for split in ("train", "test")]
        file_hashes = []
        for name in filter(self.archive.has_member, names):
            with self.archive.open_member(name) as file:
                file_hashes.append(hashlib.sha256(file.read()).hexdigest())
        about = "Files in the layout of Liu et al., unverified because no checksum is published."
        fingerprint = compute_digest(file_hashes)
        return harness.Source(name=f"files-{fingerprint[:8]}", about=about, fingerprint=fingerprint)

    def get_rotations(self, split: SplitName, validation_count: int) -> Tensor:
        """Return a split in a fixed random order, because a file may be sorted by mode."""
        if len(self.train_rotations) <= validation_count:
            raise harness.InputError(
                f"data.validation must be below the {len(self.train_rotations)} training rotations "
                f"in {self.archive.path}, got {validation_count}; lower --set data.validation"
            )
        rotations = self.test_rotations if split == "test" else self.train_rotations
        shuffled = rotations[np.random.RandomState(0).permutation(len(rotations))]
        if split == "test":
            return shuffled
        return shuffled[validation_count:] if split == "train" else shuffled[:validation_count]

    def _read_rotations(self, name: str) -> Tensor:
        path = self.archive.get_member_path(name)
        with self.archive.open_member(name) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        if array.shape[1:] != (3, 3) or array.dtype.kind != "f":
            raise harness.InputError(
                f"{path} must contain floats of shape (N, 3, 3), got {array.dtype} {array.shape}"
            )
        if not 0 < len(array) <= MAX_ROTATION_COUNT:
            raise harness.InputError(
                f"{path} contains {len(array):,} rotations; expected 1 to {MAX_ROTATION_COUNT:,}"
            )
        matrices = torch.from_numpy(array.astype(np.float32))
        errors = (matrices @ matrices.mT - torch.eye(3)).abs().amax((1, 2))
        is_orthogonal = errors < ORTHOGONALITY_TOLERANCE  # False for NaN.
        invalid_indices = (~is_orthogonal | (matrices.det() < 0)).nonzero()
        if len(invalid_indices):
            raise harness.InputError(
                f"{path}: the matrix at index {invalid_indices[0].item()} is not a rotation; "
                f"expected a positive determinant and orthogonality to {ORTHOGONALITY_TOLERANCE}"
            )
        return matrices


def estimate_modes(rotations: Tensor, start_count: int = 2048, step_count: int = 4) -> Tensor:
    """Estimate modes by mean shift with a 10° kernel, from the first `start_count` rotations."""
    points = rotations[:start_count].flatten(1)
    samples = rotations[: 16 * start_count].flatten(1)
    for _ in range(step_count):
        means = [
            (16 * chunk @ samples.T).clamp_min(-8).softmax(1) @ samples
            for chunk in points.split(64)
        ]
        points = roma.special_procrustes(torch.cat(means).view(-1, 3, 3)).flatten(1)
    return points.view(-1, 3, 3)
