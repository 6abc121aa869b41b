"""File names for the output of `predict`, such that one input never overwrites another's."""

import logging
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from harness.utils.filesystem import atomic_write, create_directory
from harness.utils.hashing import compute_digest
from harness.utils.text import slugify

SOURCE_DIRECTORY_NAME = ".harness-sources"
"""Contains a file for each output name, with a hash of the path of the input that it belongs to."""

logger = logging.getLogger(__name__)


def reserve_output_paths(
    output_directory: Path, input_path: Path, suffixes: Sequence[str], labels: Sequence[str] = ()
) -> list[Path]:
    """Return a path `NAME.predicted.SUFFIX` for each suffix, which `input_path` may overwrite.

    `NAME` is the input's name, followed by a number if that name belongs to another input.
    ".predicted" prevents the output for `walk.json` from overwriting a captured `walk.bvh`.

    Args:
        labels: Distinguish the outputs of one input, such as its videos. They extend `NAME`.
    """
    resolved_path = input_path.resolve()
    input_name = resolved_path.name if input_path.is_dir() else input_path.stem
    base_name = "-".join(filter(None, [input_name, *map(slugify, labels)]))
    source_hash = compute_digest(str(resolved_path), *labels)
    create_directory(output_directory / SOURCE_DIRECTORY_NAME)
    for number in count(1):
        name = base_name if number == 1 else f"{base_name}-{number}"
        paths = [output_directory / f"{name}.predicted{suffix}" for suffix in suffixes]
        source_path = output_directory / SOURCE_DIRECTORY_NAME / f"{name}{suffixes[0]}.source"
        if source_path.exists() and source_path.read_text() == source_hash:
            break
        if _create_if_absent(paths):
            with atomic_write(source_path) as temporary_path:
                temporary_path.write_text(source_hash)
            break
    if number > 1:
        logger.warning("the output %r belongs to another input; writing %r", base_name, name)
    return paths


def _create_if_absent(paths: list[Path]) -> bool:
    """Create the first of `paths` unless any exists. Only one concurrent process can succeed."""
    if any(path.exists() for path in paths):
        return False
    try:
        paths[0].touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
