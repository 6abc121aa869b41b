"""The interface of a human motion dataset, for pose methods."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from harness.core.dataset import Dataset, SplitName
from harness.skeleton.keypoints import standardize_keypoints


class Clip(NamedTuple):
    """`T` frames at 30 fps: input keypoints `(T, 17, 2)` and target angles `(T, 17, 3)`."""

    keypoints: Tensor
    angles: Tensor
    action: str = "all"


@dataclass(frozen=True)
class Clips:
    """The clips of one split, concatenated along the frame axis. Create it with `join`.

    Attributes:
        lengths: The frame count of each clip.
        actions: The action of each clip.
    """

    keypoints: Tensor
    angles: Tensor
    lengths: list[int]
    actions: list[str]

    @classmethod
    def join(cls, clips: Iterable[Clip]) -> Self:
        """Concatenate `clips`. Keypoints are standardized, so any position and scale will do."""
        keypoints = []
        angles = []
        actions = []
        for clip in clips:
            keypoints.append(standardize_keypoints(clip.keypoints).float())
            angles.append(clip.angles.float())
            actions.append(clip.action)
        if not actions:
            raise ValueError("a split has no clips; expected at least one")
        lengths = [len(clip_angles) for clip_angles in angles]
        return cls(torch.cat(keypoints), torch.cat(angles), lengths, actions)

    def __iter__(self) -> Iterator[Clip]:
        keypoints = self.keypoints.split(self.lengths)
        angles = self.angles.split(self.lengths)
        return map(Clip, keypoints, angles, self.actions, strict=True)


class PoseDataset(Dataset):
    """A dataset for pose methods. It defines `clips` instead of `split`.

    Attributes:
        excluded_actions: Actions that are scored, but left out of the average over actions.
        wraparound_plot_actions: Actions for which the report plots the heading crossing ±180°.
        static_plot_actions: Actions for which the report plots a single pose.
    """

    excluded_actions: tuple[str, ...] = ()
    wraparound_plot_actions: tuple[str, ...] = ()
    static_plot_actions: tuple[str, ...] = ()

    def clips(self, name: SplitName) -> Clips:
        """Return the clips of the split `name`."""
        raise NotImplementedError(f"{type(self).__name__} does not define clips")
