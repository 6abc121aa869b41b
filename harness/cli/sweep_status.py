"""The text that the `status` command prints."""

from collections.abc import Iterator

from harness.api.sweeps import ReportStatus, SweepStatus
from harness.dispatch.job_status import JobStatus, format_state_counts


def format_sweep_status(status: SweepStatus) -> Iterator[str]:
    """Yield a summary line. A current sweep also has a line for each job and for its report."""
    sweep = status.sweep
    if status.is_current:
        for run_id, state in status.job_states.items():
            fields = [state.status, run_id, sweep.jobs[run_id], state.detail]
            if state.status is JobStatus.FAILED and state.log_path:
                fields.append(f"log: {state.log_path}")
            yield "\t".join(filter(None, fields))
    submitted_at = sweep.submitted_at.astimezone().strftime("%Y-%m-%d %H:%M")
    state_counts = format_state_counts(status.job_states.values())
    yield f"sweep {sweep.name} of {submitted_at}: {state_counts}"
    if status.is_current and (report_line := _format_report_status(status.report)):
        yield report_line


def _format_report_status(report: ReportStatus) -> str | None:
    match report.state:
        case "queued":
            return f"report: job {report.job_id} will write {report.path}"
        case "written":
            return f"report: {report.path}"
        case "missing":
            reason = f" ({report.log_line})" if report.log_line else ""
            return f"report: not written{reason}; run the `report` command to write it"
        case "pending":
            return None
