"""K-means++ selection of initial centers for the components of a mixture on SO(3)."""

from typing import NamedTuple

import roma
import torch
from torch import Tensor

MAX_SAMPLE_COUNT = 8192
"""Initialization uses at most this many rotations at a time."""


class Clustering(NamedTuple):
    """`N` points and `K` centers chosen among them, all as float64 unit quaternions.

    Attributes:
        points: `(N, 4)`.
        centers: `(K, 4)`, in the order of selection.
        distances: The squared sine distance from each point to its nearest center, `(N,)`.
        assignments: The index of that center, `(N,)`.
    """

    points: Tensor
    centers: Tensor
    distances: Tensor
    assignments: Tensor


def compute_squared_sine_distance(rows: Tensor, columns: Tensor) -> Tensor:
    """Return `sin²(θ / 2)`, `(N, *)`, for the rotation angles `θ` between unit quaternions.

    Args:
        rows: Quaternions `(N, 4)`.
        columns: One quaternion `(4,)`, or several, `(4, K)`.
    """
    return (1 - (rows @ columns) ** 2).clamp_min(1e-8)


def init_kmeans_plus_plus(rotations: Tensor, center_count: int) -> Clustering:
    """Choose centers by k-means++ from a random subset of `rotations` `(N, 3, 3)`."""
    subset = rotations[torch.randperm(len(rotations))[:MAX_SAMPLE_COUNT]]
    points = roma.rotmat_to_unitquat(subset).double()
    distances = torch.ones_like(points[:, 0])
    assignments = torch.zeros(len(points), dtype=torch.long)
    centers = []
    for center_index in range(center_count):
        center = points[distances.multinomial(1)[0]]
        centers.append(center)
        center_distances = compute_squared_sine_distance(points, center)
        assignments = assignments.masked_fill(center_distances < distances, center_index)
        distances = distances.minimum(center_distances)
    return Clustering(points, torch.stack(centers), distances, assignments)
