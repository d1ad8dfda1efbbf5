"""Selection of the scan's implementation."""

import os
from importlib.util import find_spec

import torch

from silvamap.core.errors import UserError, format_suggestion

BACKENDS = ("auto", "reference", "numba", "triton", "mamba-ssm")
MAX_TRITON_STATES = 16  # per launch, limited by the registers

EXPERIMENTAL_GPU_VARIABLE = "SILVAMAP_EXPERIMENTAL_GPU"

_DEVICE_TYPES = {"numba": "cpu", "triton": "cuda", "mamba-ssm": "cuda"}
_IS_INSTALLED = {name: find_spec(name.replace("-", "_")) is not None for name in _DEVICE_TYPES}
_IS_TRITON_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def is_experimental_gpu_enabled() -> bool:
    """Return whether the user opted in to the GPU code that has not been tested on a GPU."""
    return os.environ.get(EXPERIMENTAL_GPU_VARIABLE) == "1"


def resolve_backend(backend: str, device: torch.device | str) -> str:
    """Return the name of the implementation that runs on `device`.

    Args:
        backend: One of `BACKENDS`. `auto` selects numba on a CPU and Triton on CUDA, and falls back
            on the reference implementation.
        device: The device of the inputs.

    Raises:
        UserError: If `backend` is unknown, is not installed, or does not run on `device`.
    """
    device_type = torch.device(device).type
    if backend not in BACKENDS:
        raise UserError(f"Unknown scan backend '{backend}'. {format_suggestion(backend, BACKENDS)}")
    if backend == "auto":
        fastest = {"cpu": "numba", "cuda": "triton"}.get(device_type)
        return fastest if fastest and _IS_INSTALLED[fastest] else "reference"
    if backend == "reference":
        return backend
    if not _IS_INSTALLED[backend]:
        raise UserError(
            f"The scan backend '{backend}' is not installed. "
            f"Run `pip install {backend}`, or set backend to auto."
        )
    if device_type != _DEVICE_TYPES[backend] and not (
        backend == "triton" and _IS_TRITON_INTERPRETED
    ):
        raise UserError(
            f"The scan backend '{backend}' runs on the device {_DEVICE_TYPES[backend]}, "
            f"not {device_type}. Change the device, or set backend to auto."
        )
    return backend


def resolve_tensor_backend(backend: str, tensor: torch.Tensor) -> str:
    """Resolve `backend` for the device and dtype of `tensor`. Only `reference` supports float64."""
    resolved = resolve_backend(backend, tensor.device)
    if tensor.dtype != torch.float64 or resolved == "reference":
        return resolved
    if backend != "auto":
        raise UserError(f"The scan backend '{backend}' has no float64. Use auto or reference.")
    return "reference"


def resolve_fused_backend(backend: str, tensor: torch.Tensor) -> str | None:
    """Return the backend whose kernels may also compute the layers around the scan.

    The result is None under `torch.compile`, which fuses those layers itself, and for empty input.
    """
    if torch.compiler.is_compiling() or tensor.numel() == 0:
        return None
    return resolve_tensor_backend(backend, tensor)


def uses_experimental_kernels(backend: str, tensor: torch.Tensor) -> bool:
    """Return whether a network's own Triton kernels, beyond the block's, process `tensor`."""
    return resolve_fused_backend(backend, tensor) == "triton" and is_experimental_gpu_enabled()
