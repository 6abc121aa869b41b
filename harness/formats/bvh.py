"""Reading and writing BVH files: a joint hierarchy, and one row of channel values per frame."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from harness.skeleton.joints import JOINT_NAMES, PARENT_INDICES, PELVIS, REST_OFFSETS_MM
from harness.utils.errors import InputError

Array = NDArray[np.float64]

MAX_FILE_BYTES = 1_000_000_000
CHANNEL_NAMES = {f"{axis}{kind}" for axis in "xyz" for kind in ("position", "rotation")}

END_SITE_OFFSETS_MM = {
    3: (0, -70, 150),
    6: (0, -70, 150),
    10: (0, 170, 0),
    13: (150, 0, 0),
    16: (-150, 0, 0),
}
"""The end site of each leaf of the standard skeleton, by joint index."""

STANDING_PELVIS_POSITION_CM = (0.0, 100.0, 0.0)


@dataclass
class BvhJoint:
    """A joint of the hierarchy. `parent` is an index, or -1 for a root. Channels are lowercase."""

    name: str
    parent: int
    offset: list[float] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BvhMotion:
    """The content of a BVH file.

    Attributes:
        joints: The joints in file order, so parents precede their children.
        frame_time: The duration of a frame in seconds.
        values: The channel values `(T, C)`, with the columns in the order of the joints' channels.
    """

    joints: list[BvhJoint]
    frame_time: float
    values: Array

    @property
    def fps(self) -> float:
        """The frame rate, rounded because exporters write 1/120 as 0.008333 to 0.00833334."""
        return float(f"{1 / self.frame_time:.4g}")

    def with_values(self, values: Array) -> Self:
        return replace(self, values=values)

    def compute_world_transforms(self) -> tuple[Array, Array]:
        """Return each joint's world rotation `(T, J, 3, 3)` and position `(T, J, 3)`.

        Rotation channels are multiplied in the order listed. A position channel replaces that
        coordinate of the joint's offset.
        """
        frame_count = len(self.values)
        columns = iter(self.values.T)
        rotations = np.empty((len(self.joints), frame_count, 3, 3))
        positions = np.empty((len(self.joints), frame_count, 3))
        for index, joint in enumerate(self.joints):
            rotations[index] = np.eye(3) if joint.parent < 0 else rotations[joint.parent]
            offset = np.tile(joint.offset, (frame_count, 1))
            for channel in joint.channels:
                axis = "xyz".index(channel[0])
                if channel.endswith("position"):
                    offset[:, axis] = next(columns)
                else:
                    _rotate_about_axis(rotations[index], axis, next(columns))
            if joint.parent < 0:
                positions[index] = offset
            else:
                world_offset = np.einsum("tij,tj->ti", rotations[joint.parent], offset)
                positions[index] = positions[joint.parent] + world_offset
        return rotations.swapaxes(0, 1), positions.swapaxes(0, 1)


def _rotate_about_axis(matrices: Array, axis: int, degrees: Array) -> None:
    """Right-multiply `matrices` `(T, 3, 3)` in place by rotations about a coordinate axis."""
    radians = np.radians(degrees)[:, None]
    cos = np.cos(radians)
    sin = np.sin(radians)
    first = matrices[..., (axis + 1) % 3]
    second = matrices[..., (axis + 2) % 3]
    rotated_first = cos * first + sin * second
    second[:] = cos * second - sin * first
    first[:] = rotated_first


class _BvhSyntaxError(Exception):
    """A parse error at a 1-based line number. `read_bvh` adds the file name."""

    def __init__(self, line_number: int, reason: str) -> None:
        super().__init__(f"line {line_number}: {reason}")


class _Block(NamedTuple):
    """A braced block of the hierarchy. `joint_index` is -1 for an end site."""

    joint: BvhJoint
    joint_index: int


def read_bvh(path: Path, display_name: str | None = None) -> BvhMotion:
    """Read a BVH file. The declared `Frames:` count is ignored, because it is often wrong.

    Args:
        display_name: The file's name in error messages. Defaults to `path`.

    Raises:
        InputError: If the file is too large or malformed. The message cites the line.
    """
    name = display_name or path
    if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(
            f"{name} has {byte_count:,} bytes; the limit is {MAX_FILE_BYTES:,}, "
            "so split it into clips"
        )
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    try:
        joints, frame_time, header_line_count = _parse_header(lines)
        channel_count = sum(len(joint.channels) for joint in joints)
        return BvhMotion(joints, frame_time, _parse_frames(lines, header_line_count, channel_count))
    except _BvhSyntaxError as error:
        raise InputError(f"{name}, {error}") from None


def _iterate_statements(lines: list[str]) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, lowercase keyword and arguments. Each brace is a statement."""
    for line_number, line in enumerate(lines, 1):
        for statement in filter(None, map(str.strip, re.split(r"([{}])", line))):
            keyword, *arguments = re.split(r"[\s:]+", statement, maxsplit=1)
            yield line_number, keyword.lower(), "".join(arguments)


def _parse_numbers(text: str, expected_count: int, line_number: int) -> list[float]:
    try:
        values = [float(token) for token in text.replace(",", ".").split()]
    except ValueError as error:
        raise _BvhSyntaxError(line_number, str(error)[:100]) from None
    if len(values) != expected_count:
        hint = "; the file may be truncated" if len(values) < expected_count else ""
        raise _BvhSyntaxError(
            line_number, f"expected {expected_count} numbers, got {len(values)}{hint}"
        )
    if not all(map(math.isfinite, values)):
        raise _BvhSyntaxError(line_number, "a value is not a finite number")
    return values


def _parse_channels(arguments: str, line_number: int) -> list[str]:
    count, *channels = arguments.lower().split() or [""]
    if count != str(len(channels)) or not CHANNEL_NAMES.issuperset(channels):
        raise _BvhSyntaxError(
            line_number,
            "CHANNELS needs a count and that many position or rotation channels, "
            f"got {arguments[:100]!r}",
        )
    return channels


def _parse_frame_time(arguments: str, line_number: int) -> float:
    (frame_time,) = _parse_numbers(re.sub(r"(?i)^time\s*:?", "", arguments), 1, line_number)
    if not 1e-4 <= frame_time <= 1:
        raise _BvhSyntaxError(
            line_number, f"Frame Time must be from 0.0001 to 1 seconds, got {frame_time:g}"
        )
    return frame_time


def _parse_header(lines: list[str]) -> tuple[list[BvhJoint], float, int]:
    """Return the joints, the frame time, and the number of lines in the header."""
    statements = _iterate_statements(lines)
    line_number = next((number for number, keyword, _ in statements if keyword == "hierarchy"), 0)
    if not line_number:
        raise _BvhSyntaxError(1, "not a BVH file: HIERARCHY is missing")

    joints: list[BvhJoint] = []
    open_blocks: list[_Block] = []
    pending_block: _Block | None = None  # Declared, and awaiting its opening brace.
    for line_number, keyword, arguments in statements:
        if pending_block:
            if keyword != "{":
                raise _BvhSyntaxError(line_number, f"expected {{ after {pending_block.joint.name}")
            open_blocks.append(pending_block)
            pending_block = None
        elif open_blocks:
            joint, joint_index = open_blocks[-1]
            if keyword == "joint" and joint_index >= 0:
                joints.append(BvhJoint(arguments, joint_index))
                pending_block = _Block(joints[-1], len(joints) - 1)
            elif keyword == "end":
                pending_block = _Block(BvhJoint("End Site", joint_index), -1)
            elif keyword == "offset":
                joint.offset = _parse_numbers(arguments, 3, line_number)
            elif keyword == "channels" and joint_index == len(joints) - 1:
                joint.channels = _parse_channels(arguments, line_number)
            elif keyword == "}":
                if not joint.offset:
                    raise _BvhSyntaxError(line_number, f"{joint.name} has no OFFSET")
                open_blocks.pop()
            else:
                raise _BvhSyntaxError(
                    line_number, f"unexpected {keyword[:30]!r} inside {joint.name}"
                )
        elif keyword == "root":
            joints.append(BvhJoint(arguments, -1))
            pending_block = _Block(joints[-1], len(joints) - 1)
        elif joints and keyword == "frame":
            return joints, _parse_frame_time(arguments, line_number), line_number
        elif not joints or keyword not in ("motion", "frames"):
            raise _BvhSyntaxError(line_number, f"unexpected {keyword[:30]!r}")
    raise _BvhSyntaxError(line_number, "the file ends before Frame Time")


def _parse_frames(lines: list[str], header_line_count: int, channel_count: int) -> Array:
    """Return the channel values `(T, channel_count)` of the lines after the header."""
    frame_lines = lines[header_line_count:]
    rows = [line.replace(",", ".") for line in frame_lines if line and not line.isspace()]
    if not rows:
        raise _BvhSyntaxError(header_line_count, "no frames follow the header")
    try:
        values = np.loadtxt(rows, ndmin=2, comments=None)
        if values.shape[1] == channel_count and np.isfinite(values).all():
            return values
    except ValueError:
        pass
    # Parse again line by line, which is slower but reports the invalid line.
    return np.array(
        [
            _parse_numbers(line, channel_count, line_number)
            for line_number, line in enumerate(frame_lines, header_line_count + 1)
            if line.strip()
        ]
    )


def write_bvh(path: Path, degrees: Array, fps: float) -> None:
    """Write a motion of the standard skeleton in centimeters, with a stationary pelvis.

    Args:
        degrees: The Euler angles `(T, 17, 3)` about X, Y and Z, in the convention of `Pose`.
    """
    frame_count = len(degrees)
    root_positions = np.tile(STANDING_PELVIS_POSITION_CM, (frame_count, 1))
    root_angles = degrees[:, PELVIS, [1, 0, 2]]
    rows = np.hstack([root_positions, root_angles, degrees[:, 1:].reshape(frame_count, -1)])
    header_lines = [
        "HIERARCHY",
        *_format_joint_block(PELVIS),
        "MOTION",
        f"Frames: {frame_count}",
        f"Frame Time: {1 / fps:.8f}",
    ]
    np.savetxt(path, rows, "%.4f", header="\n".join(header_lines), comments="")


def _format_joint_block(joint: int) -> list[str]:
    """Return the lines that declare a standard joint and its descendants."""
    if joint == PELVIS:
        keyword = "ROOT"
        channels = "6 Xposition Yposition Zposition Yrotation Xrotation Zrotation"
    else:
        keyword = "JOINT"
        channels = "3 Xrotation Yrotation Zrotation"
    body = [_format_offset(REST_OFFSETS_MM[joint]), f"CHANNELS {channels}"]
    for child, parent in enumerate(PARENT_INDICES):
        if parent == joint:
            body += _format_joint_block(child)
    if joint in END_SITE_OFFSETS_MM:
        body += ["End Site", "{", f"\t{_format_offset(END_SITE_OFFSETS_MM[joint])}", "}"]
    return [f"{keyword} {JOINT_NAMES[joint]}", "{", *(f"\t{line}" for line in body), "}"]


def _format_offset(offset_mm: tuple[int, int, int]) -> str:
    return "OFFSET " + " ".join(f"{millimeters / 10:g}" for millimeters in offset_mm)
