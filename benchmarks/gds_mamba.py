"""GDS-Mamba `small` with random weights: dense mapping."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import BenchmarkRow, time_call
from benchmarks.scan import is_h100, measure_gpu_seconds
from silvamap.core.model_inputs import Channel, PixelFeatures, View
from silvamap.models.input_schema import InputSchema
from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.gds_mamba import GdsMamba
from silvamap.models.networks.predictor import NetworkPredictor
from silvamap.models.options.gds_mamba import GdsMambaOptions
from silvamap.ops import time_series

CLASS_COUNT = 9
PATCH_SIZE = 13
BATCH_SIZE = 64
SERIES_SHAPES = [(23, 6), (12, 10), (36, 4)]  # dates and bands; the kernels were tuned on the first
GPU_TARGET_PIXELS_PER_SECOND = 10e6
RAW_TARGET_PIXELS_PER_SECOND = 6e6
TILE_SIZE = 512
THREAD_COUNT = 8
VIEW = View("regular", ("s",))


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    for date_count, band_count in SERIES_SHAPES[:1] if quick else SERIES_SHAPES:
        yield _measure_dense_row(
            _build_network(date_count, band_count, PATCH_SIZE), 128 if quick else 384
        )
    if torch.cuda.is_available():
        yield from _measure_gpu_rows(256 if quick else 1024)
        for tile_count in (4,) if quick else (4, 40):
            yield _measure_raw_row(tile_count)


def _build_network(date_count: int, band_count: int, patch_size: int) -> GdsMamba:
    torch.manual_seed(0)
    input_shape = InputShape(CLASS_COUNT, date_count, ("optical",) * band_count, patch_size)
    network = GdsMamba(GdsMambaOptions(), input_shape)
    network.prepare_training(
        torch.randn(500, date_count, band_count), torch.arange(500) % CLASS_COUNT, torch.Generator()
    )
    return network.eval()


def _create_tile(network: GdsMamba, side_length: int) -> tuple[Tensor, Tensor, Tensor]:
    input_shape = network.input_shape
    device = network.classify.weight.device
    values = torch.randn(
        side_length + PATCH_SIZE - 1,
        side_length + PATCH_SIZE - 1,
        input_shape.date_count,
        input_shape.channel_count,
        device=device,
    )
    return (
        values,
        values[..., 0],
        torch.ones(side_length, side_length, dtype=torch.bool, device=device),
    )


@torch.no_grad()
def _predict_patchwise(network: GdsMamba, values: Tensor, pixel_count: int) -> Tensor:
    """Predict the first `pixel_count` pixels of the tile, each from a copy of its patch."""
    patches = torch.cat(
        [values[:PATCH_SIZE, x : x + PATCH_SIZE].flatten(0, 1) for x in range(pixel_count)]
    )
    index = torch.arange(len(patches), device=values.device).view(
        pixel_count, PATCH_SIZE, PATCH_SIZE
    )
    return network(Batch(patches, patches[..., 0], index))


def _check_dense(network: GdsMamba, tile: tuple[Tensor, Tensor, Tensor]) -> None:
    errors = network.predict_dense_logits(*tile, BATCH_SIZE)[:128] - _predict_patchwise(
        network, tile[0], 128
    )
    if (errors.abs().amax(1) < 1e-4).float().mean() < 0.99:
        raise AssertionError("Dense logits differ from those of the patches")


def _measure_dense_row(network: GdsMamba, side_length: int) -> BenchmarkRow:
    tile = _create_tile(network, side_length)
    _check_dense(network, tile)
    seconds = time_call(
        partial(network.predict_dense_logits, *tile, BATCH_SIZE), repeats=3, warm_up=0
    )
    patch_seconds = (
        time_call(partial(_predict_patchwise, network, tile[0], 128), repeats=3, warm_up=0) / 128
    )
    input_shape = network.input_shape
    thread_count = torch.get_num_threads()
    description = (
        f"GDS-Mamba over {side_length} × {side_length} pixels, "
        f"{input_shape.date_count} dates × {input_shape.channel_count} bands"
    )
    note = (
        f"{seconds * thread_count / side_length**2 * 1e6:.1f} µs a pixel and core; "
        "baseline scaled from 128 patches"
    )
    return BenchmarkRow(
        description,
        seconds,
        patch_seconds * side_length**2,
        "patch by patch, same kernels",
        40,
        note,
    )


def _measure_gpu_rows(side_length: int) -> Iterator[BenchmarkRow]:
    network = _build_network(23, 6, PATCH_SIZE).cuda()
    device_name = torch.cuda.get_device_name()
    tile = _create_tile(network, side_length)
    _check_dense(network, tile)
    with torch.autocast("cuda", torch.bfloat16):
        seconds = measure_gpu_seconds(
            partial(network.predict_dense_logits, *tile, BATCH_SIZE), call_count=1
        )
    goal = side_length**2 / GPU_TARGET_PIXELS_PER_SECOND if is_h100() else None
    note = f"{side_length**2 / seconds / 1e6:.2f} M pixels a second on {device_name}"
    yield BenchmarkRow(
        f"GDS-Mamba over {side_length} × {side_length} pixels, GPU", seconds, goal=goal, note=note
    )


def create_stored_values(side_length: int) -> np.ndarray:
    """Return int16 (23 dates, 6 bands, rows, columns), with 0 in the 30% that are cloudy."""
    rng = np.random.default_rng(0)
    values = rng.integers(1, 3000, (*SERIES_SHAPES[0], side_length, side_length), np.int16)
    return values * (rng.random(values[:, :1].shape) > 0.3)


def create_predictor(pixels: PixelFeatures, device: str) -> NetworkPredictor:
    schema = InputSchema.fit({VIEW: pixels}, np.arange(min(len(pixels), 5000)))
    network = _build_network(*SERIES_SHAPES[0], PATCH_SIZE)
    return NetworkPredictor(network.options, schema, [network], torch.device(device))


def _measure_raw_row(tile_count: int) -> BenchmarkRow:
    """Time host memory to host memory, with reader threads as in the predict job."""
    date_count, band_count = SERIES_SHAPES[0]
    stored = torch.from_numpy(create_stored_values(TILE_SIZE + PATCH_SIZE - 1)).flatten(2)
    steps = np.arange(date_count)
    step_centres = (16 * steps).astype(np.float32)
    days = np.broadcast_to(step_centres, (stored.shape[2], date_count))
    channels = tuple(Channel(f"s.band{band}", "optical") for band in range(band_count))
    prediction_mask = np.ones((TILE_SIZE, TILE_SIZE), bool)

    def read_tile(_: int) -> PixelFeatures:
        values = time_series.decode_values(stored.cuda(), [1e-4] * band_count, [0] * band_count, 0)
        series = time_series.compute_binned_medians(values, steps[:, None], step_centres)
        pinned = torch.empty(series.shape, pin_memory=True).copy_(series)
        return PixelFeatures(pinned.numpy(), days, days[:, :0], channels, ())

    def predict_tiles() -> None:
        tiles = deque(executor.submit(read_tile, tile) for tile in range(THREAD_COUNT)[:tile_count])
        for tile in range(tile_count):
            if tile + THREAD_COUNT < tile_count:
                tiles.append(executor.submit(read_tile, tile + THREAD_COUNT))
            predictor.predict_window({VIEW: tiles.popleft().result()}, prediction_mask)

    predictor = create_predictor(read_tile(0), "cuda")
    with ThreadPoolExecutor(
        THREAD_COUNT, initializer=lambda: torch.cuda.set_stream(torch.cuda.Stream())
    ) as executor:
        seconds = time_call(predict_tiles, repeats=3)
    device_name = torch.cuda.get_device_name()
    pixel_count = tile_count * prediction_mask.size
    return BenchmarkRow(
        f"GDS-Mamba from int16 in host memory, with gap filling, {pixel_count / 1e6:.0f} M pixels",
        seconds,
        goal=pixel_count / RAW_TARGET_PIXELS_PER_SECOND if is_h100() else None,
        note=f"{pixel_count / seconds / 1e6:.2f} M pixels a second on {device_name}",
    )
