"""The benchmark's trials of the CMU motion capture database, and how a copy is recognized.

The actions are model-labeled, from each trial's description in CMU's index.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import harness
from harness.core.dataset import SplitName
from harness.data.cache import load_or_create_entry
from harness.data.cache_manifest import get_file_signatures
from harness.formats.bvh import read_bvh
from harness.utils.console import track_progress
from harness.utils.hashing import compute_digest
from harness_datasets.motion.checksums import matches_motion_checksum
from harness_datasets.motion.splits import ClipMetadata

CONTENT_ID = "fb57901fda067f7a"
"""Identifies the benchmark in records. Every copy with the benchmark's motion and labels has it."""

CHECKSUMS_PATH = Path(__file__).with_name("cmu_checksums.json")
"""The `compute_motion_checksum` of each trial at 30 frames per second, by the trial's name."""

ABOUT = (
    "A substitute for the paper’s private data: 328 clips of 24 CMU subjects, nine of them unseen "
    "in training, with model-labeled actions. The data used in this project was obtained from "
    "mocap.cs.cmu.edu. The database was created with funding from NSF EIA-0196217."
)
TEST_SUBJECTS = {2, 3, 6, 9, 10, 13, 27, 49, 86}

# Trial numbers by subject and action.
# fmt: off
TRIALS = {
    1: {"Jump": "1", "Sports": "2-5 10-11 13-14", "Sit": "6-9 12"},
    2: {"Walk": "1-2", "Run": "3", "Jump": "4", "Arm": "5 10", "Torso": "6", "Sports": "7-9"},
    3: {"Walk": "1-4"},
    5: {"Walk": "1", "Sports": "2-20"},
    6: {"Walk": "1", "Sports": "2-15"},
    7: {"Walk": "1-12"},
    8: {"Walk": "1-11"},
    9: {"Run": "1-11", "Walk": "12"},
    10: {"Leg": "3", "Walk": "4"},
    12: {"Walk": "1-3"},
    13: {"Squat": "29-30", "Torso": "31"},
    14: {"Sports": "2", "Arm": "4-5 10-12 24-26 37", "Squat": "6 14", "Jump": "7-9",
         "Torso": "13 15 17-20", "Leg": "21-23 33-35", "Sit": "27-32 36"},
    16: {"Jump": "1-7 9-10", "Run": "8 35-46 48-57", "Walk": "11-34 47 58"},
    17: {"Walk": "3", "Sports": "10"},
    26: {"Walk": "1"},
    27: {"Walk": "1"},
    29: {"Walk": "1", "Arm": "2-5 7-9 11", "Torso": "14-17 19-25"},
    32: {"Walk": "1-2"},
    35: {"Walk": "1-16 28-34", "Run": "17-26"},
    49: {"Walk": "1", "Jump": "2-5", "Sports": "6-14 16-17 21-22", "Torso": "15", "Leg": "18-20"},
    86: {"Leg": "1", "Sit": "9"},
    93: {"Sports": "6"},
    127: {"Torso": "2", "Run": "3-20 23-24 29-38", "Jump": "21-22 25-28"},
    135: {"Sports": "2-3 5-6 9-10", "Leg": "4 7 11"},
}
# fmt: on


def list_trials() -> list[ClipMetadata]:
    """Return the benchmark's trials, sorted by name."""
    trials = []
    for subject, ranges_by_action in TRIALS.items():
        split: SplitName = "test" if subject in TEST_SUBJECTS else "train"
        for action, ranges in ranges_by_action.items():
            trials += [
                ClipMetadata(f"{subject:02}_{number:02}", action, split, str(subject))
                for number in _parse_ranges(ranges)
            ]
    return sorted(trials)


def _parse_ranges(text: str) -> list[int]:
    """Expand inclusive ranges: "1-3 7" becomes `[1, 2, 3, 7]`."""
    numbers: list[int] = []
    for token in text.split():
        first, _, last = token.partition("-")
        numbers += range(int(first), int(last or first) + 1)
    return numbers


def has_benchmark_labels(metadata: Sequence[ClipMetadata]) -> bool:
    """Return whether the clips have exactly the benchmark's order, names, actions and splits."""
    expected = [(trial.name, trial.action, trial.split) for trial in list_trials()]
    return [(clip.name, clip.action, clip.split) for clip in metadata] == expected


@cache
def load_checksums() -> dict[str, list[float]]:
    checksums: dict[str, list[float]] = json.loads(CHECKSUMS_PATH.read_bytes())
    return checksums


def is_valid_trial_file(path: Path) -> bool:
    """Return whether `path` is a BVH file with the motion of the trial that it is named after."""
    try:
        motion = read_bvh(path)
    except harness.InputError:
        return False
    return matches_motion_checksum(motion, load_checksums()[path.stem])


def find_invalid_trial_files(paths: Sequence[Path]) -> list[Path]:
    """Return the `paths` that are missing or fail `is_valid_trial_file`.

    The result is cached until one of the files changes.
    """
    existing_paths = [path for path in paths if path.is_file()]
    if not existing_paths:
        return list(paths)

    def write_valid_names(entry_path: Path) -> None:
        tracked_paths = track_progress(existing_paths, f"checking {len(existing_paths)} CMU trials")
        entry_path.write_text(json.dumps([p.name for p in tracked_paths if is_valid_trial_file(p)]))

    signatures = get_file_signatures(path.resolve() for path in existing_paths)
    valid_names = load_or_create_entry(
        f"indexes/cmu-{compute_digest(signatures, load_checksums())}",
        read=lambda entry_path: set(json.loads(entry_path.read_bytes())),
        write=write_valid_names,
    )
    return [path for path in paths if path.name not in valid_names]
