"""Resolves `--device` to the GPUs on which the installed torch can run.

`torch.cuda.device_count` asks NVML, which also counts GPUs whose driver or architecture torch does
not support. Each GPU is therefore tested, in a child process: a CUDA context cannot be released,
and would occupy GPU memory for as long as this process lives.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from harness.dispatch import gpu_probe
from harness.utils.console import print_message
from harness.utils.errors import InputError
from harness.utils.process import format_python_path

PROBE_TIMEOUT_SECONDS = 120


class Gpu(NamedTuple):
    """A GPU that is visible to this process.

    Attributes:
        device_index: N in this process's device "cuda:N".
        id: The value of `CUDA_VISIBLE_DEVICES` that selects it in a child process.
    """

    device_index: int
    id: str

    @property
    def device(self) -> str:
        return f"cuda:{self.device_index}"


def select_gpus(device: str) -> list[Gpu]:
    """Return the usable GPUs among those that `device` selects, and print why others are unusable.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        InputError: If `device` is neither "auto" nor "cpu", and selects no usable GPU.
    """
    candidates = _list_candidates(device)
    if not candidates:
        return []
    with ThreadPoolExecutor(len(candidates)) as executor:
        errors = dict(zip(candidates, executor.map(probe_gpu, candidates), strict=True))
    usable_gpus = [gpu for gpu in candidates if errors[gpu] is None]
    if usable_gpus == candidates:
        return usable_gpus

    reason = _format_probe_errors(errors)
    if not usable_gpus and device != "auto":
        raise InputError(
            f"device {device!r} is not usable; pass --device cpu or install a matching torch and "
            f"driver: {reason}"
        )
    selection = ", ".join(gpu.device for gpu in usable_gpus) or "the CPU"
    print_message(f"using {selection}, because {reason}")
    return usable_gpus


def probe_gpu(gpu: Gpu) -> str | None:
    """Return why a worker could not use `gpu`, or None if it could."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.id, "PYTHONPATH": format_python_path()}
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-m", gpu_probe.__name__],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=environment,
            timeout=PROBE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"the GPU probe timed out after {PROBE_TIMEOUT_SECONDS} s"
    if process.returncode == 0:
        return None
    if output_lines := process.stdout.strip().splitlines():
        return output_lines[-1]
    summary = f"the GPU probe exited with status {process.returncode}"
    return ": ".join([summary, *process.stderr.strip().splitlines()[-1:]])


def _list_candidates(device: str) -> list[Gpu]:
    """Return the GPUs that `device` selects, without initializing CUDA."""
    if device == "cpu":
        return []
    gpu_count = torch.cuda.device_count()
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu_ids = [gpu_id.strip() for gpu_id in visible_devices.split(",")][:gpu_count]
    else:
        gpu_ids = [str(index) for index in range(gpu_count)]
    gpus = [Gpu(index, gpu_id) for index, gpu_id in enumerate(gpu_ids)]
    gpus_by_device: dict[str, list[Gpu]] = {"auto": gpus, "cpu": []}
    if gpus:
        gpus_by_device["cuda"] = gpus
    gpus_by_device |= {gpu.device: [gpu] for gpu in gpus}
    if device not in gpus_by_device:
        raise InputError(
            f"torch {torch.__version__} finds no device {device!r} on this machine; "
            f"expected one of {', '.join(gpus_by_device)}"
        )
    return gpus_by_device[device]


def _format_probe_errors(errors: dict[Gpu, str | None]) -> str:
    """Return one line in which GPUs with the same error are listed together."""
    devices_by_error: dict[str, list[str]] = {}
    for gpu, error in errors.items():
        if error is not None:
            devices_by_error.setdefault(error, []).append(gpu.device)
    return "; ".join(
        f"torch {torch.__version__} cannot run on {', '.join(devices)}: {error}"
        for error, devices in devices_by_error.items()
    )
