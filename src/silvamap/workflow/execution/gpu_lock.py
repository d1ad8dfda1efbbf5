"""Sharing a workstation's CPU cores and GPUs between jobs."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock, Timeout

from silvamap.workflow.gpus import VISIBLE_DEVICES_VARIABLE, list_local_gpus

# By default OpenMP's idle threads spin, which takes CPU time from the kernels' threads and from
# other processes.
OPENMP_SPIN_LIMITS = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}


@contextmanager
def acquire_gpu(lock_directory: Path) -> Iterator[None]:
    """Wait for a GPU that no other job of this study holds, and make only that one visible."""
    gpus = list_local_gpus()
    if len(gpus) < 2:
        yield
        return
    lock_directory.mkdir(parents=True, exist_ok=True)
    while True:
        for index, gpu in enumerate(gpus):
            lock = FileLock(lock_directory / f"{index}.lock")
            with suppress(Timeout):
                lock.acquire(blocking=False)
            if lock.is_locked:
                os.environ[VISIBLE_DEVICES_VARIABLE] = gpu
                try:
                    yield
                finally:
                    lock.release()
                return
        time.sleep(1)
