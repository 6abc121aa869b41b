"""Transfer of tensors between devices, and a test of whether torch can use a GPU."""

import torch
from torch import Tensor

from harness.utils.errors import format_exception


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`.

    A copy from the CPU to a GPU is asynchronous, through pinned memory, so that the host does not
    wait for the kernels that are already queued.
    """
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def find_cuda_error() -> str | None:
    """Return why torch cannot run on the current GPU, or None if it can. Creates a CUDA context.

    An unsupported driver fails at initialization, but an unsupported architecture fails only when a
    kernel runs. Torch, cuBLAS and cuDNN have separate kernels, so this runs one of each.
    """
    gpu_description = ""
    try:
        properties = torch.cuda.get_device_properties()
        gpu_description = (
            f" ({properties.name}, compute capability {properties.major}.{properties.minor}; "
            f"torch is built for {' '.join(torch.cuda.get_arch_list())})"
        )
        values = torch.ones(1, 1, 8, 8, device="cuda")
        torch.nn.functional.conv2d(values @ values, values).item()
    except Exception as error:  # Torch raises RuntimeError, AssertionError and types of its own.
        return format_exception(error) + gpu_description
    return None
