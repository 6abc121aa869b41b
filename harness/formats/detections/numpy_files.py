"""Keypoint arrays in .npy and .npz files, including those of VideoPose3D."""

import zipfile
from collections.abc import Iterator
from itertools import compress, islice, zip_longest
from pathlib import Path
from typing import IO, Any

import numpy as np

from harness.formats.detections.schema import (
    MAX_FILE_BYTES,
    MAX_FRAME_COUNT,
    Array,
    Detection,
    VideoDetections,
    add_default_confidence,
    parse_fps,
    parse_layout,
)
from harness.formats.safe_pickle import decode_array, load_pickle

MAX_VIDEO_COUNT = 10_000


def read_numpy_videos(path: Path) -> list[VideoDetections]:
    """Return a video with one track for each array `(T, K, 2 or 3)` in `path`."""
    arrays = {"keypoints": np.load(path)} if path.suffix.lower() == ".npy" else _read_npz(path)
    metadata = {key: decode_array(value) for key, value in arrays.get("metadata", {}).items()}
    layout = arrays.get("layout", metadata.get("layout_name"))
    default_fps = arrays.get("fps", metadata.get("fps"))
    key = "positions_2d" if "positions_2d" in arrays else "keypoints"
    if key not in arrays:
        raise ValueError("the file has no array named `positions_2d` or `keypoints`")
    root = _remove_person_axis(arrays[key]) if key == "keypoints" else arrays[key]
    sequences = list(islice(_iterate_sequences(root, ()), MAX_VIDEO_COUNT + 1))
    frame_count = sum(len(points) for _, points in sequences)
    if not 0 < len(sequences) <= MAX_VIDEO_COUNT or frame_count > MAX_FRAME_COUNT:
        raise ValueError(
            f"the file must contain 1 to {MAX_VIDEO_COUNT:,} videos "
            f"with at most {MAX_FRAME_COUNT:,} frames in total"
        )

    # A video is named by the levels of its key path at which the videos differ.
    levels = zip_longest(*(key_path for key_path, _ in sequences))
    is_level_distinct = [len(set(keys)) > 1 for keys in levels]
    videos = []
    for key_path, points in sequences:
        video_metadata = metadata.get("video_metadata", {}).get(key_path[0], {}) if key_path else {}
        fps = decode_array(video_metadata.get("fps", default_fps))
        frames = add_default_confidence(points, 3)
        videos.append(
            VideoDetections(
                name=" ".join(compress(key_path, is_level_distinct)),
                detections=[Detection(frame, keypoints) for frame, keypoints in enumerate(frames)],
                frames=range(len(frames)),
                layout=parse_layout(layout),
                fps=parse_fps(fps),
                is_single_track=True,
            )
        )
    return videos


def _remove_person_axis(value: Any) -> Any:
    """Return `(T, K, D)` for an array `(T, 1, K, D)` or `(1, T, K, D)`, and other values as is."""
    if not isinstance(value, np.ndarray) or value.ndim < 4:
        return value
    if value.ndim > 4 or 1 not in value.shape[:2]:
        raise ValueError(
            f"the shape {value.shape} does not tell frames from people or videos; "
            "expected one person's keypoints (T, K, 2 or 3)"
        )
    return value.reshape(-1, *value.shape[2:])


def _read_npz(path: Path) -> dict[str, Any]:
    """Return the members of an .npz file by lowercase name.

    VideoPose3D stores pickled dicts, which `numpy.load` either rejects or unpickles unsafely.
    """
    members = {}
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
        if byte_count > MAX_FILE_BYTES:
            raise ValueError(
                f"the uncompressed size is {byte_count:,} bytes; the limit is {MAX_FILE_BYTES:,}"
            )
        for name in archive.namelist():
            with archive.open(name) as file:
                members[name.removesuffix(".npy").lower()] = _read_npy(file)
    return members


def _read_npy(file: IO[bytes]) -> Any:
    """Read one .npy stream. An object array goes through the restricted unpickler."""
    if np.lib.format.read_magic(file) == (1, 0):
        _, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        _, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        return load_pickle(file)
    file.seek(0)
    return np.lib.format.read_array(file)


def _iterate_sequences(
    value: Any, key_path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Array]]:
    """Yield the key path and array of each leaf of VideoPose3D's video/action/camera nesting."""
    value = decode_array(value)
    if isinstance(value, np.ndarray) and value.ndim < 4:
        yield key_path, value
    elif len(key_path) > 2 or not len(value):
        raise ValueError(f"the entry {'/'.join(key_path)!r} is not an array of keypoints")
    else:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iterate_sequences(child, (*key_path, str(key)))
