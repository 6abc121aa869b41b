"""Loading plugins: their options, their problem and their ablations."""

import sys

import pytest

import harness
from harness.config.plugin_spec import list_installed_plugins
from harness.plugins.loader import load_plugin
from harness.runner.planning import plan_jobs

PLUGIN_SOURCE = """
from typing import Literal

import torch, harness

class UniformDensity(harness.RotationDistribution):
    def log_prob(self, value):
        return value.new_zeros(self.flatten(value)[1])

class Uniform(harness.Method):
    def forward(self, inputs):
        return UniformDensity(inputs)

class MixedParameters(Uniform):
    def __init__(self, features, sizes: tuple[int, ...] = (4, 4), activation=torch.relu, **kwargs):
        super().__init__()
        self.sizes = sizes
        self.activation = activation

class UnsupportedAnnotation(Uniform):
    def __init__(self, features, base: torch.Tensor | None = None): ...

class MissingFeatures(Uniform):
    def __init__(self): ...

class DensityWithAblation(Uniform):
    def __init__(self, features, ablation: Literal["a", "b"] = "a"): ...

class LiteralAblation(harness.Method):
    def __init__(self, ablation: Literal["x", "y"] = "x"): ...

class WordAblation(harness.Method):
    def __init__(self, ablation: Literal["full", "small"] = "full"): ...

class OptionalAblation(harness.Method):
    def __init__(self, ablation: str = "a"): ...

class RequiredAblation(harness.Method):
    def __init__(self, ablation: str): ...

class DeclaredAblations(RequiredAblation):
    ablation_names = ("p", "q")
"""


@pytest.fixture
def plugin_file(tmp_path):
    path = tmp_path / "custom_methods.py"
    path.write_text(PLUGIN_SOURCE)
    return path


@pytest.fixture
def install_method(plugin_file, monkeypatch):
    """Returns a function that registers a class of `plugin_file` as an entry point."""
    monkeypatch.syspath_prepend(plugin_file.parent)

    def register_entry_point(name, class_name):
        targets = {f"{plugin_file.stem}:{class_name}"}
        monkeypatch.setitem(list_installed_plugins("method"), name, targets)

    yield register_entry_point
    sys.modules.pop(plugin_file.stem, None)


def test_options_are_json_serializable_parameters(plugin_file):
    spec = f"{plugin_file}:MixedParameters"
    assert load_plugin("method", spec).resolve_options({}) == {"sizes": [4, 4]}
    method = harness.create(spec, sizes=["8"])
    assert method.sizes == (8,)
    assert method.activation.__name__ == "relu"


@pytest.mark.parametrize(
    ("class_name", "message"),
    [
        ("UnsupportedAnnotation", "could not read the options"),
        ("MissingFeatures", "must take `features`"),
    ],
)
def test_unusable_constructor_is_rejected(plugin_file, class_name, message):
    with pytest.raises(harness.InputError, match=message):
        harness.create(f"{plugin_file}:{class_name}")


def test_name_registered_by_two_packages_is_rejected(monkeypatch):
    monkeypatch.setitem(list_installed_plugins("method"), "ipdf", {"first:IPDF", "second:IPDF"})
    with pytest.raises(harness.InputError, match="both first:IPDF and second:IPDF"):
        harness.create("ipdf")


def test_parameterless_uniform_method_runs_and_scores_zero(plugin_file, toy_suite, tmp_path):
    table = harness.run(toy_suite, methods=f"{plugin_file}:Uniform", out=tmp_path)
    table = table.set_index("metric")
    assert table.loc["log_likelihood", "value"] == table.loc["parameters", "value"] == 0
    assert abs(table.loc["mass", "value"] - 1) < 4 * table.loc["mass", "stderr"]


@pytest.mark.parametrize(
    ("name", "problem", "job_type"),
    [
        ("symsol", "density", "train"),
        ("motion", "pose", "train"),
        ("unconditional", "density", "timing"),
        ("keypoints", "pose", "timing"),
    ],
)
def test_dataset_class_determines_problem_and_job_type(name, problem, job_type):
    plugin = load_plugin("dataset", name)
    assert (plugin.problem, plugin.job_type) == (problem, job_type)


@pytest.mark.parametrize(
    ("class_name", "problem", "ablations"),
    [
        ("Uniform", "density", [None]),
        ("DensityWithAblation", "density", [None]),
        ("LiteralAblation", "pose", ["x", "y"]),
        ("WordAblation", "pose", [None]),
        ("OptionalAblation", "pose", [None]),
        ("RequiredAblation", "pose", ["a", "b", "c", "d", "e"]),
        ("DeclaredAblations", "pose", ["p", "q"]),
    ],
)
def test_method_class_determines_problem_and_ablations(plugin_file, class_name, problem, ablations):
    plugin = load_plugin("method", f"{plugin_file}:{class_name}")
    assert plugin.problem == problem
    assert [variant.ablation for variant in plugin.expand_ablations()] == ablations


def test_ablation_suffix_selects_declared_ablation(plugin_file):
    plugin = load_plugin("method", f"{plugin_file}:DeclaredAblations-Q")
    assert (plugin.name, plugin.ablation) == ("custom_methods.py:DeclaredAblations-q", "q")
    assert plugin.expand_ablations() == [plugin]
    assert plugin.select_ablation("p").name == "custom_methods.py:DeclaredAblations-p"


@pytest.mark.parametrize("spec", ["DeclaredAblations-a", "DensityWithAblation-a", "Uniform-a"])
def test_undeclared_ablation_suffix_is_rejected(plugin_file, spec):
    with pytest.raises(harness.InputError, match=f"unknown method 'custom_methods.py:{spec}'"):
        load_plugin("method", f"{plugin_file}:{spec}")


@pytest.mark.parametrize("name", ["mobius-v", "vit-b", "semgcn-d"])
def test_density_name_ending_in_letter_is_not_an_ablation(install_method, tmp_path, name):
    install_method(name, "Uniform")
    plugin = load_plugin("method", name)
    assert (plugin.cls.__name__, plugin.problem, plugin.ablation) == ("Uniform", "density", None)
    assert plugin.expand_ablations() == [plugin]

    # The row `mobius` has options that `Uniform` would reject, so it must not be applied.
    requests = plan_jobs(
        "gimbal",
        budget="quick",
        methods=[name],
        datasets=[],
        seeds=1,
        data=None,
        grid={},
        device="cpu",
        out=tmp_path,
    )
    assert {request.job.method for request in requests} == {name}
    assert requests[0].job.settings.options == {}
    assert requests[0].layout.resolve_row(name) == (name, None)
