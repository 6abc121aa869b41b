"""The `inspect` command: summarize how a rotation file or a BVH file is parsed.

A summary is the JSON object that `inspect --json` prints.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.utils.errors import InputError
lazy from harness.data.rotation_statistics import compute_gimbal_lock_fractions
lazy from harness.formats.bvh import read_bvh
lazy from harness.formats.bvh_joint_mapping import find_joint_indices, read_joint_mapping
lazy from harness.formats.rotations.reader import read_rotations
lazy from harness.skeleton.joints import JOINT_NAMES

HEADER_BYTE_COUNT = 1000


def is_bvh_file(path: Path) -> bool:
    """Return whether `path` has the suffix or the header keyword of a BVH file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".bvh" or b"HIERARCHY" in file.read(HEADER_BYTE_COUNT).upper()


def inspect_rotations(
    path: Path, convention: str | None, columns: Sequence[str], skip_invalid: bool
) -> dict[str, Any]:
    """Return the format, the size, and the first and last matrix of a rotation file."""
    data = read_rotations(path, convention, columns, skip_invalid=skip_invalid)
    return {
        "format": data.format,
        "count": len(data.matrices),
        "first": data.matrices[0].tolist(),
        "last": data.matrices[-1].tolist(),
        "reading": data.interpretation,
        "skipped": data.skipped_lines,
        "drift": data.drift,
        "objects": dict(Counter(data.labels.get("object", []))),
        "near_lock": compute_gimbal_lock_fractions(data.matrices),
    }


def inspect_bvh(path: Path, frame_index: int) -> dict[str, Any]:
    """Return the joint positions at `frame_index`, and the mapping to the 17 standard joints.

    If the skeleton cannot be mapped, "mapping" is None and "problem" contains the error message.
    """
    motion = read_bvh(path)
    frame_count = len(motion.values)
    if not 0 <= frame_index < frame_count:
        raise InputError(f"{path}: --frame must be from 0 to {frame_count - 1}, got {frame_index}")
    file_joint_names = [joint.name for joint in motion.joints]
    _, positions = motion.with_values(motion.values[frame_index, None]).compute_world_transforms()
    summary = {
        "format": "bvh",
        "frames": frame_count,
        "fps": motion.fps,
        "frame": frame_index,
        "positions": dict(zip(file_joint_names, positions[0].tolist(), strict=True)),
    }
    custom_mapping = read_joint_mapping(path, path.parent)
    try:
        joint_indices = find_joint_indices(motion.joints, custom_mapping, path)
    except InputError as error:
        return summary | {"mapping": None, "problem": str(error)}
    mapping = {
        name: file_joint_names[index]
        for name, index in zip(JOINT_NAMES, joint_indices, strict=True)
    }
    return summary | {"mapping": mapping}
