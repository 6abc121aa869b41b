"""Completing the splits that a user's table assigns."""

from collections.abc import Hashable, Iterable, Sequence

from harness.core.dataset import SplitName
from harness_datasets.common.duplicates import exclude_copies

TRAIN_PERCENT = 85
"""The part of the training rows that remains if the validation split is held out from them."""


def finalize_splits(
    splits: Sequence[SplitName | None],
    content_keys: Sequence[Hashable],
    names: Sequence[str],
    groups: Iterable[Sequence[int]],
) -> list[SplitName | None]:
    """Apply `exclude_copies`, and give every group a validation split.

    Args:
        groups: The row indices of each group. A group without validation rows uses its last
            training rows.
    """
    # Copies of test rows are excluded first, so that the validation split is not made of them.
    result = exclude_copies(splits, content_keys, names)
    for indices in groups:
        if all(result[index] != "validation" for index in indices):
            train_indices = [index for index in indices if result[index] == "train"]
            for index in train_indices[len(train_indices) * TRAIN_PERCENT // 100 :]:
                result[index] = "validation"
    return exclude_copies(result, content_keys, names)
