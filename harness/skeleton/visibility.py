"""Which joint rotations a clip's keypoints determine."""

from itertools import pairwise

import torch
from torch import Tensor

from harness.skeleton.joints import HEAD, LIMBS, NECK, PELVIS, SPINE, THORAX
from harness.skeleton.keypoint_layouts import HIPS, SHOULDERS


def find_seen_joints(joints: Tensor) -> Tensor:
    """Return whether each joint's rotation was observed, `(T, 17)`.

    A limb joint needs its own keypoint and the next one along the limb. The torso needs a hip and
    a shoulder, so that it is seen in a side view.

    Args:
        joints: A result of `select_joints` `(T, 17, 2)`, with NaN for undetected keypoints.
    """
    is_detected = joints.isfinite().all(-1)
    is_seen = is_detected.clone()
    for limb in LIMBS:
        for joint, child in pairwise(limb):
            is_seen[:, joint] &= is_detected[:, child]
    is_torso_seen = is_detected[:, HIPS].any(1) & is_detected[:, SHOULDERS].any(1)
    is_seen[:, [PELVIS, SPINE, THORAX]] = is_torso_seen[:, None]
    is_seen[:, NECK] = is_detected[:, HEAD]
    return is_seen


def find_long_gaps(is_seen: Tensor, max_frame_count: float) -> Tensor:
    """Return a mask `(T, 17)` of the runs of over `max_frame_count` frames with a joint unseen.

    A joint that is never seen is masked however short the clip is.
    """
    frames = torch.arange(len(is_seen))[:, None]
    previous_seen = frames.where(is_seen, -1).cummax(0).values
    next_seen = frames.where(is_seen, len(is_seen)).flip(0).cummin(0).values.flip(0)
    return (next_seen - previous_seen - 1 > max_frame_count) | ~is_seen.any(0)
