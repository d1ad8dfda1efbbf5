"""The GPUs of this machine."""

import os
import shutil
import subprocess

from silvamap.core.errors import UserError

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


def list_local_gpus() -> list[str]:
    """Return identifiers for `CUDA_VISIBLE_DEVICES`, from the driver: torch is slow to import."""
    if VISIBLE_DEVICES_VARIABLE in os.environ:
        identifiers = os.environ[VISIBLE_DEVICES_VARIABLE].split(",")
        return [gpu for gpu in identifiers if gpu.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.split() if result.returncode == 0 else []


def require_gpu(device: str) -> None:
    if int(device.partition(":")[2] or 0) >= len(list_local_gpus()):
        raise UserError(f"device: this machine has no GPU for '{device}'. Use auto or cpu.")
