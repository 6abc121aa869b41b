"""The label files that Ultralytics writes for each frame with `save_txt=True`."""

import math
from pathlib import Path

import numpy as np

from harness.formats.detections.schema import Detection, LabeledFrames
from harness.skeleton.keypoint_layouts import KEYPOINT_LAYOUTS

POINTS_START = 5
"""The number of values before the keypoints: the class and the bounding box."""

POINTS_END = POINTS_START + 3 * KEYPOINT_LAYOUTS["coco"].point_count


def read_yolo_frames(path: Path) -> LabeledFrames:
    """Read one frame. Each line is a person, whose coordinates are divided by the image's size."""
    detections = []
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        if not (tokens := line.split()):
            continue
        if not POINTS_END <= len(tokens) <= POINTS_END + 2:
            raise ValueError(
                f"line {line_number} has {len(tokens)} values, expected {POINTS_END} to "
                f"{POINTS_END + 2} as in an Ultralytics pose label"
            )
        points = np.array(tokens[POINTS_START:POINTS_END], np.float64).reshape(-1, 3)
        # The optional score precedes the optional track id, which is an integer.
        extras = tokens[POINTS_END:]
        track_id = int(extras.pop()) if extras and extras[-1].isdecimal() else None
        detections.append(Detection(0, points, track_id, float(extras[0]) if extras else math.inf))
    return LabeledFrames({path.name: detections}, layout="coco")
