"""A model's inference cost, and its preview on a window that all models share."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from silvamap.core.model_inputs import Patches
from silvamap.core.storage import create_atomic_output
from silvamap.evaluation.fold import Fold
from silvamap.evaluation.records import FitRecord
from silvamap.mapping.inference import find_mask_pixels, predict_pixels
from silvamap.models.ensemble import EnsemblePredictor
from silvamap.models.input_type import InputType
from silvamap.models.model import Model
from silvamap.models.options import NetworkOptions
from silvamap.sampling.preview import PREVIEW_SIZE, select_preview_window
from silvamap.sampling.splits.split import TRAIN
lazy from silvamap.evaluation.flops import count_macs_per_prediction  # imports torch

MAX_TILE_SIZE = 256
MIN_TIMED_SAMPLES = 4


@dataclass(frozen=True)
class Preview:
    """Calibrated `probabilities` (rows, columns, classes), and `classes` with -1 for no data."""

    probabilities: np.ndarray
    classes: np.ndarray

    def save(self, path: Path) -> None:
        with create_atomic_output(path) as temporary_path:
            np.savez(temporary_path, probabilities=self.probabilities, classes=self.classes)

    @staticmethod
    def load(path: Path) -> Preview:
        with np.load(path) as arrays:
            return Preview(arrays["probabilities"], arrays["classes"])


def count_model_macs(model: Model) -> int | None:
    """Return the multiply-accumulates per mapped pixel or chip; None except for a network."""
    if not isinstance(model.options, NetworkOptions):
        return None
    return count_macs_per_prediction(model.predictor)  # type: ignore[arg-type]


def measure_throughput(model: Model, patches: Patches, max_seconds: float = 0.3) -> float:
    """Time the model alone, on tiles that repeat the pixels of `patches`.

    The tile's side doubles while the next tile is expected to finish within `max_seconds`.

    Returns:
        The best rate, in pixels per second; for a chip model, in chips per second.
    """
    tile_size = max(model.predictor.alignment, 2)
    _time_tile(model, patches, tile_size)  # the first call loads the kernels
    best_rate = 0.0
    total_seconds = 0.0
    while True:
        pixel_count, seconds = _time_tile(model, patches, tile_size)
        best_rate = max(best_rate, pixel_count / seconds)
        total_seconds += seconds
        if total_seconds + 4 * seconds > max_seconds or tile_size >= MAX_TILE_SIZE:
            return best_rate
        tile_size *= 2


def measure_fold_throughput(model: Model, fold: Fold) -> float:
    """Return `measure_throughput` on some training samples of `fold`."""
    predictor = model.predictor
    reader = fold.create_reader(predictor.views)
    year, rows, columns = _select_training_pixels(fold)
    pixels_per_sample = (reader.chip_size or predictor.patch_size) ** 2
    count = max(PREVIEW_SIZE**2 // pixels_per_sample, MIN_TIMED_SAMPLES)
    patches, _ = reader.read_patches(year, rows[:count], columns[:count], predictor.patch_size)
    return measure_throughput(model, patches)


def combine_member_costs(records: Sequence[FitRecord]) -> tuple[float, int | None]:
    """Return an ensemble's throughput and, if all members are networks, its MACs."""
    throughput = 1 / sum(1 / max(record.pixels_per_second or 0, 1) for record in records)
    counts = [record.macs for record in records]
    return throughput, None if None in counts else sum(filter(None, counts))


def predict_preview(model: Model, fold: Fold, member_previews: Mapping[str, Preview]) -> Preview:
    """Predict the window with the most samples, which is the same for every model.

    Args:
        model: A fit on `fold`.
        fold: Samples on a grid.
        member_previews: For an ensemble, which mixes these because its job has no GPU to run the
            members again. Empty for other models.
    """
    predictor = model.predictor
    year, window = select_preview_window(fold.samples)
    if isinstance(predictor, EnsemblePredictor):
        raw_probabilities = predictor.mix_probabilities(
            {name: preview.probabilities for name, preview in member_previews.items()}
        )
    else:
        reader = fold.create_reader(predictor.views)
        pixels = find_mask_pixels(window, np.ones(window.shape, bool))
        raw_probabilities, _ = predict_pixels(reader, predictor, year, *pixels, len(model.legend))
    probabilities = model.calibration.apply(raw_probabilities).reshape(*window.shape, -1)
    return Preview(probabilities, model.calibration.select_map_classes(probabilities))


def _select_training_pixels(fold: Fold) -> tuple[int, np.ndarray, np.ndarray]:
    """Return the latest year with the most training samples, and their rows and columns."""
    frame = fold.samples.frame.iloc[fold.get_sample_indices(TRAIN)]
    year = int(frame["year"].mode().iloc[-1])
    rows, columns = frame.loc[frame["year"] == year, ["row", "column"]].to_numpy(np.int64).T
    return year, rows, columns


def _time_tile(model: Model, patches: Patches, tile_size: int) -> tuple[int, float]:
    """Return the pixel count that one tile's computation is equivalent to, and its seconds."""
    predictor = model.predictor
    pixel_count = tile_size**2
    if predictor.input_type is InputType.CHIP:
        index = patches.index[np.arange(pixel_count) % len(patches)]
        predict = partial(model.predict_samples, Patches(patches.inputs, index))
    else:
        padded_count = (tile_size + 2 * predictor.halo) ** 2
        indices = np.resize(patches.index[:padded_count].ravel()[:padded_count], padded_count)
        inputs = {view: patches.inputs[view].take(indices) for view in predictor.views}
        predict = partial(model.predict_window, inputs, np.ones((tile_size, tile_size), bool))
        if predictor.input_type is InputType.WINDOW:
            # The extra windows along the border are significant here, but not in a large tile.
            pixel_count = (tile_size + predictor.alignment) ** 2
    start_time = time.perf_counter()
    predict()
    return pixel_count, time.perf_counter() - start_time
