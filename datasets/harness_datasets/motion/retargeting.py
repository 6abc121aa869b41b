"""Retargeting BVH motion to the standard skeleton: its joints, T-pose, axes and frame rate.

A rig's zero pose is its pose when all rotations are the identity. Rigs differ in it: it may be a
T-pose, another humanoid pose, or not humanoid at all, with every bone along one axis.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import roma
import torch
from torch import Tensor
from torch.nn.functional import normalize

import harness
from harness.formats.bvh import BvhMotion, read_bvh
from harness.formats.bvh_joint_mapping import find_joint_indices
from harness.geometry.symmetry import make_octahedral_group
from harness.skeleton.joints import (
    HEAD,
    JOINT_COUNT,
    JOINT_NAMES,
    LEFT_LEG,
    LEG_LENGTH_MM,
    LIMBS,
    MIRROR_INDICES,
    MODEL_FPS,
    PARENT_INDICES,
    PELVIS,
    REST_OFFSETS_MM,
    THORAX,
)
from harness.skeleton.kinematics import compute_geodesic_distance, forward_kinematics
from harness.skeleton.resampling import (
    compute_frame_positions,
    interpolate_points,
    interpolate_rotations,
)

REST_OFFSETS = torch.tensor(REST_OFFSETS_MM, dtype=torch.float32, device="cpu")
AXIS_ALIGNED_ROTATIONS = make_octahedral_group().round().float()
"""The 24 rotations that map coordinate axes to coordinate axes."""

Z_UP_TO_Y_UP = torch.tensor([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
T_POSE_TOLERANCE = math.radians(25)
"""The largest angle by which a limb's bone, or the torso, may deviate in a T-pose."""


def _get_joint_indices(*names: str) -> list[int]:
    return [JOINT_NAMES.index(name) for name in names]


KNEES = _get_joint_indices("right_knee", "left_knee")
ANKLES = _get_joint_indices("right_ankle", "left_ankle")
ELBOWS = _get_joint_indices("left_elbow", "right_elbow")
LEFT_LIMB_ROOTS = _get_joint_indices("left_hip", "left_shoulder")
RIGHT_LIMB_ROOTS = _get_joint_indices("right_hip", "right_shoulder")


class WorldMotion(NamedTuple):
    """The motion of the 17 joints in world axes.

    Attributes:
        rotations: `(T, 17, 3, 3)`.
        positions: `(T, 17, 3)`, in millimeters from the pelvis.
    """

    rotations: Tensor
    positions: Tensor

    def slice_frames(self, frames: slice) -> WorldMotion:
        return WorldMotion(self.rotations[frames], self.positions[frames])

    def mirrored(self) -> WorldMotion:
        """Return the motion with left and right exchanged."""
        signs = torch.tensor([-1.0, 1, 1])
        return WorldMotion(
            self.rotations[:, MIRROR_INDICES] * signs * signs[:, None],
            self.positions[:, MIRROR_INDICES] * signs,
        )

    @property
    def local_rotations(self) -> Tensor:
        """Each joint's rotation relative to its parent, including any rig joints between them."""
        non_root = self.rotations[:, PARENT_INDICES[1:]].mT @ self.rotations[:, 1:]
        return torch.cat([self.rotations[:, :1], non_root], 1)


class Capture(NamedTuple):
    """The 17 joints of a BVH file, still in the joint frames and world axes of its rig.

    Attributes:
        rest_rotations: The rotations `(17, 3, 3)` that, multiplied on the right, convert the rig's
            joint frames to the standard ones. `None` if the zero pose is not humanoid.
        rig_family: Captures with equal values have the same world axes and joint frames.
    """

    path: Path
    motion: WorldMotion
    rest_rotations: Tensor | None
    rig_family: tuple[object, ...]


def read_capture(path: Path, joint_mapping: dict[str, str]) -> Capture:
    """Read a BVH file, resampled to `MODEL_FPS` and scaled to the standard leg length."""
    bvh = read_bvh(path)
    joint_indices = find_joint_indices(bvh.joints, joint_mapping, path)
    zero_positions = torch.zeros(len(bvh.joints) + 1, 3)  # The root's parent, -1, stays at 0.
    for index, joint in enumerate(bvh.joints):
        zero_positions[index] = zero_positions[joint.parent] + torch.tensor(joint.offset)
    rest_rotations = _infer_rest_rotations_from_zero_pose(zero_positions[joint_indices])

    if len(bvh.values) > 1 and _has_calibration_frame(bvh, joint_indices):
        bvh = bvh.with_values(bvh.values[1:])
    motion = _resample_motion(bvh, joint_indices)

    leg_length = motion.positions[:, LEFT_LEG].diff(dim=1).norm(dim=-1).sum(1).median()
    if not (leg_length > 0 and motion.positions.isfinite().all()):
        raise harness.InputError(
            f"{path}: cannot scale the skeleton; expected finite joint positions and a positive "
            f"leg length, got a leg length of {leg_length:.3g}"
        )
    motion = motion._replace(positions=motion.positions * (LEG_LENGTH_MM / leg_length))
    names = tuple(bvh.joints[index].name.rpartition(":")[2].lower() for index in joint_indices)
    axes = None
    if rest_rotations is not None:
        axes = tuple(rest_rotations[PELVIS].round().flatten().tolist())
    return Capture(path, motion, rest_rotations, rig_family=(names, axes))


def retarget_captures(captures: Sequence[Capture]) -> list[WorldMotion]:
    """Convert `captures` to y-up axes, with rotations relative to the standard T-pose."""
    families = defaultdict(list)
    for capture in captures:
        families[capture.rig_family].append(capture)
    non_humanoid = next((capture for capture in captures if capture.rest_rotations is None), None)
    if len(families) > 1 and non_humanoid is not None:
        other = next(c for c in captures if c.rig_family != non_humanoid.rig_family)
        raise harness.InputError(
            f"{non_humanoid.path} and {other.path} are of different skeleton families, and the "
            "zero pose of the first is not humanoid, so their angles cannot be matched; "
            "put each family in a separate directory"
        )
    motions_by_path = {}
    for family in families.values():
        for capture, motion in zip(family, _retarget_family(family), strict=True):
            motions_by_path[capture.path] = motion
    return [motions_by_path[capture.path] for capture in captures]


def _retarget_family(captures: Sequence[Capture]) -> list[WorldMotion]:
    """Retarget captures of one rig family, inferring the up axis from all of them."""
    motions = [capture.motion for capture in captures]
    rest_rotations = [c.rest_rotations for c in captures if c.rest_rotations is not None]
    is_zero_pose_y_up = bool(rest_rotations) and rest_rotations[0][PELVIS, 1, 1] > 0.9
    if not rest_rotations:
        rest_rotations = [_infer_rest_rotations_from_motion(motions)] * len(captures)
    thorax_positions = torch.cat([motion.positions[:, THORAX] for motion in motions])
    mean_up = normalize(thorax_positions, dim=-1).mean(0)
    # Performers also lie down, so overriding a y-up zero pose requires a torso almost along z.
    min_z = 0.9 if is_zero_pose_y_up else 0.0
    is_z_up = mean_up[2] > mean_up[1].abs().clamp_min(min_z)
    to_y_up = Z_UP_TO_Y_UP if is_z_up else torch.eye(3)
    return [
        WorldMotion(to_y_up @ motion.rotations @ rest, motion.positions @ to_y_up.T)
        for motion, rest in zip(motions, rest_rotations, strict=True)
    ]


def _compute_world_motion(bvh: BvhMotion, joint_indices: list[int]) -> WorldMotion:
    rotations, positions = (
        torch.from_numpy(array[:, joint_indices]) for array in bvh.compute_world_transforms()
    )
    return WorldMotion(rotations.float(), (positions - positions[:, :1]).float())


def _resample_motion(bvh: BvhMotion, joint_indices: list[int]) -> WorldMotion:
    """Resample to `MODEL_FPS`, running forward kinematics only on the frames that are needed."""
    frame_positions = compute_frame_positions(len(bvh.values), bvh.fps, MODEL_FPS)
    neighbors = torch.stack([frame_positions.floor(), frame_positions.ceil()])
    frame_indices, subset_indices = neighbors.unique(return_inverse=True)
    frame_indices = frame_indices.long().clamp_max(len(bvh.values) - 1)
    subset = bvh.with_values(bvh.values[frame_indices.numpy()])
    motion = _compute_world_motion(subset, joint_indices)
    subset_positions = subset_indices[0] + frame_positions.frac()
    return WorldMotion(
        interpolate_rotations(motion.rotations, subset_positions),
        interpolate_points(motion.positions, subset_positions),
    )


def _has_calibration_frame(bvh: BvhMotion, joint_indices: list[int]) -> bool:
    """Return whether frame 0 is a T-pose or the zero pose, followed by a discontinuity."""
    motion = _compute_world_motion(bvh.with_values(bvh.values[:12]), joint_indices)
    local_rotations = motion.local_rotations
    step_angles = compute_geodesic_distance(local_rotations[:-1], local_rotations[1:]).mean(1)
    is_discontinuous = len(step_angles) == 1 or step_angles[:2].max() > 2 * step_angles[1:].median()
    is_zero_pose = (local_rotations[0, 1:] - torch.eye(3)).abs().max() < 1e-4
    positions = motion.positions[0]
    limb_bones = [joint for limb in LIMBS for joint in limb[1:]]
    bones = (positions - positions[PARENT_INDICES])[limb_bones] @ _compute_torso_frame(positions)
    cosines = torch.cosine_similarity(bones, REST_OFFSETS[limb_bones], -1)
    is_t_pose = (cosines > math.cos(T_POSE_TOLERANCE)).all()
    return bool(is_discontinuous and (is_zero_pose or is_t_pose))


def _orthonormalize_axes(x_axis: Tensor, y_hint: Tensor) -> Tensor:
    """Return the rotation whose x is along `x_axis` and whose y is closest to `y_hint`."""
    frame: Tensor = roma.special_gramschmidt(torch.stack([x_axis, y_hint], -1), epsilon=1e-9)
    return frame


def _compute_left_direction(positions: Tensor) -> Tensor:
    """Sum the vectors from the right to the left hip and shoulder. The result is not normalized."""
    return (positions[..., LEFT_LIMB_ROOTS, :] - positions[..., RIGHT_LIMB_ROOTS, :]).sum(-2)


def _compute_torso_frame(positions: Tensor) -> Tensor:
    """Return the rotation whose columns are the torso's left, up and forward directions."""
    up = positions[..., HEAD, :] - positions[..., PELVIS, :]
    return _orthonormalize_axes(_compute_left_direction(positions), up)


def _round_to_axes(rotations: Tensor) -> Tensor:
    """Return the nearest axis-aligned rotations."""
    similarities = rotations.flatten(-2) @ AXIS_ALIGNED_ROTATIONS.flatten(1).T
    return AXIS_ALIGNED_ROTATIONS[similarities.argmax(-1)]


def _infer_rest_rotations_from_zero_pose(positions: Tensor) -> Tensor | None:
    """Infer `Capture.rest_rotations` from the zero pose's joint `positions` `(17, 3)`.

    Each is the torso frame, composed for a limb with the swing from the T-pose to the zero pose.
    """
    torso = _compute_torso_frame(positions)
    aligned_torso = _round_to_axes(torso)
    if compute_geodesic_distance(torso, aligned_torso) < T_POSE_TOLERANCE:
        torso = aligned_torso
    bone_directions = normalize((positions - positions[PARENT_INDICES]) @ torso, dim=-1)
    legs_point_down = (bone_directions[KNEES + ANKLES, 1] < -0.7).all()
    if not legs_point_down:
        return None
    rest_rotations = torso.repeat(JOINT_COUNT, 1, 1)
    for upper, middle, end in LIMBS:
        # A bone has the index of its distal joint. The end joint follows the bone above it.
        for joint, bone in (upper, middle), (middle, end), (end, end):
            t_pose_direction = normalize(REST_OFFSETS[bone], dim=0)
            bisector = normalize(t_pose_direction + bone_directions[bone], dim=0)
            # The XYZW quaternion of the shortest rotation from `t_pose_direction` to the bone.
            swing = torch.cat(
                [t_pose_direction.cross(bisector, 0), (t_pose_direction @ bisector)[None]]
            )
            rest_rotations[joint] = torso @ roma.unitquat_to_rotmat(swing)
    return rest_rotations


def _infer_rest_rotations_from_motion(motions: Sequence[WorldMotion]) -> Tensor:
    """Infer `Capture.rest_rotations` for a rig whose zero pose is not humanoid.

    The joint frames of such a rig are aligned with its bones. The directions in which knees and
    elbows bend determine the twist about each bone.
    """
    bent_angles = torch.zeros(1, JOINT_COUNT, 3)
    bent_angles[0, KNEES] = torch.tensor([1.0, 0, 0])
    bent_angles[0, ELBOWS] = torch.tensor([[0, -1.0, 0], [0, 1, 0]])
    reference_motion = WorldMotion(*forward_kinematics(harness.Pose(bent_angles).matrices))
    reference_axes = _sum_anatomical_axes(reference_motion)
    observed_axes = torch.stack([_sum_anatomical_axes(motion) for motion in motions]).sum(0)
    mean_rotations = (
        _orthonormalize_axes(*observed_axes.unbind(-1))
        @ _orthonormalize_axes(*reference_axes.unbind(-1)).mT
    )
    rest_rotations = _round_to_axes(mean_rotations)
    # A foot's bone is not axis-aligned, so its mean orientation serves as its rest orientation.
    rest_rotations[ANKLES] = mean_rotations[ANKLES]
    return rest_rotations


def _sum_anatomical_axes(motion: WorldMotion) -> Tensor:
    """Return two anatomical directions in each joint's frame, summed over time: `(17, 3, 2)`.

    For a limb they are the bone and the bending axis. For other joints they are up and left.
    """
    positions = motion.positions
    up = positions[:, HEAD] - positions[:, PELVIS]
    torso_axes = torch.stack([up, _compute_left_direction(positions)], -1)
    axes = torso_axes[:, None].repeat(1, JOINT_COUNT, 1, 1)
    for limb in LIMBS:
        upper_bone, lower_bone = positions[:, limb].diff(dim=1).unbind(1)
        bending_axis = upper_bone.cross(lower_bone, -1)
        for joint, bone in zip(limb, (upper_bone, lower_bone, lower_bone), strict=True):
            axes[:, joint] = torch.stack([bone, bending_axis], -1)
    return (motion.rotations.mT @ axes).sum(0)
