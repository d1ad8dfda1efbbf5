from dataclasses import replace
from datetime import date, timedelta
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.cubes import DEM_INFO, YEAR, create_grid, create_optical_info, write_cubes
from support.scans import requires_gpu

from silvamap.core.grid import Window
from silvamap.core.model_inputs import View
from silvamap.features.pipeline_spec import FeaturePipelineSpec
from silvamap.features.reader import InputReader
from silvamap.io.cube import CubeChunk, decode_chunk
from silvamap.mapping.device_preprocessing import create_device_reader, decode_on_device
from silvamap.ops import time_series

parametrize_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=requires_gpu)]
)
FIRST_DAY = date(YEAR, 1, 1)


def create_random_chunk(rng, dtype, has_lag=False, shape=(5, 9)):
    """Return cloudy observations on random dates, some of them outside the season."""
    days = np.sort(rng.choice(np.arange(-20, 390), rng.integers(1, 60), replace=False))
    values = rng.integers(1, 120, (len(days), 2, *shape)).astype(dtype)
    nodata = None if values.dtype.kind == "f" else 0
    is_missing = rng.random(values.shape) < rng.random(shape) ** 0.5 * 1.1
    values[is_missing] = nodata if nodata is not None else rng.choice([np.nan, np.inf])
    dates = tuple(FIRST_DAY + timedelta(int(day)) for day in days)
    lag = rng.integers(16, size=(len(days), *shape), dtype=np.uint8) if has_lag else None
    return CubeChunk(values, dates, ("red", "nir"), (0.01, 0.003), (0.0, -0.1), nodata, lag)


@parametrize_devices
@pytest.mark.parametrize("exponent", [1, 2])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "f4", "f8"])
def test_decode_on_device_equals_decode_chunk(dtype, exponent, device):
    data = replace(create_random_chunk(np.random.default_rng(0), dtype, True), exponent=exponent)
    for pixels in (slice(3, 20), np.array([7, 0, 7, 44])):
        actual = decode_on_device(torch.device(device), data, FIRST_DAY, pixels)
        expected = decode_chunk(data, FIRST_DAY, pixels)
        np.testing.assert_array_equal(actual.values, expected.values, strict=True)
        np.testing.assert_array_equal(actual.days, expected.days, strict=True)


@parametrize_devices
@pytest.mark.parametrize("seed", range(12))
def test_device_reader_equals_host_reader(seed, device, tmp_path, monkeypatch):
    monkeypatch.setattr(time_series, "_MAX_BLOCK_VALUES", 3000)
    rng = np.random.default_rng(seed)
    grid = create_grid(5, 9)
    data = create_random_chunk(rng, ["i2", "f4"][seed % 2], has_lag=seed % 3 == 0)
    cubes = write_cubes(tmp_path, grid, {"dem": (DEM_INFO, rng.random((1, 1, 5, 9)))})
    open_dem = cubes.open_cube
    cubes = replace(
        cubes,
        sources={"s": create_optical_info("red", "nir"), "dem": DEM_INFO},
        open_cube=lambda name, year: (
            open_dem(name, year) if name == "dem" else Mock(read_chunk=Mock(return_value=data))
        ),
    )
    bands = ("nir", "red") if seed == 5 else ("red", "nir")
    pipeline_spec = FeaturePipelineSpec(
        cubes.sources | {"s": create_optical_info(*bands)},
        step=[16, "month", 3, 40][seed % 4],
        composite=(5, 6, 9),
        indices={"NDVI": "(nir - red) / (nir + red)"},
        phenology=seed == 4,
    )
    kinds = ("regular", "irregular", "seasonal", "composite")
    reader = InputReader(cubes, pipeline_spec, [View(kind, ("s", "dem")) for kind in kinds], grid)
    window = Window(0, 0, 5, 9).pad(seed % 3)
    actual = create_device_reader(reader, device).read_window(YEAR, window)
    expected = reader.read_window(YEAR, window)
    np.testing.assert_equal(actual[1:], expected[1:])
    for view, pixels in expected.inputs.items():
        np.testing.assert_equal(vars(actual.inputs[view]), vars(pixels))
