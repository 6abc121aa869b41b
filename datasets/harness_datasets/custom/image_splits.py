"""Assigning the rows of an image table to classes and splits."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

import harness
from harness.core.dataset import SPLITS, SplitName
from harness.data.splitting import split_rotations
from harness.formats.rotations.reader import RotationData
from harness_datasets.common.label_columns import CLASS, LabelColumns, select_label_columns
from harness_datasets.common.split_names import infer_splits_from_paths, parse_split_name
from harness_datasets.common.validation_split import finalize_splits


def assign_splits(
    table: RotationData, requested: LabelColumns, pixel_hashes: Sequence[str]
) -> dict[str, dict[str, np.ndarray]]:
    """Return indices into `table`, by class name and then by split.

    Args:
        requested: The user's choice of the split and class columns.
        pixel_hashes: One for each row. Copies of held-out images are in no split.
    """
    file_names = table.labels["file"]
    columns = {name: cells for name, cells in table.other_columns.items() if cells != file_names}
    selected = select_label_columns(columns, CLASS, requested)
    indices_by_class = _group_by_class(table, selected.group)

    splits: list[SplitName | None] = []
    if selected.split:
        rows = zip(columns[selected.split], table.row_numbers, strict=True)
        splits += [parse_split_name(text, f"row {row}") for text, row in rows]
    elif requested.split is None:
        paths = [PurePosixPath(name.replace("\\", "/")) for name in file_names]
        splits += infer_splits_from_paths(paths) or []
    splits = splits or _split_automatically(table, indices_by_class)
    splits = finalize_splits(splits, pixel_hashes, file_names, indices_by_class.values())

    items_by_class: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for class_name, indices in indices_by_class.items():
        for split in SPLITS:
            split_indices = [index for index in indices if splits[index] == split]
            if not split_indices:
                has_copies = len({pixel_hashes[index] for index in indices}) < len(indices)
                suffix = " that are not copies of held-out images" if has_copies else ""
                raise harness.InputError(f"the class {class_name!r} has no {split} images{suffix}")
            items_by_class[class_name][split] = np.array(split_indices)
    return dict(items_by_class)


def _group_by_class(table: RotationData, class_column: str | None) -> dict[str, list[int]]:
    """Return each class's row indices, sorted by name. "all" is reserved for the average."""
    names = table.other_columns[class_column] if class_column else ["object"] * len(table.matrices)
    indices_by_class = defaultdict(list)
    for index, name in enumerate(names):
        if name in ("", "all"):
            raise harness.InputError(
                f"row {table.row_numbers[index]} needs a class other than 'all' in the column "
                f"{class_column!r}, got {name!r}"
            )
        indices_by_class[name].append(index)
    return dict(sorted(indices_by_class.items()))


def _split_automatically(
    table: RotationData, indices_by_class: dict[str, list[int]]
) -> list[SplitName | None]:
    """Split each class by its rotations. Rows in the gaps between blocks are in no split."""
    splits: list[SplitName | None] = [None] * len(table.matrices)
    for class_name, indices in indices_by_class.items():
        try:
            subsets = split_rotations(table.matrices[indices]).indices
        except harness.InputError as error:
            raise harness.InputError(f"class {class_name}: {error}") from None
        for split in SPLITS:
            for subset_index in subsets[split]:
                splits[indices[subset_index]] = split
    return splits
