"""Collects the software versions and the hardware of a result, without any user, host or path."""

import json
import platform
import subprocess
from importlib import metadata
from importlib.resources import files
from pathlib import Path

import torch

from harness.records.schema import Provenance
from harness.utils.compilation import has_run_compiled

DISTRIBUTION_NAME = "rotation-harness"
RECORDED_DISTRIBUTIONS = (DISTRIBUTION_NAME, "numpy", "roma")


def collect_provenance(device: torch.device) -> Provenance:
    """Return the provenance of the job that this process has just run on `device`."""
    return Provenance(
        versions={
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in RECORDED_DISTRIBUTIONS},
            "torch": str(torch.__version__),  # It includes the build, such as "+cu130".
        },
        commit=_get_commit(),
        device=get_device_name(device),
        compiled=has_run_compiled(),
    )


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model, or the processor's model and the instruction set that torch uses."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _get_commit() -> str | None:
    """Return the commit of the running checkout, or of the git URL that pip installed from."""
    root = Path(str(files("harness"))).parent
    if not (root / ".git").exists():
        origin = metadata.distribution(DISTRIBUTION_NAME).read_text("direct_url.json") or "{}"
        commit: str | None = json.loads(origin).get("vcs_info", {}).get("commit_id")
        return commit
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
