"""Conversion of a detector's 2D keypoints (x right, y down) to the input of a pose method.

Only the points that every detector provides are used: twelve on the limbs and one for the head.
The other four joints are interpolated from them, so a model accepts any layout regardless of the
one it was trained on.
"""

import numpy as np
import torch
from torch import Tensor

from harness.skeleton.joints import HEAD, JOINT_NAMES, NECK, PARENT_INDICES, PELVIS, SPINE, THORAX
from harness.skeleton.keypoint_layouts import HIPS, SHOULDERS, resolve_layout_name, select_joints
from harness.utils.errors import InputError

TOTAL_BONE_LENGTH = 8.0
"""The sum of the bone lengths in a standardized frame. It keeps coordinates within about ±2."""

MIN_TRAINING_CONFIDENCE = 0.05


def mask_missing_keypoints(points: Tensor, min_confidence: float) -> Tensor:
    """Return the coordinates `(*, K, 2)`, with NaN for each undetected keypoint.

    A keypoint is undetected if it is not finite, has a confidence below `min_confidence`, or is
    (0, 0), which is how OpenPose and COCO mark it.

    Args:
        points: Coordinates `(*, K, 2)`, or coordinates and confidences `(*, K, 3)`.
    """
    is_missing = ~points.isfinite().all(-1) | (points[..., :2] == 0).all(-1)
    if points.shape[-1] == 3:
        is_missing |= points[..., 2] < min_confidence
    return points[..., :2].masked_fill(is_missing[..., None], torch.nan)


def keypoints_to_joints(points: Tensor, layout: str | None) -> Tensor:
    """Convert a clip `(T, K, 2 or 3)` in a detector's layout to standardized joints `(T, 17, 2)`.

    Missing keypoints are interpolated over time.

    Raises:
        InputError: If the points contradict `layout`, or a joint is missing in every frame.
    """
    points = mask_missing_keypoints(points.double(), MIN_TRAINING_CONFIDENCE)
    joints = select_joints(points, resolve_layout_name(layout, points))
    if missing_names := find_undetected_joints(joints):
        raise InputError(
            f"every joint must be detected at least once, but no frame shows {missing_names}"
        )
    return complete_joints(joints)


def find_undetected_joints(joints: Tensor) -> str:
    """Return the comma-separated names of the `joints` `(T, 17, 2)` that are NaN in all frames."""
    is_always_missing = joints.isnan().any(-1).all(0)
    return ", ".join(JOINT_NAMES[joint] for joint in is_always_missing.nonzero()[:, 0])


def complete_joints(joints: Tensor) -> Tensor:
    """Interpolate the NaNs in the result of `select_joints` over time, and standardize it."""
    # Interpolate relative to the torso, so that a missing point follows the body's movement.
    torso_center = _interpolate_missing(joints[:, HIPS + SHOULDERS]).mean(1, keepdim=True)
    return standardize_keypoints(_interpolate_missing(joints - torso_center)).float()


def _interpolate_missing(points: Tensor) -> Tensor:
    """Replace each NaN in `points` `(T, *)` by linear interpolation over time."""
    all_series = points.flatten(1).T.cpu().numpy().copy()
    frames = np.arange(len(points))
    for series in all_series:
        is_nan = np.isnan(series)
        if is_nan.any():
            series[is_nan] = np.interp(frames[is_nan], frames[~is_nan], series[~is_nan])
    return torch.from_numpy(all_series.T).reshape(points.shape).to(points)


def standardize_keypoints(points: Tensor) -> Tensor:
    """Center each frame of `points` `(*, 17, 2)` on the pelvis and scale to `TOTAL_BONE_LENGTH`.

    The pelvis, thorax, spine and neck are first replaced by the midpoints of their neighbors.
    """
    points = points.clone()
    for joint, neighbors in (
        (PELVIS, HIPS),
        (THORAX, SHOULDERS),
        (SPINE, [PELVIS, THORAX]),
        (NECK, [THORAX, HEAD]),
    ):
        points[..., joint, :] = points[..., neighbors, :].mean(-2)
    bone_lengths = (points[..., 1:, :] - points[..., PARENT_INDICES[1:], :]).norm(dim=-1)
    scale: Tensor = TOTAL_BONE_LENGTH / bone_lengths.sum(-1).clamp_min(1e-12)
    return (points - points[..., :1, :]) * scale[..., None, None]
