"""The states of jobs in a local pool, determined from the leases of the pool and its jobs."""

from pathlib import Path

from harness.dispatch.job_status import JobState, JobStatus, SubmittedJob, format_progress
from harness.dispatch.sweep_store import Submission
from harness.records.progress import Progress
from harness.records.store import LOCK_FILE, LOG_FILE
from harness.utils.filesystem import is_lease_held


class LocalBackend:
    """The `Backend` of `run_local_jobs`. It only reads files, so it works from any process."""

    error = ""

    def is_submission_active(self, submission: Submission) -> bool:
        return is_lease_held(submission.lease_path)

    def is_job_active(self, job: SubmittedJob) -> bool:
        return True  # an active pool runs each of its jobs until the job has a record

    def get_active_state(self, job: SubmittedJob, run_directory: Path) -> JobState:
        if not is_lease_held(run_directory / LOCK_FILE):
            return JobState(JobStatus.PENDING, job=job)
        detail = format_progress(Progress.from_directory(run_directory))
        return JobState(JobStatus.RUNNING, detail, run_directory / LOG_FILE, job)

    def get_terminated_state(self, job: SubmittedJob, run_directory: Path) -> JobState:
        if job.submission.cancel_marker_path.exists():
            return JobState(JobStatus.STOPPED, "canceled", job=job)
        return JobState(JobStatus.STOPPED, "the run command was interrupted", job=job)
