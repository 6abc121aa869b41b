"""The keypoint orders of detectors, and how well a clip's geometry agrees with each."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from harness.skeleton.joints import HEAD, JOINT_COUNT, LIMBS, PELVIS, SPINE, THORAX
from harness.utils.errors import InputError, make_unknown_name_error

LIMB_JOINTS = [joint for limb in LIMBS for joint in limb]
HIPS = [1, 4]
SHOULDERS = [11, 14]

# fmt: off
SEGMENT_LENGTHS_MM = {
    (1, 2): 425, (4, 5): 425,      # thighs
    (2, 3): 425, (5, 6): 425,      # shins
    (11, 12): 290, (14, 15): 290,  # upper arms
    (12, 13): 240, (15, 16): 240,  # forearms
    (1, 14): 500, (4, 11): 500,    # sides of the torso
    (11, HEAD): 330, (14, HEAD): 330,
    (1, 4): 240, (11, 14): 380,
}
"""The typical 3D distance between pairs of joints. Projection can only shorten a segment."""
# fmt: on

FACE_TO_BODY_RATIO = 0.25
"""The largest typical spread of the face keypoints, relative to the spread of the limb joints."""

MIN_FACE_POINT_COUNT = 3

ANCHOR_RADIUS_MM = 180
"""The typical distance of a keypoint from its anchor: see `KeypointLayout`."""

MAX_ELONGATION = 2.1
"""The largest result of `measure_elongation` that is accepted for a human body."""

DECISIVE_ELONGATION_RATIO = 1.4
"""One layout is preferred to another only if their elongations differ by this factor."""

MAX_SAMPLED_FRAME_COUNT = 2000


class KeypointLayout(NamedTuple):
    """The order of a detector's keypoints.

    Attributes:
        limb_indices: The keypoints of the right leg, left leg, left arm and right arm.
        head_indices: The keypoints whose mean is the head joint.
        anchors: Maps other keypoints to the keypoints whose mean they are close to, such as a
            heel to its ankle. They distinguish layouts with the same `point_count`.
    """

    point_count: int
    limb_indices: list[int]
    head_indices: list[int]
    anchors: Mapping[int, list[int]] = frozendict()


_COCO_LAYOUT = KeypointLayout(17, [12, 14, 16, 11, 13, 15, 5, 7, 9, 6, 8, 10], [0, 1, 2, 3, 4])
KEYPOINT_LAYOUTS = {
    "coco": _COCO_LAYOUT,
    "h36m": KeypointLayout(
        17, LIMB_JOINTS, [HEAD], {PELVIS: HIPS, SPINE: HIPS + SHOULDERS, THORAX: SHOULDERS}
    ),
    "openpose18": KeypointLayout(18, [8, 9, 10, 11, 12, 13, 5, 6, 7, 2, 3, 4], [0, 14, 15, 16, 17]),
    "body25": KeypointLayout(
        25,
        [9, 10, 11, 12, 13, 14, 5, 6, 7, 2, 3, 4],
        [0, 15, 16, 17, 18],
        {1: [2, 5], 8: [9, 12], 21: [14], 24: [11]},
    ),
    "body25b": _COCO_LAYOUT._replace(point_count=25, anchors={21: [15], 24: [16]}),
    "halpe26": _COCO_LAYOUT._replace(point_count=26),
    "mediapipe33": KeypointLayout(
        33, [24, 26, 28, 23, 25, 27, 11, 13, 15, 12, 14, 16], [0, 2, 5, 7, 8]
    ),
    "wholebody133": _COCO_LAYOUT._replace(point_count=133),
    "halpe136": _COCO_LAYOUT._replace(point_count=136),
}
_LAYOUT_ALIASES = {
    "coco17": "coco",
    "human36m": "h36m",
    "coco18": "openpose18",
    "halpe": "halpe26",
    "mediapipe": "mediapipe33",
    "blazepose": "mediapipe33",
    "cocowholebody": "wholebody133",
}


def find_layout_names(point_count: int) -> list[str]:
    """Return the names of the layouts with `point_count` points. Raise if there is none."""
    counts = {name: layout.point_count for name, layout in KEYPOINT_LAYOUTS.items()}
    if point_count not in counts.values():
        choices = ", ".join(f"{name} ({count})" for name, count in counts.items())
        raise InputError(f"no layout has {point_count} points; expected one of {choices}")
    return [name for name, count in counts.items() if count == point_count]


def resolve_layout_name(name: str | None, points: Tensor) -> str:
    """Return the key in `KEYPOINT_LAYOUTS` for `points` `(T, K, 2)`, which are NaN if missing.

    Args:
        name: The declared layout, in any case and punctuation, or `None` to select it by `K` and
            by the geometry.

    Raises:
        InputError: If the layout is ambiguous, or another one fits the geometry decisively better.
    """
    point_count = points.shape[1]
    key = None if name is None else _parse_layout_name(name, point_count)
    candidates = find_layout_names(point_count)
    if len(candidates) == 1:
        return candidates[0]

    elongations = {candidate: measure_elongation(points, candidate) for candidate in candidates}
    best, runner_up = sorted(candidates, key=elongations.__getitem__)[:2]
    # A tight cluster of face points is decisive too: the other layouts read them as limb joints.
    is_decisive = elongations[best] <= MAX_ELONGATION and (
        elongations[runner_up] > DECISIVE_ELONGATION_RATIO * elongations[best]
        or _has_clustered_face(points, best)
    )
    if key is None:
        # Datasets use many orders of 17 points, so the better of two is not evidence enough.
        if not is_decisive or point_count == JOINT_COUNT:
            raise InputError(
                f"the layout of {point_count} points is ambiguous; "
                f"pass --layout {' or '.join(candidates)}"
            )
        return best
    if is_decisive and key != best and math.isfinite(elongations[key]):
        raise InputError(
            f"the points' geometry shows that the layout is {best}, not {key}; pass --layout {best}"
        )
    return key


def _has_clustered_face(points: Tensor, layout: str) -> bool:
    face = points[:, KEYPOINT_LAYOUTS[layout].head_indices]
    has_face = face.isfinite().all(-1).sum(1) >= MIN_FACE_POINT_COUNT
    return bool(_measure_face_size(points[has_face], layout).nanmedian() < 1)


def _parse_layout_name(name: str, point_count: int) -> str:
    key = re.sub(r"[\W_]", "", name.lower())
    key = _LAYOUT_ALIASES.get(key, key)
    if key not in KEYPOINT_LAYOUTS:
        raise make_unknown_name_error("layout", name, KEYPOINT_LAYOUTS)
    if (expected_count := KEYPOINT_LAYOUTS[key].point_count) != point_count:
        raise InputError(f"the layout {key} has {expected_count} points, got {point_count}")
    return key


def select_joints(points: Tensor, layout: str) -> Tensor:
    """Return the limb and head joints `(T, 17, D)` of `points` `(T, K, D)`. The others are 0."""
    joints = points.new_zeros(len(points), JOINT_COUNT, points.shape[-1])
    joints[:, LIMB_JOINTS] = points[:, KEYPOINT_LAYOUTS[layout].limb_indices]
    joints[:, HEAD] = points[:, KEYPOINT_LAYOUTS[layout].head_indices].nanmean(1)
    return joints


def sample_frames(points: Tensor) -> Tensor:
    """Return evenly spaced frames of `points` `(T, K, D)`, skipping those that are all NaN."""
    (indices,) = points.isfinite().flatten(1).any(1).nonzero(as_tuple=True)
    return points[indices[:: len(indices) // MAX_SAMPLED_FRAME_COUNT + 1]]


def compute_segment_vectors(joints: Tensor) -> Tensor:
    """Return a vector `(T, S, D)` for each segment in `SEGMENT_LENGTHS_MM`."""
    starts, ends = map(list, zip(*SEGMENT_LENGTHS_MM, strict=True))
    return joints[:, ends] - joints[:, starts]


def compute_segment_scales(joints: Tensor) -> Tensor:
    """Return the length `(T, S)` of each segment divided by its typical length."""
    typical_lengths = torch.tensor(list(SEGMENT_LENGTHS_MM.values())).to(joints)
    scales: Tensor = compute_segment_vectors(joints).norm(dim=-1) / typical_lengths
    return scales


def measure_elongation(points: Tensor, layout: str) -> float:
    """Return how far `points` `(T, K, 2)` are from human proportions when read as `layout`.

    The least foreshortened segments of a body agree on one scale, whatever the pose and the view,
    while a wrong layout connects distant points.

    Returns:
        The median over frames of the largest scale divided by the upper tercile of the scales,
        or of the face's size relative to `FACE_TO_BODY_RATIO` if that is larger.
        It is about 1.2 for a human body, and infinite if there is nothing to measure.
    """
    points = sample_frames(points)
    if not len(points):
        return math.inf
    joints = select_joints(points, layout)
    segment_scales = compute_segment_scales(joints)
    anchor_scales = [
        (points[:, index] - points[:, anchor].mean(1)).norm(dim=-1) / ANCHOR_RADIUS_MM
        for index, anchor in KEYPOINT_LAYOUTS[layout].anchors.items()
    ]
    largest_scales = torch.column_stack([segment_scales, *anchor_scales]).nan_to_num(0).amax(1)
    face_ratios = _measure_face_size(points, layout)
    segment_ratios = largest_scales / segment_scales.nanquantile(2 / 3, dim=1)
    elongation = segment_ratios.maximum(face_ratios.nan_to_num(0)).nanmedian().item()
    return math.inf if math.isnan(elongation) else elongation


def _measure_face_size(points: Tensor, layout: str) -> Tensor:
    """Return the spread `(T,)` of the face points, in units of its largest typical value."""
    face_spread = _compute_spread(points[:, KEYPOINT_LAYOUTS[layout].head_indices])
    body_spread = _compute_spread(points[:, KEYPOINT_LAYOUTS[layout].limb_indices])
    return face_spread / (FACE_TO_BODY_RATIO * body_spread)


def _compute_spread(points: Tensor) -> Tensor:
    """Return the mean distance `(T,)` of `points` `(T, K, 2)` from their centroid."""
    spread: Tensor = (points - points.nanmean(1, keepdim=True)).norm(dim=-1).nanmean(1)
    return spread
