"""The input sizes at which the `speed` suite times its methods."""

from pathlib import Path

from pydantic import PositiveInt

from harness.core.workload import Workload


class Unconditional(Workload):
    """Uniformly random rotations. The `batch` setting is their number."""


class Conditional(Workload):
    """Random image features, each with one uniformly random rotation. No encoder is timed."""

    def __init__(self, path: Path | None = None, features: PositiveInt = 512) -> None:
        super().__init__(path)
        self.features = features


class ConditionalBatch2(Conditional):
    """Random features of 2 images, as in Table 5 of Sfikas et al. No encoder is timed."""

    batch = 2


class ConditionalBatch128(Conditional):
    """Random features of 128 images, as in training on SYMSOL. No encoder is timed."""

    batch = 128


class Keypoints(Workload):
    """Random keypoints: `batch` windows for a training step, and one clip for prediction."""

    pose = True

    def __init__(self, path: Path | None = None, frames: PositiveInt = 1000) -> None:
        super().__init__(path)
        self.frames = frames
