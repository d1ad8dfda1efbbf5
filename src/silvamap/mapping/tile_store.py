"""Tiled inference and its storage.

Tiles hold raw probabilities, so a change to the post-processing settings reruns no model.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy import torch

from silvamap.core.errors import UserError
from silvamap.core.grid import Chunk, Grid, Window
from silvamap.core.model_inputs import View
from silvamap.core.progress import Progress
from silvamap.core.status import PixelStatus
from silvamap.core.storage import create_atomic_output
from silvamap.features.coverage import CoverageProfile
from silvamap.features.reader import InputReader
from silvamap.io.region import Region
from silvamap.mapping.inference import InferenceRequest, find_mask_pixels, read_inference_request
from silvamap.models.applicability import Applicability, flatten_features
from silvamap.models.model import Model
from silvamap.models.predictor import Predictor
lazy from silvamap.mapping import device_preprocessing
lazy from silvamap.models.device_applicability import DeviceApplicability
lazy from silvamap.ops.backends import is_experimental_gpu_enabled

PROBABILITY_SCALE = 65535  # the stored uint16 value of a probability of 1
_MAX_DISSIMILARITY = 1e4  # within the range of float16


@dataclass(frozen=True)
class TileStore:
    """A directory with one `.npy` file of pixel records for each tile of `grid`."""

    directory: Path
    grid: Grid
    tile_size: int
    class_count: int

    @property
    def dtype(self) -> np.dtype:
        """The record of one pixel. A zeroed record has the status `OUTSIDE`."""
        return np.dtype(
            [
                ("probabilities", "u2", (self.class_count,)),
                ("observations", "u2"),
                ("dissimilarity", "f2"),
                ("status", "u1"),
                ("scale_error", "?"),
            ]
        )

    def get_tile_path(self, tile: Chunk) -> Path:
        return self.directory / str(tile[0]) / f"{tile[1]}.npy"

    def load_tile(self, tile: Chunk) -> np.ndarray | None:
        """Memory-map a tile. Return None if its file is missing or truncated."""
        try:
            return np.load(self.get_tile_path(tile), mmap_mode="r")
        except FileNotFoundError, ValueError, EOFError:
            return None

    def require_tile(self, tile: Chunk) -> np.ndarray:
        """Memory-map a tile. Raise UserError if its file is missing or truncated."""
        pixels = self.load_tile(tile)
        if pixels is None:
            raise UserError(f"{self.get_tile_path(tile)} is missing or damaged. Run again.")
        return pixels

    def find_missing_tiles(self, tiles: Iterable[Chunk]) -> list[Chunk]:
        """Return those of `tiles` whose file is missing or truncated."""
        return [tile for tile in tiles if self.load_tile(tile) is None]

    def save_tile(self, tile: Chunk, pixels: np.ndarray) -> None:
        with create_atomic_output(self.get_tile_path(tile)) as temporary_path:
            np.save(temporary_path, pixels)

    def read_window(self, window: Window, tiles: Collection[Chunk]) -> np.ndarray:
        """Return the records of `window`. Pixels beyond `tiles` or the grid are `OUTSIDE`."""
        pixels = np.zeros(window.shape, self.dtype)
        opaque_dtype = f"V{self.dtype.itemsize}"  # copies whole records, not field by field
        for tile in window.intersect(self.grid.window).list_tile_indices(self.tile_size):
            if tile in tiles:
                tile_window = self.grid.get_tile_window(tile, self.tile_size)
                overlap = tile_window.intersect(window)
                stored = self.require_tile(tile).view(opaque_dtype)
                records = stored[overlap.get_relative_slices(tile_window)]
                pixels.view(opaque_dtype)[overlap.get_relative_slices(window)] = records
        return pixels


class _Prediction(NamedTuple):
    """The model's output for a tile's forest pixels, and their temporal coverage."""

    probabilities: np.ndarray
    is_observed: np.ndarray
    period_masks: dict[str, np.ndarray]


def decode_raw_probabilities(pixels: np.ndarray, allow_incomplete: bool = False) -> np.ndarray:
    """Return the probabilities (..., classes) of `TileStore` records, NaN for no class."""
    is_classified = pixels["status"] == PixelStatus.MAPPED
    if allow_incomplete:
        is_classified |= pixels["status"] == PixelStatus.INCOMPLETE
    probabilities = pixels["probabilities"] * np.float32(1 / PROBABILITY_SCALE)
    probabilities[~is_classified] = np.nan
    return probabilities


def select_applicability_view(views: Sequence[View]) -> View:
    """Return the fixed-length view in which pixels are compared with the training samples."""
    view = max(views, key=lambda view: (len(view.sources), view.kind == "regular"))
    return view._replace(kind="regular") if view.kind == "irregular" else view


def select_preprocessing_device(predictor: Predictor) -> str | None:
    """Return the PyTorch device that prepares the input of `predictor`, or None for numba."""
    is_gpu = predictor.device.startswith("cuda")
    return predictor.device if is_gpu and is_experimental_gpu_enabled() else None


def predict_tiles(
    model: Model,
    reader: InputReader,
    region: Region,
    read_forest_mask: Callable[[Window], np.ndarray],
    year: int,
    store: TileStore,
    tiles: Sequence[Chunk],
    min_observations: int,
    thread_count: int,
) -> None:
    """Predict `tiles` and save them in `store`. Other threads read and write meanwhile.

    Args:
        model: A final fit, with its area of applicability and its coverage profile.
        reader: Supplies the imagery on the grid of `store`.
        region: Pixels outside it get the status `OUTSIDE`.
        read_forest_mask: Returns a boolean array for a window; False gives the status `MASKED`.
        year: The season to map.
        store: The destination.
        tiles: The indices of the tiles to predict.
        min_observations: Pixels with fewer clear observations get the status `UNOBSERVED`.
        thread_count: The number of cores of the job.
    """
    predictor = model.predictor
    applicability_view = select_applicability_view(predictor.views)
    reader = replace(reader, views=list(dict.fromkeys([*predictor.views, applicability_view])))
    applicability = Applicability.from_arrays(model.extras)
    coverage = CoverageProfile.from_metadata(model.metadata, reader.pipeline_spec)
    device = select_preprocessing_device(predictor)
    if device:
        device_reader = device_preprocessing.create_device_reader(reader, device)
        device_applicability = DeviceApplicability(applicability, device)

    def read_tile(tile: Chunk) -> tuple[np.ndarray, InferenceRequest | None]:
        if device:
            with suppress(torch.OutOfMemoryError):  # the CPU then reads this tile
                return read_tile_with(tile, device_reader, device_applicability)
        return read_tile_with(tile, reader, applicability)

    def read_tile_with(
        tile: Chunk, reader: InputReader, index: Applicability | DeviceApplicability
    ) -> tuple[np.ndarray, InferenceRequest | None]:
        window = store.grid.get_tile_window(tile, store.tile_size)
        pixels = np.zeros(window.shape, store.dtype)
        is_in_region = region.compute_mask(window)
        is_forest = is_in_region & read_forest_mask(window)
        pixels["status"][is_in_region] = PixelStatus.MASKED
        pixels["status"][is_forest] = PixelStatus.UNOBSERVED
        if not is_forest.any():
            return pixels, None
        rows, columns = find_mask_pixels(window, is_forest)
        request = read_inference_request(reader, predictor, year, rows, columns)
        features = request.features.inputs[applicability_view]
        indices = request.feature_indices
        dissimilarity = index.compute_dissimilarity(flatten_features(features))
        pixels["dissimilarity"][is_forest] = np.minimum(dissimilarity[indices], _MAX_DISSIMILARITY)
        pixels["observations"][is_forest] = request.observation_counts
        pixels["scale_error"][is_forest] = applicability.find_scale_errors(features)[indices]
        return pixels, request

    def write_tile(tile: Chunk, pixels: np.ndarray, prediction: _Prediction | None) -> None:
        if prediction:
            _fill_predictions(pixels, prediction, coverage)
        store.save_tile(tile, pixels)
        progress.advance()

    progress = Progress(f"Mapping {year}, tiles", len(tiles))
    # One reader cannot keep a GPU busy. On a CPU, the model makes better use of the cores.
    reader_count = max(thread_count // 4, 1) if predictor.device == "cpu" else thread_count
    initializer = partial(device_preprocessing.create_thread_stream, device) if device else None
    with (
        ThreadPoolExecutor(reader_count, initializer=initializer) as readers,
        ThreadPoolExecutor(1) as writer,
    ):
        prefetched = readers.map(read_tile, tiles, buffersize=reader_count)
        pending_write = None
        for tile, (pixels, request) in zip(tiles, prefetched, strict=True):
            prediction = _predict(request, predictor, store, min_observations) if request else None
            if pending_write:
                pending_write.result()
            pending_write = writer.submit(write_tile, tile, pixels, prediction)
        if pending_write:
            pending_write.result()


def _predict(
    request: InferenceRequest, predictor: Predictor, store: TileStore, min_observations: int
) -> _Prediction:
    is_observed = request.observation_counts >= min_observations
    return _Prediction(
        request.predict_probabilities(predictor, is_observed, store.class_count),
        is_observed,
        {
            source: mask[request.feature_indices]
            for source, mask in request.features.period_masks.items()
        },
    )


def _fill_predictions(
    pixels: np.ndarray, prediction: _Prediction, coverage: CoverageProfile
) -> None:
    probabilities, is_observed, period_masks = prediction
    is_forest = pixels["status"] == PixelStatus.UNOBSERVED
    np.nan_to_num(probabilities, copy=False)
    pixels["probabilities"][is_forest] = np.rint(probabilities * PROBABILITY_SCALE)
    is_covered = coverage.find_covered_pixels(period_masks)
    status = np.where(is_covered, PixelStatus.MAPPED, PixelStatus.INCOMPLETE)
    pixels["status"][is_forest] = np.where(is_observed, status, PixelStatus.UNOBSERVED)
