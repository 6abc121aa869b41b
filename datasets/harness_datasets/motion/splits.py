"""Assigning motion clips, or segments of them, to the training, validation and test splits."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import harness
from harness.core.dataset import SPLITS, SplitName
from harness.utils.hashing import compute_digest
from harness_datasets.common.duplicates import exclude_copies
from harness_datasets.common.label_columns import (
    ACTION,
    Columns,
    LabelColumns,
    match_synonyms,
    select_label_columns,
)

STANDARD_ACTIONS = ("Walk", "Sit", "Run", "Jump", "Squat", "Torso", "Arm", "Leg", "Sports")
SUBJECT_SYNONYMS = ("subject", "subj", "actor", "performer", "person", "participant")
TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_FRACTION = 0.25

type Segment = tuple[int, slice]
"""A clip's index and a range of its frames."""


class ClipMetadata(NamedTuple):
    """The description of a motion clip.

    Attributes:
        name: Identifies the clip. It seeds the cameras and the choice of validation clips.
        split: The split that the data specifies, if any.
        subject: The performer or, if unknown, a hash of the motion, which copies of a clip share.
            An automatic test split contains all or none of a subject's clips.
        content_hash: Equal for copies of a clip. If it is empty, the clip has no copies.
    """

    name: str
    action: str = "all"
    split: SplitName | None = None
    subject: str = ""
    frame_count: int = 0
    content_hash: str = ""


def select_clip_labels(columns: Columns, requested: LabelColumns) -> dict[str, Sequence[str]]:
    """Return the cells of the "action", "subject" and "split" columns that are among `columns`."""
    subject_names = [name for name in columns if match_synonyms(name, SUBJECT_SYNONYMS)]
    subject_name = min(subject_names, key=lambda name: name != "subject", default=None)
    other_columns = {
        name: cells
        for name, cells in columns.items()
        if name not in subject_names or name in requested
    }
    split_name, action_name = select_label_columns(other_columns, ACTION, requested)
    names = {"action": action_name, "subject": subject_name, "split": split_name}
    return {label: columns[name] for label, name in names.items() if name is not None}


def normalize_action_names(names: Sequence[str]) -> list[str]:
    """Give names that differ only in case the same spelling: the standard one, or the first.

    An unlabeled clip gets "Other", or "all" if no clip is labeled.
    """
    has_labels = any(name.strip().lower() not in ("", "all") for name in names)
    default_name = "Other" if has_labels else "all"
    spellings = {action.lower(): action for action in STANDARD_ACTIONS}
    spellings |= {"": default_name, "all": default_name}
    return [spellings.setdefault(name.strip().lower(), name.strip()) for name in names]


def split_clips(clips: Sequence[ClipMetadata], path: Path | None) -> dict[SplitName, list[Segment]]:
    """Return the segments of each split. `path` is only used in error messages.

    A split that `clips` do not specify is held out from the training clips, in hash order. Copies
    of held-out clips are in no split.
    """
    content_keys = [clip.content_hash or index for index, clip in enumerate(clips)]
    names = [clip.name for clip in clips]
    splits: list[SplitName | None] = [clip.split or "train" for clip in clips]
    if "test" not in splits:
        test_subjects = _select_test_subjects(clips, splits)
        for index, clip in enumerate(clips):
            if clip.subject in test_subjects:
                splits[index] = "test"
    splits = exclude_copies(splits, content_keys, names)
    if "train" not in splits:
        raise harness.InputError(
            f"{path}: no clip is left to train on; expected at least two different clips or "
            "subjects, one of them for the test split"
        )
    if "validation" not in splits:
        held_out_splits = list(splits)
        for index in _select_validation_clips(clips, splits):
            held_out_splits[index] = "validation"
        held_out_splits = exclude_copies(held_out_splits, content_keys, names)
        if "train" in held_out_splits:
            splits = held_out_splits
    segments = {
        name: [(index, slice(None)) for index, split in enumerate(splits) if split == name]
        for name in SPLITS
    }
    if not segments["validation"]:
        # There are too few clips to hold one out, so hold out the end of each.
        boundaries = {
            index: int(clips[index].frame_count * (1 - VALIDATION_FRACTION))
            for index, _ in segments["train"]
        }
        segments["train"] = [(i, slice(max(frame, 1))) for i, frame in boundaries.items()]
        segments["validation"] = [(i, slice(frame, None)) for i, frame in boundaries.items()]
    return segments


def _select_test_subjects(
    clips: Sequence[ClipMetadata], splits: Sequence[SplitName | None]
) -> set[str]:
    """Select `TEST_FRACTION` of the training subjects, and at least one."""
    subjects = {clip.subject for clip, split in zip(clips, splits, strict=True) if split == "train"}
    shuffled = sorted(subjects, key=lambda subject: (compute_digest(subject), subject))
    return set(shuffled[: max(1, round(TEST_FRACTION * len(subjects)))])


def _select_validation_clips(
    clips: Sequence[ClipMetadata], splits: Sequence[SplitName | None]
) -> list[int]:
    """Select training clips with about `VALIDATION_FRACTION` of each action's frames."""
    indices_by_action = defaultdict(list)
    for index in sorted(range(len(clips)), key=lambda index: compute_digest(clips[index].name)):
        if splits[index] == "train":
            indices_by_action[clips[index].action].append(index)
    selected_indices = []
    for indices in indices_by_action.values():
        total_frames = sum(clips[index].frame_count for index in indices)
        # The last clip overshoots, so selection stops below the target.
        stop_frames = 0.7 * VALIDATION_FRACTION * total_frames
        max_frames = MAX_VALIDATION_FRACTION * total_frames
        selected_frames = 0
        for index in indices:
            frame_count = clips[index].frame_count
            if selected_frames < stop_frames and selected_frames + frame_count <= max_frames:
                selected_frames += frame_count
                selected_indices.append(index)
    return selected_indices
