"""A directory of BVH files, with an optional `clips.csv` of their actions, subjects and splits."""

import csv
import hashlib
import logging
from collections import defaultdict
from functools import cached_property
from itertools import product
from pathlib import Path, PurePosixPath

import harness
from harness.formats.bvh_joint_mapping import JOINT_MAPPING_FILE, read_joint_mapping
from harness.utils.console import track_progress
from harness_datasets.common.archive import unpack_archive
from harness_datasets.common.label_columns import DETECTED_COLUMNS, LabelColumns
from harness_datasets.common.split_names import infer_splits_from_paths, parse_split_name
from harness_datasets.motion.retargeting import WorldMotion, read_capture, retarget_captures
from harness_datasets.motion.splits import ClipMetadata, normalize_action_names, select_clip_labels

TABLE_FILE = "clips.csv"
FILE_COLUMN_NAMES = ("file", "filename", "file name", "clip")
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 50
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".xz", ".tgz")

logger = logging.getLogger("harness.motion")


class BvhDirectory:
    """The BVH files below a directory, in an archive, or in a directory's only archive.

    Attributes:
        input_paths: All files that the data depends on: clips, joint mappings and the table.
    """

    def __init__(self, path: Path, label_columns: LabelColumns = DETECTED_COLUMNS) -> None:
        self.label_columns = label_columns
        if _is_bvh(path) and path.is_file():
            raise harness.InputError(f"{path} is one clip; expected a directory of two or more")
        self.root = unpack_archive(path)
        files = _list_files(self.root)
        tables = _select_tables(files)
        archives = [file for file in files if file.suffix.lower() in ARCHIVE_SUFFIXES]
        if len(archives) == 1 and not any(map(_is_bvh, files)):
            self.root = unpack_archive(archives[0])
            files = _list_files(self.root)
            # A table next to the archive takes precedence, because the user can edit it.
            tables = tables or _select_tables(files)
        self.bvh_paths = list(filter(_is_bvh, files))
        if not self.bvh_paths:
            raise harness.InputError(f"{path} contains no BVH files")
        if len(tables) > 1:
            raise harness.InputError(
                f"{path} contains both {tables[0]} and {tables[1]}; expected one table"
            )
        self.table_path = tables[0] if tables else None
        self.mapping_paths = [file for file in files if file.name == JOINT_MAPPING_FILE]
        self.input_paths = [*self.bvh_paths, *self.mapping_paths, *tables]

    @cached_property
    def metadata_by_path(self) -> dict[Path, ClipMetadata]:
        """The clips that the table lists, or all clips if there is no table, sorted by path."""
        if self.table_path is None:
            metadata = {path: ClipMetadata(path.stem.lower()) for path in self.bvh_paths}
        else:
            metadata = self._read_metadata(self.table_path)
        paths = [path for path in self.bvh_paths if path in metadata]
        if self.label_columns.split is None and not metadata[paths[0]].split:
            splits = infer_splits_from_paths([PurePosixPath(path) for path in paths])
            for path, split in zip(paths, splits or [], strict=False):
                metadata[path] = metadata[path]._replace(split=split)
        return {path: metadata[path] for path in paths}

    @property
    def metadata(self) -> list[ClipMetadata]:
        return list(self.metadata_by_path.values())

    def read_motions(self) -> tuple[list[ClipMetadata], list[WorldMotion]]:
        """Read and retarget the listed clips. The returned metadata includes frame counts."""
        if unlisted := [path for path in self.bvh_paths if path not in self.metadata_by_path]:
            logger.warning(
                "skipping %d BVH files that %s does not list, such as %s",
                len(unlisted),
                TABLE_FILE,
                unlisted[0].name,
            )
        paths = list(self.metadata_by_path)
        captures = [
            read_capture(path, read_joint_mapping(path, self.root))
            for path in track_progress(paths, f"reading {len(paths)} BVH files")
        ]
        motions = retarget_captures(captures)
        metadata = []
        for clip, motion in zip(self.metadata, motions, strict=True):
            content_hash = _hash_motion(motion)
            metadata.append(
                clip._replace(
                    frame_count=len(motion.positions),
                    subject=clip.subject or content_hash,
                    content_hash=content_hash,
                )
            )
        return metadata, motions

    def _read_metadata(self, table_path: Path) -> dict[Path, ClipMetadata]:
        line_numbers, columns = _read_table(table_path)
        file_names = columns.pop("file")
        try:
            labels = select_clip_labels(columns, self.label_columns)
        except harness.InputError as error:
            raise harness.InputError(f"{table_path}: {error}") from None
        empty_cells = [""] * len(file_names)
        actions = normalize_action_names(labels.get("action", empty_cells))
        paths_by_name = self._index_paths()
        metadata = {}
        for index, file_name in enumerate(file_names):
            location = f"{table_path}, line {line_numbers[index]}"
            name = file_name.lower().replace("\\", "/").removeprefix("./").removesuffix(".bvh")
            matches = paths_by_name.get(name, [])
            if len(matches) != 1:
                description = f"{len(matches)} BVH files" if matches else "no BVH file"
                raise harness.InputError(f"{location}: {file_name!r} matches {description}")
            path = matches[0]
            if path in metadata:
                raise harness.InputError(f"{location}: {file_name!r} is listed twice")
            split = (
                parse_split_name(labels["split"][index], location) if "split" in labels else None
            )
            subject = labels.get("subject", empty_cells)[index].lower()
            subject = subject.lstrip("0") or subject
            metadata[path] = ClipMetadata(path.stem.lower(), actions[index], split, subject)
        return metadata

    def _index_paths(self) -> dict[str, list[Path]]:
        """Index `a/b/Walk.bvh` under each name that a table may use: a/b/walk, b/walk and walk."""
        paths_by_name = defaultdict(list)
        for path in self.bvh_paths:
            parts = path.relative_to(self.root).with_suffix("").as_posix().lower().split("/")
            for start in range(len(parts)):
                paths_by_name["/".join(parts[start:])].append(path)
        return paths_by_name


def _is_bvh(path: Path) -> bool:
    return path.suffix.lower() == ".bvh"


def _select_tables(files: list[Path]) -> list[Path]:
    return [file for file in files if file.name.lower() == TABLE_FILE]


def _hash_motion(motion: WorldMotion) -> str:
    return hashlib.sha256(motion.positions.round().int().numpy().tobytes()).hexdigest()


def _list_files(directory: Path) -> list[Path]:
    """List files recursively, except hidden ones such as the `._walk.bvh` that macOS creates."""
    return sorted(
        path
        for path in directory.rglob("*")
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def _read_table(path: Path) -> tuple[list[int], dict[str, list[str]]]:
    """Return the rows' line numbers, and the columns by lowercase name.

    The header is the first line with a `file` column.
    """
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines(keepends=True)
    try:
        for start, delimiter in product(range(min(len(lines), MAX_HEADER_LINE)), DELIMITERS):
            reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
            header = [name.strip().lower() for name in next(reader, [])]
            file_column = next((name for name in FILE_COLUMN_NAMES if name in header), None)
            if file_column is None:
                continue
            header[header.index(file_column)] = "file"
            rows = {}
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    rows[start + reader.line_num] = dict(zip(header, cells, strict=False))
            if not rows:
                raise harness.InputError(f"{path} lists no files")
            columns = {name: [row.get(name, "") for row in rows.values()] for name in header}
            return list(rows), columns
    except csv.Error as error:
        raise harness.InputError(f"{path} is not a valid CSV table: {error}") from None
    raise harness.InputError(f"{path} needs a header in UTF-8, such as file,action,split")
