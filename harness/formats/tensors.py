"""Tensor files in the safetensors format, with JSON metadata and a checksum.

Unlike `torch.load`, reading such a file cannot execute code.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from harness.utils.errors import InputError
from harness.utils.filesystem import atomic_write
from harness.utils.versions import FORMAT_VERSION


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: object) -> None:
    """Write `tensors` and the JSON-serializable `metadata` to `path` atomically."""
    cpu_tensors = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata_json = json.dumps({"format": FORMAT_VERSION, **metadata})
    header = {"harness": metadata_json, "crc32": _compute_checksum(cpu_tensors, metadata_json)}
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(cpu_tensors, header))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and metadata of a file from `write_tensors`.

    Raises:
        InputError: If the file is missing or malformed, or its checksum does not match.
    """
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
        if "crc32" in header and header["crc32"] != _compute_checksum(tensors, header["harness"]):
            raise ValueError("checksum mismatch")
        return tensors, json.loads(header["harness"])
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"{path} is missing or corrupt") from error


def _compute_checksum(tensors: dict[str, Tensor], metadata_json: str) -> str:
    """Return a CRC-32. A node crash can leave a file of the right length with wrong content."""
    checksum = zlib.crc32(metadata_json.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)
