"""Preprocessing on the model's GPU, which the CPU's cores would otherwise leave idle.

Stored integers go to the device, and gap-filled series come back. Everything that has no version
for the device, such as indices and an ensemble's trees, therefore works unchanged.
"""

from dataclasses import replace
from datetime import date
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from silvamap.core.grid import Window
from silvamap.core.observations import PixelTimeSeries
from silvamap.features import temporal
from silvamap.features.observation_readers import CubeObservationReader
from silvamap.features.reader import FeatureBatch, InputReader
from silvamap.io.cube import CubeChunk, decode_chunk, decode_days, select_stored_values
from silvamap.ops import time_series


def create_device_reader(reader: InputReader, device: str) -> InputReader:
    """Return `reader` with the decoding, medians and gap filling of cubes on `device`."""
    cubes = reader.observation_reader
    if isinstance(cubes, CubeObservationReader):
        cubes = replace(cubes, decode_chunk=partial(decode_on_device, torch.device(device)))
    reader_class = _PinnedInputReader if device.startswith("cuda") else InputReader
    return reader_class(**vars(replace(reader, observation_reader=cubes)))


def create_thread_stream(device: str) -> None:
    """Give the calling thread its own CUDA stream, so that it does not wait for the model."""
    if device.startswith("cuda"):
        torch.cuda.set_stream(torch.cuda.Stream(device))


class _PinnedInputReader(InputReader):
    """Returns windows in page-locked memory, which a GPU reads several times faster."""

    def read_window(
        self, year: int, window: Window, read_mask: np.ndarray | None = None
    ) -> FeatureBatch:
        batch = super().read_window(year, window, read_mask)
        for view, pixels in batch.inputs.items():
            pinned = torch.empty(pixels.values.shape, pin_memory=True).numpy()
            np.copyto(pinned, pixels.values)
            batch.inputs[view] = replace(pixels, values=pinned)
        return batch


class DeviceTimeSeries(PixelTimeSeries):
    """A series whose `tensor` is on a device. `values` copies it to the host on first use."""

    tensor: Tensor

    def __init__(self, tensor: Tensor, days: np.ndarray) -> None:
        vars(self).update(tensor=tensor, days=days)

    @cached_property
    def values(self) -> np.ndarray:  # type: ignore[override]
        return self.tensor.cpu().numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)


def decode_on_device(
    device: torch.device, data: CubeChunk, first_day: date, pixels: np.ndarray | slice
) -> PixelTimeSeries:
    """Compute `decode_chunk`. Static layers and unusual encodings stay on the host."""
    if not data.dates or data.exponent != 1 or not np.can_cast(data.values.dtype, np.float32):
        return decode_chunk(data, first_day, pixels)
    stored = np.require(select_stored_values(data, pixels), requirements=["C", "W"])
    values = time_series.decode_values(
        torch.from_numpy(stored).to(device), data.scale, data.offset, data.nodata
    )
    return DeviceTimeSeries(values, decode_days(data, first_day, pixels))


@temporal.compute_binned_medians.register
def _compute_binned_medians(
    series: DeviceTimeSeries, step_of_day: np.ndarray, step_centres: np.ndarray
) -> np.ndarray:
    steps = temporal.lookup_days(series.days, step_of_day)
    return time_series.compute_binned_medians(series.tensor, steps, step_centres).cpu().numpy()


@temporal.compute_coverage.register
def _compute_coverage(
    series: DeviceTimeSeries, period_of_day: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    periods = temporal.lookup_days(series.days, period_of_day)
    counts, period_masks = time_series.compute_coverage(series.tensor, periods).cpu().numpy()
    return counts, period_masks
