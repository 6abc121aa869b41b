"""Manifests, which record the files of a cache entry so that later damage is detected."""

import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.utils.filesystem import flush_file, write_text

ALWAYS_VERIFIED_BYTES = 2**26
"""The checksums of an entry up to this size are verified on every use, in under 0.1 s."""

FILE_OVERHEAD_BYTES = 2**16
"""What each file adds to that size, because opening a file also takes time."""

CHUNK_BYTES = 2**20
MANIFEST_SUFFIX = ".manifest"


class FileSignature(NamedTuple):
    """The metadata that changes whenever a file is written.

    Unlike `mtime_ns`, the status change time `ctime_ns` cannot be restored by `cp -p` or `tar`.
    """

    path: str
    size: int
    mtime_ns: int
    ctime_ns: int


type Manifest = list[tuple[FileSignature, int]]
"""The signature and CRC-32 of each file. Paths are relative to the entry's parent."""


def get_file_signatures(files: Iterable[Path | os.DirEntry[str]]) -> list[FileSignature]:
    """Return the sorted signatures of `files`, as a cache key for data derived from them."""
    signatures = []
    for file in files:
        status = file.stat()
        signatures.append(
            FileSignature(os.fspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        )
    return sorted(signatures)


def write_manifest(entry_path: Path) -> None:
    """Record the current files of the entry at `entry_path`, which is a file or a directory."""
    manifest = []
    for signature in _list_entry_signatures(entry_path):
        path = entry_path.parent / signature.path
        # Without this, a crash could leave a manifest of data that never reached the disk.
        flush_file(path)
        manifest.append((signature, _compute_checksum(path)))
    _save_manifest(entry_path, manifest)


def verify_entry(entry_path: Path) -> None:
    """Check that an entry has exactly the files and content that its manifest records.

    In an entry above `ALWAYS_VERIFIED_BYTES`, only files whose signatures changed are read.

    Raises:
        OSError: If the entry or its manifest is missing.
        ValueError: If the manifest is malformed or does not match.
    """
    manifest = _load_manifest(entry_path)
    signatures = _list_entry_signatures(entry_path)
    if [actual[:2] for actual in signatures] != [expected[:2] for expected, _ in manifest]:
        raise ValueError(f"the file names or sizes in {entry_path} differ from its manifest")
    read_cost = sum(signature.size + FILE_OVERHEAD_BYTES for signature in signatures)
    is_small = read_cost <= ALWAYS_VERIFIED_BYTES
    current_manifest = []
    for actual, (expected, checksum) in zip(signatures, manifest, strict=True):
        path = entry_path.parent / actual.path
        if (is_small or actual != expected) and _compute_checksum(path) != checksum:
            raise ValueError(f"the checksum of {path} differs from its manifest")
        current_manifest.append((actual, checksum))
    if not is_small and current_manifest != manifest:
        # The cache was copied or touched. Unless it is read-only, avoid reading it all again.
        with suppress(OSError):
            _save_manifest(entry_path, current_manifest)


def _get_manifest_path(entry_path: Path) -> Path:
    return entry_path.with_name(entry_path.name + MANIFEST_SUFFIX)


def _load_manifest(entry_path: Path) -> Manifest:
    rows = json.loads(_get_manifest_path(entry_path).read_bytes())
    try:
        return [(FileSignature(*fields), checksum) for fields, checksum in rows]
    except TypeError as error:
        raise ValueError(f"the manifest of {entry_path} is malformed") from error


def _save_manifest(entry_path: Path, manifest: Manifest) -> None:
    write_text(_get_manifest_path(entry_path), json.dumps(manifest))


def _list_entry_signatures(entry_path: Path) -> list[FileSignature]:
    if entry_path.is_dir():
        paths = [path for path in entry_path.rglob("*") if path.is_file()]
    else:
        paths = [entry_path]
    prefix = f"{entry_path.parent}{os.sep}"
    return [
        signature._replace(path=signature.path.removeprefix(prefix))
        for signature in get_file_signatures(paths)
    ]


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
