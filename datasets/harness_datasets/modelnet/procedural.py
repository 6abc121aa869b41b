"""Procedural furniture with random proportions, built from prisms.

z is up, and the back of each object faces +y. Each design yields its prisms. The order of the
calls to `uniform` determines the data: changing it requires a new `DATA_VERSION`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import harness
from harness_datasets.modelnet.rendered import LazyMesh, MeshCollection
from harness_datasets.rendering.mesh import Mesh
from harness_datasets.rendering.renderer import create_random_state

type Interval = tuple[float, float]
type UniformSampler = Callable[[float, float], float]
type Prism = NDArray[Any]
"""The vertices `(2, N, 3)` of the bottom and the top polygon."""

type Design = Callable[[UniformSampler], Iterator[Prism]]


def _create_prism(
    x: Interval, y: Interval, z: Interval, side_count: int = 4, bottom_scale: float = 1.0
) -> Prism:
    """Create a box, or for a larger `side_count` an approximate cylinder inside that box.

    The bottom polygon is the top one scaled by `bottom_scale`.
    """
    angles = np.pi * (2 * np.arange(side_count) + 1) / side_count
    polygon = np.stack([np.cos(angles), np.sin(angles)], 1) / np.cos(np.pi / side_count)
    center = np.mean([x, y], 1)
    half_size = np.diff([x, y])[:, 0] / 2
    return np.stack(
        [
            np.c_[center + scale * half_size * polygon, np.full(side_count, height)]
            for scale, height in zip((bottom_scale, 1), z, strict=True)
        ]
    )


def _generate_legs(
    uniform: UniformSampler,
    half_width: float,
    half_depth: float,
    height: float,
    x_signs: tuple[int, ...] = (-1, 1),
) -> Iterator[Prism]:
    """Yield a front and a back leg on each side in `x_signs`."""
    thickness = uniform(0.08, 0.16)
    bottom_scale = uniform(0.6, 1)
    for x_sign, y_sign in product(x_signs, (-1, 1)):
        x = (x_sign * (half_width - thickness), x_sign * half_width)
        y = (y_sign * (half_depth - thickness), y_sign * half_depth)
        yield _create_prism(x, y, (0, height), bottom_scale=bottom_scale)


def _generate_drawers(x: Interval, front_y: float, z: Interval, count: int) -> Iterator[Prism]:
    """Yield the front panel and the handle of `count` stacked drawers."""
    center_x = sum(x) / 2
    height = (z[1] - z[0]) / count
    for bottom in z[0] + height * np.arange(count):
        panel_z = (bottom + 0.06, bottom + height)
        yield _create_prism((x[0] + 0.05, x[1] - 0.05), (front_y - 0.05, front_y), panel_z)
        handle_z = (bottom + 0.45 * height, bottom + 0.7 * height)
        yield _create_prism((center_x - 0.12, center_x + 0.12), (front_y - 0.14, front_y), handle_z)


def _generate_bathtub(uniform: UniformSampler) -> Iterator[Prism]:
    half_width = uniform(0.4, 0.6)
    height = uniform(0.5, 0.75)
    thickness = uniform(0.06, 0.14)
    x = (-half_width, half_width)
    yield _create_prism(x, (-1, 1), (0, thickness))
    for wall_x in (-half_width, thickness - half_width), (half_width - thickness, half_width):
        yield _create_prism(wall_x, (-1, 1), (0, height))
    for wall_y in (-1, thickness - 1), (uniform(0.65, 0.85), 1):
        yield _create_prism(x, wall_y, (0, height))
    faucet_z = (height, height + uniform(0.1, 0.35))
    yield _create_prism((-0.06, 0.06), (0.82, 0.94), faucet_z, side_count=8)


def _generate_bed(uniform: UniformSampler) -> Iterator[Prism]:
    half_width = uniform(0.5, 0.95)
    bottom = uniform(0.02, 0.2)
    top = uniform(0.35, 0.55)
    x = (-half_width, half_width)
    yield from _generate_legs(uniform, half_width, 1, bottom)
    yield _create_prism(x, (-1, 1), (bottom, top))  # Mattress.
    yield _create_prism(x, (1, 1.08), (0, top + uniform(0.3, 0.7)))  # Headboard.
    yield _create_prism(x, (-1.06, -1), (bottom, top + uniform(-0.1, 0.15)))  # Footboard.
    for pillow_x in (0.1 - half_width, -0.05), (0.05, half_width - 0.1):
        yield _create_prism(pillow_x, (0.6, 0.95), (top, top + 0.1), side_count=8)


def _generate_chair(uniform: UniformSampler) -> Iterator[Prism]:
    half_width = uniform(0.4, 0.6)
    half_depth = uniform(0.4, 0.55)
    seat_height = uniform(0.7, 1)
    top = uniform(1.6, 2.1)
    x = (-half_width, half_width)
    y = (-half_depth, half_depth)
    back_y = (half_depth - 0.1, half_depth)
    yield from _generate_legs(uniform, half_width, half_depth, seat_height)
    yield _create_prism(x, y, (seat_height, seat_height + uniform(0.06, 0.2)))
    yield _create_prism(x, back_y, (seat_height + max(0, uniform(-0.5, 0.5)), top))
    has_armrests = uniform(0, 1) < 0.35
    for post_x in (-half_width, 0.1 - half_width), (half_width - 0.1, half_width):
        yield _create_prism(post_x, back_y, (seat_height, top))
        if has_armrests:
            yield _create_prism(post_x, y, (seat_height + 0.35, seat_height + 0.43))


def _generate_desk(uniform: UniformSampler) -> Iterator[Prism]:
    half_depth = uniform(0.4, 0.6)
    height = uniform(0.85, 1.15)
    cabinet_offset = uniform(0.2, 0.5)
    cabinet_sign = 1 if uniform(0, 1) < 0.5 else -1
    cabinet_x = (cabinet_offset, 1.0) if cabinet_sign > 0 else (-1.0, -cabinet_offset)
    yield _create_prism((-1.03, 1.03), (-half_depth - 0.03, half_depth), (height, height + 0.07))
    yield _create_prism(cabinet_x, (-half_depth, half_depth), (0, height))
    yield from _generate_drawers(cabinet_x, -half_depth, (0, height), 3)
    yield from _generate_legs(uniform, 1, half_depth, height, x_signs=(-cabinet_sign,))
    back_panel_z = (height * uniform(0.2, 0.8), height)
    yield _create_prism((-1, 1), (half_depth - 0.05, half_depth), back_panel_z)


def _generate_dresser(uniform: UniformSampler) -> Iterator[Prism]:
    half_width = uniform(0.6, 1.1)
    half_depth = uniform(0.3, 0.45)
    bottom = uniform(0.05, 0.25)
    top = uniform(1.1, 1.9)
    x = (-half_width, half_width)
    yield from _generate_legs(uniform, half_width, half_depth, bottom)
    yield _create_prism(x, (-half_depth, half_depth), (bottom, top))
    overhang_x = (-half_width - 0.05, half_width + 0.05)
    yield _create_prism(overhang_x, (-half_depth - 0.08, half_depth), (top, top + 0.06))
    yield from _generate_drawers(x, -half_depth, (bottom, top), int(uniform(3, 6)))


def _generate_monitor(uniform: UniformSampler) -> Iterator[Prism]:
    bottom = uniform(0.2, 0.5)
    height = uniform(1.1, 1.6)
    base_half_width = uniform(0.3, 0.55)
    base_half_depth = uniform(0.25, 0.4)
    yield _create_prism((-1, 1), (-uniform(0.05, 0.15), 0), (bottom, bottom + height))  # Screen.
    yield _create_prism((-0.12, 0.12), (0, uniform(0.1, 0.2)), (0, bottom + height / 2))  # Stand.
    yield _create_prism(
        (-base_half_width, base_half_width),
        (-base_half_depth, base_half_depth),
        (0, 0.05),
        side_count=4 if uniform(0, 1) < 0.5 else 12,
    )


def _generate_night_stand(uniform: UniformSampler) -> Iterator[Prism]:
    half_width = uniform(0.5, 0.75)
    half_depth = uniform(0.4, 0.6)
    top = uniform(1.2, 1.7)
    bottom = top * uniform(0.25, 0.7)
    x = (-half_width, half_width)
    y = (-half_depth, half_depth)
    yield from _generate_legs(uniform, half_width, half_depth, bottom)
    yield _create_prism(x, y, (bottom, top))
    yield _create_prism(x, y, (0.15, 0.2))  # Shelf.
    yield from _generate_drawers(x, -half_depth, (bottom, top), int(uniform(1, 3)))


def _generate_sofa(uniform: UniformSampler) -> Iterator[Prism]:
    half_depth = uniform(0.35, 0.55)
    seat_height = uniform(0.3, 0.45)
    armrest_width = uniform(0.1, 0.25)
    armrest_height = uniform(0.15, 0.3)
    y = (-half_depth, half_depth)
    yield from _generate_legs(uniform, 1, half_depth, 0.1)
    yield _create_prism((-1, 1), y, (0.08, seat_height))
    back_y = (half_depth - uniform(0.15, 0.3), half_depth)
    yield _create_prism((-1, 1), back_y, (seat_height, seat_height + uniform(0.35, 0.55)))
    for armrest_x in (-1, armrest_width - 1), (1 - armrest_width, 1):
        yield _create_prism(armrest_x, y, (seat_height, seat_height + armrest_height))


def _generate_table(uniform: UniformSampler) -> Iterator[Prism]:
    half_depth = uniform(0.45, 0.8)
    height = uniform(0.5, 1.1)
    leg_inset = uniform(0, 0.15)
    yield _create_prism((-1, 1), (-half_depth, half_depth), (height, height + uniform(0.04, 0.15)))
    yield from _generate_legs(uniform, 1 - leg_inset, half_depth - leg_inset, height)


def _generate_toilet(uniform: UniformSampler) -> Iterator[Prism]:
    half_width = uniform(0.4, 0.52)
    bowl_extent = uniform(0.7, 1)
    seat_height = uniform(0.8, 1)
    tank_half_width = uniform(0.45, 0.6)
    yield _create_prism(  # Pedestal.
        (-0.3, 0.3), (-0.45, 0.7), (0, seat_height), side_count=12, bottom_scale=uniform(1, 1.2)
    )
    yield _create_prism(
        (-half_width, half_width),
        (-bowl_extent, 0.4),
        (seat_height / 2, seat_height),
        side_count=12,
        bottom_scale=uniform(0.5, 0.7),
    )
    yield _create_prism(
        (-tank_half_width, tank_half_width),
        (0.4, uniform(0.75, 0.9)),
        (seat_height, uniform(1.6, 2)),
        bottom_scale=uniform(0.8, 1),
    )


DESIGNS: dict[str, Design] = {
    "bathtub": _generate_bathtub,
    "bed": _generate_bed,
    "chair": _generate_chair,
    "desk": _generate_desk,
    "dresser": _generate_dresser,
    "monitor": _generate_monitor,
    "night_stand": _generate_night_stand,
    "sofa": _generate_sofa,
    "table": _generate_table,
    "toilet": _generate_toilet,
}
"""The designs by class name. The names also seed the meshes and their views."""


def build_furniture_mesh(design: Design, seed_key: str) -> Mesh:
    """Sample one object from `design` and triangulate it."""
    triangles = []
    for bottom, top in design(create_random_state("furniture", seed_key).uniform):
        for i in range(len(bottom)):
            triangles.append([bottom[i - 1], bottom[i], top[i]])
            triangles.append([bottom[i - 1], top[i], top[i - 1]])
            if i > 1:
                triangles += [[cap[0], cap[i - 1], cap[i]] for cap in (bottom, top)]
    vertices = np.reshape(triangles, (-1, 3))
    return Mesh.from_arrays(vertices, np.arange(len(vertices)).reshape(-1, 3))


def create_furniture_collection(train_count: int, test_count: int) -> MeshCollection:
    """Create `train_count` training and `test_count` test objects of each class."""

    def create_models(class_name: str, split: str, count: int) -> list[LazyMesh]:
        build_mesh = partial(build_furniture_mesh, DESIGNS[class_name])
        names = (f"{class_name}/{split}/{index}" for index in range(count))
        return [LazyMesh(name, partial(build_mesh, name)) for name in names]

    about = (
        "A synthetic substitute for ModelNet10-SO3: simple furniture that this project generates "
        "and renders. Test objects are unseen in training."
    )
    return MeshCollection(
        harness.Source(name="generated", about=about, fingerprint="furniture"),
        {
            class_name: {
                "train": create_models(class_name, "train", train_count),
                "test": create_models(class_name, "test", test_count),
            }
            for class_name in DESIGNS
        },
    )
