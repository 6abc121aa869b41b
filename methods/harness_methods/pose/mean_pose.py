"""The constant baseline of the pose benchmark."""

import roma
import torch
from torch import Tensor

import harness
from harness.skeleton.joints import JOINT_COUNT

FRAME_CHUNK_SIZE = 8192


class MeanPose(harness.Method):
    """Predicts each joint's mean training rotation, and ignores the keypoints and the ablation."""

    angles: Tensor

    def __init__(self, ablation: str | None = None) -> None:
        super().__init__()
        self.register_buffer("angles", torch.zeros(JOINT_COUNT, 3))

    def prepare(self, targets: Tensor) -> None:
        """Store the chordal mean: the rotation nearest to the sum of the rotation matrices."""
        chunks = targets.split(FRAME_CHUNK_SIZE)
        chunk_sums = [harness.Pose(chunk).matrices.double().sum(0) for chunk in chunks]
        mean = roma.special_procrustes(torch.stack(chunk_sums).sum(0))
        self.angles.copy_(harness.Pose.from_matrices(mean).angles)

    def forward(self, inputs: Tensor) -> harness.Pose:
        return harness.Pose(self.angles.expand(*inputs.shape[:2], JOINT_COUNT, 3))
