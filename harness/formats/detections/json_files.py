"""The JSON of OpenPose, AlphaPose, MMPose, Ultralytics, MediaPipe and COCO.

The formats nest three kinds of node: a video, a frame and a person. A person without a frame label
belongs to the enclosing frame, so a plain list of people is one frame, unless it is under `frames`.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from harness.formats.detections.schema import (
    Array,
    Detection,
    FrameLabel,
    LabeledFrames,
    add_default_confidence,
    parse_fps,
    parse_layout,
)
from harness.skeleton.keypoint_layouts import KEYPOINT_LAYOUTS

# In each tuple, the first key that a node has is used.
LABEL_KEYS = (
    "frame_id",
    "frame",
    "frame_index",
    "frame_idx",
    "frame_number",
    "image_id",
    "timestamp",
    "timestamp_ms",
)
VIDEO_KEYS = ("instance_info", "annotations", "frames")
PEOPLE_KEYS = ("people", "instances", "bodies")
LANDMARK_KEYS = ("pose_landmarks", "poseLandmarks", "landmarks")
POINT_KEYS = ("pose_keypoints_2d", "keypoints", "joints")
CONFIDENCE_KEYS = ("visible", "visibility", "score", "confidence")
SCORE_KEYS = ("bbox_score", "score", "confidence")
TRACK_KEYS = ("track_id", "idx", "person_id")

JSON_FORMATS = "OpenPose, AlphaPose, MMPose, Ultralytics, MediaPipe or COCO JSON"


def read_json_frames(path: Path) -> LabeledFrames:
    """Read a JSON file. If it is one unlabeled frame, the label is the file's name."""
    try:
        root = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"invalid JSON ({error}); expected {JSON_FORMATS}") from None
    parser = _JsonParser()
    parser.parse_node(root, path.name)
    return parser.frames


class _JsonParser:
    """Collects the frames and the metadata of one file."""

    def __init__(self) -> None:
        self.frames = LabeledFrames()
        self.label_by_image_id: dict[FrameLabel, FrameLabel] = {}

    def parse_node(self, node: Any, label: FrameLabel) -> None:
        """Parse a video, a frame or a person. `label` applies unless `node` has its own."""
        if node is None or node in ([], {}):
            self._add_people([], label)
        elif isinstance(node, list):
            self._parse_list(node, label)
        elif isinstance(node, dict):
            self._parse_object(node, label)
        else:
            raise ValueError(f"found the value {node!r:.50}; expected {JSON_FORMATS}")

    def _parse_list(self, children: list[Any], label: FrameLabel) -> None:
        if _is_point(children[0]):
            self._add_people([{"keypoints": children}], label)
            return
        is_one_frame = all(_find_key(child, POINT_KEYS) for child in children)
        for index, child in enumerate(children):
            self.parse_node(child, label if is_one_frame or len(children) == 1 else index)

    def _parse_object(self, node: dict[str, Any], label: FrameLabel) -> None:
        if label_key := _find_key(node, LABEL_KEYS):
            label = _validate_label(node[label_key], label_key)
            if label_key == "image_id":
                label = self.label_by_image_id.get(label, label)
        self._parse_metadata(node)

        if key := _find_key(node, VIDEO_KEYS):
            self._parse_images(node.get("images", []), node[key])
            if key == "frames" and isinstance(node[key], list):
                for index, child in enumerate(node[key]):
                    self.parse_node(child, index)
            elif node[key]:
                self.parse_node(node[key], label)
        elif key := _find_key(node, PEOPLE_KEYS):
            self._add_people(node[key], label)
        elif key := _find_key(node, LANDMARK_KEYS):
            people = [node[key]] if node[key] and _is_point(node[key][0]) else node[key]
            self._add_people([{"keypoints": landmarks} for landmarks in people], label)
        elif _find_key(node, POINT_KEYS):
            self._add_people([node], label)
        elif label_key:
            self._add_people([], label)
        elif all(isinstance(child, dict | list) for child in node.values()):
            for image_name, child in node.items():  # AlphaPose's formats `cmu` and `open`
                self.parse_node(child, image_name)
        else:
            raise ValueError(
                f"found an object with the keys {list(node)!s:.80}; expected {JSON_FORMATS}"
            )

    def _parse_metadata(self, node: dict[str, Any]) -> None:
        metadata = node.get("meta_info") or {}
        if (fps := node.get("fps") or metadata.get("fps")) is not None:
            self.frames.fps = parse_fps(fps)
        if "layout" in node:
            self.frames.layout = parse_layout(node["layout"])
        elif metadata.get("dataset_name") in KEYPOINT_LAYOUTS:
            self.frames.layout = metadata["dataset_name"]

    def _parse_images(self, images: list[dict[str, Any]], annotations: Any) -> None:
        """Register COCO's `images`, whose ids need not be in frame order."""
        if images and _find_key(next(iter(annotations), None), LABEL_KEYS) != "image_id":
            return
        for image in images:
            key = _find_key(image, (*LABEL_KEYS, "file_name")) or "id"
            self.label_by_image_id[image["id"]] = _validate_label(image[key], key)
            self._add_people([], image[key])

    def _add_people(self, people: list[dict[str, Any]], label: FrameLabel) -> None:
        detections = self.frames.people_by_label.setdefault(label, [])
        detections += filter(None, map(_parse_person, people))


def _find_key(node: Any, keys: tuple[str, ...]) -> str | None:
    """Return the first of `keys` whose value in `node` is not null, if `node` is an object."""
    if not isinstance(node, dict):
        return None
    return next((key for key in keys if node.get(key) is not None), None)


def _is_point(node: Any) -> bool:
    if isinstance(node, dict):
        return "x" in node and "y" in node
    return isinstance(node, list) and len(node) > 1 and isinstance(node[0], int | float)


def _validate_label(value: Any, key: str) -> FrameLabel:
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(f"`{key}` must be a number or a file name, got {value!r:.50}")


def _parse_person(person: dict[str, Any]) -> Detection | None:
    """Return the detection of one person, or `None` if its keypoint list is empty."""
    key = _find_key(person, POINT_KEYS)
    if key is None:
        raise ValueError(f"a person has none of the keys {', '.join(POINT_KEYS)}: {person!r:.80}")
    points = _parse_points(person[key])
    if not points.size:
        if person.get("pose_keypoints_3d"):
            raise ValueError("the points are 3D: only `pose_keypoints_3d` has values")
        return None
    if "keypoint_scores" in person:
        scores = np.array(person["keypoint_scores"], np.float64).ravel()
        if len(scores) != len(points):
            raise ValueError(f"{len(points)} keypoints have {len(scores)} `keypoint_scores`")
        # A third value beside separate scores is a coordinate, unless it repeats them.
        if points.shape[1] == 3 and not np.allclose(points[:, 2], scores, atol=0.01):
            raise ValueError("the points are 3D: `keypoints` has x, y and z, expected x and y")
        points = np.column_stack([points[:, :2], scores])

    score = _get_scalar(person, SCORE_KEYS)
    track_id = _get_scalar(person, TRACK_KEYS)  # A negative id means that tracking was off.
    return Detection(
        frame=0,
        points=add_default_confidence(points, 2),
        track_id=None if track_id is None or track_id < 0 else int(track_id),
        score=math.inf if score is None else score,
    )


def _parse_points(value: Any) -> Array:
    """Return `(K, D)` from a flat list, a list of points, or an object with a list per axis."""
    if isinstance(value, dict):
        return np.array(_get_point_values(value), np.float64).T
    if value and isinstance(value[0], dict):
        return np.array(list(map(_get_point_values, value)), np.float64)
    try:
        points = np.array(value, np.float64)
    except TypeError, ValueError:
        raise ValueError(
            f"keypoints must be numbers, the same count for each point, got {value!r:.50}"
        ) from None
    if points.ndim == 1:
        has_confidence = len(points) % 2 == 1 or any(
            len(points) == 3 * layout.point_count for layout in KEYPOINT_LAYOUTS.values()
        )
        if has_confidence and len(points) % 3:
            raise ValueError(f"a keypoint list has {len(points)} values, expected 2 or 3 per point")
        return points.reshape(-1, 3 if has_confidence else 2)
    return points[0] if points.ndim == 3 and len(points) == 1 else points


def _get_point_values(node: dict[str, Any]) -> list[Any]:
    """Return x, y, and those of z and the confidence that `node` has."""
    keys = ["x", "y", _find_key(node, ("z",)), _find_key(node, CONFIDENCE_KEYS)]
    return [node[key] for key in keys if key]


def _get_scalar(person: dict[str, Any], keys: tuple[str, ...]) -> float | None:
    """Return the number under the first of `keys`. Detectors often nest it in a list."""
    key = _find_key(person, keys)
    if key is None:
        return None
    try:
        values = np.array(person[key], np.float64).ravel()
    except TypeError, ValueError:
        raise ValueError(f"`{key}` must be a number, got {person[key]!r:.50}") from None
    return float(values[0]) if values.size == 1 and np.isfinite(values[0]) else None
