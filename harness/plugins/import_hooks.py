"""Routes each import to the `ImportScope` of the code that makes it.

`sys.modules` is consulted before any finder, so a finder alone cannot give two plugins different
modules of one name. The import functions themselves are therefore wrapped. This happens when the
first `file.py:Class` plugin is loaded.
"""

import builtins
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from harness.utils.import_scope import (
    SCOPE_VARIABLE,
    ImportScope,
    ScopeLoader,
    get_process_path,
    use_scope,
)
from harness.utils.module_lookup import (
    find_top_level_module,
    get_top_level_name,
    is_local_module,
    is_shared_package,
    iterate_module_locations,
)

type Namespace = Mapping[str, Any]


@cache
def install_import_hooks() -> None:
    """Wrap `__import__` and `importlib.import_module`, once per process."""
    is_shared_package("harness")  # Fills a cache, which would otherwise import within a hook.
    sys.meta_path.insert(0, _ScopeFinder())
    builtins.__import__ = _wrap_builtin_import(builtins.__import__)
    import_module = importlib.import_module

    @wraps(import_module)
    def import_module_in_scope(name: str, package: str | None = None) -> ModuleType:
        target = (package or "") if name.startswith(".") else name
        with _select_context(get_top_level_name(target), sys._getframe(1).f_globals):
            return import_module(name, package)

    importlib.import_module = import_module_in_scope


def _wrap_builtin_import(import_function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(import_function)
    def import_in_scope(
        name: str,
        globals: Namespace | None = None,
        locals: Namespace | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        caller = sys._getframe().f_back
        importer = globals or (caller.f_globals if caller else {})
        target = (importer.get("__package__") or "") if level else name
        with _select_context(get_top_level_name(target), importer):
            return import_function(name, globals, locals, fromlist, level)

    return import_in_scope


def _select_context(name: str, importer: Namespace) -> AbstractContextManager[None]:
    """Return the context in which code with the globals `importer` imports the top-level `name`."""
    if not name or is_shared_package(name):
        return nullcontext()
    if scope := importer.get(SCOPE_VARIABLE):
        return _import_in_scope(scope, name)
    active_scope = ImportScope.active
    is_in_active_scope = bool(active_scope and active_scope.local_specs.get(name))
    if name in sys.modules and not is_in_active_scope:
        return nullcontext()
    process_spec = find_top_level_module(name, get_process_path())
    if process_spec and (_is_user_code(importer) or not is_local_module(process_spec)):
        return use_scope(None) if is_in_active_scope else nullcontext()
    # A library may import a module that a plugin has named, as pickle does.
    calling_scope = _find_calling_scope()
    if calling_scope and _is_in_scope_directories(calling_scope, name):
        return _import_in_scope(calling_scope, name)
    return nullcontext()


@contextmanager
def _import_in_scope(scope: ImportScope, name: str) -> Iterator[None]:
    with use_scope(scope):
        scope.register_name(name)
        yield


def _is_user_code(namespace: Namespace) -> bool:
    """Return whether `namespace` belongs to the main program or to one of its local modules."""
    name = get_top_level_name(str(namespace.get("__name__")))
    if is_shared_package(name):
        return name == "__main__"
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and is_local_module(spec)


def _find_calling_scope() -> ImportScope | None:
    """Return the scope of the innermost frame of this thread that has one."""
    frame: FrameType | None = sys._getframe()
    while frame and SCOPE_VARIABLE not in frame.f_globals:
        frame = frame.f_back
    return frame.f_globals[SCOPE_VARIABLE] if frame else None


def _is_in_scope_directories(scope: ImportScope, name: str) -> bool:
    spec = scope.find_local_module(name)
    locations = iterate_module_locations(spec) if spec else ()
    return any(str(location.parent) in scope.directories for location in locations)


class _ScopeFinder(MetaPathFinder):
    """Finds the modules that were registered with the active scope, and their submodules."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        scope = ImportScope.active
        if scope is None or not scope.local_specs.get(get_top_level_name(name)):
            return None
        spec = PathFinder.find_spec(name, path) if path else scope.find_local_module(name)
        if spec and spec.has_location and spec.origin:
            if scope.verify_file:
                scope.verify_file(Path(spec.origin))
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = ScopeLoader(name, spec.origin, scope)
        return spec
