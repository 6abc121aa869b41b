"""Skeletons as SVG paths, from the plot data stored with pose records."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.records.figure_data import Array, read_figure_data
from harness.records.leaderboard import get_figure_data_path
from harness.report.analysis.comparison import Comparison
from harness.report.tables.ablations import select_plotted_backbones
from harness.skeleton import joints

NOSE = joints.JOINT_COUNT
"""The index of an extra point after the joints, which shows where the head faces."""
POLYLINES: dict[str, list[tuple[int, ...]]] = {
    "right": [(joints.PELVIS, *joints.RIGHT_LEG), (joints.THORAX, *joints.RIGHT_ARM)],
    "middle": [(joints.PELVIS, joints.SPINE, joints.THORAX, joints.NECK, joints.HEAD, NOSE)],
    "left": [(joints.PELVIS, *joints.LEFT_LEG), (joints.THORAX, *joints.LEFT_ARM)],
}
"""The point indices of each body part, by CSS class."""
STRIP_FRAME_COUNT = 7
STRIP_FRAME_STRIDE = 2


@dataclass
class Track:
    """A skeleton over time: `points` `(T, 18, 3)` in millimeters, and `yaw` `(T,)` in degrees."""

    points: Array
    yaw: Array

    def get_paths(self, frame: int, side_view: bool = False) -> dict[str, str]:
        """Return the SVG path of each body part in centimeters, from the camera or the side."""
        x, y, z = (self.points[frame].astype(float) / 10).round().astype(int).T
        horizontal = -z if side_view else x
        coordinates = [f"{right},{-up}" for right, up in zip(horizontal, y, strict=True)]
        return {
            part: "".join("M" + " ".join(coordinates[index] for index in line) for line in lines)
            for part, lines in POLYLINES.items()
        }

    def get_animation_paths(self) -> dict[str, list[str]]:
        """Return the SVG path of each body part in every frame."""
        frames = [self.get_paths(frame) for frame in range(len(self.points))]
        return {part: [paths[part] for paths in frames] for part in POLYLINES}


@dataclass
class Scene:
    """Frames of one test clip, with the `predictions` by backbone label and then by ablation."""

    action: str
    truth: Track
    predictions: dict[str, dict[str, Track]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "A test clip" if self.action == "all" else self.action

    @property
    def duration_seconds(self) -> float:
        return len(self.truth.yaw) / joints.MODEL_FPS

    @property
    def strip_frames(self) -> list[int]:
        """The frames around the largest jump in heading, which is where it crosses ±180°."""
        yaw = self.truth.yaw.astype(float)
        span = (STRIP_FRAME_COUNT - 1) * STRIP_FRAME_STRIDE
        center = int(np.abs(np.diff(yaw, prepend=yaw[0])).argmax())
        start = max(0, min(center - span // 2, len(yaw) - 1 - span))
        return list(range(start, min(start + span + 1, len(yaw)), STRIP_FRAME_STRIDE))

    def select_predictions(self, *ablations: str) -> dict[str, Track]:
        """Return the tracks of `ablations` by label. A backbone with none of them uses its last."""
        selected = {}
        for backbone, tracks in self.predictions.items():
            available = [ablation for ablation in ablations if ablation in tracks]
            for ablation in available or [max(tracks)]:
                label = f"{backbone}, {ablation.upper()}" if ablation else backbone
                selected[label] = tracks[ablation]
        return selected


class Scenes(NamedTuple):
    """Clips whose heading crosses ±180°, and single frames of bent poses, sorted by action."""

    wraparound: list[Scene]
    static: list[Scene]


def load_scenes(comparison: Comparison, output_directory: Path) -> Scenes:
    """Read the plot data of each row's first finished seed on the suite's first dataset."""
    # The stored arrays are named KIND/ACTION/NAME.
    scenes_by_kind: dict[str, dict[str, Scene]] = {"turn": {}, "still": {}}
    dataset = comparison.table_spec.datasets[0]
    for backbone, runs_by_ablation in select_plotted_backbones(comparison).items():
        for ablation, runs in runs_by_ablation.items():
            run = next((r for r in runs if r.status == "done" and r.job.dataset == dataset), None)
            if run is None:
                continue
            arrays = read_figure_data(get_figure_data_path(run, output_directory))
            for prefix in (key.removesuffix("/truth") for key in arrays if key.endswith("/truth")):
                kind, _, action = prefix.partition("/")
                truth = Track(arrays[f"{prefix}/truth"], arrays[f"{prefix}/truth_yaw"])
                predicted = Track(arrays[f"{prefix}/predicted"], arrays[f"{prefix}/predicted_yaw"])
                scene = scenes_by_kind[kind].setdefault(action, Scene(action, truth))
                scene.predictions.setdefault(backbone, {})[ablation] = predicted
    wraparound, static = (
        sorted(scenes.values(), key=lambda scene: scene.action)
        for scenes in scenes_by_kind.values()
    )
    return Scenes(wraparound, static)
