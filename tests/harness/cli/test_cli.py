"""Tests of the commands, on one real smoke run and on invalid input."""

import csv
import io
import json
import shutil
import subprocess
import sys

import pytest

from harness.records.rows import RESULT_COLUMNS

SYMSOL_METHODS = {"euler-flow", "mobius", "mobius-affine", "ipdf", "fisher"}
SYMSOL_METHODS |= {"bingham", "bingham-mixture", "von-mises-mixture", "anchor-mixture"}
SMOKE_COMMAND = "run", "--suite", "symsol", "--budget", "smoke"


def test_run_prints_table_and_report_path(smoke_run):
    assert "smoke budget, rendered data" in smoke_run.process.stdout
    assert ["method", "avg.", "cone", "cube", "cyl.", "ico.", "tet."] in [
        line.split() for line in smoke_run.process.stdout.splitlines()
    ]
    last_line = smoke_run.process.stderr.splitlines()[-1]
    assert last_line == f"report: {smoke_run.out}/reports/runs/symsol.html"


def test_run_skips_finished_jobs(smoke_run, run_cli):
    record_paths = smoke_run.out.glob("results/runs/*/record.json")
    contents = {path: path.read_bytes() for path in record_paths}
    result = run_cli(*SMOKE_COMMAND, "--out", smoke_run.out)
    assert (result.status, result.out) == (0, smoke_run.process.stdout)
    assert "9 of 9 jobs are already done" in result.err
    assert contents == {path: path.read_bytes() for path in contents}


def test_dry_run_lists_grid_and_marks_finished_jobs(smoke_run, run_cli):
    options = "--seeds", 2, "--set", "kernels=8,4", "--dry-run"
    lines = run_cli(*SMOKE_COMMAND, *options, "--out", smoke_run.out).out.splitlines()
    assert len(lines) == 2 * (4 * 2 + 5)  # Only the 3 flows and the anchors have `kernels`.
    assert sum(line.startswith("done") for line in lines) == 8
    assert len(list(smoke_run.out.glob("results/runs/*"))) == 9


def test_results_json_and_csv_match_python_api(smoke_run, run_cli):
    rows = json.loads(run_cli("results", "--format", "json", "--out", smoke_run.out).out)
    assert {tuple(row) for row in rows} == {RESULT_COLUMNS}
    assert {row["method"] for row in rows} == SYMSOL_METHODS
    assert {(row["run"], row["group"], row["metric"], row["value"]) for row in rows} == set(
        smoke_run.table[["run", "group", "metric", "value"]].itertuples(index=False, name=None)
    )
    csv_text = run_cli("results", "--format", "csv", "--out", smoke_run.out).out
    csv_rows = csv.DictReader(io.StringIO(csv_text))
    assert [float(row["value"]) for row in csv_rows] == [row["value"] for row in rows]


def test_results_published_needs_no_run_and_preserves_units(run_cli):
    rows = json.loads(run_cli("results", "--published", "--format", "json").out)
    rows = [row for row in rows if row["suite"] == "symsol"]
    averages = {
        row["method"]: (row["metric"], row["value"]) for row in rows if row["group"] == "all"
    }
    assert averages["euler-flow"] == ("log_likelihood_torus", 9.66)
    assert averages["mobius-affine"] == ("log_likelihood", 10.38)
    table = run_cli("results", "--published", "--format", "markdown").out
    assert "**10.52**" in table
    assert "**12.36**" not in table


def test_results_skips_corrupt_and_newer_records(smoke_run, run_cli, tmp_path):
    shutil.copytree(smoke_run.out / "results", tmp_path / "results")
    corrupt_path, newer_path, *_ = sorted(tmp_path.glob("results/runs/*/record.json"))
    corrupt_path.write_text(corrupt_path.read_text()[:500])
    newer_path.write_text(newer_path.read_text().replace('"format": 1', '"format": 2'))
    result = run_cli("results", "--format", "json")
    assert len({row["run"] for row in json.loads(result.out)}) == 7
    assert f"{corrupt_path.relative_to(tmp_path)} is corrupt" in result.err
    assert "needs a newer harness" in result.err


def test_list_suite_hides_settings_that_its_problem_does_not_use(run_cli):
    assert "scoring.draws=" in run_cli("list", "synthetic").out
    assert "scoring.draws=" not in run_cli("list", "pose").out


def test_list_prints_names_and_options(run_cli):
    assert {"symsol", *SYMSOL_METHODS} <= set(run_cli("list").out.split())
    assert "kernels=64" in run_cli("list", "mobius").out
    assert {"steps=900000", "data.size=224"} <= set(run_cli("list", "symsol").out.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--suite", "symsoll"], "unknown suite 'symsoll'; did you mean 'symsol'?"),
        (
            [*SMOKE_COMMAND, "--method", "Euler"],
            "unknown method 'Euler'; did you mean 'euler-flow'?",
        ),
        ([*SMOKE_COMMAND, "--dataset", "simsol"], "did you mean 'symsol'?"),
        ([*SMOKE_COMMAND, "--budget", "quik"], "did you mean 'quick'?"),
        ([*SMOKE_COMMAND, "--set", "layer=3"], "unknown option 'layer'; did you mean 'layers'?"),
        ([*SMOKE_COMMAND, "--set", "data.sise=3"], "did you mean 'data.size'?"),
        ([*SMOKE_COMMAND, "--method", "fisher", "--set", "kernels=3"], "unknown option 'kernels'"),
        ([*SMOKE_COMMAND, "--sedes", "2"], "unknown option '--sedes'; did you mean '--seeds'?"),
        ([*SMOKE_COMMAND, "--set", "layers=0"], "layers: Input should be greater than 0"),
        ([*SMOKE_COMMAND, "--set", "lr=fast"], "lr: Input should be a valid number"),
        ([*SMOKE_COMMAND, "--set", "lr=NaN"], "lr: Input should be a finite number"),
        ([*SMOKE_COMMAND, "--set", "batch=1e9"], "less than or equal to 1000000"),
        ([*SMOKE_COMMAND, "--set", "scoring.draws=1"], "greater than or equal to 16"),
        ([*SMOKE_COMMAND, "--set", "lr"], "KEY=VALUE"),
        ([*SMOKE_COMMAND, "--seeds", "0"], "at least 1"),
        ([*SMOKE_COMMAND, "--seeds", "1000000000"], "50,000"),
        ([*SMOKE_COMMAND, "--workers", "0"], "at least 1"),
        ([*SMOKE_COMMAND, "--device", "cuda:99"], "no device 'cuda:99'"),
        ([*SMOKE_COMMAND, "--method", "absent.py:Mine"], "absent.py"),
        ([*SMOKE_COMMAND, "--method", "mine.py"], "mine.py:MyClass"),
        (["run", "--suite", "absent.toml"], "absent.toml: No such file"),
        (["run"], "--suite"),
        (["results", "--suite", "sym"], "did you mean 'symsol'?"),
        (["results", "--out", "nowhere"], "nowhere: no such directory"),
        (["list", "mobious"], "did you mean 'mobius'?"),
        (["fetch", "sysmol"], "did you mean 'symsol'?"),
        (["publish", "--suite", "symsol"], "no runs of suite 'symsol' to publish"),
        (["export", "--suite", "speed"], "suite 'speed' only times methods"),
        (["export", "--suite", "symsol", "--set", "lr=1"], "(data.*) here, got 'lr'"),
        (["export", "--suite", "symsol", "--set", "data.size=8,16"], "one value here, got [8, 16]"),
        (["status", "absent"], "unknown sweep 'absent'"),
        (["cancel", "absent"], "unknown sweep 'absent'"),
        (["reslts"], "'results'"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(run_cli, tmp_path, arguments, message):
    result = run_cli(*arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("steps", "stpes", "budgets.quick: unknown option 'stpes'; did you mean 'steps'?"),
        ("steps = 40", "steps = ", "line 8"),
        ("compile = false", "rows.cosine = {}", "did you mean 'toy_methods.py:Cosine'?"),
        ("compile = false", "options.bonsu = 1", "did you mean 'bonus'?"),
        (":Blob", ":Blub", "unknown class 'Blub'; did you mean 'Blob'?"),
        (":Cosine", ":CosineDensity", "not a subclass of harness.Method"),
    ],
)
def test_invalid_suite_file_prints_one_line(run_cli, toy_suite, old_text, new_text, message):
    toy_suite.write_text(toy_suite.read_text().replace(old_text, new_text))
    result = run_cli("run", "--suite", toy_suite)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


def test_suite_file_with_bom_and_crlf_plans_same_jobs(run_cli, toy_suite):
    expected = run_cli("run", "--suite", toy_suite, "--dry-run").out
    for path in toy_suite.parent.glob("toy*"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run_cli("run", "--suite", toy_suite, "--dry-run").out == expected != ""


def test_read_only_commands_do_not_import_torch(smoke_run):
    commands = [["--help"], ["list"], ["list", "pose"], ["status"], ["results"], ["report"]]
    code = f"""
import sys, harness.cli
assert not any(map(harness.cli.main, {commands}))
assert "torch" not in sys.modules"""
    result = subprocess.run([sys.executable, "-c", code], cwd=smoke_run.out, capture_output=True)
    assert result.returncode == 0, result.stderr
