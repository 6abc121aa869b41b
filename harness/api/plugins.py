"""The `check` and `fetch` commands, which act on one plugin."""

from collections.abc import Iterator
from pathlib import Path

from harness.plugins.loader import load_plugin
from harness.utils.errors import InputError
lazy from harness.problems.checks import CheckResult
lazy from harness.problems.registry import PROBLEMS


def check_method(method: str, options: dict[str, object]) -> Iterator[CheckResult]:
    """Run the conformance checks of the method's problem, and yield each result as it completes."""
    plugin = load_plugin("method", method)
    return PROBLEMS[plugin.problem].run_checks(plugin, options)


def fetch_dataset(dataset: str, mirror_url: str | None) -> Path:
    """Download and verify the dataset's official files, and return their path in the cache."""
    download = load_plugin("dataset", dataset).cls.download
    if download is None:
        raise InputError(f"dataset {dataset!r} has nothing to download")
    path: Path = download.fetch(mirror_url)
    return path
