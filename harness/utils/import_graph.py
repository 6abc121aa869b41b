"""Collects the source files that a plugin depends on, by following its imports."""

import hashlib
import pkgutil
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType

from harness.utils.import_scope import ImportScope, get_process_path
from harness.utils.import_statements import parse_imports
from harness.utils.module_lookup import (
    SITE_DIRECTORY_NAMES,
    find_module_in_directories,
    find_top_level_module,
    get_top_level_name,
    is_local_module,
    is_shared_package,
    list_plugin_packages,
)

type SourceFiles = dict[Path, str]
"""The value of `read_source` for each path."""

ENGINE_PACKAGE = "harness"

LAYERS_ABOVE_RUNNER = frozenset({"__main__", "cli", "api", "dispatch", "report"})
"""The modules of `harness` that start jobs or show results, and compute none."""


def read_source(path: Path) -> str:
    """Return a module's text with normalized line endings, or the checksum of a binary module."""
    content = path.read_bytes()
    if path.suffix == ".py":
        with suppress(SyntaxError, UnicodeError):
            return decode_source(content)
    return hashlib.sha256(content).hexdigest()


class ImportGraph:
    """The files that are reachable from the added modules.

    Only local modules, `harness` and plugin packages are followed. From `harness/__init__.py`, only
    the exports that a file uses are followed.

    Args:
        scope: Resolves the names of local modules. If it is None, `sys.path` does.
        packages: Further top-level packages to follow even if they are installed.

    Attributes:
        sources: The content of each file.
        module_names: The module name of each file, which does not depend on its location.
    """

    def __init__(self, scope: ImportScope | None, packages: Collection[str]) -> None:
        self.sources: SourceFiles = {}
        self.module_names: dict[Path, str] = {}
        self._scope = scope
        self._packages = {ENGINE_PACKAGE, *list_plugin_packages(), *packages}
        self._specs: dict[str, ModuleSpec | None] = {}
        self._visited_names: set[str] = set()
        self._pending_names: list[str] = []

    def add_module(self, name: str) -> None:
        """Add the module `name`, its parent packages and all that they import."""
        self._pending_names.append(name)
        self._process_pending_names()

    def add_scope_modules(self, scope: ImportScope) -> None:
        """Add the plugin file of `scope`, and every file that executing it has imported.

        This includes modules with computed names, and those that it loaded from a path.
        """
        self._add_file(scope.path, scope.path.stem, package="")
        modules = [scope.initial_modules[name] for name in sorted(scope.initial_modules)]
        path_modules = [
            value
            for module in modules
            for value in vars(module).values()
            if type(value) is ModuleType and _is_loaded_from_path(value, scope)
        ]
        for module in modules + path_modules:
            if file_name := vars(module).get("__file__"):
                self._add_file(Path(file_name), module.__name__, module.__package__ or "")
        self._process_pending_names()

    def _process_pending_names(self) -> None:
        while self._pending_names:
            name = self._pending_names.pop()
            if name not in self._visited_names:
                self._visited_names.add(name)
                self._process_name(name)

    def _process_name(self, name: str) -> None:
        """Add the file of `name`, and queue its parent. A final `*` stands for all submodules."""
        parent_name, _, last_part = name.rpartition(".")
        if parent_name == ENGINE_PACKAGE:
            self._enqueue_engine_exports(last_part)
        elif parent_name:
            self._pending_names.append(parent_name)
            if last_part == "*":
                self._enqueue_submodules(parent_name)
        spec = self._find_spec(name)
        if spec and spec.has_location and spec.origin and name != ENGINE_PACKAGE:
            package = parent_name if spec.submodule_search_locations is None else name
            self._add_file(Path(spec.origin), name, package)

    def _enqueue_engine_exports(self, export_name: str) -> None:
        """Queue the module that defines `harness.<export_name>`, or for "*" every export's."""
        source = read_source(Path(str(sys.modules[ENGINE_PACKAGE].__file__)))
        for name in parse_imports(source).imported_names:
            if export_name in ("*", name.rpartition(".")[2]):
                self._pending_names.append(name)

    def _enqueue_submodules(self, package: str) -> None:
        spec = self._find_spec(package)
        for module in pkgutil.iter_modules((spec and spec.submodule_search_locations) or []):
            self._pending_names.append(f"{package}.{module.name}.*")

    def _add_file(self, path: Path, name: str, package: str) -> None:
        """Add the file of the module `name`, and queue its imports, relative to `package`."""
        if path in self.sources or not path.is_file():
            return
        self.module_names[path] = name
        self.sources[path] = read_source(path)
        imports = parse_imports(self.sources[path])
        for imported_name in imports.imported_names:
            with suppress(ImportError):  # The statement is a relative import outside a package.
                self._pending_names.append(resolve_name(imported_name, package))
        # The engine's submodules and exports are accessible after only `import harness`.
        self._pending_names += [
            name for name in imports.accessed_names if get_top_level_name(name) == ENGINE_PACKAGE
        ]
        if imports.dynamic_names is not None and get_top_level_name(name) != ENGINE_PACKAGE:
            # A computed name may be any module of this package, or of one that a string names.
            self._pending_names += [
                f"{name}.*" for name in {*imports.dynamic_names, package} if name
            ]

    def _find_spec(self, name: str) -> ModuleSpec | None:
        """Return the spec of `name`, or None if it is not a module or is not followed."""
        if name not in self._specs:
            parent_name, _, last_part = name.rpartition(".")
            if not parent_name:
                self._specs[name] = self._find_top_level_spec(name)
            elif parent_name == ENGINE_PACKAGE and last_part in LAYERS_ABOVE_RUNNER:
                self._specs[name] = None
            else:
                parent = self._find_spec(parent_name)
                locations = parent and parent.submodule_search_locations
                self._specs[name] = find_module_in_directories(last_part, locations or [])
        return self._specs[name]

    def _find_top_level_spec(self, name: str) -> ModuleSpec | None:
        if self._scope and (spec := self._scope.find_local_module(name)):
            return spec
        if name == "__main__" and name in self._packages:  # A script has no spec.
            script_path = getattr(sys.modules[name], "__file__", None)
            return spec_from_file_location(name, script_path) if script_path else None
        if name in self._packages:
            imported_spec: ModuleSpec | None = getattr(sys.modules.get(name), "__spec__", None)
            return imported_spec or find_top_level_module(name, get_process_path())
        if self._scope or is_shared_package(name):
            return None
        spec = find_top_level_module(name, get_process_path())
        return spec if spec and is_local_module(spec) else None


def _is_loaded_from_path(module: ModuleType, scope: ImportScope) -> bool:
    """Return whether `module` is a local file that was executed without an import."""
    path = Path(vars(module).get("__file__") or "")
    name = get_top_level_name(module.__name__)
    is_importable = is_shared_package(name) or name in scope.local_specs
    return not is_importable and SITE_DIRECTORY_NAMES.isdisjoint(path.parts)
