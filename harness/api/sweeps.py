"""The `status` and `cancel` commands: query and stop sweeps. Imports no torch."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.dispatch.job_status import JobState
from harness.dispatch.queue_snapshot import QueueSnapshot
from harness.dispatch.slurm.backend import read_last_line
from harness.dispatch.sweep_store import Sweep, read_sweeps
from harness.records.store import INDEX_FILE, get_reports_directory
from harness.utils.errors import InputError, make_unknown_name_error
from harness.utils.process import require_posix

RECENT_SWEEP_COUNT = 5
"""The number of most recent sweeps that `status` lists even if they have finished."""


@dataclass(frozen=True)
class ReportStatus:
    """The state of a sweep's report.

    Attributes:
        state: "queued" if a SLURM job will write it, "pending" if the sweep is still active and
            has no such job, and "missing" if the sweep has finished without writing it.
        job_id: The SLURM job that will write it, if it is "queued".
        log_line: The last line that the report's job logged, if it is "missing".
    """

    state: Literal["queued", "written", "pending", "missing"]
    path: Path
    job_id: str | None = None
    log_line: str | None = None


@dataclass(frozen=True)
class SweepStatus:
    """The state of a sweep's jobs, by run id.

    Attributes:
        is_current: Whether the sweep is active or is the newest one selected.
    """

    sweep: Sweep
    job_states: dict[str, JobState]
    report: ReportStatus
    is_current: bool


@dataclass(frozen=True)
class Cancellation:
    """The result of `cancel_sweeps`.

    Attributes:
        has_other_users_jobs: Whether jobs that other users submitted were left active.
    """

    sweep_names: list[str]
    has_other_users_jobs: bool


def iter_sweep_statuses(name: str | None, output_directory: Path) -> Iterator[SweepStatus]:
    """Yield the status of the sweep `name`, or of all active and recent sweeps, oldest first."""
    require_posix()
    snapshot = QueueSnapshot(output_directory)
    sweeps = _find_sweeps(name, output_directory)
    active_directories = {submission.sweep_directory for submission in snapshot.active_submissions}
    for index, sweep in enumerate(sweeps):
        is_active = sweep.directory in active_directories
        if is_active or index >= len(sweeps) - RECENT_SWEEP_COUNT:
            yield SweepStatus(
                sweep=sweep,
                job_states=snapshot.get_states(sweep),
                report=_get_report_status(sweep, snapshot, is_active),
                is_current=is_active or sweep is sweeps[-1],
            )


def _get_report_status(sweep: Sweep, snapshot: QueueSnapshot, is_active: bool) -> ReportStatus:
    path = get_reports_directory(sweep.output_directory) / INDEX_FILE
    task = snapshot.find_report_task(sweep)
    if task and task.row and task.row.is_active:
        return ReportStatus("queued", path, job_id=task.row.id)
    if path.exists() and path.stat().st_mtime >= sweep.submitted_at.timestamp():
        return ReportStatus("written", path)
    if is_active:
        return ReportStatus("pending", path)
    log_line = read_last_line(task.submission.get_log_path(0)) if task else None
    return ReportStatus("missing", path, log_line=log_line)


def cancel_sweeps(name: str | None, output_directory: Path, cancel_all: bool) -> Cancellation:
    """Cancel the current user's active submissions.

    Args:
        name: The sweep to cancel. If None, the user's only active sweep.
        cancel_all: Whether to cancel several active sweeps instead of raising `InputError`.
    """
    require_posix()
    snapshot = QueueSnapshot(output_directory)
    if snapshot.scheduler_error:
        raise InputError(snapshot.scheduler_error)
    active_submissions = [
        submission
        for submission in snapshot.active_submissions
        if name in (None, submission.sweep_directory.name)
    ]
    user_submissions = [
        submission for submission in active_submissions if submission.user == os.getuid()
    ]
    sweep_names = sorted({submission.sweep_directory.name for submission in user_submissions})
    if len(sweep_names) > 1 and not cancel_all:
        raise InputError(
            f"{len(sweep_names)} sweeps are active; pass --all, "
            f"or the name of the one to cancel: {', '.join(sweep_names)}"
        )
    if name and not active_submissions:
        _find_sweeps(name, output_directory)  # Raises if the name is unknown.

    snapshot.cancel_submissions(user_submissions)
    return Cancellation(sweep_names, len(user_submissions) < len(active_submissions))


def _find_sweeps(name: str | None, output_directory: Path) -> list[Sweep]:
    """Return the sweep `name`, or all sweeps if it is None, oldest first."""
    sweeps = read_sweeps(output_directory)
    if name is None:
        return sweeps
    if matches := [sweep for sweep in sweeps if sweep.name == name]:
        return matches
    raise make_unknown_name_error("sweep", name, [sweep.name for sweep in sweeps])
