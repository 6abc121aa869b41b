"""The input environment variables of `sbatch`, as listed in its manual.

`sbatch` lets a variable override the batch script. The harness gives variables the lowest
precedence instead, so it converts them to options and removes them from `sbatch`'s environment.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

FLAG_KEYS = (
    "ignore-pbs",
    "no-requeue",
    "overcommit",
    "requeue",
    "spread-job",
    "use-min-nodes",
    "wait",
)
OPTIONAL_VALUE_KEYS = ("exclusive", "get-user-env", "no-kill")
VALUE_KEYS = (
    "account",
    "acctg-freq",
    "batch",
    "cluster-constraint",
    "clusters",
    "constraint",
    "container",
    "container-id",
    "core-spec",
    "cpus-per-gpu",
    "delay-boot",
    "distribution",
    "error",
    "export",
    "gpu-bind",
    "gpu-freq",
    "gpus",
    "gpus-per-node",
    "gpus-per-socket",
    "gpus-per-task",
    "gres",
    "gres-flags",
    "hint",
    "input",
    "job-name",
    "mem-bind",
    "mem-per-cpu",
    "mem-per-gpu",
    "network",
    "open-mode",
    "output",
    "partition",
    "power",
    "profile",
    "qos",
    "reservation",
    "signal",
    "thread-spec",
    "threads-per-core",
    "tres-bind",
    "tres-per-task",
    "wait-all-nodes",
    "wckey",
)
KEYS_BY_VARIABLE = {
    "SLURM_HINT": "hint",  # It comes first, so that SBATCH_HINT overrides it.
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_BURST_BUFFER": "bb",
    "SBATCH_CPU_FREQ_REQ": "cpu-freq",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_TIMELIMIT": "time",
} | {
    f"SBATCH_{key.upper().replace('-', '_')}": key
    for key in (*FLAG_KEYS, *OPTIONAL_VALUE_KEYS, *VALUE_KEYS)
}
"""The long option name that each variable sets."""

CLIENT_VARIABLES = (
    "SLURM_CLUSTERS",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_DEBUG_FLAGS",
    "SLURM_EXIT_ERROR",
    "SLURM_JWT",
    "SLURM_STEP_KILLED_MSG_NODE_ID",
    "SLURM_UMASK",
)
"""The variables that select a cluster or configure its commands. Other `SLURM_*` variables must not
reach a job, because they may describe the allocation that the submitter runs in."""


class EnvironmentOption(NamedTuple):
    """The option `key` that `variable` sets. `value` is True for a flag."""

    variable: str
    key: str
    value: str | bool


def iter_environment_options() -> Iterator[EnvironmentOption]:
    """Yield the options that the variables in `KEYS_BY_VARIABLE` set."""
    for variable, key in KEYS_BY_VARIABLE.items():
        if variable in os.environ and (value := _parse_variable(key, os.environ[variable].strip())):
            yield EnvironmentOption(variable, key, value)


def get_forwarded_variables() -> dict[str, str]:
    """Return the SLURM variables that `sbatch` receives unchanged.

    They include each `SBATCH_*` variable that is not converted to an option, so that one from a
    newer SLURM version or a site's plugin has its usual effect.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name in CLIENT_VARIABLES or (name.startswith("SBATCH_") and name not in KEYS_BY_VARIABLE)
    }


def _parse_variable(key: str, text: str) -> str | bool:
    """Return the option's value, which is "" or False if `text` leaves the option unset.

    As in `sbatch`, an empty string, "yes" and a non-zero number enable a flag.
    """
    if key not in FLAG_KEYS and key not in OPTIONAL_VALUE_KEYS:
        return text
    if text.lower() in ("", "yes") or re.fullmatch(r"[+-]?0*[1-9][0-9]*", text):
        return True
    return text if key in OPTIONAL_VALUE_KEYS and text.lower() not in ("0", "no") else False
