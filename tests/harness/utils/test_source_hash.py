"""Which files the hashes of a plugin and of the engine cover."""

import importlib
import sys
from pathlib import Path

import grimp
import pytest

import harness
from harness.utils.source_hash import hash_class_source, read_engine_sources

PACKAGE_FILES = {
    "__init__.py": "",
    "method.py": (
        "from . import sibling\nfrom sample.inner.nested import X\nimport external\nclass M: ...\n"
    ),
    "sibling.py": "def f():\n    import sample.deferred\n",
    "deferred.py": "",
    "inner/__init__.py": "",
    "inner/nested.py": "from ..indirect import X\n",
    "indirect.py": "X = 1\n",
    "unused.py": "",
    "../external.py": "",
}


@pytest.mark.parametrize("edited_file", PACKAGE_FILES)
def test_class_hash_covers_all_local_imports(tmp_path, monkeypatch, edited_file):
    (tmp_path / "sample/inner").mkdir(parents=True)
    for name, source in PACKAGE_FILES.items():
        (tmp_path / "sample" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    cls = importlib.import_module("sample.method").M
    original_hash = hash_class_source(cls)
    (tmp_path / "sample" / edited_file).write_text(PACKAGE_FILES[edited_file] + "EDITED = True\n")
    has_changed = hash_class_source(cls) != original_hash
    for name in list(sys.modules):
        if name.partition(".")[0] in ("sample", "external"):
            del sys.modules[name]
    assert has_changed == (edited_file != "unused.py")


def test_engine_sources_include_every_module_that_worker_imports():
    import_root = Path(harness.__file__).parents[1]
    hashed_modules = {
        ".".join(path.relative_to(import_root).with_suffix("").parts).removesuffix(".__init__")
        for path in read_engine_sources()
    }
    graph = grimp.build_graph("harness", cache_dir=None)
    imported_modules = graph.find_upstream_modules("harness.dispatch.worker")
    assert "harness.runner.execution" in imported_modules
    assert imported_modules | {"harness", "harness.dispatch.worker"} <= hashed_modules
