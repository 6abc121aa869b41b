"""Finds modules without importing them, and tells a user's local modules from installed ones."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

PLUGIN_ENTRY_POINT_GROUPS = ("harness.methods", "harness.datasets")

INTERFACE_PACKAGES = frozenset({"harness", "torch", "numpy"})
"""The packages whose objects pass between the harness and a plugin."""

SITE_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})


def get_top_level_name(module_name: str) -> str:
    return module_name.partition(".")[0]


@cache
def list_plugin_packages() -> frozenset[str]:
    """Return the top-level packages that register a method or dataset as an entry point."""
    entry_points = metadata.entry_points()
    return frozenset(
        get_top_level_name(entry_point.module)
        for group in PLUGIN_ENTRY_POINT_GROUPS
        for entry_point in entry_points.select(group=group)
    )


def is_shared_package(name: str) -> bool:
    """Return whether a process has only one copy of the top-level module `name`, wherever it is."""
    return (
        name in sys.stdlib_module_names
        or name in INTERFACE_PACKAGES
        or name in list_plugin_packages()
        or name == "__main__"
    )


def find_module_in_directories(name: str, directories: Sequence[str]) -> ModuleSpec | None:
    """Find the module `name`, which has no dots, in `directories`."""
    spec = PathFinder.find_spec(name, list(directories))
    if spec and spec.submodule_search_locations is not None:
        # A namespace package would otherwise recompute its locations from `sys.path`.
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec


def find_top_level_module(name: str, search_path: Sequence[str]) -> ModuleSpec | None:
    """Find `name` in `search_path`, or else by a later finder, such as an editable install's."""
    later_finders = sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
    later_specs = (finder.find_spec(name, None) for finder in later_finders)
    return find_module_in_directories(name, search_path) or next(filter(None, later_specs), None)


def iterate_module_locations(spec: ModuleSpec) -> Iterator[Path]:
    """Yield the directories of a package, or the file of any other module."""
    if spec.submodule_search_locations is not None:
        yield from map(Path, spec.submodule_search_locations)
    elif spec.has_location and spec.origin:
        yield Path(spec.origin)


def is_local_module(spec: ModuleSpec) -> bool:
    """Return whether a top-level module is the user's code, rather than an installed copy.

    The working tree of an editable install is local. A directory that `pip install --target`
    filled is not, and neither is an archive.
    """
    return any(
        location.parent.name not in SITE_DIRECTORY_NAMES
        and location.exists()
        and location.name not in _list_installed_entries(location.parent)
        for location in iterate_module_locations(spec)
    )


@cache
def _list_installed_entries(directory: Path) -> frozenset[str]:
    """Return the names in `directory` that the `RECORD` file of a distribution there lists."""
    return frozenset(
        line.partition(",")[0].partition("/")[0]
        for record_path in directory.glob("*.dist-info/RECORD")
        for line in record_path.read_text(encoding="utf-8", errors="replace").splitlines()
    )
