"""The disk cache: reuse, recovery, atomicity and locking, for file and directory entries."""

import errno
import fcntl
import os
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.data import cache_manifest
from harness.data.cache import load_or_create_entry
from harness.utils.filesystem import create_lease, make_temporary_path, supports_flock


class IntegerEntry:
    """A cache entry that stores an integer and counts how often it is written."""

    def __init__(self, cache_directory, is_directory):
        self.path = cache_directory / "integers" / "entry"
        self.is_directory = is_directory
        self.write_count = 0

    def get_value_path(self, path):
        return path / "value" if self.is_directory else path

    def read_value(self, path):
        return int(self.get_value_path(path).read_text())

    def write_value(self, path):
        self.write_count += 1
        self.get_value_path(path).write_text("42")

    def load(self, write=None):
        return load_or_create_entry(
            "integers/entry",
            read=self.read_value,
            write=write or self.write_value,
            is_directory=self.is_directory,
        )


@pytest.fixture(params=[False, True], ids=["file", "directory"])
def entry(request, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path))
    return IntegerEntry(tmp_path, is_directory=request.param)


def test_entry_is_written_once_and_leaves_no_other_files(entry, capsys):
    assert [entry.load(), entry.load()] == [42, 42]
    assert entry.write_count == 1
    assert {path.name for path in entry.path.parent.iterdir()} == {"entry", "entry.manifest"}
    assert capsys.readouterr().err == ""


def test_valid_entry_is_read_without_locking(entry, monkeypatch):
    entry.load()
    monkeypatch.setattr("harness.data.cache.create_lease", lambda _: pytest.fail("took the lock"))
    assert entry.load() == 42


def test_corrupt_entry_is_reported_and_rebuilt(entry, capsys):
    entry.load()
    entry.get_value_path(entry.path).write_text("not an integer")
    assert entry.load() == 42
    assert entry.write_count == 2
    assert f"{entry.path} is corrupt" in capsys.readouterr().err


def test_failed_write_propagates_and_caches_nothing(entry):
    def write_and_fail(path):
        entry.write_value(path)
        assert not entry.path.exists()
        raise ValueError("invalid input data")

    with pytest.raises(ValueError, match="invalid input data"):
        entry.load(write_and_fail)
    assert list(entry.path.parent.iterdir()) == []
    assert entry.load() == 42


def test_concurrent_callers_write_once(entry):
    barrier = threading.Barrier(4)

    def write_slowly(path):
        time.sleep(0.2)
        entry.write_value(path)

    def load_concurrently(_):
        barrier.wait()
        return entry.load(write_slowly)

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(load_concurrently, range(4))) == [42] * 4
    assert entry.write_count == 1


def test_entry_in_group_shared_cache_is_group_writable(entry, tmp_path):
    tmp_path.chmod(0o2770)
    entry.load()
    assert entry.path.stat().st_mode & stat.S_IWGRP


@pytest.fixture(params=[2**26, 0], ids=["small", "large"])
def verified_bytes(request, monkeypatch):
    monkeypatch.setattr(cache_manifest, "ALWAYS_VERIFIED_BYTES", request.param)


def write_value_preserving_mtime(path):
    status = path.stat()
    time.sleep(0.02)  # Exceeds the resolution of the kernel's file timestamps.
    path.write_text("17")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [write_value_preserving_mtime, lambda path: path.write_text("4"), os.unlink],
    ids=["overwritten", "truncated", "deleted"],
)
@pytest.mark.usefixtures("verified_bytes")
def test_damaged_entry_that_still_parses_is_rebuilt(entry, damage):
    entry.load()
    damage(entry.get_value_path(entry.path))
    assert [entry.load(), entry.load(), entry.write_count] == [42, 42, 2]


@pytest.mark.parametrize("content", [b"", b"[]", b"[1]", b"{}", b"7", b"[[[1], 2]]", b"\xff"])
def test_entry_with_corrupt_manifest_is_rebuilt(entry, content):
    entry.load()
    entry.path.with_name("entry.manifest").write_bytes(content)
    assert [entry.load(), entry.write_count] == [42, 2]


def test_large_entry_is_read_only_once_after_cache_is_copied(entry, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_manifest, "ALWAYS_VERIFIED_BYTES", 0)
    entry.load()
    shutil.copytree(entry.path.parent, tmp_path / "copy/integers", copy_function=shutil.copy)
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "copy"))
    entry.load()
    monkeypatch.setattr(cache_manifest, "_compute_checksum", lambda _: pytest.fail("read a file"))
    assert [entry.load(), entry.write_count] == [42, 1]


def test_files_of_killed_writers_are_removed_and_those_of_live_writers_are_kept(entry):
    previous, abandoned, active = (
        make_temporary_path(entry.path.with_name(name)) for name in ("entry", "a.npy", "b.npy")
    )
    for directory in previous, abandoned, active:
        (directory / "partial").mkdir(parents=True)
    with create_lease(entry.path.with_name("b.npy.lock")):
        entry.load()
    assert [path.exists() for path in (previous, abandoned, active)] == [False, False, True]


def test_cache_works_without_lock_daemon(entry, tmp_path, monkeypatch):
    def raise_enolck(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    assert supports_flock(tmp_path)
    monkeypatch.setattr(fcntl, "flock", raise_enolck)
    monkeypatch.setattr(fcntl, "lockf", raise_enolck)
    assert entry.load() == 42
    assert not supports_flock(tmp_path)
