"""The files under `results/sweeps` keep the names and fields of version 0.5.0."""

import json

from harness.dispatch.sweep_store import get_sweeps_directory, read_submissions, read_sweeps

SWEEP_DIRECTORY = "toy-quick-0123abcd"
SUBMISSION_DIRECTORY = f"{SWEEP_DIRECTORY}/0123456789ab"
VERSION_0_5_FILES = {
    f"{SWEEP_DIRECTORY}/sweep.json": {
        "asked": "2026-12-01T10:00:00Z",
        "suites": ["toy"],
        "jobs": {"toy-quick-fisher-s0": "fisher"},
    },
    f"{SUBMISSION_DIRECTORY}/batch.json": {
        "asked": "2026-12-01T10:00:00Z",
        "kind": "local",
        "user": 1000,
        "force": False,
        "runs": ["toy-quick-fisher-s0"],
        "job_id": None,
    },
}


def write_version_0_5_files(output_directory):
    sweeps_directory = get_sweeps_directory(output_directory)
    (sweeps_directory / SUBMISSION_DIRECTORY).mkdir(parents=True)
    for name, content in VERSION_0_5_FILES.items():
        (sweeps_directory / name).write_text(json.dumps(content))
    return sweeps_directory


def test_version_0_5_files_are_read_and_saved_unchanged(tmp_path):
    sweeps_directory = write_version_0_5_files(tmp_path)
    (sweep,) = read_sweeps(tmp_path)
    (submission,) = read_submissions(tmp_path)
    assert sweep.output_directory == tmp_path
    assert submission.sweep_directory == sweep.directory
    for path in list(sweeps_directory.rglob("*.json")):
        path.unlink()
    sweep.save()
    submission.save()
    saved_files = {
        str(path.relative_to(sweeps_directory)): json.loads(path.read_text())
        for path in sweeps_directory.rglob("*.json")
    }
    assert saved_files == VERSION_0_5_FILES


def test_status_shows_canceled_version_0_5_sweep(run_cli, tmp_path):
    (write_version_0_5_files(tmp_path) / SUBMISSION_DIRECTORY / "cancelled").touch()
    assert run_cli("status").out.startswith("stopped\ttoy-quick-fisher-s0\tfisher\tcanceled\n")


def test_corrupt_sweep_file_is_logged_and_skipped(tmp_path, caplog):
    path = write_version_0_5_files(tmp_path) / SWEEP_DIRECTORY / "sweep.json"
    path.write_text("{")
    assert read_sweeps(tmp_path) == []
    assert f"{path} is corrupt" in caplog.text
