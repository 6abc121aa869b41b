"""The spellings of split names in user-provided tables and file paths."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePosixPath

import harness
from harness.core.dataset import SPLITS, SplitName
from harness.utils.errors import make_unknown_name_error

SPLITS_BY_SPELLING: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "validation": "validation",
    "validate": "validation",
    "val": "validation",
    "valid": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}
SPELLING_SUFFIX_PATTERN = re.compile(r"[\s_-]*(set|split|data|images?)?[\s_-]*\d*$")
"""What may follow a spelling, as in `test_set` and `train2017`."""

NO_COLUMN = "none"
"""The value of a column option that selects no column."""


def find_split_name(text: str) -> SplitName | None:
    """Return the split that `text` names, in any case, or `None`."""
    spelling = SPELLING_SUFFIX_PATTERN.sub("", text.strip().lower()[:40], count=1)
    return SPLITS_BY_SPELLING.get(spelling)


def parse_split_name(text: str, location: str) -> SplitName:
    """Return the split that `text` names, in any case. `location` prefixes the error message."""
    split = find_split_name(text)
    if split is None:
        raise harness.InputError(f"{location}: {make_unknown_name_error('split', text, SPLITS)}")
    return split


def extract_words(text: str) -> list[str]:
    """Return the lowercase words of `text`, which may be in snake case or camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)]


def infer_splits_from_paths(paths: Sequence[PurePosixPath]) -> list[SplitName] | None:
    """Return the split that each path names, as in `test/1.png` or `test_1.png`.

    Returns:
        `None` if the paths do not distinguish held-out files from the others.

    Raises:
        InputError: If only some of the paths name a split.
    """
    levels = zip(*(path.parts[:-1] for path in paths), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    directory_splits = [_select_split(path.parts[common_depth:-1]) for path in paths]
    file_splits = [_select_split(extract_words(path.stem)) for path in paths]
    # A file such as `walk_test.bvh` indicates a split only if other files are named `train`.
    for splits in directory_splits, file_splits if "train" in file_splits else []:
        if len(set(splits)) < 2 or set(splits) == {"train", None}:
            continue
        if None in splits:
            named_path = next(path for path, split in zip(paths, splits, strict=True) if split)
            raise harness.InputError(
                f"the path {named_path} names a split, but {paths[splits.index(None)]} does not; "
                "add a column `split` to the table, or pass "
                f"--set data.split_column={NO_COLUMN} to split the files automatically"
            )
        return [split for split in splits if split]
    return None


def _select_split(texts: Sequence[str]) -> SplitName | None:
    """Return the split that `texts` name. A held-out one prevails, since `train` may be a class."""
    splits = set(map(find_split_name, texts))
    return next((split for split in reversed(SPLITS) if split in splits), None)
