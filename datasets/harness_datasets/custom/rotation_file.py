"""A user-provided file of rotations, as the dataset that the `fit` command trains on."""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch

import harness
from harness.core.dataset import SplitName
from harness.data.rotation_statistics import compute_gimbal_lock_fractions
from harness.data.splitting import (
    SplitIndices,
    find_distinct_rotations,
    index_assigned_splits,
    split_rotations,
)
from harness.formats.rotations.errors import OptionSyntax, RotationOptionError
from harness.formats.rotations.reader import RotationData, group_by_object, read_rotations
from harness.formats.rotations.table import Array
from harness.utils.errors import make_unknown_name_error
from harness.utils.hashing import compute_digest
from harness_datasets.common.split_names import find_split_name, parse_split_name
from harness_datasets.common.validation_split import finalize_splits

MAX_SPLIT_SIZES = {"train": 10_000_000, "validation": 4096, "test": 50_000}
"""A larger split is subsampled with a constant stride."""


class RotationFileDataset(harness.Dataset):
    """The rotations in the `--data` file: a table, an array, a trajectory or a tool's export.

    Args:
        convention: The rotation convention, if the file does not determine it.
        columns: The columns of the rotation, by name or by 1-based index.
        object: The object to use, if the file has several.
        skip_invalid: Whether to skip the rows that are not rotations.
    """

    def __init__(
        self,
        path: Path | None = None,
        convention: str | None = None,
        columns: tuple[str, ...] = (),
        object: str = "",
        skip_invalid: bool = False,
    ) -> None:
        if path is None:
            raise harness.InputError("this dataset reads a file of rotations; pass it as --data")
        super().__init__(path)
        try:
            self.file_data = read_rotations(path, convention, columns, skip_invalid=skip_invalid)
        except RotationOptionError as error:
            raise harness.InputError(error.format_message(OptionSyntax.SETTINGS)) from None
        matrices_by_object = group_by_object(self.file_data)
        if object not in matrices_by_object:
            raise make_unknown_name_error("object", object, matrices_by_object)
        self.matrices = matrices_by_object[object]
        self.split_names = _parse_split_column(self.file_data, path)
        if self.split_names is None:
            self.splits = split_rotations(self.matrices, self.file_data.is_trajectory)
        else:
            self.splits = self._apply_split_column(self.split_names, object)

    def _apply_split_column(self, split_names: Array, object_name: str) -> SplitIndices:
        data = self.file_data
        rows = np.array(data.labels["object"]) == object_name if object_name else slice(None)
        _, duplicate_ids = find_distinct_rotations(self.matrices)
        splits = finalize_splits(
            split_names[rows].tolist(),
            duplicate_ids.tolist(),
            [f"row {number}" for number in data.row_numbers[rows].tolist()],
            [range(len(self.matrices))],
        )
        return index_assigned_splits(
            self.matrices, np.array(splits, dtype=object), duplicate_ids, data.is_trajectory
        )

    def source(self) -> harness.Source:
        all_matrices = self.file_data.matrices
        content_hash = hashlib.sha256(all_matrices.astype("float32").tobytes()).hexdigest()
        split_hash = hashlib.sha256(self.splits.indices["test"].tobytes()).hexdigest()
        if self.split_names is not None:
            content_hash = compute_digest(content_hash, self.split_names.tolist())
        return harness.Source(
            name=f"file-{content_hash[:8]}",
            about=f"{len(all_matrices):,} rotations, read as {self.file_data.interpretation}. "
            f"{self._describe_splits()}",
            fingerprint=content_hash + split_hash,
        )

    def _describe_splits(self) -> str:
        if self.split_names is not None:
            return "They are split by the file's column. Copies of held-out rotations are excluded."
        if self.splits.is_blocked:
            strategy = "in blocks, since adjacent rows are correlated"
        else:
            strategy = "at random"
        if len(self.matrices) < len(self.file_data.matrices):
            strategy += ", one object at a time"
        return f"They are split {strategy}, with 20% for the test split. Duplicates share a split."

    def split(self, name: SplitName) -> harness.Split:
        indices = self.splits.indices[name]
        indices = indices[:: math.ceil(len(indices) / MAX_SPLIT_SIZES[name])]
        return harness.Split(
            torch.from_numpy(self.matrices[indices]).float(),
            torch.zeros(len(indices), dtype=torch.long),
            units=torch.from_numpy(self.splits.cluster_ids[indices]),
        )

    def facts(self) -> dict[str, float]:
        return compute_gimbal_lock_fractions(self.matrices)


def _parse_split_column(file_data: RotationData, path: Path) -> Array | None:
    """Return the split name of each rotation, or None if the file assigns no test split.

    A column such as `phase` assigns the splits only if one of its values means "test".
    """
    cells = file_data.labels.get("split", [])
    distinct_cells = dict.fromkeys(cells)
    if "test" not in map(find_split_name, distinct_cells):
        return None
    names = {cell: parse_split_name(cell, f"{path}, split column") for cell in distinct_cells}
    return np.array([names[cell] for cell in cells])
