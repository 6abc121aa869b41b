"""Keeping copies of held-out examples out of training."""

import logging
from collections.abc import Hashable, Sequence

from harness.core.dataset import SPLITS, SplitName

logger = logging.getLogger("harness.datasets")


def exclude_copies(
    splits: Sequence[SplitName | None], content_keys: Sequence[Hashable], names: Sequence[str]
) -> list[SplitName | None]:
    """Return `splits`, with `None` for each example that has a copy in a later split.

    The order is that of `SPLITS`: training, validation, test. Test examples are never excluded.

    Args:
        splits: Each example's split, or `None` if it is already excluded.
        content_keys: Equal for examples that are copies of each other.
        names: The examples' names, for the warning.
    """
    last_splits = {
        key: split
        for split in SPLITS
        for key, example_split in zip(content_keys, splits, strict=True)
        if example_split == split
    }
    result = [
        split if last_splits.get(key) == split else None
        for key, split in zip(content_keys, splits, strict=True)
    ]
    if copy_names := [
        name for name, old, new in zip(names, splits, result, strict=True) if old != new
    ]:
        logger.warning(
            "excluding %d copies of held-out examples from training, such as %s",
            len(copy_names),
            copy_names[0],
        )
    return result


def find_non_copies(
    train_keys: Sequence[Hashable], test_keys: Sequence[Hashable], train_names: Sequence[str]
) -> list[bool]:
    """Return, for each training example, whether its content key is that of no test example."""
    splits: list[SplitName] = ["train"] * len(train_keys)
    splits += ["test"] * len(test_keys)
    names = [*train_names, *[""] * len(test_keys)]
    kept_splits = exclude_copies(splits, [*train_keys, *test_keys], names)
    return [split is not None for split in kept_splits[: len(train_keys)]]
