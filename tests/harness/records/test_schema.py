from pathlib import Path

import pytest

from harness.config.plugin_spec import list_installed_plugins
from harness.records.leaderboard import read_leaderboard
from harness.records.store import read_record

STORED_RUNS = Path(__file__).with_name("format-1")


def test_every_builtin_method_has_stored_run():
    records = [read_record(path.parent) for path in STORED_RUNS.glob("*/*/record.json")]
    methods = {
        record.layout.resolve_row(record.job.method, record.problem)[0] for record in records
    }
    builtin_methods = {
        name
        for name, targets in list_installed_plugins("method").items()
        if min(targets).startswith("harness_methods.")
    }
    assert methods == builtin_methods


def test_pose_record_without_ablations_table_has_pose_view():
    record = read_record(next(STORED_RUNS.glob("pose/*semgcn*")))
    layout = record.layout.model_copy(update={"ablations": {}, "metric": None, "metrics": []})
    assert record.model_copy(update={"layout": layout}).view == "pose"


def test_timed_records_have_speed_view_and_problem_of_their_method(tmp_path):
    records = read_leaderboard(tmp_path, "speed")
    assert {(record.view, record.job.dataset, record.problem) for record in records} == {
        ("speed", "unconditional", "density"),
        ("speed", "conditional-2", "density"),
        ("speed", "conditional-128", "density"),
        ("speed", "keypoints", "pose"),
    }


@pytest.mark.parametrize(
    ("pattern", "method", "expected"),
    [
        ("symsol/*", "mobius-v", ("mobius-v", None)),
        ("pose/pose-*", "semgcn-d", ("semgcn", "d")),
        ("pose/pose-*", "mean-pose", ("mean-pose", None)),
    ],
)
def test_ablation_suffix_is_parsed_only_for_pose_methods(pattern, method, expected):
    record = read_record(next(STORED_RUNS.glob(pattern)))
    assert record.layout.resolve_row(method, record.problem) == expected
