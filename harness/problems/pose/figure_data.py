"""Selects and stores the frames of a pose run that the report plots.

The selection depends only on the ground truth, so all methods are plotted on the same frames.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.core.pose_dataset import Clip, PoseDataset
from harness.skeleton.joints import HEAD, SPINE, THORAX
from harness.skeleton.kinematics import Pose, forward_kinematics, wrap_angles

WRAPAROUND_FRAME_COUNT = 72

NOSE_OFFSET_MM = (0.0, 70.0, 130.0)
"""The nose's position in the head's frame. It is an 18th point that shows where the head faces."""

FLEXION_JOINTS = [1, 4, SPINE, THORAX]
"""The indices of the two hips and the back."""


class FrameSelection(NamedTuple):
    """Frames of one clip. Among the clips of an action, the highest `score` is plotted."""

    score: float
    frames: slice


def create_figure_data(
    clips: Sequence[Clip], predictions: Sequence[Pose], dataset: PoseDataset
) -> dict[str, Tensor]:
    """Return points `(T, 18, 3)` and headings `(T,)` in degrees, keyed by `PLOT/ACTION/NAME`.

    `PLOT` is "turn" for a sequence whose heading crosses ±180°, or "still" for a single pose.
    `NAME` is "truth" or "predicted" for the points, with the suffix "_yaw" for the headings.
    """
    plots = [
        ("turn", dataset.wraparound_plot_actions, _select_wraparound_frames),
        ("still", dataset.static_plot_actions, _select_flexed_frame),
    ]
    available_actions = {clip.action for clip in clips}
    figure_data = {}
    for plot_name, preferred_actions, select_frames in plots:
        actions = [action for action in preferred_actions if action in available_actions]
        for action in actions or [clips[0].action]:
            selections = {
                index: select_frames(clip.angles)
                for index, clip in enumerate(clips)
                if clip.action == action
            }
            index, selection = max(selections.items(), key=lambda item: item[1].score)
            clip_angles = {"truth": clips[index].angles, "predicted": predictions[index].angles}
            for name, angles in clip_angles.items():
                pose = Pose(angles[selection.frames])
                key = f"{plot_name}/{action}/{name}"
                figure_data[key] = _compute_plot_points(pose).half()
                figure_data[f"{key}_yaw"] = wrap_angles(pose.angles[:, 0, 1]).rad2deg().half()
    return figure_data


def _compute_plot_points(pose: Pose) -> Tensor:
    """Return the positions `(T, 18, 3)` of the joints and the nose."""
    rotations, positions = forward_kinematics(pose.matrices)
    nose = positions[:, HEAD] + rotations[:, HEAD] @ positions.new_tensor(NOSE_OFFSET_MM)
    return torch.cat([positions, nose[:, None]], 1)


def _select_wraparound_frames(angles: Tensor) -> FrameSelection:
    """Select the window around a ±180° crossing in which the heading changes most.

    A clip with no crossing selects its first frames, with a negative score that is higher if the
    heading is closer to ±180°.
    """
    yaw = angles[:, 0, 1]
    fallback_score = float(yaw[:WRAPAROUND_FRAME_COUNT].abs().mean()) - math.pi
    candidates = [FrameSelection(fallback_score, slice(0, WRAPAROUND_FRAME_COUNT))]
    last_start = len(yaw) - WRAPAROUND_FRAME_COUNT
    for crossing in (yaw.diff().abs() > math.pi).nonzero()[:, 0].tolist():
        start = max(0, min(crossing - WRAPAROUND_FRAME_COUNT // 2, last_start))
        frames = slice(start, start + WRAPAROUND_FRAME_COUNT)
        heading_change = float(wrap_angles(yaw[frames].diff()).sum().abs())
        candidates.append(FrameSelection(heading_change, frames))
    return max(candidates, key=lambda candidate: candidate.score)


def _select_flexed_frame(angles: Tensor) -> FrameSelection:
    """Select the frame at the 90th percentile of hip and back flexion, which avoids outliers."""
    flexion = angles[:, FLEXION_JOINTS, 0].abs().sum(-1)
    score, frame = flexion.kthvalue(max(1, round(0.9 * len(flexion))))
    return FrameSelection(float(score), slice(int(frame), int(frame) + 1))
