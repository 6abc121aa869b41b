"""Symmetry groups as rotation matrices `(K, 3, 3)` in float64, with the identity first.

A symmetry `S` acts in the object's frame: the poses `R` and `R S` are indistinguishable.
"""

import math
from collections.abc import Sequence

import roma
import torch
from torch import Tensor

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def make_cyclic_group(axis: Sequence[float], order: int) -> Tensor:
    """Return `order` evenly spaced rotations about `axis`."""
    direction = torch.tensor(axis, dtype=torch.float64)
    angles = torch.arange(order, dtype=torch.float64) * (2 * math.pi / order)
    rotations: Tensor = roma.rotvec_to_rotmat(angles[:, None] * direction / direction.norm())
    return rotations


def _multiply_groups(*factors: Tensor) -> Tensor:
    """Return all products of one element of each factor. The last factor varies fastest."""
    products = factors[0]
    for factor in factors[1:]:
        products = (products[:, None] @ factor).flatten(0, 1)
    return products


def make_tetrahedral_group() -> Tensor:
    """Return the 12 symmetries of a tetrahedron with the two-fold axes z and (1, ±1, 0)."""
    return _multiply_groups(
        make_cyclic_group((0, 0, 1), 2),
        make_cyclic_group((1, 1, 0), 2),
        make_cyclic_group((math.sqrt(2), 0, 1), 3),
    )


def make_octahedral_group() -> Tensor:
    """Return the 24 symmetries of an axis-aligned cube."""
    return _multiply_groups(
        make_cyclic_group((0, 0, 1), 4),
        make_cyclic_group((1, 0, 0), 2),
        make_cyclic_group((1, 1, 1), 3),
    )


def make_icosahedral_group() -> Tensor:
    """Return the 60 symmetries of an icosahedron with a vertex at `(1, GOLDEN_RATIO, 0)`."""
    return _multiply_groups(
        make_cyclic_group((0, 0, 1), 2),
        make_cyclic_group((1, 0, 0), 2),
        make_cyclic_group((1, 1, 1), 3),
        make_cyclic_group((1, GOLDEN_RATIO, 0), 5),
    )


def make_conical_group() -> Tensor:
    """Return 360 rotations about z, one degree apart."""
    return make_cyclic_group((0, 0, 1), 360)


def make_cylindrical_group() -> Tensor:
    """Return the conical group, followed by its products with a 180° rotation about x."""
    return _multiply_groups(make_cyclic_group((1, 0, 0), 2), make_conical_group())
