"""The options in the batch script. `--dry-run` prints the script, and needs no SLURM."""

import gzip
import re
import shlex
from pathlib import Path

import pytest

from harness.dispatch.slurm.environment import KEYS_BY_VARIABLE, get_forwarded_variables
from harness.dispatch.slurm.options import SlurmConfig, parse_time_limit

GENERATED_KEYS = "job-name", "output", "open-mode", "nodes", "ntasks"


@pytest.fixture
def preview_script(run_cli, toy_suite, monkeypatch):
    """Runs `run --cluster slurm --dry-run`, with a `--slurm` for each of `slurm_options`."""
    monkeypatch.setenv("PATH", "")

    def run(*slurm_options, extra_arguments=()):
        arguments = ["run", "--suite", toy_suite, "--cluster", "slurm", "--dry-run"]
        for option in slurm_options:
            arguments += ["--slurm", option]
        return run_cli(*arguments, *extra_arguments)

    return run


def parse_sbatch_options(script):
    """Return the values of the `#SBATCH` lines, except for `GENERATED_KEYS`."""
    options = {}
    for line in script.splitlines():
        if line.startswith("#SBATCH"):
            key, _, value = shlex.split(line)[1].removeprefix("--").partition("=")
            options[key] = value
    return {key: value for key, value in options.items() if key not in GENERATED_KEYS}


def test_default_options_request_one_gpu(preview_script):
    cpu_options = {"cpus-per-task": "1", "requeue": "", "signal": "USR2@120"}
    assert parse_sbatch_options(preview_script().out) == cpu_options | {"gpus-per-node": "1"}
    assert parse_sbatch_options(preview_script("gpus=0").out) == cpu_options
    assert parse_sbatch_options(preview_script(extra_arguments=["--device=cpu"]).out) == cpu_options
    assert parse_sbatch_options(preview_script("gres=scratch:10").out)["gpus-per-node"] == "1"


def test_sbatch_and_srun_each_request_one_task(preview_script):
    lines = preview_script("exclusive").out.splitlines()
    assert "#SBATCH --ntasks=1" in lines
    (srun_line,) = [line for line in lines if line.startswith("srun ")]
    assert "--ntasks=1" in shlex.split(srun_line)


@pytest.mark.parametrize(
    ("variable", "value", "expected_options", "replaced_key"),
    [
        ("SBATCH_GRES", "gpu:a100:1", {"gres": "gpu:a100:1"}, "gpus-per-node"),
        ("SBATCH_TIMELIMIT", "3", {"time": "3", "signal": "USR2@60"}, None),
        ("SBATCH_MEM_PER_NODE", "8G", {"mem": "8G"}, None),
        ("SBATCH_CPUS_PER_GPU", "4", {"cpus-per-gpu": "4"}, "cpus-per-task"),
        ("SLURM_HINT", "nomultithread", {"hint": "nomultithread"}, None),
        ("SBATCH_EXCLUSIVE", "", {"exclusive": ""}, None),
        ("SBATCH_EXCLUSIVE", "user", {"exclusive": "user"}, None),
        ("SBATCH_NO_REQUEUE", "yes", {"no-requeue": ""}, "requeue"),
        ("SBATCH_NO_REQUEUE", "0", {}, None),
        ("SBATCH_WAIT", "no", {}, None),
        ("SBATCH_OUTPUT", "", {}, None),
    ],
)
def test_sbatch_variable_becomes_option(
    preview_script, monkeypatch, variable, value, expected_options, replaced_key
):
    default_options = parse_sbatch_options(preview_script().out)
    default_options.pop(replaced_key, None)
    monkeypatch.setenv(variable, value)
    assert parse_sbatch_options(preview_script().out) == default_options | expected_options


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"SBATCH_OUTPUT": "%j.log"}, "unset SBATCH_OUTPUT"),
        ({"SBATCH_ARRAY_INX": "0-3"}, "unset SBATCH_ARRAY_INX"),
        ({"SBATCH_WAIT": "1"}, "unset SBATCH_WAIT"),
        ({"SBATCH_CLUSTERS": "other"}, "set SLURM_CLUSTERS instead"),
        ({"SBATCH_GPUS": "1", "SBATCH_GRES": "gpu:2"}, "GPUS='1' conflicts with $SBATCH_GRES="),
        ({"SBATCH_QOS": "a\n#SBATCH --hold"}, "$SBATCH_QOS: qos must be one line"),
    ],
)
def test_inapplicable_sbatch_variable_is_rejected(
    preview_script, monkeypatch, variables, expected_message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = preview_script()
    assert (result.status, result.out) == (2, "")
    assert expected_message in result.err


def test_variables_in_sbatch_manual_are_converted_or_forwarded(monkeypatch):
    manual_path = Path("/usr/share/man/man1/sbatch.1.gz")
    if not manual_path.exists():
        pytest.skip(f"{manual_path} does not exist")
    manual = re.sub(r"\\f[BIPR]|\\", "", gzip.decompress(manual_path.read_bytes()).decode())
    section = manual.partition('.SH "INPUT ENVIRONMENT VARIABLES"')[2].partition(".SH")[0]
    entries = section.split(".TP")[1:]
    assert len(entries) > 50
    for entry in entries:
        for variable in re.findall(r"\bS(?:BATCH|LURM)_\w+", entry.strip().splitlines()[0]):
            monkeypatch.setenv(variable, "1")
            if variable not in get_forwarded_variables():
                assert f"--{KEYS_BY_VARIABLE[variable]}" in re.findall(r"--[\w-]+", entry)


def test_placement_depends_only_on_options_that_select_hardware(plan_toy_jobs):
    (request,) = plan_toy_jobs()

    def compute_placement(*arguments):
        return SlurmConfig.from_arguments(arguments, "auto", None).compute_placement(request.job)

    assert compute_placement("time=5", "account=lab") == compute_placement()
    assert compute_placement("constraint=a100") != compute_placement("constraint=h100")


def test_command_overrides_config_file_and_file_overrides_environment(
    preview_script, monkeypatch, tmp_path
):
    config_path = tmp_path / "site.toml"
    config_path.write_text(
        'Partition = "a"\nqos = "long"\ngres = "gpu:a100:1"\nmem = "8G"\nexclusive = true\n'
        'setup = ["module load cuda"]\n[methods.mobius]\nmem_per_cpu = "2G"\n',
        encoding="utf-8-sig",
    )
    monkeypatch.setenv("HARNESS_SLURM", str(config_path))
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    monkeypatch.setenv("SBATCH_PARTITION", "z")
    options = "qos=", "exclusive=false", "time=3", "CPUs=4", "setup=export A=1,2", "no-requeue"
    script = preview_script(*options, extra_arguments=["--seeds=5", "--workers=2"]).out
    assert parse_sbatch_options(script) == {
        "account": "lab",
        "partition": "a",
        "gres": "gpu:a100:1",
        "mem": "8G",
        "time": "3",
        "cpus-per-task": "4",
        "no-requeue": "",
        "signal": "USR2@60",
        "array": "0-4%2",
    }
    assert "set -e\nmodule load cuda\nexport A=1,2\n" in script

    output = preview_script(extra_arguments=["--method=mobius", "--method=fisher"]).out
    memory_keys = [
        [key for key in parse_sbatch_options(script) if key.startswith("mem")]
        for script in output.split("#!/bin/bash")[1:]
    ]
    assert memory_keys == [["mem-per-cpu"], ["mem"]]


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("comment=a\n#SBATCH --exclusive", "one line"),
        ("a b=1", "long name"),
        ("p=gpu", "long name"),
        ("out=x", "'out' is reserved"),
        ("array-size=0", "positive integer"),
        ("srun-args='", "quotation"),
        ("ntasks-per-gpu=2", "reserved"),
        ("tasks-per-node=2", "reserved"),
        ("srun-args=--mpi=none -n4", "number of tasks, which is always 1, got '-n4'"),
        ("srun-args=--ntasks 4", "number of tasks"),
        ("missing.toml", "missing.toml: No such file"),
    ],
)
def test_invalid_option_is_rejected(preview_script, option, expected_message):
    result = preview_script(option)
    assert (result.status, result.out) == (2, "")
    assert expected_message in result.err


def test_invalid_cluster_arguments_do_not_run_jobs_locally(
    run_cli, toy_suite, monkeypatch, tmp_path
):
    monkeypatch.setenv("PATH", "")
    for options, expected_message in [
        (["--cluster=slurm"], "sbatch is not on PATH"),
        (["--cluster=slrum"], "did you mean 'slurm'"),
        (["--slurm", "partition=gpu"], "require --cluster slurm"),
        (["--detach"], "require --cluster slurm"),
    ]:
        result = run_cli("run", "--suite", toy_suite, *options)
        assert result.status == 2
        assert expected_message in result.err
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("time_limit", "expected_seconds"),
    [
        ("5", 300),
        ("5:07", 307),
        ("2:05:07", 7507),
        ("1-2", 93600),
        ("1-2:05", 93900),
        ("1-2:05:07", 93907),
        ("UNLIMITED", None),
    ],
)
def test_parse_time_limit_accepts_sbatch_formats(time_limit, expected_seconds):
    assert parse_time_limit(time_limit) == expected_seconds
