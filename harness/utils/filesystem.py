"""The cache directory, atomic writes, group permissions and lock files."""

import os
import shutil
import stat
import tempfile
import time
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
lazy import fcntl

from filelock import SoftFileLease
from platformdirs import user_cache_path

from harness.utils.errors import InputError

LEASE_SECONDS = 30
GROUP_DIRECTORY_BITS = stat.S_ISGID | stat.S_IWGRP
"""The mode bits that mark a directory as shared with its group (`chmod g+ws`)."""

TEMPORARY_PREFIX_GLOB = f".{'[0-9a-f]' * 32}."
"""Matches what `make_temporary_path` prepends to a name."""


def get_cache_directory() -> Path:
    """Return the directory of all files that can be recreated: images, downloads, compiled code."""
    directory = os.environ.get("HARNESS_CACHE") or user_cache_path("rotation-harness")
    return Path(directory).expanduser().absolute()


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden sibling of `path`, of the form `.UUID.NAME`."""
    return path.with_name(f".{uuid.uuid4().hex}.{path.name}")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` unless the block raises.

    An `OSError` about the temporary file is reported with the file name `path`.
    """
    create_directory(path.parent)
    temporary_path = make_temporary_path(path)
    try:
        yield temporary_path
        flush_file(temporary_path)
        grant_group_access(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
            error.filename2 = None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def flush_file(path: Path) -> None:
    """Wait until the content of `path` is on disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove_temporary_files(directory: Path) -> None:
    """Delete the files that a process killed during `atomic_write` left in `directory`.

    No other process may be writing to `directory`.
    """
    for path in directory.glob(f"{TEMPORARY_PREFIX_GLOB}*"):
        remove_path(path)


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, except what is in use on NFS or is not writable."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def create_directory(path: Path) -> None:
    """Create `path` and its missing parents, and apply `grant_group_access` to each."""
    if not path.is_dir():
        create_directory(path.parent)
        path.mkdir(exist_ok=True)
        grant_group_access(path)


def grant_group_access(path: Path) -> None:
    """Copy the owner's permissions on `path` to its group, regardless of the umask.

    Do nothing unless the parent has `GROUP_DIRECTORY_BITS` and the current user owns `path`.
    """
    if path.parent.stat().st_mode & GROUP_DIRECTORY_BITS != GROUP_DIRECTORY_BITS:
        return
    file_status = path.stat()
    if file_status.st_uid == os.getuid():
        group_bits = (file_status.st_mode & stat.S_IRWXU) >> 3
        path.chmod(file_status.st_mode | group_bits)


def create_lease(path: Path) -> SoftFileLease:
    """Return a lock that expires when its holder dies. The lock is not acquired yet.

    It does not use `flock`, which network file systems may lack. Instead, the holder keeps updating
    the modification time of `path`. The lock expires immediately if a holder on this host has died,
    and otherwise after `LEASE_SECONDS` without an update.
    """
    create_directory(path.parent)
    return SoftFileLease(path, lease_duration=LEASE_SECONDS, mode=0o644)


def supports_flock(directory: Path) -> bool:
    """Return whether files in `directory` can be created and locked with `flock`.

    On NFS without a lock daemon, `flock` fails with `ENOLCK`. Only libraries' own locks need it.
    """
    try:
        create_directory(directory)
        with tempfile.TemporaryFile(dir=directory) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def is_lease_held(path: Path) -> bool:
    """Return True if the lease was renewed recently, allowing for clock skew and cached mtimes."""
    try:
        return time.time() - path.stat().st_mtime < 3 * LEASE_SECONDS
    except OSError:
        return False


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, which may start with a BOM. Raise `InputError` on failure."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: not a TOML file in UTF-8: {error}") from None


def redact_home_directory(text: str) -> str:
    """Replace the user's home directory in `text` with `~`, because records may be published."""
    return text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}")
