"""Wrappers for `squeue`, `scontrol` and `scancel`.

Submitit's own job states require SLURM's accounting database. These functions do not.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple
lazy import pwd

from harness.utils.errors import InputError

COMMAND_TIMEOUT_SECONDS = 120
MAX_ARRAY_SIZE = 1000

ERROR_COMMENT_PREFIX = "harness: "
"""Marks a job's SLURM comment as an error message that the job could not write to disk."""

EXECUTING_STATES = frozenset({"RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"})
TERMINAL_STATES = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "REVOKED",
        "TIMEOUT",
    }
)

SQUEUE_FORMAT = "%i|%T|%r|%L|%j|%k"
SQUEUE_ROW_PATTERN = re.compile(
    r"^(\d+(?:_(\d+))?)"  # the job id, which contains the task index in an array
    r"\|(\w+)"  # the state
    r"\|([^|]*)"  # the reason
    r"\|([^|]*)"  # the time left
    r"\|.*?-([0-9a-f]{12})"  # the job name, which ends with the submission's name
    r"\|(.*)$",  # the comment
    re.MULTILINE,
)


class SqueueRow(NamedTuple):
    """One job in the output of `squeue`.

    Attributes:
        id: The job id, which has the form ARRAY_INDEX for a task of an array.
        time_left: The time until the job's time limit, as `squeue` formats it.
    """

    id: str
    state: str
    reason: str
    time_left: str
    comment: str

    @property
    def array_id(self) -> str:
        return self.id.partition("_")[0]

    @property
    def is_active(self) -> bool:
        return self.state not in TERMINAL_STATES

    @property
    def is_waiting(self) -> bool:
        """Whether an active job is not executing, for example because it is pending."""
        return self.state not in EXECUTING_STATES

    @property
    def waiting_reason(self) -> str:
        return self.state.lower() if self.reason == "None" else self.reason

    @property
    def job_error(self) -> str | None:
        """The message that the job stored with `store_job_error`, if any."""
        if self.comment.startswith(ERROR_COMMENT_PREFIX):
            return self.comment.removeprefix(ERROR_COMMENT_PREFIX)
        return None


type QueueRows = dict[tuple[str, int], SqueueRow]
"""Jobs by submission name and task index."""


def require_slurm_commands() -> None:
    """Raise `InputError` unless this machine can submit SLURM jobs."""
    missing_programs = [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]
    if missing_programs:
        raise InputError(
            f"{missing_programs[0]} is not on PATH; --cluster slurm requires a login node"
        )


def query_user_jobs(user_ids: Iterable[int]) -> QueueRows:
    """Return the jobs of `user_ids` and the current user, including recently ended ones."""
    # squeue rejects a uid that has no account on this machine.
    known_user_ids = sorted({os.getuid(), *filter(_is_known_user, user_ids)})
    return _query_queue(f"--user={','.join(map(str, known_user_ids))}")


def query_job(job_id: str) -> SqueueRow | None:
    return next(
        (row for row in _query_queue(f"--jobs={job_id}").values() if row.id == job_id), None
    )


def query_max_array_size() -> int:
    """Return how many tasks to put in one array: 1 if the cluster's limit of 0 disables arrays."""
    config = _run_command("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks) *= *(\d+)", config)
    return max(1, min([MAX_ARRAY_SIZE, *map(int, limits)]))


def cancel_jobs(job_ids: Sequence[str]) -> None:
    if job_ids:
        _run_command("scancel", "--quiet", *job_ids)


def requeue_job(job_id: str) -> None:
    _run_command("scontrol", "requeue", job_id)


def store_job_error(job_id: str, message: str) -> None:
    """Store `message` in the job's SLURM comment, from which `SqueueRow.job_error` reads it."""
    _run_command(
        "scontrol", "update", f"JobId={job_id}", f"Comment={ERROR_COMMENT_PREFIX}{message}"
    )


def _query_queue(filter_option: str) -> QueueRows:
    options = ["--noheader", "--array", "--all", "--states=all", f"--format={SQUEUE_FORMAT}"]
    matches = SQUEUE_ROW_PATTERN.findall(_run_command("squeue", *options, filter_option))
    return {
        (submission_name, int(index or 0)): SqueueRow(job_id, state, reason, time_left, comment)
        for job_id, index, state, reason, time_left, submission_name, comment in matches
    }


def _run_command(program: str, *arguments: str) -> str:
    """Run a SLURM command and return its stdout. Raise `InputError` if it fails."""
    # These variables would add the user's default filters to the command.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        process = subprocess.run(
            [program, *arguments],
            capture_output=True,
            errors="replace",
            env=environment,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
    except OSError as error:
        raise InputError(f"could not run {program}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{program} timed out after {COMMAND_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        raise InputError(f"{program} failed: {' '.join(process.stderr.split())}")
    return process.stdout


def _is_known_user(user_id: int) -> bool:
    try:
        pwd.getpwuid(user_id)
    except KeyError:
        return False
    return True
