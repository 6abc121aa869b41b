"""The calls that the suite `speed` times. Without `-n0 --benchmark-enable`, each runs once."""

import pytest
import torch

from harness.config.suite import load_suite
from harness.plugins.loader import load_plugin
from harness.runner.planning import plan_jobs
from harness.runner.timing import create_timing_cases

SPEED = load_suite("speed")
CALLS = {"unconditional": ["step", "log_prob", "sample"], "keypoints": ["step", "clip"]}
CASES = [
    (method, dataset, call)
    for dataset in SPEED.datasets
    for method in SPEED.only.get(dataset, SPEED.rows)
    if method.endswith("-d") == (dataset == "keypoints")
    for call in CALLS.get(dataset, ["step"])
]


@pytest.mark.parametrize(("name", "dataset", "call"), CASES)
def test_timed_call_returns_valid_output(benchmark, tmp_path, name, dataset, call):
    options = {"methods": [name], "datasets": [dataset], "seeds": 1, "data": None, "grid": {}}
    budget = "quick" if benchmark.enabled else "smoke"
    (request,) = plan_jobs("speed", budget=budget, device="cpu", out=tmp_path, **options)
    settings = request.job.settings
    workload = load_plugin("dataset", dataset).build(settings.data, path=None)
    method, cases = create_timing_cases(
        load_plugin("method", name), workload, settings, torch.device("cpu")
    )
    method.train(call == "step")

    result = benchmark.pedantic(cases[call].call, warmup_rounds=2, rounds=10)
    if call == "step":
        assert any(p.grad is not None and p.grad.any() for p in method.parameters())
    else:
        values = result.angles[0] if call == "clip" else result.squeeze(0)
        assert len(values) == cases[call].item_count and values.isfinite().all()
