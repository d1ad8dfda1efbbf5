"""Temporally smoothed tiles, made from the raw tiles of all years in one pass."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import override

import numpy as np

from silvamap.core.grid import CHUNK_SIZE, Chunk, Window
from silvamap.core.progress import Progress
from silvamap.mapping.postprocessing import Postprocessor, select_probabilities
from silvamap.mapping.temporal_smoothing import (
    TemporalSmoother,
    YearlyPredictions,
    quantize_probabilities,
    restore_probabilities,
)
from silvamap.mapping.tile_store import TileStore, decode_raw_probabilities
from silvamap.models.calibration import Calibration

MAX_SAMPLED_CHUNKS = 16
_SAMPLED_ROW_STEP = 8  # in the chunks of a region that has more than one


class SmoothedTileStore(TileStore):
    """One year's smoothed predictions. Class indices are stored plus 1, so that 0 is no class."""

    @property
    @override
    def dtype(self) -> np.dtype:
        """`previous_class` is smoothed without the last year, and is not sieved."""
        return np.dtype(
            [
                ("levels", "u2", (self.class_count,)),
                ("single_year_confidence", "f4"),
                ("single_year_class", "u1"),
                ("previous_class", "u1"),
            ]
        )


@dataclass(frozen=True)
class RawSeries:
    """The raw predictions of all mapped years.

    Attributes:
        stores: By year, ascending.
        tiles: The tiles of each store that intersect the region.
        allow_incomplete: Whether pixels with the status INCOMPLETE are classified.
    """

    stores: Mapping[int, TileStore]
    tiles: Collection[Chunk]
    allow_incomplete: bool

    def sample_predictions(
        self, windows: Sequence[Window], calibration: Calibration
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return levels and dissimilarities for a systematic sample of the rows of `windows`.

        Both are as in `YearlyPredictions`, but a pixel without a class has a dissimilarity of NaN.
        """
        row_step = _SAMPLED_ROW_STEP if len(windows) > 1 else 1
        levels = []
        dissimilarities = []
        for store in self.stores.values():
            records = np.concatenate(
                [store.read_window(window, self.tiles)[::row_step].ravel() for window in windows]
            )
            raw_probabilities = decode_raw_probabilities(records)
            levels.append(quantize_probabilities(calibration.apply(raw_probabilities)))
            is_classified = ~np.isnan(raw_probabilities[:, 0])
            dissimilarities.append(np.where(is_classified, records["dissimilarity"], np.nan))
        return np.stack(levels), np.stack(dissimilarities, dtype=np.float32)


def select_sampled_chunks(chunks: Collection[Chunk]) -> list[Chunk]:
    """Return at most `MAX_SAMPLED_CHUNKS` of the region's `chunks`, evenly spread."""
    ordered = sorted(chunks)
    positions = np.linspace(0, len(ordered) - 1, min(len(ordered), MAX_SAMPLED_CHUNKS))
    return [ordered[round(position)] for position in positions]


def smooth_tiles(
    series: RawSeries,
    postprocessor: Postprocessor,
    smoother: TemporalSmoother,
    previous_smoother: TemporalSmoother,
    destinations: Sequence[SmoothedTileStore],
    chunks: Sequence[Chunk],
    thread_count: int,
) -> None:
    """Smooth `chunks` in all years. Memory follows the size of a chunk and the number of years.

    Args:
        series: The raw predictions.
        postprocessor: Its spatial smoothing and calibration precede the temporal smoothing.
        smoother: For all years.
        previous_smoother: For all years but the last, to show what adding that year revised.
        destinations: A store for each year, with tiles of `CHUNK_SIZE`.
        chunks: The tiles of `destinations` to write.
        thread_count: The number of chunks that are processed concurrently.
    """

    def smooth_chunk(chunk: Chunk) -> None:
        window = destinations[0].grid.get_tile_window(chunk, CHUNK_SIZE)
        records = np.zeros((len(destinations), window.height * window.width), destinations[0].dtype)
        predictions = _postprocess_years(series, postprocessor, window, records)
        is_predicted = records["single_year_class"] > 0
        previous_levels = previous_smoother.apply(predictions.drop_last_year())
        for index, levels in enumerate(previous_levels):
            classes = postprocessor.calibration.select_classes(levels)
            records["previous_class"][index] = (classes + 1) * is_predicted[index]
        del previous_levels
        records["levels"] = smoother.apply(predictions)
        for destination, year_records in zip(destinations, records, strict=True):
            destination.save_tile(chunk, year_records.reshape(window.shape))

    progress = Progress("Smoothing over the years, tiles", len(chunks))
    with ThreadPoolExecutor(thread_count) as executor:
        for _ in executor.map(smooth_chunk, chunks, buffersize=thread_count):
            progress.advance()


def decode_smoothed_probabilities(records: np.ndarray) -> np.ndarray:
    """Return the probabilities (..., classes) of `SmoothedTileStore` records, NaN for no class."""
    return restore_probabilities(records["levels"], records["single_year_class"] > 0)


def _postprocess_years(
    series: RawSeries, postprocessor: Postprocessor, window: Window, records: np.ndarray
) -> YearlyPredictions:
    """Return the single-year predictions of `window`, and fill those fields of `records`."""
    predictions = YearlyPredictions(
        np.empty(records["levels"].shape, np.uint16),
        np.empty(records.shape, np.uint8),
        np.empty(records.shape, np.uint16),
        np.empty(records.shape, np.float32),
    )
    padded = window.pad(postprocessor.halo)
    core = window.get_relative_slices(padded)
    for index, store in enumerate(series.stores.values()):
        pixels = store.read_window(padded, series.tiles)
        raw_probabilities = decode_raw_probabilities(pixels, series.allow_incomplete)
        classes, probabilities = (array[core] for array in postprocessor.apply(raw_probabilities))
        records["single_year_class"][index] = classes.ravel() + 1
        confidence = select_probabilities(probabilities, classes)
        records["single_year_confidence"][index] = confidence.ravel()
        predictions.levels[index] = quantize_probabilities(probabilities).reshape(classes.size, -1)
        predictions.statuses[index] = pixels["status"][core].ravel()
        predictions.observation_counts[index] = pixels["observations"][core].ravel()
        predictions.dissimilarities[index] = pixels["dissimilarity"][core].ravel()
    return predictions
