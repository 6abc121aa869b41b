"""Each plugin file imports its own local modules, and its hash covers them."""

import importlib
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import harness
from harness.plugins.loader import load_plugin
from harness.runner.planning import plan_jobs
from harness.runner.verification import verify_job_identity
from harness.utils.import_scope import set_active_scope
from harness.utils.source_hash import hash_class_source

PLUGIN_TEMPLATE = """
import importlib, pickle, sys
from pathlib import Path
import harness
{header}
class Model(harness.Method):
    def __init__(self, features: int = 0):
        super().__init__()
    @staticmethod
    def get_width(value=None):
        {body}
"""

PATH_INSERTION = "sys.path.insert(0, str(Path(__file__).parent / 'lib'))\n"

# The path of the helper, the plugin's module-level code, and the body of `get_width`.
IMPORT_STYLES = {
    "module level": ("helper.py", "from helper import WIDTH", "return WIDTH"),
    "in function": ("helper.py", "", "import helper; return helper.WIDTH"),
    "lazy": ("helper.py", "lazy import helper", "return helper.WIDTH"),
    "lazy from": ("helper.py", "lazy from helper import WIDTH", "return WIDTH"),
    "package": ("helper/__init__.py", "", "from helper import WIDTH; return WIDTH"),
    "namespace": ("helper/inner/values.py", "", "import helper.inner.values as v; return v.WIDTH"),
    "relative": ("package/values.py", "from package import load", "return load()"),
    "import_module": ("helper.py", "", "return importlib.import_module('helper').WIDTH"),
    "__import__": ("helper.py", "", "return __import__('helper').WIDTH"),
    "computed": ("helper/ab.py", "", "return importlib.import_module('helper.' + 'ab').WIDTH"),
    "pickle": ("helper.py", "if 0: import helper", r"return pickle.loads(b'chelper\nWIDTH\n.')"),
    "sys.path": ("lib/helper.py", PATH_INSERTION, "import helper; return helper.WIDTH"),
    "temporary sys.path": (
        "lib/helper.py",
        PATH_INSERTION + "import helper\nsys.path.pop(0)",
        "return helper.WIDTH",
    ),
    "installed name": ("tqdm.py", "", "import tqdm; return tqdm.WIDTH"),
    "by path": (
        "lib/helper.py",
        "spec = importlib.util.spec_from_file_location('x', Path(__file__).parent/'lib/helper.py')"
        "\nmodule = importlib.util.module_from_spec(spec)\nspec.loader.exec_module(module)",
        "return module.WIDTH",
    ),
}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_plugin(directory, header="", body="pass"):
    write_file(directory / "model.py", PLUGIN_TEMPLATE.format(header=header, body=body))
    return f"{directory}/model.py:Model"


def write_style_plugin(directory, style, width):
    helper_path, header, body = IMPORT_STYLES[style]
    write_file(directory / helper_path, f"WIDTH = {width}")
    write_file(
        directory / "package/__init__.py", "def load():\n from .values import WIDTH\n return WIDTH"
    )
    return write_plugin(directory, header, body)


def get_code_hash(spec):
    return load_plugin("method", spec).code_hash


@pytest.fixture(autouse=True)
def _restore_imports():
    yield
    set_active_scope(None)
    sys.modules.pop("helper", None)


@pytest.mark.parametrize("style", IMPORT_STYLES)
def test_plugins_import_own_helper_of_same_name(tmp_path, style):
    first_plugin = load_plugin("method", write_style_plugin(tmp_path / "a", style, 1))
    assert first_plugin.cls.get_width() == 1
    second_plugin = load_plugin("method", write_style_plugin(tmp_path / "b", style, 2))
    third_plugin = load_plugin("method", write_style_plugin(tmp_path / "c", style, 1))
    plugins = [first_plugin, second_plugin, third_plugin]
    assert [plugin.cls.get_width() for plugin in plugins * 2] == [1, 2, 1] * 2
    assert first_plugin.code_hash == third_plugin.code_hash != second_plugin.code_hash


@pytest.mark.parametrize("style", [style for style in IMPORT_STYLES if style != "by path"])
def test_edited_helper_is_reloaded_despite_equal_size_and_time(tmp_path, style):
    spec = write_style_plugin(tmp_path, style, 1)
    old_plugin = load_plugin("method", spec)
    old_hash = old_plugin.code_hash
    assert old_plugin.cls.get_width() == 1
    assert get_code_hash(spec) == old_hash
    helper_path = tmp_path / IMPORT_STYLES[style][0]
    modification_time = helper_path.stat().st_mtime_ns
    helper_path.write_text("WIDTH = 2")
    os.utime(helper_path, ns=(modification_time, modification_time))
    new_plugin = load_plugin("method", spec)
    assert (new_plugin.cls.get_width(), old_plugin.cls.get_width()) == (2, 1)
    assert new_plugin.code_hash != old_hash


def test_plugin_cannot_import_helper_of_another_plugin(tmp_path):
    harness.create(write_style_plugin(tmp_path / "a", "module level", 1))
    with pytest.raises(harness.InputError, match="No module named 'helper'"):
        harness.create(write_plugin(tmp_path / "b", "import helper"))


def test_session_keeps_own_modules_and_path(tmp_path, monkeypatch):
    write_file(tmp_path / "session/helper.py", "WIDTH = 0")
    monkeypatch.syspath_prepend(tmp_path / "session")
    expected_path = list(sys.path)
    session_helper = importlib.import_module("helper")
    for style in "in function", "sys.path":
        assert harness.create(write_style_plugin(tmp_path / style, style, 1)).get_width() == 1
        assert sys.modules["helper"] is session_helper
        assert sys.path == expected_path


def test_threads_import_helpers_of_own_plugin(tmp_path):
    specs = [write_style_plugin(tmp_path / str(width), "in function", width) for width in (1, 2)]
    methods = [harness.create(spec) for spec in specs]
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # so that threads often switch within an import
    try:
        with ThreadPoolExecutor(4) as executor:
            widths = list(executor.map(lambda method: method.get_width(), methods * 300))
    finally:
        sys.setswitchinterval(switch_interval)
    assert widths == [1, 2] * 300


def test_helper_objects_can_be_pickled(tmp_path):
    write_file(tmp_path / "helper.py", "class Width: ...")
    width = harness.create(
        write_plugin(tmp_path, "import helper", "return helper.Width()")
    ).get_width()
    assert pickle.dumps(width)


@pytest.mark.slow
def test_child_process_imports_helper(tmp_path):
    write_file(tmp_path / "helper.py", "def get_width(): return 3")
    header = "import helper, multiprocessing"
    body = "with multiprocessing.get_context('spawn').Pool(1) as pool:"
    body += " return pool.apply_async(helper.get_width).get(timeout=60)"
    assert harness.create(write_plugin(tmp_path, header, body)).get_width() == 3


@pytest.mark.slow
def test_compiled_function_imports_own_helper(tmp_path):
    body = "from helper import scale; return scale(value)"
    functions = []
    for width in 1, 2:
        write_file(tmp_path / f"{width}/helper.py", f"W = {width}\ndef scale(x): return W * x")
        method = harness.create(write_plugin(tmp_path / str(width), "import helper", body))
        functions.append(torch.compile(method.get_width, backend="eager", fullgraph=True))
    assert [function(torch.ones(())).item() for function in functions * 2] == [1, 2] * 2


@pytest.mark.parametrize("path_entry", ["", "absolute"])
def test_hash_covers_module_on_process_path(tmp_path, monkeypatch, path_entry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path_entry and str(tmp_path), *sys.path])
    spec = write_plugin(tmp_path / "models", body="import helper; return helper.WIDTH")
    write_file(tmp_path / "helper.py", "from indirect import WIDTH")
    hashes = set()
    for width in 1, 2:
        write_file(tmp_path / "indirect.py", f"WIDTH = {width}")
        plugin = load_plugin("method", spec)
        assert plugin.cls.get_width() == width
        hashes |= {plugin.code_hash, hash_class_source(plugin.cls)}
    assert len(hashes) == 4


@pytest.mark.parametrize("directory_name", ["site-packages", "target"])
def test_hash_excludes_installed_distributions(tmp_path, monkeypatch, directory_name):
    write_file(tmp_path / directory_name / "helper.py", "")
    write_file(tmp_path / "target/helper-1.dist-info/RECORD", "helper.py,,")
    monkeypatch.syspath_prepend(tmp_path / directory_name)
    plugin = load_plugin("method", write_plugin(tmp_path / "plugin", "import helper, json, roma"))
    engine_directory = Path(harness.__file__).parent
    paths = [path for path in plugin.sources if not path.is_relative_to(engine_directory)]
    assert paths == [tmp_path / "plugin/model.py"]


def test_hash_changes_if_two_helpers_swap_contents(tmp_path):
    spec = write_plugin(tmp_path, "import first, second")
    hashes = set()
    for widths in (1, 2), (2, 1):
        for name, width in zip(["first.py", "second.py"], widths, strict=True):
            write_file(tmp_path / name, f"WIDTH = {width}")
        hashes.add(get_code_hash(spec))
    assert len(hashes) == 2


def test_invalid_helper_that_is_never_imported_is_hashed(tmp_path):
    (tmp_path / "helper.py").write_bytes(b"print 'caf\xe9'")
    plugin = load_plugin("method", write_plugin(tmp_path, body="import helper"))
    assert tmp_path / "helper.py" in plugin.sources


@pytest.mark.parametrize(
    ("statement", "expected_file"),
    [
        ("harness.bingham", "bingham.py"),
        ("import harness as h; h.bingham", "bingham.py"),
        ("from harness import bingham", "bingham.py"),
        ("getattr(harness, value)", "bingham.py"),
        ("harness.Pose", "geometry/euler.py"),
        ("harness.geometry.symmetry", "geometry/symmetry.py"),
        ("from harness.training.muon import Muon", "training/muon.py"),
    ],
)
def test_hash_covers_engine_modules_that_plugin_uses(tmp_path, statement, expected_file):
    engine_directory = Path(harness.__file__).parent
    plugin = load_plugin("method", write_plugin(tmp_path / "a", body=statement))
    assert engine_directory / expected_file in plugin.sources
    other_plugin = load_plugin("method", write_plugin(tmp_path / "b", body="harness.run"))
    assert engine_directory / expected_file not in other_plugin.sources
    assert engine_directory / "api/run.py" not in other_plugin.sources


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import helper", "the code changed"),
        ("importlib.import_module(value)", "which its run id does not cover"),
    ],
)
def test_job_rejects_late_import_that_run_id_does_not_cover(tmp_path, body, message):
    write_file(tmp_path / "helper.py", "")
    spec = write_plugin(tmp_path, body=body)
    options = {"seeds": 1, "data": None, "grid": {}, "device": "cpu", "out": tmp_path}
    (request,) = plan_jobs(
        "gimbal", budget="smoke", methods=[spec], datasets=["gimbal-0.1"], **options
    )
    assert str(tmp_path) not in sys.path
    method, dataset = load_plugin("method", spec), load_plugin("dataset", request.dataset)
    with verify_job_identity(request, method, dataset):
        write_file(tmp_path / "helper.py", "EDITED = True")
        with pytest.raises(harness.InputError, match=message):
            method.cls.get_width("helper")


@pytest.mark.slow
def test_run_id_depends_on_engine_content_but_not_on_its_location(tmp_path):
    def list_run_ids(directory):
        command = [sys.executable, "-m", "harness", "run", "--dry-run", "--suite=symsol"]
        command += ["--method=bingham", "--method=mobius"]
        output = subprocess.check_output(command, cwd=directory, text=True)
        return [line.split("\t")[1] for line in output.splitlines() if "\t" in line]

    original_ids = list_run_ids(tmp_path)
    for name in "harness", "harness_methods", "harness_datasets":
        directory = Path(importlib.import_module(name).__file__).parent
        shutil.copytree(directory, tmp_path / "site-packages" / name)
    assert list_run_ids(tmp_path / "site-packages") == original_ids
    with (tmp_path / "site-packages/harness/bingham.py").open("a") as file:
        file.write("EDITED = True\n")
    bingham_id, mobius_id = list_run_ids(tmp_path / "site-packages")
    assert (bingham_id != original_ids[0], mobius_id) == (True, original_ids[1])


def test_method_and_dataset_of_one_job_import_own_helpers(toy_suite, tmp_path, run_in_process):
    write_file(toy_suite.with_name("helper.py"), "OWNER = 'dataset'")
    with toy_suite.with_name("toy_data.py").open("a") as file:
        file.write("\nimport helper\nassert helper.OWNER == 'dataset'\n")
    method_directory = shutil.copytree(toy_suite.parent, tmp_path / "method")
    write_file(method_directory / "helper.py", "OWNER = 'method'")
    write_file(
        method_directory / "model.py",
        "from toy_methods import Cosine\n"
        "class Model(Cosine):\n    def prepare(self, targets):\n"
        "        import helper\n        assert helper.OWNER == 'method'\n",
    )
    assert run_in_process(toy_suite, tmp_path, "quick", [f"{method_directory}/model.py:Model"])
