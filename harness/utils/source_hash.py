"""Hashes of the source code that a job depends on, and an import hook that detects later edits."""

from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from harness.utils.errors import InputError
from harness.utils.hashing import compute_digest
from harness.utils.import_graph import (
    ENGINE_PACKAGE,
    LAYERS_ABOVE_RUNNER,
    ImportGraph,
    SourceFiles,
    read_source,
)
from harness.utils.import_scope import ImportScope, find_class_scope
from harness.utils.module_lookup import get_top_level_name

WORKER_FILES = frozenset({Path("dispatch/__init__.py"), Path("dispatch/worker.py")})
"""The files in `LAYERS_ABOVE_RUNNER` that a job runs."""


class ClassSources(NamedTuple):
    """The files that a class depends on, and a hash of their module names and contents."""

    files: SourceFiles
    digest: str


def hash_source_files(sources: SourceFiles) -> str:
    """Hash the files' contents. Their paths do not affect the result."""
    return compute_digest(sorted(sources.values()))


def hash_class_source(cls: type) -> str:
    """Hash the files that `read_class_sources` returns for `cls`."""
    return read_class_sources(cls, find_class_scope(cls)).digest


def read_engine_sources() -> SourceFiles:
    """Read the files of `harness` that a job runs: the worker, `runner` and all layers below it.

    A queued job fails if one of these files changes. The other files can be edited at any time.
    """
    package_directory = Path(str(files("harness")))
    return {
        path: read_source(path)
        for path in package_directory.rglob("*.py")
        if _is_engine_file(path.relative_to(package_directory))
    }


def read_class_sources(cls: type, scope: ImportScope | None = None) -> ClassSources:
    """Read the files that define `cls` and its bases, and all hashed files that they import.

    The hashed files are local modules, and the modules of `harness` and of plugin packages however
    these are installed. The standard library and other installed distributions are not hashed.

    Args:
        scope: The scope that `cls` was loaded in, if its plugin is a file.
    """
    # An installed package counts as a plugin package if it defines `cls` or a plugin base class.
    bases = [base for base in cls.__mro__ if base is cls or _has_engine_base(base)]
    graph = ImportGraph(scope, {get_top_level_name(base.__module__) for base in bases})
    if scope:
        graph.add_scope_modules(scope)
    for base in cls.__mro__:
        graph.add_module(base.__module__)
    contents = sorted((name, graph.sources[path]) for path, name in graph.module_names.items())
    return ClassSources(graph.sources, compute_digest(contents))


def make_source_changed_error(changed_source: object) -> InputError:
    """Return the error of a job whose code was edited. `changed_source` is a path or a name."""
    return InputError(
        f"the code changed after the job was submitted ({changed_source}); run it again"
    )


class SourceChangeFinder(MetaPathFinder):
    """A `sys.meta_path` hook that raises `InputError` on importing an edited file of `sources`.

    It never finds a module itself, so all other imports proceed as usual.
    """

    def __init__(self, sources: SourceFiles) -> None:
        self.sources = sources
        self.module_names = {name for path in sources for name in (path.stem, path.parent.name)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name.rpartition(".")[2] not in self.module_names:
            return
        if spec := PathFinder.find_spec(name, path):
            module_path = Path(spec.origin or "")
            expected_source = self.sources.get(module_path)
            if expected_source is not None and read_source(module_path) != expected_source:
                raise make_source_changed_error(module_path)


def _is_engine_file(relative_path: Path) -> bool:
    layer = relative_path.parts[0].removesuffix(".py")
    return layer not in LAYERS_ABOVE_RUNNER or relative_path in WORKER_FILES


def _has_engine_base(cls: type) -> bool:
    return any(get_top_level_name(base.__module__) == ENGINE_PACKAGE for base in cls.__mro__)
