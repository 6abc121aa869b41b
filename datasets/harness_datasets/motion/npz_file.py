"""User-provided keypoints and joint angles in an npz file."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import harness
from harness.skeleton.joints import JOINT_COUNT, MODEL_FPS
from harness.skeleton.keypoints import keypoints_to_joints
from harness.skeleton.resampling import (
    check_frame_rate,
    compute_frame_positions,
    interpolate_points,
    interpolate_rotations,
)
from harness_datasets.common.archive import translate_read_errors
from harness_datasets.common.label_columns import LabelColumns, is_split_column_name
from harness_datasets.common.split_names import parse_split_name
from harness_datasets.motion.splits import ClipMetadata, normalize_action_names, select_clip_labels

DATA_ARRAY_NAMES = {"keypoints", "angles", "layout", "fps"}
STANDARD_LABEL_NAMES = {"clip", "action", "subject", "split"}
"""These arrays must be valid labels. Any other array is ignored unless it has a label's shape."""

type Array = NDArray[Any]


def read_npz_clips(
    path: Path, label_columns: LabelColumns
) -> tuple[list[ClipMetadata], list[harness.Clip]]:
    """Read the clips, converted to the standard joints and frame rate. Array names ignore case."""
    known_names = DATA_ARRAY_NAMES | STANDARD_LABEL_NAMES
    arrays = {}
    with translate_read_errors(path, AttributeError, TypeError), np.load(path) as file:
        for name in file.files:
            try:
                array = np.asarray(file[name])
            except ValueError:  # An object array, which is a pickle.
                is_required = name.lower() in known_names
                if is_required or (label_columns.split is None and is_split_column_name(name)):
                    raise
            else:
                if array.ndim <= 2 or name.lower() in known_names:
                    arrays[name.lower()] = array
    try:
        return _arrays_to_clips(arrays, label_columns)
    except (ValueError, TypeError) as error:
        raise harness.InputError(f"{path}: {error}") from None


def _arrays_to_clips(
    arrays: dict[str, Array], label_columns: LabelColumns
) -> tuple[list[ClipMetadata], list[harness.Clip]]:
    if not {"keypoints", "angles"} <= arrays.keys():
        raise ValueError(
            "expected the arrays `keypoints` (N, 17, 2) and `angles` (N, 17, 3), "
            f"got {sorted(arrays)}"
        )
    keypoints = arrays["keypoints"].astype(np.float32)
    angles = arrays["angles"].astype(np.float32)
    _check_arrays(keypoints, angles)
    fps = float(arrays["fps"].item()) if "fps" in arrays else MODEL_FPS
    check_frame_rate(fps)
    layout = arrays["layout"].astype(str).item() if "layout" in arrays else None
    if not layout:
        layout = "h36m" if keypoints.shape[-2] == JOINT_COUNT else None

    frame_shape = angles.shape[:-2]
    labels = _select_labels(arrays, frame_shape, label_columns)
    starts = _find_clip_starts(labels, frame_shape)
    actions = normalize_action_names(labels["action"][starts].tolist())
    keypoints = keypoints.reshape(-1, *keypoints.shape[-2:])
    angles = angles.reshape(-1, JOINT_COUNT, 3)

    metadata = []
    clips = []
    for start, end, action in zip(starts, [*starts[1:], None], actions, strict=True):
        location = f"the clip from frame {start}"
        try:
            joint_keypoints = keypoints_to_joints(torch.from_numpy(keypoints[start:end]), layout)
        except harness.InputError as error:
            raise ValueError(f"{location}: {error}") from None
        positions = compute_frame_positions(len(joint_keypoints), fps, MODEL_FPS)
        matrices = harness.Pose(torch.from_numpy(angles[start:end])).matrices
        pose = harness.Pose.from_matrices(interpolate_rotations(matrices, positions))
        clips.append(
            harness.Clip(interpolate_points(joint_keypoints, positions), pose.angles, action)
        )
        split = parse_split_name(labels["split"][start], location) if "split" in labels else None
        # Two views of one motion differ only in the root joint, and must share a split.
        motion_hash = hashlib.sha256(angles[start:end, 1:].tobytes()).hexdigest()
        subject = str(labels["subject"][start]) or motion_hash
        content_hash = hashlib.sha256(angles[start:end].tobytes()).hexdigest()
        metadata.append(
            ClipMetadata(str(start), action, split, subject, len(positions), content_hash)
        )
    return metadata, clips


def _check_arrays(keypoints: Array, angles: Array) -> None:
    frame_shape = angles.shape[:-2]
    if angles.shape[-2:] != (JOINT_COUNT, 3) or len(frame_shape) not in (1, 2) or not angles.size:
        raise ValueError(f"`angles` must be (N, 17, 3) or (clips, T, 17, 3), got {angles.shape}")
    if keypoints.shape[:-2] != frame_shape or keypoints.shape[-1] not in (2, 3):
        raise ValueError(f"`keypoints` must be {(*frame_shape, 17, 2)}, got {keypoints.shape}")
    if len(invalid_indices := np.argwhere(~np.isfinite(angles))):
        raise ValueError(f"`angles` is not finite at {tuple(invalid_indices[0].tolist())}")
    percentile = np.quantile(np.abs(angles[..., 1:, :]), 0.99)
    if percentile > math.tau:
        raise ValueError(
            f"`angles` must be in radians, but they look like degrees: the 99th percentile of "
            f"their magnitudes is {percentile:.3g}, expected at most 2π"
        )


def _select_labels(
    arrays: dict[str, Array], frame_shape: tuple[int, ...], requested: LabelColumns
) -> dict[str, Array]:
    """Return one string per frame for "clip", "action", "subject" and, if there is one, "split".

    A new clip starts wherever one of them changes.
    """
    columns = {
        name: _broadcast_label(name, values, frame_shape).tolist()
        for name, values in arrays.items()
        if name in STANDARD_LABEL_NAMES
        or (name not in DATA_ARRAY_NAMES and _is_label_array(values, frame_shape))
    }
    empty_cells = [""] * math.prod(frame_shape)
    labels = {
        "clip": columns.pop("clip", empty_cells),
        "action": empty_cells,
        "subject": empty_cells,
    }
    labels |= select_clip_labels(columns, requested)
    return {name: np.array(cells) for name, cells in labels.items()}


def _is_label_array(values: Array, frame_shape: tuple[int, ...]) -> bool:
    """Return whether `values` has a label's shape, and holds text, integers or booleans."""
    if values.shape not in (frame_shape[:1], frame_shape):
        return False
    return values.dtype.kind in "SUbiu" or (values.dtype.kind == "f" and not (values % 1).any())


def _broadcast_label(name: str, values: Array, frame_shape: tuple[int, ...]) -> Array:
    """Expand a label given per file, per clip or per frame to one string per frame."""
    if values.shape not in ((), frame_shape[:1], frame_shape):
        raise ValueError(f"`{name}` must have the shape {frame_shape[:1]}, got {values.shape}")
    padded = values.astype(str).reshape(values.shape + (1,) * (len(frame_shape) - values.ndim))
    return np.broadcast_to(padded, frame_shape).ravel()


def _find_clip_starts(labels: dict[str, Array], frame_shape: tuple[int, ...]) -> list[int]:
    """Return the flat indices at which a label changes or a row of `(clips, T)` begins."""
    is_start = np.any([values[1:] != values[:-1] for values in labels.values()], 0)
    is_start |= np.arange(1, math.prod(frame_shape)) % frame_shape[-1] == 0
    if not is_start.any():
        raise ValueError(
            "the file contains one clip, expected at least two; "
            "identify the clips with an array `clip` (N,)"
        )
    return [0, *(np.flatnonzero(is_start) + 1).tolist()]
