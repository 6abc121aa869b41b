"""The metric names that a suite may use."""

from pathlib import Path

import pytest

from harness.api.report import announce_report
from harness.records.leaderboard import read_leaderboard
from harness.records.metric_specs import TORUS_LOG_LIKELIHOOD
from harness.records.store import read_all_records
from harness.runner.metric_validation import list_harness_metrics
from harness.utils.errors import InputError

RUN_OPTIONS = ("--budget", "smoke", "--method", "fisher", "--device", "cpu")
DATASET_SOURCE = """
from harness.plugins.loader import load_plugin

class WithFact(load_plugin("dataset", "peak").cls):
    def facts(self):
        return {"own_fact": 1.0}
"""


@pytest.fixture
def write_suite(tmp_path):
    def write_file(declaration):
        (tmp_path / "with_fact.py").write_text(DATASET_SOURCE)
        path = tmp_path / "mine.toml"
        path.write_text(
            f'title = "Mine"\ndatasets = ["with_fact.py:WithFact"]\n{declaration}\n'
            'rows = { fisher = "Fisher", euler-flow = "Euler" }\n'
            "[budgets.smoke]\nsteps = 2\nvalidations = 1\ncompile = false\nsmall = true\n"
            "data = { train = 64, validation = 16, test = 16 }\nscoring = { draws = 1024 }\n"
        )
        return path

    return write_file


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ('metrics = ["log_likelyhood"]', "'log_likelyhood'; did you mean 'log_likelihood'"),
        ('metric = "own_fcat"', "'own_fcat'; did you mean 'own_fact'"),
        ('metrics = ["mass", "mpjase_deg"]', "'mpjase_deg'"),
        ('metrics = ["sample_ms"]', "'sample_ms'"),
    ],
)
def test_unknown_metric_is_rejected_before_any_job(write_suite, run_cli, declaration, message):
    result = run_cli("run", "--suite", write_suite(declaration), *RUN_OPTIONS)
    assert result.status == 2 and f"mine: unknown metric {message}" in result.err
    assert not Path("results").exists()


def test_metrics_of_a_dataset_and_of_an_unselected_row_are_accepted(write_suite, run_cli):
    path = write_suite(f'metrics = ["own_fact", "{TORUS_LOG_LIKELIHOOD}", "coverage_50"]')
    assert run_cli("run", "--suite", path, *RUN_OPTIONS, "--dry-run").status == 0


def test_metric_that_no_run_has_is_an_error_until_a_run_has_it(
    write_suite, run_in_process, tmp_path, monkeypatch
):
    monkeypatch.setattr("harness.api.report.write_report", lambda *_: Path())
    path = write_suite(f'metrics = ["own_fact", "{TORUS_LOG_LIKELIHOOD}"]')
    run_in_process(path, tmp_path, methods=["fisher"])
    records = read_all_records(tmp_path)
    with pytest.raises(InputError, match=f"'{TORUS_LOG_LIKELIHOOD}', but none of its runs has it"):
        announce_report(records, tmp_path)
    run_in_process(path, tmp_path, methods=["euler-flow"])
    announce_report(records, tmp_path)


def test_harness_metrics_include_all_recorded_metrics(smoke_run, tmp_path):
    for record in [*read_leaderboard(tmp_path), *read_all_records(smoke_run.out)]:
        names = {metric.metric for metric in record.metrics} - {TORUS_LOG_LIKELIHOOD}
        assert names <= list_harness_metrics(record.problem, record.layout.timed)
