"""Pose metrics: errors of predicted joint angles, per frame and aggregated by action."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor

from harness.core.pose_dataset import Clip
from harness.problems.aggregation import AVERAGE_GROUP, MetricAccumulator
from harness.records.metric_specs import MPJASE
from harness.records.schema import Metric
from harness.skeleton.joints import JOINT_METRICS
from harness.skeleton.kinematics import (
    Pose,
    compute_geodesic_distance,
    compute_heading,
    forward_kinematics,
    wrap_angles,
)

GEODESIC_ERROR = "geodesic_deg"

JUMP_THRESHOLD = math.radians(30)
"""A jump is a frame transition in which the root rotates this much more than the ground truth."""

WRAPAROUND_THRESHOLD = math.radians(160)
"""A frame is near the ±180° wraparound if the magnitude of its true heading exceeds this."""


def compute_frame_scores(prediction: Pose, true_angles: Tensor) -> dict[str, Tensor]:
    """Return the scores `(T,)` of one clip's frames, by metric name.

    `jumps` has one score for each frame transition, so its shape is `(T - 1,)`.
    """
    matrices = prediction.matrices
    true_matrices = Pose(true_angles).matrices
    joint_errors = compute_geodesic_distance(matrices, true_matrices).rad2deg()
    mpjase = prediction.distance(true_angles).mean(-1).rad2deg()
    true_heading = compute_heading(true_matrices)
    is_near_wraparound = true_heading.abs() > WRAPAROUND_THRESHOLD
    excess_root_rotation = _compute_root_steps(matrices) - _compute_root_steps(true_matrices)
    _, positions = forward_kinematics(matrices)
    _, true_positions = forward_kinematics(true_matrices)
    return {
        MPJASE: mpjase,
        "mpjase_eq6_deg": (prediction.angles - true_angles).abs().sum(-1).mean(-1).rad2deg(),
        GEODESIC_ERROR: joint_errors.mean(-1),
        "yaw_deg": wrap_angles(compute_heading(matrices) - true_heading).abs().rad2deg(),
        "position_mm": (positions - true_positions).norm(dim=-1).mean(-1),
        "jumps": 1000.0 * (excess_root_rotation > JUMP_THRESHOLD),
        "wrap_share": is_near_wraparound.float(),
        "mpjase_wrap_deg": mpjase * is_near_wraparound,
        **dict(zip(JOINT_METRICS, joint_errors.unbind(1), strict=True)),
    }


def _compute_root_steps(matrices: Tensor) -> Tensor:
    """Return the angle `(T - 1,)` by which the root rotates between consecutive frames."""
    return compute_geodesic_distance(matrices[:-1, 0], matrices[1:, 0])


def compute_geodesic_scores(prediction: Pose, true_angles: Tensor) -> dict[str, Tensor]:
    """Return only the geodesic error of `compute_frame_scores`, which is all validation needs."""
    joint_errors = compute_geodesic_distance(prediction.matrices, Pose(true_angles).matrices)
    return {GEODESIC_ERROR: joint_errors.mean(-1).rad2deg()}


def aggregate_clip_scores(
    clip_scores: Iterable[tuple[Clip, dict[str, Tensor]]], excluded_actions: Sequence[str] = ()
) -> list[Metric]:
    """Return each metric's unweighted mean over actions, and its mean over each action's frames.

    Per-joint metrics have only the former. No metric has a standard error, because the frames of
    a clip are strongly correlated.

    Args:
        excluded_actions: Actions that are left out of the mean over actions.
    """
    accumulator = MetricAccumulator(independent_examples=False, excluded_groups=excluded_actions)
    for clip, scores in clip_scores:
        accumulator.add_scores(clip.action, scores)
    return [
        metric
        for metric in accumulator.compute_metrics()
        if metric.group == AVERAGE_GROUP or metric.metric not in JOINT_METRICS
    ]
