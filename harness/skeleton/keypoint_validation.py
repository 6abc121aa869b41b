"""Checks that keypoints are what a trained model expects: a 2D body, in one unit, with y down."""

import math
from typing import Literal

import torch
from torch import Tensor

from harness.skeleton.joints import LEG_LENGTH_MM
from harness.skeleton.keypoint_layouts import (
    HIPS,
    MAX_ELONGATION,
    SEGMENT_LENGTHS_MM,
    SHOULDERS,
    compute_segment_scales,
    compute_segment_vectors,
    find_layout_names,
    measure_elongation,
    resolve_layout_name,
    sample_frames,
    select_joints,
)
from harness.skeleton.keypoints import find_undetected_joints, mask_missing_keypoints
from harness.utils.errors import InputError

type YAxis = Literal["down", "up"]

LIMB_BONE_COUNT = 8
"""The limb bones are the first entries of `SEGMENT_LENGTHS_MM`, in left-right pairs."""

ANKLES = [3, 6]
SHOULDER_HEIGHT_MM = LEG_LENGTH_MM + SEGMENT_LENGTHS_MM[1, 14]

DEFAULT_MIN_CONFIDENCE = 0.3
"""MMPose's threshold for drawing. Such detectors also output the joints that are out of view."""

CONFIDENCE_RANGE = (-0.05, 6.0)
"""A heatmap's maximum can be slightly negative, and AlphaPose's confidences reach 6."""

MISSING_CONFIDENCE = -1
MAX_OUTLIER_FRACTION = 0.02

MAX_METRIC_SPREAD = 2
"""An upper bound on the standard deviation of one body's points, if they are in meters."""

MIN_UPRIGHTNESS = -0.4
"""The smallest result of `measure_uprightness` that is accepted without an explicit `y_axis`."""


def select_confident_points(points: Tensor, min_confidence: float) -> Tensor:
    """Return the coordinates `(N, K, 2)` of `points` `(N, K, 2 or 3)`, with NaN where missing.

    Raises:
        InputError: If the third value is a coordinate, or no confidence reaches `min_confidence`.
    """
    if not 0 <= min_confidence < math.inf:
        raise InputError(f"--min-confidence must be at least 0, got {min_confidence:g}")
    points = points.double()
    if points.shape[-1] == 3:
        is_present = mask_missing_keypoints(points, -math.inf).isfinite().all(-1)
        confidences = points[..., 2][is_present]
        if len(confidences):
            _check_third_value(points, confidences)
            if confidences.max() < min_confidence:
                raise InputError(
                    f"the highest confidence of a keypoint is {confidences.max():g}, expected at "
                    f"least {min_confidence:g}; pass a lower --min-confidence to use them"
                )
    return mask_missing_keypoints(points, min_confidence)


def _check_third_value(points: Tensor, values: Tensor) -> None:
    """Raise if `values`, the third value of the detected `points` `(N, K, 3)`, are coordinates."""
    low, high = CONFIDENCE_RANGE
    is_outlier = ((values < low) & (values != MISSING_CONFIDENCE)) | (values > high)
    if is_outlier.double().mean() > MAX_OUTLIER_FRACTION or _has_depth(sample_frames(points)):
        raise InputError(
            f"the points are 3D: their third value, from {values.min():.3g} to {values.max():.3g}, "
            "is not a confidence; expected image coordinates x and y, and optionally a confidence "
            "from 0 to 1"
        )


def _has_depth(points: Tensor) -> bool:
    """Return whether the third value of `points` `(N, K, 3)` behaves like a coordinate in meters.

    A depth makes the bone lengths constant and equal on both sides, or exceeds the confidences of
    the detectors that normalize their coordinates. COCO's visibility flags are integers.
    """
    if points[..., :2].std(1).nanmedian() > MAX_METRIC_SPREAD:
        return False
    values = points[..., 2]
    if ((values > 1.2) & (values.frac() > 0)).double().mean() > MAX_OUTLIER_FRACTION:
        return True
    for layout in find_layout_names(points.shape[1]):
        bones = compute_segment_vectors(select_joints(points, layout))[:, :LIMB_BONE_COUNT]
        squares = bones.unflatten(1, (-1, 2)).transpose(1, 2).flatten(0, 1).square()
        deviation_2d, deviation_3d = (
            (lengths - lengths.nanmedian(0).values).abs().nanmean()
            for lengths in (squares[..., :2].sum(-1), squares.sum(-1))
        )
        if deviation_3d < 0.6 * deviation_2d:
            return True
    return False


def extract_joints(
    points: Tensor, layout: str | None, image_size: tuple[float, float] | None, y_axis: YAxis | None
) -> Tensor:
    """Validate one person's `points` `(T, K, 2)`, and return the joints, as `select_joints` does.

    Args:
        layout: The declared layout, or `None` to infer it.
        image_size: The width and height that x and y were divided by, if they are normalized.
        y_axis: The direction of y. `None` means down, provided that the body is not inverted.
    """
    if y_axis not in (None, "down", "up"):
        raise InputError(f"y_axis must be 'down' or 'up', got {y_axis!r}")
    pixels = points if image_size is None else points * _validate_image_size(image_size).to(points)
    layout = resolve_layout_name(layout, pixels)
    joints = select_joints(pixels, layout)
    if missing_names := find_undetected_joints(joints):
        raise InputError(
            f"the whole body must be in view, but no frame shows {missing_names}: "
            "their coordinates are missing, or their confidences are below --min-confidence"
        )
    _check_normalization(sample_frames(points), layout, image_size)
    if (elongation := measure_elongation(pixels, layout)) > MAX_ELONGATION:
        raise InputError(
            f"the points do not form a human body in the layout {layout}: their elongation is "
            f"{elongation:.1f}, expected at most {MAX_ELONGATION}; check the keypoints' order"
        )
    if y_axis is None and measure_uprightness(joints) < MIN_UPRIGHTNESS:
        raise InputError(
            "the body is upside down in most frames; pass --y-axis up if y increases upward, "
            "or --y-axis down if the person is really inverted"
        )
    return joints * joints.new_tensor([1, -1]) if y_axis == "up" else joints


def _validate_image_size(image_size: tuple[float, float]) -> Tensor:
    if len(image_size) != 2 or not all(0 < length < math.inf for length in image_size):
        raise InputError(f"--image-size must be a positive width and height, got {image_size}")
    return torch.tensor(image_size)


def _check_normalization(
    points: Tensor, layout: str, image_size: tuple[float, float] | None
) -> None:
    """Raise unless `image_size` is given exactly if `points` are fractions of an image's size."""
    magnitude = points.abs().nanmedian()
    if image_size is not None:
        if magnitude > 1:
            raise InputError(
                "--image-size applies to coordinates from 0 to 1, but their median magnitude is "
                f"{magnitude:.4g}; omit it for pixel coordinates"
            )
        return
    # Points that are centered on the pelvis are not image coordinates, and have one unit.
    pelvis_offset = select_joints(points, layout)[:, HIPS].mean(1).abs().nanmean()
    if magnitude <= 1 and not pelvis_offset < 0.02 * magnitude:
        raise InputError(
            "the coordinates are normalized, not in pixels; pass the width and height that x and y "
            "were divided by, such as --image-size 1920x1080, or --image-size 1x1 if both have "
            "the same unit"
        )


def measure_uprightness(joints: Tensor) -> float:
    """Return the mean height of the shoulders above the ankles, for `joints` with y down.

    It is about 0.8 for standing, 0 for lying and -0.8 for a handstand. The unit is the shoulder
    height at the scale of the least foreshortened segment, so that a person who lies with the head
    toward the camera does not count as inverted.
    """
    heights = joints[:, ANKLES, 1].nanmean(1) - joints[:, SHOULDERS, 1].nanmean(1)
    scales = compute_segment_scales(joints).nan_to_num(0).amax(1)
    return (heights / (scales * SHOULDER_HEIGHT_MM)).nanmean().item()
