"""Reading rotations from files and arrays.

Every format is converted to a `Table`, whose columns are then selected, validated and converted.
"""

import re
import sys
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.formats.rotations.column_names import normalize_column_name
from harness.formats.rotations.columns import POSE_OFFSETS, Selection
from harness.formats.rotations.errors import SUPPORTED_FORMATS, Hint, RotationOptionError
from harness.formats.rotations.options import select_columns
from harness.formats.rotations.rows import read_columns, to_strings, validate_rows
from harness.formats.rotations.scene_files import (
    COLMAP_HEADER_PATTERN,
    find_colmap_images,
    parse_colmap_images,
    parse_json_poses,
)
from harness.formats.rotations.table import (
    MAX_ROW_COUNT,
    Array,
    Table,
)
from harness.formats.rotations.text_table import parse_text_table
from harness.utils.errors import InputError, format_exception

MAX_FILE_BYTES = 2_000_000_000
MAX_LINE_COUNT = MAX_ROW_COUNT + 1000
MAX_OBJECT_LABEL_COUNT = 1000
MAX_LISTED_RANGE_COUNT = 8

UNSUPPORTED_SUFFIXES = {
    *(".ang", ".ctf", ".star", ".trc", ".c3d", ".ulg", ".bag", ".h5", ".parquet"),
    *(".gz", ".xz", ".zip", ".bin", ".xlsx", ".xls", ".mat", ".pkl", ".pt"),
}
LABEL_PATTERNS = {
    "id": r"id|example",
    "file": r"(image|img|photo)?(file|filename|filepath|path|name)|image|img|photo|photoid",
    "object": r"obj|objid|object|objectid",
    "class": r"class|category",
    "split": r"split|set|subset|partition|phase",
}
"""The labels that are read with the rotations, and the normalized column names of each."""

FORMAT_FRAMES = {
    "colmap": "world to camera, whose axes are x right, y down and z forward",
    "nerf": "camera to world; the camera's axes are x right, y up and z backward",
    "bop": "model to camera, whose axes are x right, y down and z forward",
    "bop-results": "model to camera, whose axes are x right, y down and z forward",
    "kitti": "camera to world; the camera's axes are x right, y down and z forward",
    "tum": "sensor to world",
    "euroc": "sensor to world",
}
"""The direction of the rotations, in the formats that define it."""


@dataclass
class RotationData:
    """The rotations of a file or array, in the source's order and direction.

    Attributes:
        format: The name of the detected format.
        interpretation: A description of the convention and the columns that were read.
        matrices: The rotations `(N, 3, 3)` in float64.
        row_numbers: Each rotation's 1-based line number in a text file, or else its position.
        drift: The maximum deviation of a source matrix from orthogonality, or of a source
            quaternion from unit norm.
        labels: The values of each label of `LABEL_PATTERNS` that the source has.
        skipped_lines: The numbers of the lines that were not read, by reason.
        other_columns: If requested, the cells of the columns outside the rotation, by name.
    """

    format: str
    interpretation: str
    matrices: Array
    row_numbers: Array
    drift: float
    labels: dict[str, list[str]] = field(default_factory=dict)
    skipped_lines: dict[str, list[int]] = field(default_factory=dict)
    other_columns: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_trajectory(self) -> bool:
        return self.format in ("tum", "kitti", "euroc")

    def format_skipped_lines(self) -> list[str]:
        """Return a sentence for each reason to skip a line that might have been a row."""
        return [
            format_skipped_lines(reason, line_numbers)
            for reason, line_numbers in self.skipped_lines.items()
            if reason in ("comment", "summary", "invalid")
        ]


def format_skipped_lines(reason: str, line_numbers: Sequence[int]) -> str:
    """Return a sentence such as "Skipped 3 lines (invalid): 4, 7-8"."""
    gaps = np.flatnonzero(np.diff(line_numbers) > 1)[:MAX_LISTED_RANGE_COUNT] + 1
    runs = np.split(np.array(line_numbers), gaps)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(ranges) > MAX_LISTED_RANGE_COUNT:
        ranges[-1] = "..."
    count = len(line_numbers)
    return f"Skipped {count:,} line{'s' * (count > 1)} ({reason}): {', '.join(ranges)}"


def read_rotations(
    path: Path,
    convention: str | None = None,
    columns: Sequence[str] = (),
    *,
    skip_invalid: bool | None = None,
    read_other_columns: bool = False,
) -> RotationData:
    """Read a rotation file of any supported format, or the directory of a COLMAP model.

    Args:
        convention: A convention or format name, for a file that does not determine it.
        columns: The rotation's columns, by name or 1-based number. For an .npz file, the first
            item may be the name of an array.
        skip_invalid: Whether to skip the rows that are not rotations, instead of raising. `None`
            also raises, and means that the caller has no such option for an error to suggest.
        read_other_columns: Whether to fill `RotationData.other_columns` for a table.

    Raises:
        RotationOptionError: If an option is missing or contradicts the file.
        InputError: For any other error. Every message names the file, and the row if any.
    """
    try:
        path = find_colmap_images(path) if path.is_dir() else path
        _check_file(path)
        if path.suffix.lower() in (".npy", ".npz"):
            return _read_numpy_file(path, convention, columns, skip_invalid)
        format_name, table = _parse_text_file(path, convention)
        if (convention or "").lower() == "colmap":
            convention = None
        read_other_columns &= not format_name
        if path.suffix.lower() == ".tum" and not convention:
            format_name, convention = "tum", None if any(table.names) else "tum"
        return _read_table(
            table, format_name, convention, columns, skip_invalid, read_other_columns
        )
    except OSError as error:
        raise InputError(format_exception(error)) from None
    except RotationOptionError as error:
        raise RotationOptionError(f"{path}: {error.reason}", error.hints) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def array_to_rotations(
    values: Any,
    convention: str | None = None,
    columns: Sequence[str] = (),
    *,
    skip_invalid: bool | None = None,
) -> RotationData:
    """Convert in-memory rotations. The options and errors are those of `read_rotations`.

    Args:
        values: A SciPy `Rotation`, a DataFrame, or an array or tensor of matrices `(N, 3, 3)`,
            poses `(N, 3, 4)` or `(N, 4, 4)`, or rows `(N, D)`.
    """
    if hasattr(values, "as_matrix"):
        values, convention = values.as_matrix(), None
    # A DataFrame can exist only if pandas is imported, which takes longer than most reads.
    if (pandas := sys.modules.get("pandas")) and isinstance(values, pandas.DataFrame):
        is_unnamed = list(values.columns) == list(range(values.shape[1]))
        names = None if is_unnamed else [*map(str, values.columns)]
        table = Table.from_array(values.astype(object).fillna("").to_numpy(), names)
        return _read_table(table, "", convention, columns, skip_invalid)
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (TypeError, ValueError) as error:
        raise InputError(f"rotations must be an array ({format_exception(error)})") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"rotations must be an array of real numbers, got dtype {array.dtype}")
    names = None
    if array.ndim == 3 and array.shape[1:] in ((3, 3), (3, 4), (4, 4)):
        array = array if array.shape[1] == 4 else array[:, :, :3]
        names = [f"[{row}][{column}]" for row, column in np.ndindex(array.shape[1:])]
        array = array.reshape(-1, len(names))
    if array.ndim != 2:
        raise InputError(f"rotations must have shape (N, 3, 3) or (N, D), got {array.shape}")
    return _read_table(Table.from_array(array, names), "array", convention, columns, skip_invalid)


def read_numpy_arrays(path: Path) -> dict[str, Array]:
    """Return the arrays of an .npz file by name, or the array of an .npy file under "".

    Object arrays are rejected, because they are pickles. An .npy file is memory-mapped.
    """
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {"": content}
        with content:
            byte_count = sum(member.file_size for member in content.zip.infolist())
            if byte_count <= MAX_FILE_BYTES:
                return {name: np.asarray(content[name]) for name in content.files}
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"expected a NumPy file without object arrays ({format_exception(error)})"
        ) from None
    raise InputError(f"the arrays have {byte_count:,} bytes; the limit is {MAX_FILE_BYTES:,}")


def group_by_object(rotations: RotationData) -> dict[str, Array]:
    """Return the matrices by object label. With at most one object, the only key is ""."""
    labels = np.array(rotations.labels.get("object", [""]))
    names = sorted(set(labels.tolist()), key=lambda name: (len(name), name))
    if len(names) == 1:
        return {"": rotations.matrices}
    if len(names) > MAX_OBJECT_LABEL_COUNT:
        raise InputError(
            f"the object column has {len(names):,} distinct values, expected at most "
            f"{MAX_OBJECT_LABEL_COUNT:,}; rename the column if it does not identify objects"
        )
    return {name: rotations.matrices[labels == name] for name in names}


def _check_file(path: Path) -> None:
    """Reject a file by its type or size, without reading it."""
    byte_count, suffix = path.stat().st_size, path.suffix.lower()
    if not path.is_file():
        raise InputError("expected a regular file, got a pipe or a device")
    if path.name == "images.bin":
        raise InputError("convert this model to text: colmap model_converter --output_type TXT")
    if suffix in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{suffix} files cannot be read; {SUPPORTED_FORMATS}")
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"the file has {byte_count:,} bytes; the limit is {MAX_FILE_BYTES:,}")


def _parse_text_file(path: Path, convention: str | None) -> tuple[str, Table]:
    """Return the name of the file's format, or "" for a table, and its content."""
    is_json = path.suffix.lower() == ".json"
    with path.open("rb") as file:
        chunks = iter(partial(file.read, 1 << 20), b"")
        line_count = sum(chunk.count(b"\n") or chunk.count(b"\r") for chunk in chunks)
    if line_count > MAX_LINE_COUNT and not is_json:
        raise InputError(f"the file has {line_count:,} lines; the limit is {MAX_ROW_COUNT:,} rows")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"the file is not UTF-8 text: line {line_number} has the byte "
            f"{error.object[error.start]:#04x}; save it with the encoding UTF-8"
        ) from None
    if "\0" in text:
        raise InputError("the file is not UTF-8 text: it has NUL bytes; save it as UTF-8")
    if not text or text.isspace():
        raise InputError("the file is empty")
    if is_json:
        return parse_json_poses(text)
    if re.search(r"RIG_FROM_WORLD\[|SENSOR_FROM_RIG\[", text[:1000]):
        raise InputError("this COLMAP file describes rigs; the cameras' poses are in images.txt")
    if (convention or "").lower() == "colmap" or COLMAP_HEADER_PATTERN.search(text[:4000]):
        return "colmap", parse_colmap_images(text)
    return "", parse_text_table(text)


def _read_table(
    table: Table,
    format_name: str,
    convention: str | None,
    columns: Sequence[str],
    skip_invalid: bool | None,
    read_other_columns: bool = False,
) -> RotationData:
    """Select, validate and convert the rotations. An empty `format_name` is detected."""
    selection = select_columns(table, convention, columns)
    names = list(map(normalize_column_name, table.names))
    label_columns = {}
    for label, pattern in LABEL_PATTERNS.items():
        if matches := [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]:
            label_columns[label] = names.index(label) if label in names else matches[0]
    other_columns: dict[str, int] = {}
    for column, name in enumerate(table.names if read_other_columns else []):
        if column not in selection.columns:
            key = name if name and name not in other_columns else f"{name} column {column + 1}"
            other_columns[key.strip()] = column

    string_columns = sorted({*label_columns.values(), *other_columns.values()})
    values, strings = read_columns(table, selection.columns, string_columns)
    is_valid, drift = validate_rows(table, selection, values, skip_invalid)
    cells = dict(zip(string_columns, strings[is_valid].T, strict=True))
    skipped_lines = dict(table.skipped_lines)
    if not is_valid.all():
        skipped_lines["invalid"] = table.row_numbers[~is_valid].tolist()

    format_name = format_name or _detect_table_format(names, (convention or "").lower(), selection)
    labels = [table.get_label(column) for column in selection.columns]
    interpretation = f"{selection.convention}, from the columns {', '.join(labels)}"
    if format_name in ("bop", "nerf"):
        interpretation = f"{selection.convention}, from {labels[0].partition('[')[0]}"
    if format_name in FORMAT_FRAMES:
        interpretation += f", which map {FORMAT_FRAMES[format_name]}"
    return RotationData(
        format=format_name,
        interpretation=interpretation,
        matrices=selection.convention.to_matrices(values[is_valid], drift),
        row_numbers=table.row_numbers[is_valid],
        drift=drift,
        labels={name: to_strings(cells[column]) for name, column in label_columns.items()},
        skipped_lines=skipped_lines,
        other_columns={name: to_strings(cells[column]) for name, column in other_columns.items()},
    )


def _detect_table_format(names: list[str], requested_format: str, selection: Selection) -> str:
    """Return the format's name, from the normalized header `names` and the selection."""
    if requested_format == "tum" or {*names[1:8]} == {"tx", "ty", "tz", "qw", "qx", "qy", "qz"}:
        return "tum"
    if requested_format == "euroc" or "qrsw" in names:
        return "euroc"
    if selection.columns == POSE_OFFSETS and not any(names):
        return "kitti"
    if len(selection.columns) == 1 and "objid" in names:
        return "bop-results"
    if "kappa" in names and selection.convention.has_angles:
        return "opk"
    return "table"


def _read_numpy_file(
    path: Path, convention: str | None, columns: Sequence[str], skip_invalid: bool | None
) -> RotationData:
    arrays = read_numpy_arrays(path)
    if not arrays:
        raise InputError("the file has no arrays")
    is_selected = bool(columns) and columns[0] in arrays
    if is_selected:
        array_names, columns = [columns[0]], columns[1:]
    else:
        array_names = [name for name, array in arrays.items() if array.ndim > 1] or [*arrays][:1]

    hints = []
    for name in array_names:
        try:
            rotations = array_to_rotations(
                arrays[name], convention, columns, skip_invalid=skip_invalid
            )
            hints.append(Hint({"columns": [name, *columns]}))
        except InputError as error:
            if len(array_names) == 1 and not is_selected:
                raise
            for options, meaning in getattr(error, "hints", []):
                if (selected := options.get("columns", columns)) is not None:
                    column_option = {"columns": [name, *selected]}
                    hints.append(Hint(column_option | options | column_option, meaning))
            if is_selected:
                raise RotationOptionError(getattr(error, "reason", str(error)), hints) from None
    if len(array_names) > 1:
        reason = f"expected one array of rotations, got the arrays {', '.join(array_names)}"
        raise RotationOptionError(reason, hints)

    rotations.format = path.suffix[1:].lower()
    for label, pattern in LABEL_PATTERNS.items():
        for name, array in arrays.items():
            is_label = re.fullmatch(f"({pattern})s?", normalize_column_name(name))
            if is_label and array.shape == arrays[array_names[0]].shape[:1]:
                rotations.labels[label] = array[rotations.row_numbers - 1].astype(str).tolist()
    return rotations
