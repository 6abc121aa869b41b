"""File exchange for pose datasets: .npz files with one array for each clip, in both directions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from harness.core.dataset import SplitName
from harness.core.pose_dataset import PoseDataset
from harness.formats.rotations.reader import array_to_rotations, read_numpy_arrays
from harness.formats.rotations.table import Array
from harness.problems.exchange import Exchange, Predictions, write_csv_file, write_npz_file
from harness.problems.pose.metrics import aggregate_clip_scores, compute_frame_scores
from harness.problems.pose.model import PoseModel
from harness.records.schema import Metric
from harness.skeleton.joints import JOINT_COUNT
from harness.skeleton.kinematics import Pose
from harness.utils.errors import InputError


class ClipExchange(Exchange):
    """Exports a split of a pose dataset, and scores the predicted poses of each clip."""

    def __init__(self, dataset: PoseDataset, split: SplitName, id_prefix: str) -> None:
        clips = list(dataset.clips(split))
        super().__init__(split, id_prefix, len(clips))
        self.clips = dict(zip(self.ids, clips, strict=True))
        self.excluded_actions = dataset.excluded_actions

    def write_inputs(self, directory: Path) -> Path:
        keypoints = {clip_id: clip.keypoints for clip_id, clip in self.clips.items()}
        write_npz_file(directory / "keypoints.npz", keypoints)
        if self.includes_labels:
            angles = {clip_id: clip.angles for clip_id, clip in self.clips.items()}
            write_npz_file(directory / "angles.npz", angles)
        rows = [{"id": clip_id, "frames": len(clip.angles)} for clip_id, clip in self.clips.items()]
        return write_csv_file(directory / "examples.csv", rows)

    def write_predictions(self, model: PoseModel, directory: Path) -> Path:
        angles = {
            clip_id: model.lift(clip.keypoints).angles for clip_id, clip in self.clips.items()
        }
        return write_npz_file(directory / "predictions.npz", angles)

    def read_predictions(
        self, path: Path, convention: str | None, columns: Sequence[str]
    ) -> Predictions:
        if path.suffix.lower() != ".npz":
            raise InputError(
                f"pose predictions must be an .npz file with an array for each id, got {path}"
            )
        if convention or columns:
            raise InputError("--convention and --columns do not apply to an .npz file of poses")
        try:
            return read_numpy_arrays(path)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def score_predictions(self, predictions: Predictions) -> list[Metric]:
        clip_scores = []
        for clip_id, clip in self.clips.items():
            pose = _parse_pose(predictions[clip_id], clip_id, frame_count=len(clip.angles))
            clip_scores.append((clip, compute_frame_scores(pose, clip.angles)))
        return aggregate_clip_scores(clip_scores, self.excluded_actions)


def _parse_pose(values: Array, clip_id: str, frame_count: int) -> Pose:
    """Validate one clip's angles `(T, 17, 3)` in radians, or its matrices `(T, 17, 3, 3)`."""
    angles_shape = (frame_count, JOINT_COUNT, 3)
    matrices_shape = (*angles_shape, 3)
    if values.shape not in (angles_shape, matrices_shape) or values.dtype.kind not in "fiu":
        raise InputError(
            f"{clip_id} must be angles {angles_shape} or matrices {matrices_shape} of real "
            f"numbers, got shape {values.shape} and dtype {values.dtype}"
        )
    if not np.isfinite(values).all():
        raise InputError(f"{clip_id} has a value that is NaN or infinite")

    if values.shape == angles_shape:
        mean_magnitude = np.abs(values).mean()
        if mean_magnitude > np.pi:
            raise InputError(
                f"{clip_id} seems to be in degrees: the mean absolute angle is "
                f"{mean_magnitude:.1f}; expected radians"
            )
        return Pose(torch.from_numpy(values).float())
    try:
        matrices = array_to_rotations(values.reshape(-1, 3, 3)).matrices
    except InputError as error:
        raise InputError(f"{clip_id}, with {JOINT_COUNT} rows for each frame: {error}") from None
    return Pose.from_matrices(torch.from_numpy(matrices).float().view(matrices_shape))
