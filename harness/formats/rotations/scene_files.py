"""The files of camera and object poses that are not tables: COLMAP, BOP and NeRF."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from harness.formats.rotations.errors import SUPPORTED_FORMATS
from harness.formats.rotations.table import NUMBER_PATTERN, Table
from harness.utils.errors import InputError

COLMAP_NAMES = ["IMAGE_ID", "QW", "QX", "QY", "QZ", "TX", "TY", "TZ", "CAMERA_ID", "NAME"]
COLMAP_HEADER_PATTERN = re.compile(
    r"^#\W*" + r"\W+".join(COLMAP_NAMES[:9]) + r".*\n(#.*\n|\n)*+ *\d+ ",
    re.IGNORECASE | re.MULTILINE,
)
COLMAP_MODEL_DIRECTORIES = (".", "0", "sparse", "sparse/0")


def find_colmap_images(directory: Path) -> Path:
    """Return the images.txt of the COLMAP model or project in `directory`."""
    for name in "images.txt", "images.bin":
        for model_directory in COLMAP_MODEL_DIRECTORIES:
            if (path := directory / model_directory / name).is_file():
                return path
    raise InputError("expected a file or a COLMAP model, got a directory without images.txt")


def parse_colmap_images(text: str) -> Table:
    """Parse COLMAP's images.txt.

    Image lines alternate with lines of `X Y POINT3D_ID` triples. The latter may be empty, so the
    two are distinguished by content and not by position.
    """
    rows: list[list[str]] = []
    row_numbers, row_errors = [], {}
    skipped_lines: dict[str, list[int]] = {}
    for line_number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
        cells = line.split(None, 9)  # The tenth cell is the image name, which may contain spaces.
        tail = cells[-1].split() if cells else []
        token_count = len(cells[:-1]) + len(tail)
        if line.lstrip().startswith("#"):
            skipped_lines.setdefault("comment" if rows else "header", []).append(line_number)
        elif token_count % 3 == 0 and all(map(NUMBER_PATTERN.fullmatch, tail[:1] + tail[-1:])):
            skipped_lines.setdefault("2D points", []).append(line_number)
        else:
            if len(cells) < 10:
                row_errors[len(rows)] = (
                    f"expected an image (10 values) or 2D points (3 each), got {token_count} values"
                )
            rows.append(cells + [""] * (10 - len(cells)))
            row_numbers.append(line_number)
    return Table(
        COLMAP_NAMES, np.array(rows, object), np.array(row_numbers), skipped_lines, row_errors
    )


def parse_json_poses(text: str) -> tuple[str, Table]:
    """Parse NeRF's transforms.json or BOP's scene_gt.json, and return the format's name too."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the file is not valid JSON: {error}") from None
    try:
        if "frames" in content:
            return "nerf", _create_table(content["frames"], "transform_matrix", "file_path", 4)
        instances = [item for image_id in sorted(content, key=int) for item in content[image_id]]
        return "bop", _create_table(instances, "cam_R_m2c", "obj_id", 3)
    except ValueError, LookupError, TypeError, OverflowError:
        raise InputError(
            "expected JSON with a 3×3 cam_R_m2c for each object, or a 4×4 transform_matrix for "
            f"each frame; {SUPPORTED_FORMATS}"
        ) from None


def _create_table(items: list[Any], matrix_key: str, label_key: str, size: int) -> Table:
    names = [f"{matrix_key}[{row}][{column}]" for row in range(size) for column in range(size)]
    rows = [
        [*np.array(item[matrix_key], np.float64).reshape(size * size), str(item[label_key])]
        for item in items
    ]
    return Table.from_array(np.array(rows, object), [*names, label_key])
