"""Plugin specs: an entry point's name, or `file.py:Class`. No plugin is imported here."""

import re
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Literal

PluginKind = Literal["method", "dataset"]


@cache
def list_installed_plugins(kind: PluginKind) -> dict[str, set[str]]:
    """Return, for each plugin name, the `module:Class` of every entry point with that name."""
    targets: dict[str, set[str]] = {}
    for entry_point in metadata.entry_points(group=f"harness.{kind}s"):
        targets.setdefault(entry_point.name, set()).add(entry_point.value)
    return dict(sorted(targets.items()))


def split_ablation_suffix(spec: str) -> tuple[str, str | None]:
    """Split `semgcn-d` into `("semgcn", "d")`. Without such a suffix, return `(spec, None)`.

    This is only syntax: the suffix is an ablation only if the first part names a pose method.
    """
    if re.search(r".-[A-Za-z]$", spec):
        return spec[:-2], spec[-1].lower()
    return spec, None


def is_file_spec(spec: str) -> bool:
    """Return True if `spec` has the form `file.py:Class`."""
    return spec.rpartition(":")[0].endswith(".py")


def get_short_name(spec: str) -> str:
    """Return the name used in records and tables: `spec` without the directory of its file."""
    return Path(spec).name if is_file_spec(spec) else spec


def resolve_spec(spec: str, directory: Path) -> str:
    """Return `spec` with an absolute file path. A relative one is relative to `directory`."""
    if not is_file_spec(spec):
        return spec
    file_name, _, class_name = spec.rpartition(":")
    return f"{(directory / Path(file_name).expanduser()).resolve()}:{class_name}"
