"""Selection of the reader for a keypoint file or directory, and assembly of its frames."""

import mimetypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.formats.detections.frame_numbers import assign_frame_numbers
from harness.formats.detections.json_files import JSON_FORMATS, read_json_frames
from harness.formats.detections.numpy_files import read_numpy_videos
from harness.formats.detections.schema import MAX_FILE_BYTES, LabeledFrames, VideoDetections
from harness.formats.detections.yolo_labels import read_yolo_frames
from harness.skeleton.resampling import check_frame_rate
from harness.utils.errors import InputError, format_exception

FRAME_READERS = {".json": read_json_frames, ".txt": read_yolo_frames}
NUMPY_SUFFIXES = (".npy", ".npz")
MOTION_CAPTURE_SUFFIXES = (".trc", ".c3d", ".bvh", ".fbx")
SUPPORTED_FORMATS = (
    f"{JSON_FORMATS}, Ultralytics labels, VideoPose3D's npz, or a NumPy array (T, K, 2)"
)


def read_detections(path: Path, fps: float | None = None) -> list[VideoDetections]:
    """Read the videos of a file, or the one video of a directory with a file per frame.

    Args:
        fps: The frame rate. Overrides the one in the file.
    """
    _check_file_type(path)
    files = _list_frame_files(path) if path.is_dir() else [path]
    if (byte_count := sum(file.stat().st_size for file in files)) > MAX_FILE_BYTES:
        raise InputError(
            f"{path} has {byte_count:,} bytes; the limit is {MAX_FILE_BYTES:,}, "
            "so split it into parts"
        )
    if path.is_file() and path.suffix.lower() in NUMPY_SUFFIXES:
        with _translate_errors(path):
            videos = read_numpy_videos(path)
        return videos if fps is None else [replace(video, fps=fps) for video in videos]

    frames = _read_frames(files)
    fps = frames.fps if fps is None else fps
    with _translate_errors(path):
        if fps is not None:
            check_frame_rate(fps)
        numbers = assign_frame_numbers(list(frames.people_by_label), fps)
    detections = [
        detection._replace(frame=number)
        for number, people in zip(numbers, frames.people_by_label.values(), strict=True)
        for detection in people
    ]
    if frames.layout is None and detections and len(detections[0].points) == 17:
        frames.layout = "coco"  # The default 17-point layout of all the JSON formats.
    frame_range = range(min(numbers, default=0), max(numbers, default=-1) + 1)
    return [VideoDetections("", detections, frame_range, frames.layout, fps)]


def _check_file_type(path: Path) -> None:
    """Reject a video, an image or 3D motion, which are not the output of a 2D detector."""
    if not path.is_file():
        return
    media_type, _ = mimetypes.guess_file_type(path)
    if (media_type or "").startswith(("video/", "image/")):
        raise InputError(
            f"{path} is a video or an image, expected its keypoints; run a detector first, such as "
            "Ultralytics with `yolo pose track source=VIDEO save_txt=True`, and pass the `labels` "
            "directory that it writes, with --fps and --image-size"
        )
    if path.suffix.lower() in MOTION_CAPTURE_SUFFIXES:
        raise InputError(f"{path} is 3D motion capture; expected 2D keypoints: {SUPPORTED_FORMATS}")


def _list_frame_files(directory: Path) -> list[Path]:
    """Return the JSON files in `directory`, or else its label files."""
    visible_files = sorted(file for file in directory.iterdir() if not file.name.startswith("."))
    for suffix in FRAME_READERS:
        if files := [file for file in visible_files if file.suffix.lower() == suffix]:
            return files
    raise InputError(f"{directory} has no .json or .txt file; expected one for each frame")


def _read_frames(files: list[Path]) -> LabeledFrames:
    """Merge the frames of `files`, which must be disjoint."""
    merged = LabeledFrames()
    for file in files:
        with _translate_errors(file):
            frames = FRAME_READERS.get(file.suffix.lower(), read_json_frames)(file)
            for label, people in frames.people_by_label.items():
                if label in merged.people_by_label:
                    raise ValueError(
                        f"another file also has the frame {label!r}; pass one video at a time"
                    )
                merged.people_by_label[label] = people
        merged.layout = frames.layout or merged.layout
        merged.fps = frames.fps or merged.fps
    return merged


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Raise an `InputError` that names `path` if the block fails on the file's contents."""
    try:
        yield
    except OSError:
        raise
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except Exception as error:  # Pickles and JSON of an unexpected structure can raise anything.
        raise InputError(
            f"cannot read {path} ({format_exception(error)}); expected {SUPPORTED_FORMATS}"
        ) from error
