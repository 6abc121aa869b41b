"""Procedural motion, in which each joint oscillates about a posture that suits the action."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import harness
from harness.core.dataset import SPLITS
from harness.skeleton.joints import JOINT_COUNT, JOINT_NAMES, MIRROR_INDICES, MODEL_FPS
from harness.skeleton.kinematics import forward_kinematics
from harness.utils.seeding import derive_seed
from harness_datasets.motion.retargeting import REST_OFFSETS, WorldMotion
from harness_datasets.motion.splits import ClipMetadata

ABOUT = (
    "A synthetic substitute for motion capture: generated bodies whose joints oscillate "
    "sinusoidally, seen through virtual cameras with simulated detector noise."
)
FRAMES_PER_CLIP = 150
OFFSET_STD_DEG = 5.0
"""The standard deviation of each angle's constant offset in a clip."""

DRIFT_AMPLITUDE_DEG = 4.0
"""The amplitude of each angle's slow drift within a clip."""


class Action(NamedTuple):
    """The oscillations that define an action.

    Attributes:
        frequency_hz: The frequency of all oscillations.
        right_lag: The delay, in cycles, with which a right limb mirrors the left one.
        oscillations: By "JOINT AXIS", the mean and amplitude in degrees and the phase in cycles.
            Those of a limb are for the left side.
    """

    frequency_hz: float
    right_lag: float
    oscillations: dict[str, tuple[float, float, float]]


DEFAULT_OSCILLATIONS = {"shoulder z": (-75, 5, 0), "elbow y": (-20, 5, 0), "knee x": (8, 3, 0)}
"""A standing posture, which actions override."""

# fmt: off
ACTIONS = {
    "Walk": Action(0.9, 0.5, {
        "hip x": (-10, 25, 0), "knee x": (30, 25, -0.25), "ankle x": (0, 12, 0.2),
        "shoulder x": (0, 20, 0.5), "elbow y": (-25, 12, 0.5), "spine y": (0, 5, 0),
    }),
    "Sit": Action(0.2, 0, {
        "hip x": (-65, 25, 0), "knee x": (70, 25, 0.5), "spine x": (12, 12, 0.25),
        "shoulder x": (-20, 12, 0), "elbow y": (-50, 20, 0), "pelvis x": (-5, 8, 0),
    }),
    "Run": Action(1.4, 0.5, {
        "hip x": (-22, 35, 0), "knee x": (55, 42, -0.25), "ankle x": (5, 20, 0.2),
        "shoulder x": (5, 35, 0.5), "elbow y": (-85, 15, 0.5), "pelvis x": (10, 3, 0),
    }),
    "Jump": Action(0.8, 0, {
        "hip x": (-35, 32, 0), "knee x": (45, 40, 0.5), "ankle x": (0, 28, 0),
        "shoulder x": (-30, 55, 0.5), "pelvis x": (12, 12, 0.5),
    }),
    "Squat": Action(0.35, 0, {
        "hip x": (-60, 52, 0), "knee x": (65, 58, 0.5), "ankle x": (-15, 15, 0),
        "shoulder x": (-45, 40, 0), "pelvis x": (15, 15, 0.5), "hip z": (8, 5, 0.5),
    }),
    "Torso": Action(0.3, 0, {
        "spine x": (22, 22, 0), "thorax x": (10, 12, 0), "spine y": (0, 22, 0.25),
        "thorax z": (0, 15, 0.4), "pelvis x": (15, 15, 0), "hip x": (-18, 15, 0.5),
        "shoulder z": (-45, 25, 0.1),
    }),
    "Arm": Action(0.5, 0.3, {
        "shoulder z": (-20, 55, 0), "shoulder y": (-25, 30, 0.3), "elbow y": (-60, 50, 0.15),
        "wrist x": (0, 30, 0.6), "head y": (0, 20, 0),
    }),
    "Leg": Action(0.5, 0.5, {
        "hip x": (-30, 42, 0), "hip z": (10, 14, 0.2), "knee x": (40, 36, 0.35),
        "shoulder z": (-45, 15, 0),
    }),
}
# fmt: on


def generate_motions(train_count: int) -> tuple[list[ClipMetadata], list[WorldMotion]]:
    """Generate `train_count` training clips per action, plus 10% to validate and 20% to test."""
    counts = (train_count, math.ceil(train_count / 10), math.ceil(train_count / 5))
    metadata = [
        ClipMetadata(f"{action} {split} {index}", action, split, frame_count=FRAMES_PER_CLIP)
        for split, count in zip(SPLITS, counts, strict=True)
        for action in ACTIONS
        for index in range(count)
    ]
    return metadata, [generate_motion(ACTIONS[clip.action], clip.name) for clip in metadata]


def generate_motion(action: Action, seed_key: str) -> WorldMotion:
    """Generate one clip of a body with random proportions whose yaw changes by 180° to 540°."""
    generator = torch.Generator().manual_seed(derive_seed("motion", seed_key))

    def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=generator)

    seconds = torch.arange(FRAMES_PER_CLIP) / MODEL_FPS
    cycles = sample_uniform(0, 1) + seconds * action.frequency_hz * sample_uniform(0.75, 1.25)
    drift_phases = sample_uniform(0, 1, JOINT_COUNT, 3)
    drift_frequencies = sample_uniform(0.1, 0.6, JOINT_COUNT, 3)
    drift = (math.tau * (drift_phases + drift_frequencies * seconds[:, None, None])).sin()
    angle_offsets = OFFSET_STD_DEG * torch.randn(JOINT_COUNT, 3, generator=generator)
    degrees = angle_offsets + DRIFT_AMPLITUDE_DEG * drift

    for channel, (mean, amplitude, phase) in (DEFAULT_OSCILLATIONS | action.oscillations).items():
        name, axis = channel.split()
        joint = JOINT_NAMES.index(name if name in JOINT_NAMES else f"left_{name}")
        amplitude_scale = sample_uniform(0.7, 1.15)
        targets = [(joint, 0.0, 1)]
        if MIRROR_INDICES[joint] != joint:
            targets.append((MIRROR_INDICES[joint], action.right_lag, 1 if axis == "x" else -1))
        for target_joint, lag, sign in targets:
            angle = mean + amplitude_scale * amplitude * (math.tau * (cycles + phase - lag)).sin()
            degrees[:, target_joint, "xyz".index(axis)] += sign * angle

    yaw_change = sample_uniform(180, 540) * sample_uniform(-1, 1).sign()
    degrees[:, 0, 1] += sample_uniform(-180, 180) + yaw_change * seconds / seconds[-1]
    bone_scales = sample_uniform(0.9, 1.1, JOINT_COUNT, 1)
    bone_offsets = REST_OFFSETS * (bone_scales + bone_scales[MIRROR_INDICES]) / 2
    return WorldMotion(*forward_kinematics(harness.Pose(degrees.deg2rad()).matrices, bone_offsets))
