"""The SLURM options of jobs, merged from the environment, configuration files and `--slurm`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from platformdirs import user_config_path

from harness.config.job import Job
from harness.config.plugin_spec import is_file_spec, list_installed_plugins, split_ablation_suffix
from harness.dispatch.slurm.environment import iter_environment_options
from harness.utils.errors import InputError, make_unknown_name_error
from harness.utils.filesystem import read_toml
from harness.utils.hashing import compute_digest

type SlurmArguments = Sequence[str | Path | tuple[str, object]]
"""Configuration files, `KEY=VALUE` strings and `(key, value)` pairs. Later ones take precedence."""

type SbatchOptions = dict[str, Any]
"""Values by long `sbatch` option name or by one of `HARNESS_KEYS`.

A value is a string, True for a flag, or a list of strings for `LIST_KEYS`. Until
`_drop_empty_options` is applied, "" or False unsets the value of a lower layer.
"""

INTEGER_KEYS = ("array-parallelism", "array-size", "signal-delay")
LIST_KEYS = ("setup", "srun-args")
HARNESS_KEYS = (*INTEGER_KEYS, *LIST_KEYS, "python", "job-name")
"""The options that the harness interprets instead of passing them to `sbatch` unchanged."""

KEY_ALIASES = {
    "cpus": "cpus-per-task",
    "memory": "mem",
    "name": "job-name",
    "parallelism": "array-parallelism",
    "signal-delay-s": "signal-delay",
    "timeout-min": "time",
}
RESERVED_KEYS = (
    "array",
    "clusters",
    "error",
    "job-name",
    "nodes",
    "ntasks",
    "ntasks-per-gpu",
    "ntasks-per-node",
    "ntasks-per-tres",
    "open-mode",
    "output",
    "parsable",
    "quiet",
    "signal",
    "tasks-per-node",
    "test-only",
    "wait",
    "wrap",
)
"""The `sbatch` options that the harness sets itself, or that would break the submission."""

NON_PLACEMENT_KEYS = (
    *INTEGER_KEYS,
    "account",
    "begin",
    "comment",
    "deadline",
    "dependency",
    "export",
    "hold",
    "job-name",
    "mail-type",
    "mail-user",
    "nice",
    "no-requeue",
    "priority",
    "python",
    "qos",
    "requeue",
    "setup",
    "time",
    "time-min",
    "wckey",
)
"""The options that are known not to select a job's hardware."""

NON_REPORT_KEYS = ("constraint", "cpus-per-task", "dependency", "exclusive", "gres-flags")
"""The options that the report job does not inherit, in addition to all GPU options."""

MAX_REPORT_MINUTES = 60


@dataclass(frozen=True)
class SlurmConfig:
    """Layers of options. For a job, each of the first three overrides the ones before it.

    Attributes:
        site_options: From the environment and the top level of the configuration files.
        method_options: From the files' `[methods.NAME]` tables, by method name.
        command_options: From `--slurm KEY=VALUE` and `--workers`.
        report_options: From the files' `[report]` tables. They apply only to the report job.
        device: "auto", "cpu" or "cuda".
    """

    site_options: SbatchOptions
    method_options: dict[str, SbatchOptions]
    command_options: SbatchOptions
    report_options: SbatchOptions
    device: str

    @classmethod
    def from_arguments(
        cls, arguments: SlurmArguments, device: str, worker_count: int | None
    ) -> Self:
        """Read the environment, the default configuration file and `arguments`."""
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"device must be auto, cpu or cuda on a cluster, got {device!r}")
        config_paths, command_items = _split_arguments(arguments)
        if default_path := _find_default_config():
            config_paths.insert(0, default_path)
        if worker_count:
            command_items.insert(0, ("array-parallelism", worker_count))

        site_options = _read_environment_options()
        method_options: dict[str, SbatchOptions] = {}
        report_options: SbatchOptions = {}
        for path in config_paths:
            config = read_toml(path)
            method_options |= _parse_method_tables(config.pop("methods", {}), path)
            report_table = _require_table(config.pop("report", {}), f"{path}: report")
            report_options |= _parse_options(report_table.items(), path)
            site_options = _merge_options(site_options, _parse_options(config.items(), path))
        command_options = _parse_options(command_items, "--slurm")
        return cls(site_options, method_options, command_options, report_options, device)

    def get_job_options(self, job: Job | None) -> SbatchOptions:
        """Return the options of `job`, or those of a single-threaded job of no specific method."""
        thread_count = job.settings.threads if job else 1
        options: SbatchOptions = {"cpus-per-task": str(thread_count), "requeue": True}
        if self.device != "cpu":
            options["gpus-per-node"] = "1"
        options = _merge_options(options, self.site_options)
        if job:
            # The table of a backbone also applies to its ablations, such as "semgcn-d".
            for name in dict.fromkeys([split_ablation_suffix(job.method)[0], job.method]):
                options = _merge_options(options, self.method_options.get(name, {}))
        return _drop_empty_options(_merge_options(options, self.command_options))

    def get_report_options(self) -> SbatchOptions:
        """Return the jobs' options with one core, no GPU and a time limit of at most one hour."""
        options = {
            key: value
            for key, value in _merge_options(self.site_options, self.command_options).items()
            if key not in NON_REPORT_KEYS and "gpu" not in key and not _is_gpu_request(key, value)
        }
        if (parse_time_limit(options.get("time")) or 0) > 60 * MAX_REPORT_MINUTES:
            options["time"] = str(MAX_REPORT_MINUTES)
        return _drop_empty_options(_merge_options(options, self.report_options))

    def compute_placement(self, job: Job) -> str:
        """Return a digest of the settings that select the node of `job`."""
        options = self.get_job_options(job)
        placement_options = {
            key: options[key] for key in sorted(options) if key not in NON_PLACEMENT_KEYS
        }
        return compute_digest(os.environ.get("SLURM_CLUSTERS", ""), placement_options)

    def resolve_device(self, options: SbatchOptions) -> str:
        """Return "cpu" or "cuda". The device "auto" means "cuda" if `options` request a GPU."""
        if self.device != "auto":
            return self.device
        has_gpu = any(_is_gpu_request(key, value) for key, value in options.items())
        return "cuda" if has_gpu else "cpu"


def parse_time_limit(time_limit: object) -> int | None:
    """Return the seconds in `time_limit`, or None if it is not a duration.

    The formats are those of `sbatch`: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S.
    """
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time_limit))
    if not match:
        return None
    days, clock = match.groups()
    fields = [int(field) for field in clock.split(":")]
    unit_seconds = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    clock_seconds = sum(field * unit for field, unit in zip(fields, unit_seconds, strict=False))
    return 86400 * int(days or 0) + clock_seconds


def _read_environment_options() -> SbatchOptions:
    """Return the options that `sbatch`'s input variables set. Reject those that cannot apply."""
    options: SbatchOptions = {}
    sources_by_group: dict[str, str] = {}
    for variable, key, value in iter_environment_options():
        if key == "clusters" and value == os.environ.get("SLURM_CLUSTERS"):
            continue
        source = f"${variable}={os.environ[variable]!r}"
        if _is_reserved_key(key):
            hint = " and set SLURM_CLUSTERS instead" if key == "clusters" else ""
            raise InputError(
                f"{source} sets the option {key!r}, which is reserved by the harness; "
                f"unset {variable}{hint}"
            )
        other_source = sources_by_group.setdefault(_get_conflict_group(key, value), source)
        if other_source != source and key not in options:
            raise InputError(f"{other_source} conflicts with {source}; unset one of them")
        options[key] = _parse_value(key, value, f"${variable}")
    return options


def _find_default_config() -> Path | None:
    """Return `$HARNESS_SLURM` if it is set, or else the user's `slurm.toml` if it exists."""
    if configured_path := os.environ.get("HARNESS_SLURM"):
        return Path(configured_path).expanduser()
    path = user_config_path("rotation-harness") / "slurm.toml"
    return path if path.exists() else None


def _split_arguments(arguments: SlurmArguments) -> tuple[list[Path], list[tuple[str, object]]]:
    """Separate `arguments` into configuration files and `(key, value)` pairs."""
    config_paths = []
    items: list[tuple[str, object]] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            items.append(argument)
        elif isinstance(argument, Path) or re.fullmatch(r"(?i)[^=]*\.toml", argument):
            config_paths.append(Path(argument).expanduser())
        else:
            key, separator, value = argument.partition("=")
            items.append((key, value if separator else True))
    return config_paths, items


def _require_table(value: object, location: str) -> Mapping[str, object]:
    if not isinstance(value, dict):
        raise InputError(f"{location} must be a table, got {value!r}")
    return value


def _parse_method_tables(tables: object, path: Path) -> dict[str, SbatchOptions]:
    """Validate the `[methods.NAME]` tables of the configuration file `path`."""
    method_options = {}
    for name, table in _require_table(tables, f"{path}: methods").items():
        if not is_file_spec(name):
            installed_names = list_installed_plugins("method")
            if {name, split_ablation_suffix(name)[0]}.isdisjoint(installed_names):
                error = make_unknown_name_error("method", name, installed_names)
                raise InputError(f"{path}: {error}")
        items = _require_table(table, f"{path}: {name}").items()
        method_options[name] = _parse_options(items, path)
    return method_options


def _parse_options(items: Iterable[tuple[str, object]], source: str | Path) -> SbatchOptions:
    """Validate and normalize one layer of options. `source` prefixes the error messages."""
    options: SbatchOptions = {}
    for raw_key, raw_value in items:
        key = raw_key.strip().lower().replace("_", "-").removeprefix("--").removeprefix("slurm-")
        if key == "mem-gb":  # Submitit's spelling
            key = "mem"
            raw_value = f"{raw_value}G"
        key = KEY_ALIASES.get(key, key)
        if not re.fullmatch(r"[a-z][a-z0-9-]+", key) or isinstance(raw_value, dict):
            raise InputError(f"{source}: {raw_key!r} is not the long name of an sbatch option")
        if _is_reserved_key(key):
            hint = "; set SLURM_CLUSTERS instead" if key.startswith("clu") else ""
            raise InputError(f"{source}: the option {key!r} is reserved by the harness{hint}")
        options = _merge_options(options, {key: _parse_value(key, raw_value, source)})
    return options


def _is_reserved_key(key: str) -> bool:
    # sbatch also accepts any unambiguous prefix of an option's name.
    return key not in HARNESS_KEYS and any(name.startswith(key) for name in RESERVED_KEYS)


def _parse_value(key: str, raw_value: object, source: str | Path) -> str | bool | list[str]:
    items = raw_value if isinstance(raw_value, list) else [raw_value]
    strings = [str(item).strip() for item in items]
    text = "" if raw_value is None else ",".join(strings)
    boolean = {"true": True, "false": False}.get(text.lower())
    if key != "setup" and not text.isprintable():
        raise InputError(f"{source}: {key} must be one line of printable text, got {text!r}")
    if text and key in INTEGER_KEYS and not re.fullmatch(r"[1-9][0-9]*", text):
        raise InputError(f"{source}: {key} must be a positive integer, got {text!r}")
    if boolean and key in HARNESS_KEYS:
        raise InputError(f"{source}: {key} is not a flag; expected {key}=VALUE")
    if text and key in LIST_KEYS:
        return strings
    return text if boolean is None else boolean


def _is_gpu_request(key: str, value: object) -> bool:
    return key.startswith("gpus") or (
        key == "gres" and re.search("gpu|shard|mps", str(value)) is not None
    )


def _get_conflict_group(key: str, value: object) -> str:
    """Return a name that alternative ways to request one thing share. `sbatch` accepts only one."""
    if _is_gpu_request(key, value):
        return "gpu"
    if key in ("mem", "mem-per-cpu", "mem-per-gpu"):
        return "memory"
    return {"no-requeue": "requeue", "cpus-per-gpu": "cpus-per-task"}.get(key, key)


def _merge_options(base: SbatchOptions, overrides: SbatchOptions) -> SbatchOptions:
    """Return `base` updated with `overrides`.

    An override replaces every option of its conflict group. The values of `LIST_KEYS` are appended.
    """
    overridden_groups = {_get_conflict_group(key, value) for key, value in overrides.items()}
    merged = {
        key: value
        for key, value in base.items()
        if _get_conflict_group(key, value) not in overridden_groups
    }
    merged |= overrides
    for key in LIST_KEYS:
        if base.get(key) and overrides.get(key):
            merged[key] = base[key] + overrides[key]
    return merged


def _drop_empty_options(options: SbatchOptions) -> SbatchOptions:
    """Remove the options that are unset or that request zero GPUs."""
    return {
        key: value
        for key, value in options.items()
        if value and not (_is_gpu_request(key, value) and str(value) in ("0", "gpu:0"))
    }
