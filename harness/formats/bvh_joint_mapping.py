"""Mapping of the 17 standard joints onto a BVH skeleton.

The limbs and the head are found by name, and the torso joints from the hierarchy.
"""

import json
import re
from pathlib import Path

from harness.formats.bvh import BvhJoint
from harness.skeleton.joints import (
    HEAD,
    JOINT_COUNT,
    JOINT_NAMES,
    LEFT_ARM,
    LEFT_LEG,
    NECK,
    PARENT_INDICES,
    PELVIS,
    RIGHT_ARM,
    RIGHT_LEG,
    SPINE,
    THORAX,
)
from harness.utils.errors import InputError, make_unknown_name_error

JOINT_MAPPING_FILE = "joints.json"

# A limb's three names are matched together, because `LeftShoulder` is the collarbone in some rigs.
LEG_NAMING_SCHEMES = [
    ("upleg", "leg", "foot"),  # CMU, Mixamo, MotionBuilder
    ("hip", "knee", "ankle"),  # Xsens, Biovision, SMPL
    ("upperleg", "lowerleg", "foot"),  # Bandai, Unity
    ("thigh", "shin", "foot"),  # DAZ, Rigify
    ("thigh", "calf", "foot"),  # Biped, Unreal
]
ARM_NAMING_SCHEMES = [
    ("arm", "forearm", "hand"),
    ("shoulder", "elbow", "wrist"),
    ("upperarm", "lowerarm", "hand"),
    ("shldr", "forearm", "hand"),
    ("upperarm", "forearm", "hand"),
]


def read_joint_mapping(bvh_path: Path, root_directory: Path) -> dict[str, str]:
    """Return the user's BVH joint names by standard joint name, or `{}` if there are none.

    They are read from the nearest `JOINT_MAPPING_FILE` in the directory of `bvh_path` or one of its
    parents, up to `root_directory`.
    """
    directories = [parent for parent in bvh_path.parents if parent.is_relative_to(root_directory)]
    candidates = (directory / JOINT_MAPPING_FILE for directory in directories)
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or not all(isinstance(name, str) for name in content.values()):
        raise InputError(f'{path} must map joints to names, as in {{"left_hip": "LeftUpLeg"}}')
    mapping = {re.sub(r"\W", "_", key.strip().lower()): name for key, name in content.items()}
    if unknown_keys := mapping.keys() - set(JOINT_NAMES):
        name_error = make_unknown_name_error("joint", min(unknown_keys), JOINT_NAMES)
        raise InputError(f"{path}: {name_error}")
    return mapping


def find_joint_indices(skeleton: list[BvhJoint], mapping: dict[str, str], path: Path) -> list[int]:
    """Return the index in `skeleton` of each of the 17 standard joints.

    Args:
        mapping: The result of `read_joint_mapping`, which overrides the detected joints.
        path: The BVH file, for error messages.
    """
    matches = _match_limbs_and_head(skeleton)
    indices_by_name = {joint.name.lower(): index for index, joint in enumerate(skeleton)}
    for joint_name, bvh_name in mapping.items():
        # An absent name is ignored, because one directory may contain several kinds of skeleton.
        if (index := indices_by_name.get(bvh_name.strip().lower())) is not None:
            matches[JOINT_NAMES.index(joint_name)] = index

    if missing := [JOINT_NAMES[joint] for joint, index in sorted(matches.items()) if index is None]:
        example = json.dumps(dict.fromkeys(missing[:2], "NAME IN THE FILE"))
        message = (
            f"{path}: found no joint for {', '.join(missing)}. Name them in {JOINT_MAPPING_FILE} "
            f"in the same directory, as in {example}"
        )
        if absent_names := [repr(mapping[name]) for name in missing if name in mapping]:
            message += f"; the file has no {', '.join(absent_names)}"
        raise InputError(message)

    indices = {joint: index for joint, index in matches.items() if index is not None}
    _add_torso_joints(skeleton, indices)
    _check_hierarchy(skeleton, indices, path)
    return [indices[joint] for joint in range(JOINT_COUNT)]


def _match_limbs_and_head(skeleton: list[BvhJoint]) -> dict[int, int | None]:
    """Return the index in `skeleton` of the head and each limb joint, or `None` if not found."""
    # Prefixes are optional: "Bip01 L Thigh" is indexed as "bip01lthigh", "lthigh" and "thigh".
    indices_by_suffix: dict[str, int] = {}
    for index, joint in enumerate(skeleton):
        tokens = re.findall(r"[^\W_]+", joint.name.lower())
        for start in range(len(tokens)):
            indices_by_suffix.setdefault("".join(tokens[start:]), index)

    def find_limb_joint(name: str, side: str) -> int | None:
        keys = (side + name, side[0] + name, name + side, name + side[0])
        return next((indices_by_suffix[key] for key in keys if key in indices_by_suffix), None)

    matches = {HEAD: indices_by_suffix.get("head")}
    for limb, side, schemes in (
        (RIGHT_LEG, "right", LEG_NAMING_SCHEMES),
        (LEFT_LEG, "left", LEG_NAMING_SCHEMES),
        (LEFT_ARM, "left", ARM_NAMING_SCHEMES),
        (RIGHT_ARM, "right", ARM_NAMING_SCHEMES),
    ):
        candidates = [[find_limb_joint(name, side) for name in scheme] for scheme in schemes]
        best_candidate = min(candidates, key=lambda candidate: candidate.count(None))
        matches.update(zip(limb, best_candidate, strict=True))
    return matches


def _get_path_to_root(skeleton: list[BvhJoint], index: int) -> list[int]:
    """Return `index` followed by the indices of its ancestors."""
    indices = [index]
    while (parent := skeleton[indices[-1]].parent) >= 0:
        indices.append(parent)
    return indices


def _add_torso_joints(skeleton: list[BvhJoint], indices: dict[int, int]) -> None:
    """Add the torso joints that `indices` lacks, in place.

    The thorax is the lowest common ancestor of the arms and the head, and the pelvis that of the
    legs and the thorax. The spine is halfway between them, and the neck is the head's parent.
    """

    def find_common_ancestor(*joints: int) -> int:
        paths = [set(_get_path_to_root(skeleton, indices[joint])) for joint in joints]
        return max(set.intersection(*paths), default=0)  # Parents precede their children.

    thorax = indices.setdefault(THORAX, find_common_ancestor(LEFT_ARM[0], RIGHT_ARM[0], HEAD))
    pelvis = indices.setdefault(PELVIS, find_common_ancestor(LEFT_LEG[0], RIGHT_LEG[0], THORAX))
    spine_chain = [index for index in _get_path_to_root(skeleton, thorax) if index > pelvis]
    indices.setdefault(SPINE, spine_chain[len(spine_chain) // 2] if spine_chain else pelvis)
    indices.setdefault(NECK, max(skeleton[indices[HEAD]].parent, thorax))


def _check_hierarchy(skeleton: list[BvhJoint], indices: dict[int, int], path: Path) -> None:
    """Verify that each joint descends from its standard parent. Torso joints may coincide."""

    def describe_joint(joint: int) -> str:
        return f"{JOINT_NAMES[joint]} ({skeleton[indices[joint]].name})"

    for joint, parent in enumerate(PARENT_INDICES[1:], 1):
        ancestors = _get_path_to_root(skeleton, indices[joint])
        if joint not in (SPINE, THORAX, NECK):
            ancestors = ancestors[1:]
        if indices[parent] not in ancestors:
            raise InputError(
                f"{path}: {describe_joint(joint)} is not a descendant of {describe_joint(parent)}; "
                f"name them in {JOINT_MAPPING_FILE}"
            )
