"""Train, validation and test splits of rotations, without leakage from neighbors or duplicates."""

from typing import NamedTuple

import numpy as np

from harness.formats.rotations.table import Array
from harness.utils.errors import InputError

BLOCK_PATTERN = "..T..V.T..V.T..V.T.."
"""The split of each of 20 equal blocks: 65% train (.), 15% validation (V) and 20% test (T)."""

GAP_FRACTION = 0.1
"""The fraction of a block that is excluded from training on each side of a held-out block."""

MIN_DISTINCT_ROTATIONS = 40

DUPLICATE_DECIMALS = 5
"""Rotations that are equal after rounding to this many decimals are duplicates."""


class SplitIndices(NamedTuple):
    """The result of `split_rotations`.

    Attributes:
        indices: The row indices of each split, by split name.
        cluster_ids: For each row, the id of its block or of its set of duplicates. Rows with the
            same id are not statistically independent.
        is_blocked: Whether the rows were split in contiguous blocks, and not at random.
    """

    indices: dict[str, Array]
    cluster_ids: Array
    is_blocked: bool


def find_distinct_rotations(matrices: Array) -> tuple[Array, Array]:
    """Deduplicate `matrices` `(N, 3, 3)`.

    Returns:
        As `numpy.unique` does, the index of the first occurrence of each distinct rotation, and
        for each row the index of its distinct rotation.
    """
    # Two rows determine a rotation. Their six int32 values are compared as one 24-byte key.
    keys = np.ascontiguousarray(np.round(matrices[:, :2] * 10**DUPLICATE_DECIMALS), np.int32)
    _, first_indices, inverse_indices = np.unique(
        keys.reshape(-1, 6).view("V24"), return_index=True, return_inverse=True
    )
    return first_indices, inverse_indices.ravel()


def is_sequence(matrices: Array) -> bool:
    """Return whether rotations are significantly closer to a successor than to a random row.

    Lags from 1 to 8 are tested, because the cameras of a rig are interleaved.
    """
    rows = matrices[:100_000].reshape(-1, 9)

    def compute_closer_fraction(lag: int) -> float:
        shuffled_rows = rows[np.random.default_rng(lag).permutation(len(rows))]
        successor_distances = np.abs(rows[:-lag] - rows[lag:]).sum(1)
        random_distances = np.abs(rows[:-lag] - shuffled_rows[lag:]).sum(1)
        return float((successor_distances < random_distances).mean())

    threshold = 0.5 + max(0.05, 2 / len(rows) ** 0.5)
    return any(compute_closer_fraction(lag) > threshold for lag in range(1, min(9, len(rows))))


def split_rotations(matrices: Array, is_trajectory: bool = False) -> SplitIndices:
    """Split `matrices` `(N, 3, 3)` deterministically. Duplicates follow their first occurrence.

    Trajectories and detected sequences are split in contiguous blocks with gaps. Other rotations
    are shuffled with a fixed seed.

    Raises:
        InputError: If there are fewer than `MIN_DISTINCT_ROTATIONS` distinct rotations.
    """
    first_indices, inverse_indices = find_distinct_rotations(matrices)
    distinct_count = len(first_indices)
    if distinct_count < MIN_DISTINCT_ROTATIONS:
        if distinct_count == 1 and len(matrices) > 1:
            actual = f"all {len(matrices):,} rotations are identical"
        else:
            actual = f"got {distinct_count} distinct rotation{'' if distinct_count == 1 else 's'}"
        raise InputError(
            f"{actual}; training and testing need at least {MIN_DISTINCT_ROTATIONS} distinct ones"
        )

    ranks = first_indices.argsort().argsort()
    is_blocked = is_trajectory or is_sequence(matrices[np.sort(first_indices)])
    if not is_blocked:
        ranks = np.random.default_rng(0).permutation(distinct_count)[ranks]
    positions = (ranks + 0.5) * len(BLOCK_PATTERN) / distinct_count  # In units of blocks.
    block_indices = positions.astype(int)

    codes = np.array([*BLOCK_PATTERN, "."])  # The last gap extends one block past the pattern.
    is_train = codes[block_indices] == "."
    if is_blocked:
        is_train &= codes[(positions - GAP_FRACTION).astype(int)] == "."
        is_train &= codes[(positions + GAP_FRACTION).astype(int)] == "."
    masks = {
        "train": is_train,
        "validation": codes[block_indices] == "V",
        "test": codes[block_indices] == "T",
    }
    indices = {name: np.flatnonzero(mask[inverse_indices]) for name, mask in masks.items()}
    cluster_ids = block_indices[inverse_indices] if is_blocked else inverse_indices
    return SplitIndices(indices, cluster_ids, is_blocked)


def index_assigned_splits(
    matrices: Array, split_names: Array, duplicate_ids: Array, is_trajectory: bool = False
) -> SplitIndices:
    """Return the indices and clusters of the splits that `split_names` `(N,)` assigns.

    Args:
        duplicate_ids: The second result of `find_distinct_rotations(matrices)`.

    Raises:
        InputError: If a split has fewer than two distinct rotations.
    """
    indices = {
        name: np.flatnonzero(split_names == name) for name in ("train", "validation", "test")
    }
    for name, split_indices in indices.items():
        if (distinct_count := len(np.unique(duplicate_ids[split_indices]))) < 2:
            raise InputError(
                f"the split column leaves {distinct_count} distinct {name} rotations, expected at "
                "least 2; remove the column to split the rows automatically"
            )

    is_blocked = is_trajectory or is_sequence(matrices[indices["test"]])
    cluster_ids = duplicate_ids
    if is_blocked:
        cluster_ids = np.zeros_like(duplicate_ids)
        for split_indices in indices.values():
            positions = np.arange(len(split_indices)) / len(split_indices)
            cluster_ids[split_indices] = positions * BLOCK_PATTERN.count("T")
    return SplitIndices(indices, cluster_ids, is_blocked)
