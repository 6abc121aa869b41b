"""Gives each `file.py:Class` plugin its own copy of the local modules that it imports.

The modules keep their ordinary names, so that pickle, multiprocessing and `torch.compile` find
them. At most one `ImportScope` is active: its modules are in `sys.modules`, and its directories are
at the end of `sys.path`. `harness.plugins.import_hooks` activates the scope of the importing code
before each import, including one inside a function.
"""

import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import ClassVar
from weakref import WeakSet

from harness.utils.hashing import compute_digest
from harness.utils.module_lookup import (
    find_top_level_module,
    get_top_level_name,
    is_local_module,
    is_shared_package,
)

SCOPE_VARIABLE = "__harness_scope__"
"""The global variable in which each module of a scope refers to that scope."""

_import_lock = threading.RLock()
_depth_changed = threading.Condition()
"""Guards `ImportScope.depth`."""


class _ScopeDirectory(str):
    """An entry of `sys.path` that belongs to the active scope."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # multiprocessing sends `sys.path` to each new process.


class ImportScope:
    """The local modules of one plugin file.

    Attributes:
        directories: Where imports look first: the file's directory, and the entries that the
            scope's modules added to `sys.path` while they were imported.
        local_specs: For each top-level name imported so far, its spec, or None if it is not local.
        loaded_files: The content of each module file when it was executed.
        initial_modules: The modules that executing the plugin file imported.
        verify_file: Called with each module file before it is executed. It may raise.
        depth: The number of imports in progress.
    """

    active: ClassVar[ImportScope | None] = None
    instances: ClassVar[WeakSet[ImportScope]] = WeakSet()

    def __init__(self, path: Path) -> None:
        self.path = path
        self.directories = [str(path.parent)]
        self.local_specs: dict[str, ModuleSpec | None] = {}
        self.loaded_files: dict[Path, bytes] = {}
        self.initial_modules: dict[str, ModuleType] = {}
        self.verify_file: Callable[[Path], None] | None = None
        self.depth = 0
        self._module_name = f"_harness_plugin_{compute_digest(str(path))}"
        self._inactive_modules: dict[str, ModuleType] = {}
        self._displaced_modules: dict[str, ModuleType] = {}
        self._path_snapshot: list[str] | None = None
        self.instances.add(self)

    def execute_plugin_file(self) -> ModuleType:
        """Execute the plugin file as a new module."""
        loader = ScopeLoader(self._module_name, str(self.path), self)
        spec = spec_from_file_location(self._module_name, self.path)
        assert spec is not None
        spec.loader = loader
        module = sys.modules[self._module_name] = module_from_spec(spec)
        with use_scope(self):
            previous_names = set(self.get_modules())
            loader.exec_module(module)
            modules = self.get_modules()
        self.initial_modules |= {name: modules[name] for name in modules.keys() - previous_names}
        self.initial_modules[self._module_name] = module
        return module

    def is_current(self) -> bool:
        """Return whether a new scope would import the same files with the same content."""
        for name, spec in self.local_specs.items():
            current_spec = self.find_local_module(name)
            if _get_location(spec) != _get_location(current_spec):
                return False
        return all(
            path.is_file() and path.read_bytes() == content
            for path, content in self.loaded_files.items()
        )

    def find_local_module(self, name: str) -> ModuleSpec | None:
        """Return the top-level module `name` as the plugin finds it, or None if it is not local."""
        if is_shared_package(name):
            return None
        spec = find_top_level_module(name, [*self._list_directories(), *get_process_path()])
        if spec and spec.origin == str(self.path):
            # A plugin file may have the name of the installed library that it wraps.
            spec = find_top_level_module(name, get_process_path()) or spec
        return spec if spec and is_local_module(spec) else None

    def get_modules(self) -> dict[str, ModuleType]:
        """Return the scope's modules by name."""
        if self is not ImportScope.active:
            return self._inactive_modules
        return _select_modules(name for name, spec in self.local_specs.items() if spec)

    def register_name(self, name: str) -> None:
        """Make the top-level module `name` part of this scope, which is active, if it is local."""
        if self.local_specs.get(name) and name in sys.modules:
            return
        if name in self.local_specs and name in sys.modules and self._path_snapshot is None:
            return
        spec = self.find_local_module(name)
        if spec and not self.local_specs.get(name):
            self._displaced_modules |= _remove_modules(_select_modules([name]))
        self.local_specs[name] = spec or self.local_specs.get(name)

    @contextmanager
    def capture_path_changes(self) -> Iterator[None]:
        """Move the entries that the block adds to `sys.path` to `directories`."""
        if self._path_snapshot is not None:
            yield
            return
        snapshot = self._path_snapshot = get_process_path()
        try:
            yield
        finally:
            self.directories = self._list_directories()
            self._path_snapshot = None
            sys.path[:] = [*snapshot, *map(_ScopeDirectory, self.directories)]

    @property
    def displaces_modules(self) -> bool:
        """Whether this scope, which is active, hides a module of the process."""
        return bool(self._displaced_modules)

    def install_modules(self) -> None:
        self._displaced_modules = _remove_modules(
            _select_modules(name for name, spec in self.local_specs.items() if spec)
        )
        sys.modules.update(self._inactive_modules)
        sys.path.extend(map(_ScopeDirectory, self.directories))
        ImportScope.active = self

    def uninstall_modules(self) -> None:
        self._inactive_modules = _remove_modules(self.get_modules())
        sys.modules.update(self._displaced_modules)
        sys.path[:] = get_process_path()
        ImportScope.active = None

    def _list_directories(self) -> list[str]:
        """Return `directories`, with the entries that a module being executed has added."""
        snapshot = self._path_snapshot
        if snapshot is None:
            return self.directories
        path = get_process_path()
        # Compare by identity, because a module may prepend a copy of an existing entry.
        prepended = takewhile(lambda entry: all(entry is not old for old in snapshot), path)
        added = (entry for entry in path if entry not in snapshot)
        entries = [*prepended, *self.directories, *added]
        return list(dict.fromkeys(str(Path(entry).absolute()) for entry in entries))


class ScopeLoader(SourceFileLoader):
    """Loads a module of a scope from its source. Cached bytecode may predate a recent edit."""

    def __init__(self, name: str, path: str, scope: ImportScope) -> None:
        super().__init__(name, path)
        self.scope = scope

    def get_code(self, fullname: str) -> CodeType:
        path = Path(self.path)
        content = self.scope.loaded_files[path] = path.read_bytes()
        return compile(content, path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, SCOPE_VARIABLE, self.scope)
        with self.scope.capture_path_changes():
            super().exec_module(module)


_scopes_by_path: dict[Path, ImportScope] = {}


def get_file_scope(path: Path) -> ImportScope:
    """Return the scope of a plugin file. After an edit to any of its modules, it is a new one."""
    importlib.invalidate_caches()
    scope = _scopes_by_path.get(path)
    if scope is None or not scope.is_current():
        scope = _scopes_by_path[path] = ImportScope(path)
    return scope


def find_class_scope(cls: type) -> ImportScope | None:
    """Return the scope of the module that defines `cls`, or None if it has none."""
    for scope in list(ImportScope.instances):
        module = (scope.get_modules() | scope.initial_modules).get(cls.__module__)
        if module and any(value is cls for value in vars(module).values()):
            return scope
    module_scope: ImportScope | None = getattr(
        sys.modules.get(cls.__module__), SCOPE_VARIABLE, None
    )
    return module_scope


def get_process_path() -> list[str]:
    """Return `sys.path` without the directories of the active scope."""
    return [entry for entry in sys.path if not isinstance(entry, _ScopeDirectory)]


def set_active_scope(scope: ImportScope | None) -> None:
    """Activate `scope`. None restores the process's own `sys.modules` and `sys.path`."""
    with _import_lock:
        if ImportScope.active is not scope:
            if ImportScope.active:
                ImportScope.active.uninstall_modules()
            if scope:
                scope.install_modules()
            _clear_dynamo_module_cache()


@contextmanager
def use_scope(scope: ImportScope | None) -> Iterator[None]:
    """Activate `scope` for an import.

    It stays active afterward, unless an outer import is in progress or it hides another module.
    """
    if scope and _join_running_import(scope):
        # Without the lock, a module that is being imported can wait for a thread that imports.
        try:
            yield
        finally:
            _change_depth(scope, -1)
        return
    with _import_lock:
        previous_scope = ImportScope.active
        set_active_scope(scope)
        is_outermost = scope is not None and _change_depth(scope, 1) == 1
        try:
            yield
        finally:
            if scope:
                with _depth_changed:
                    _change_depth(scope, -1)
                    # The scope must stay active until the imports that joined this one end.
                    _depth_changed.wait_for(lambda: not (is_outermost and scope.depth))
            if previous_scope and previous_scope.depth:
                set_active_scope(previous_scope)
            elif scope and scope.displaces_modules:
                set_active_scope(None)


def _join_running_import(scope: ImportScope) -> bool:
    """If `scope` is active and has an import in progress, count one more and return True."""
    with _depth_changed:
        is_running = scope is ImportScope.active and scope.depth > 0
        if is_running:
            _change_depth(scope, 1)
        return is_running


def _change_depth(scope: ImportScope, change: int) -> int:
    """Add `change` to `scope.depth`, and return the new value."""
    with _depth_changed:
        scope.depth += change
        _depth_changed.notify_all()
        return scope.depth


def _clear_dynamo_module_cache() -> None:
    """Make `torch.compile` look up modules again. It caches them by name, for its guards."""
    with suppress(KeyError, AttributeError):
        sys.modules["torch._dynamo.symbolic_convert"]._import_module.cache_clear()


def _get_location(spec: ModuleSpec | None) -> object:
    return spec and (spec.origin, spec.submodule_search_locations)


def _select_modules(top_level_names: Iterable[str]) -> dict[str, ModuleType]:
    """Return the entries of `sys.modules` for `top_level_names` and their submodules."""
    names = set(top_level_names)
    if not names:
        return {}
    modules = sys.modules.copy()
    return {name: modules[name] for name in modules if get_top_level_name(name) in names}


def _remove_modules(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    for name in modules:
        sys.modules.pop(name, None)
    return modules
