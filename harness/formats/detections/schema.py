"""The detections that all keypoint readers return, and the validation of their fields."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.skeleton.keypoint_layouts import KEYPOINT_LAYOUTS

Array = NDArray[np.float64]

MAX_FILE_BYTES = 2_000_000_000
MAX_FRAME_COUNT = 2_000_000

type FrameLabel = int | float | str
"""What a file identifies a frame by: a frame number, a timestamp or a file name."""


class Detection(NamedTuple):
    """One person in one frame.

    Attributes:
        points: The x, y and confidence of each keypoint, `(K, 3)`.
        score: The confidence that this is a person. It is infinite if the file states none.
    """

    frame: int
    points: Array
    track_id: int | None = None
    score: float = math.inf


@dataclass
class VideoDetections:
    """The detections of one video.

    Attributes:
        name: Distinguishes the videos of one file. Empty if there is only one.
        frames: The numbers of all frames, including those without detections.
        layout: The keypoint layout, if the file determines it.
        fps: The frame rate, if it is known.
        is_single_track: Whether the format guarantees that all detections are of one person.
    """

    name: str = ""
    detections: list[Detection] = field(default_factory=list)
    frames: range = range(0)
    layout: str | None = None
    fps: float | None = None
    is_single_track: bool = False


@dataclass
class LabeledFrames:
    """The contents of one text file, before its frames are numbered.

    Attributes:
        people_by_label: The detections of each frame. Their `frame` is not set yet.
    """

    people_by_label: dict[FrameLabel, list[Detection]] = field(default_factory=dict)
    layout: str | None = None
    fps: float | None = None


def add_default_confidence(points: Array, expected_ndim: int) -> Array:
    """Return `points` as `(*, K, 3)`, with a confidence of 1 if there is none.

    MediaPipe's landmarks may also be x, y, z, visibility and optionally presence.
    """
    if points.dtype.kind not in "fiu":
        raise ValueError(f"keypoints must be real numbers, got the dtype {points.dtype}")
    is_mediapipe = points.shape[-2:-1] == (KEYPOINT_LAYOUTS["mediapipe33"].point_count,)
    if is_mediapipe and points.shape[-1] in (4, 5):
        points = points[..., [0, 1, 3]]
    if points.ndim == expected_ndim and points.shape[-1] == 4:
        raise ValueError("the points are 3D: each has 4 values, expected x, y and a confidence")
    if points.ndim != expected_ndim or points.shape[-1] not in (2, 3):
        raise ValueError(
            f"keypoints must have {expected_ndim} axes, the last of size 2 or 3, "
            f"got shape {points.shape}"
        )
    ones = np.ones((*points.shape[:-1], 3 - points.shape[-1]))
    return np.concatenate([points, ones], -1)


def parse_layout(value: Any) -> str | None:
    """Return a file's `layout` field, which may be a NumPy scalar."""
    if value is None:
        return None
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "SU":
        raise ValueError(f"`layout` must be a name such as 'coco', got {value!r:.50}")
    return str(array.astype(str).item()) or None


def parse_fps(value: Any) -> float | None:
    """Return a file's `fps` field, which may be a NumPy scalar."""
    try:
        return None if value is None else float(np.asarray(value).item())
    except TypeError, ValueError:
        raise ValueError(f"`fps` must be a number, got {value!r:.50}") from None
