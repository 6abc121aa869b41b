"""The commands for data files: `fetch` and `inspect`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli.options import (
    ColumnsOption,
    ConventionOption,
    JsonOption,
    OutOption,
    SkipInvalidOption,
    app,
    parse_columns,
)
lazy from harness.api.inspection import inspect_bvh, inspect_rotations, is_bvh_file
lazy from harness.api.plugins import fetch_dataset
lazy from harness.cli.summaries import (
    format_bvh_summary,
    format_rotation_summary,
)


@app.command("fetch")
def download_dataset(
    dataset: Annotated[str, Argument(help="A dataset name.")],
    mirror_url: Annotated[
        str | None, Option("--url", help="The URL of a mirror of the same file or directory.")
    ] = None,
    output_directory: OutOption = Path(),
) -> None:
    """Download the official files of a dataset.

    Verifies the files, stores them in the cache and prints their path.
    """
    print(fetch_dataset(dataset, mirror_url))


@app.command("inspect")
def inspect_file(
    file: Annotated[Path, Argument(help="A file of rotations, a COLMAP directory, or a BVH file.")],
    convention: ConventionOption = None,
    columns: ColumnsOption = "",
    skip_invalid: SkipInvalidOption = False,
    frame_index: Annotated[
        int, Option("--frame", help="The 0-based index of the BVH frame to show.")
    ] = 0,
    as_json: JsonOption = False,
    output_directory: OutOption = Path(),
) -> None:
    """Show how a rotation file or a BVH file is parsed."""
    path = file.expanduser()
    if is_bvh_file(path):
        summary = inspect_bvh(path, frame_index)
        format_summary = format_bvh_summary
    else:
        summary = inspect_rotations(path, convention, parse_columns(columns), skip_invalid)
        format_summary = format_rotation_summary
    print(json.dumps(summary) if as_json else format_summary(summary))
