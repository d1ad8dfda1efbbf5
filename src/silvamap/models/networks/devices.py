"""Device selection, mixed precision and memory budgets."""

import numpy as np
import torch
from torch import Tensor

from silvamap.core.errors import UserError

CPU_BATCH_BYTES = 256 * 2**20  # larger batches only add cache misses


def resolve_device(name: str) -> torch.device:
    """Return the torch device for the `device` setting: auto, cpu, cuda or cuda:N.

    Raises:
        UserError: If `name` is invalid or names a GPU that is not available.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"device '{name}' is unknown. Use auto, cpu, cuda or cuda:N.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"device is {name}, but PyTorch sees {torch.cuda.device_count()} GPUs here. "
            "Set device to auto or cpu."
        )
    return device


def copy_to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `array` on `device`, without waiting for the kernels that are queued there."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()  # a copy from pageable memory may synchronise
    return tensor.to(device, non_blocking=device.type == "cuda")


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the half-precision type of a CUDA `device`, or None for full precision."""
    if device.type != "cuda":
        return None
    supports_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if supports_bfloat16 else torch.float16


def create_autocast_context(device: torch.device) -> torch.autocast:
    dtype = get_autocast_dtype(device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def get_memory_budget(device: torch.device) -> int:
    """Return the number of bytes that one batch may use."""
    return torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else CPU_BATCH_BYTES
