"""The interface of the datasets of a timed suite."""

from typing import ClassVar

from harness.config.settings import Source
from harness.core.dataset import Dataset
from harness.utils.errors import InputError


class Workload(Dataset):
    """The sizes of the random inputs on which a timed suite runs its methods. It has no splits.

    Attributes:
        pose: Whether the workload is for pose methods.
        features: The number of image features, or 0 for no image.
        batch: The batch size, or None to use the setting `batch`.
        frames: The length of the clip that a pose method predicts.
    """

    pose: ClassVar[bool] = False
    features = 0
    batch: int | None = None
    frames = 1000

    def source(self) -> Source:
        if self.path is not None:
            raise InputError(f"a timed suite takes no --data, got {self.path}")
        return Source(name="random", about="Random inputs, already on the device.", fingerprint="")
