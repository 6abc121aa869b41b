"""The `publish` command: validate finished runs and copy them to the leaderboard."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.records.publishing import get_rejection_reason, publish_record
from harness.records.schema import Record
from harness.records.store import (
    find_run_directory,
    get_runs_directory,
    read_all_records,
    read_record,
    select_latest_records,
)
from harness.utils.errors import InputError


class PublishResult(NamedTuple):
    """The outcome for one run: its path in the leaderboard, or the reason for its rejection."""

    run_id: str
    path: Path | None
    rejection_reason: str | None


def publish_runs(
    runs: Sequence[str], suite: str | None, output_directory: Path
) -> Iterator[PublishResult]:
    """Publish each valid run, and yield a result for every selected run.

    Args:
        runs: Run directories or names. If empty, the latest runs under `output_directory`.
        suite: If not None, runs of other suites are ignored.
    """
    records = _select_records(runs, suite, output_directory)
    rejection_reasons = [get_rejection_reason(record) for record in records.values()]
    for (run_directory, record), reason in zip(records.items(), rejection_reasons, strict=True):
        path = None if reason else publish_record(record, run_directory, output_directory)
        yield PublishResult(record.run, path, reason)


def _select_records(
    runs: Sequence[str], suite: str | None, output_directory: Path
) -> dict[Path, Record]:
    """Return the selected records by run directory."""
    runs_directory = get_runs_directory(output_directory)
    if runs:
        directories = (find_run_directory(run, output_directory) for run in runs)
        records = {directory: read_record(directory) for directory in directories}
    else:
        latest_records = select_latest_records(read_all_records(output_directory))
        records = {runs_directory / record.run: record for record in latest_records}
    if suite is not None:
        records = {path: record for path, record in records.items() if record.job.suite == suite}
    if not records:
        condition = "" if suite is None else f" of suite {suite!r}"
        raise InputError(f"there are no runs{condition} to publish in {runs_directory}")
    return records
