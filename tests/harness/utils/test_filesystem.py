"""Permissions of the files that the harness writes."""

import os
import stat

import pytest

from harness.utils.filesystem import write_text


@pytest.mark.parametrize(
    ("parent_mode", "expected_modes"),
    [(0o2770, [0o2770, 0o2770, 0o660]), (0o700, [0o700, 0o700, 0o600])],
    ids=["group_directory", "private_directory"],
)
def test_write_text_overrides_umask_only_in_group_directory(tmp_path, parent_mode, expected_modes):
    parent = tmp_path / "parent"
    parent.mkdir()
    parent.chmod(parent_mode)
    original_umask = os.umask(0o077)
    try:
        write_text(parent / "a/b/file", "")
    finally:
        os.umask(original_umask)
    modes = [stat.S_IMODE((parent / name).stat().st_mode) for name in ("a", "a/b", "a/b/file")]
    assert modes == expected_modes
