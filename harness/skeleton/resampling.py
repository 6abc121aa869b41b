"""Frame rate conversion of point and rotation sequences."""

import roma
import torch
from torch import Tensor

from harness.utils.errors import InputError

MIN_FPS = 1
MAX_FPS = 2000


def check_frame_rate(fps: float) -> None:
    if not MIN_FPS <= fps <= MAX_FPS:
        raise InputError(f"fps must be from {MIN_FPS} to {MAX_FPS}, got {fps:g}")


def compute_frame_positions(frame_count: int, source_fps: float, target_fps: float) -> Tensor:
    """Return each frame at `target_fps` as a fractional index into `frame_count` source frames."""
    target_count = int((frame_count - 1) * target_fps / source_fps + 1e-6) + 1
    return torch.arange(target_count).double() * (source_fps / target_fps)


def interpolate_points(points: Tensor, frame_positions: Tensor) -> Tensor:
    """Interpolate `points` `(T, *)` linearly. `frame_positions` are clamped to the last frame."""
    positions = frame_positions.clamp(max=len(points) - 1).to(points.device)
    weights = positions.frac().to(points.dtype).view(-1, *[1] * (points.ndim - 1))
    return points[positions.long()].lerp(points[positions.ceil().long()], weights)


def interpolate_rotations(matrices: Tensor, frame_positions: Tensor) -> Tensor:
    """Interpolate `matrices` `(T, *, 3, 3)` along the shortest geodesic (slerp).

    `frame_positions` are clamped to the last frame.
    """
    positions = frame_positions.clamp(max=len(matrices) - 1).to(matrices.device)
    start = matrices[positions.long()]
    end = matrices[positions.ceil().long()]
    weights = positions.frac().to(matrices.dtype).view(-1, *[1] * (matrices.ndim - 2))
    if not weights.any():
        return start
    increment: Tensor = roma.rotvec_to_rotmat(weights * roma.rotmat_to_rotvec(start.mT @ end))
    return start @ increment
