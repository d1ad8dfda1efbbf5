"""Readers of observations, from a study's cubes or from a sample table."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Protocol

import numpy as np

from silvamap.core.errors import CorruptIntermediateError
from silvamap.core.grid import (
    CHUNK_SIZE,
    Chunk,
    Grid,
    Window,
    compute_bounding_window,
    group_pixels_by_tile,
)
from silvamap.core.observations import Observations, PixelTimeSeries, SourceInfo
from silvamap.core.season import Season
from silvamap.core.storage import load_arrays, save_arrays
from silvamap.features import terrain
from silvamap.io.cube import CorruptChunkError, Cube, CubeChunk, decode_chunk

_TABLE_FORMAT_VERSION = 1
_MAX_BATCH_VALUES = 2_000_000  # decoded at once: 8 MB, which the allocator reuses


class ObservationReader(Protocol):
    @property
    def sources(self) -> dict[str, SourceInfo]: ...

    def read_observations(
        self, year: int, rows: np.ndarray, columns: np.ndarray, source_names: Sequence[str]
    ) -> Iterator[tuple[np.ndarray, Observations]]:
        """Yield batches of (indices into `rows` and `columns`, observations of those pixels)."""


@dataclass(frozen=True)
class TableObservationReader:
    """Reads observations that are held in memory. A pixel's row is its index in the table."""

    sources: dict[str, SourceInfo]
    observations: Observations

    def save(self, path: Path) -> None:
        arrays = {}
        for name, series in self.observations.items():
            arrays[f"{name}/values"] = series.values
            arrays[f"{name}/days"] = series.days
        save_arrays(path, _TABLE_FORMAT_VERSION, {}, arrays)

    @staticmethod
    def load(path: Path, sources: dict[str, SourceInfo]) -> TableObservationReader:
        _, arrays = load_arrays(path, "a sample table", _TABLE_FORMAT_VERSION)
        observations = {
            name: PixelTimeSeries(arrays[f"{name}/values"], arrays[f"{name}/days"])
            for name in sources
        }
        return TableObservationReader(sources, observations)

    def read_observations(
        self, year: int, rows: np.ndarray, columns: np.ndarray, source_names: Sequence[str]
    ) -> Iterator[tuple[np.ndarray, Observations]]:
        observations = {name: self.observations[name].take(rows) for name in source_names}
        yield np.arange(len(rows)), observations


@dataclass(frozen=True)
class CubeObservationReader:
    """Reads observations from stored cubes. An elevation source gains the `terrain.BANDS`.

    Attributes:
        open_cube: Returns the cube of a source name and year.
        list_chunks: Returns the chunks to read for a source name and year. Any other chunk counts
            as missing even if it is stored, so that results never depend on the cache.
        decode_chunk: Converts a batch of stored pixels to physical units.
    """

    sources: dict[str, SourceInfo]
    grid: Grid
    season: Season
    open_cube: Callable[[str, int], Cube]
    list_chunks: Callable[[str, int], Collection[Chunk]]
    decode_chunk: Callable[[CubeChunk, date, np.ndarray | slice], PixelTimeSeries] = decode_chunk

    def read_observations(
        self, year: int, rows: np.ndarray, columns: np.ndarray, source_names: Sequence[str]
    ) -> Iterator[tuple[np.ndarray, Observations]]:
        """Yield batches of (indices into `rows` and `columns`, observations of those pixels).

        Raises:
            CorruptIntermediateError: If a listed chunk is missing or corrupt. The chunk is deleted,
                so that the source's ingest job writes it again.
        """
        for chunk, indices in group_pixels_by_tile(rows, columns, CHUNK_SIZE):
            batches = self._iter_batches(year, chunk, rows[indices], columns[indices], source_names)
            for batch_slice, observations in batches:
                yield indices[batch_slice], observations

    def _iter_batches(
        self,
        year: int,
        chunk: Chunk,
        rows: np.ndarray,
        columns: np.ndarray,
        source_names: Sequence[str],
    ) -> Iterator[tuple[slice, Observations]]:
        """Yield slices of the pixels of one chunk, with their decoded observations."""
        first_day = self.season.get_first_day(year)
        window = compute_bounding_window(rows, columns)
        flat_indices = (rows - window.row) * window.width + columns - window.column
        is_full_window = np.array_equal(flat_indices, np.arange(window.height * window.width))
        cube_chunks = {name: self._read_chunk(name, year, chunk, window) for name in source_names}
        terrain_layers = {
            name: self._compute_terrain(name, year, window)
            for name in source_names
            if has_terrain(self.sources[name])
        }
        batch_size = compute_batch_size(cube_chunks.values())
        for start in range(0, len(rows), batch_size):
            batch_slice = slice(start, start + batch_size)
            selection = batch_slice if is_full_window else flat_indices[batch_slice]
            batch = {
                name: self.decode_chunk(data, first_day, selection)
                for name, data in cube_chunks.items()
            }
            for name, layers in terrain_layers.items():
                values = np.concatenate([batch[name].values, layers[None, :, selection]], 1)
                batch[name] = PixelTimeSeries(values, batch[name].days)
            yield batch_slice, batch

    def _read_chunk(self, source_name: str, year: int, chunk: Chunk, window: Window) -> CubeChunk:
        info = self.sources[source_name]
        if chunk not in self.list_chunks(source_name, year):
            band_count = len(info.bands)
            values = np.full((int(info.static), band_count, *window.shape), np.nan, np.float32)
            return CubeChunk(values, (), info.bands, (1.0,) * band_count, (0.0,) * band_count, None)
        try:
            return self.open_cube(source_name, year).read_chunk(chunk, window)
        except CorruptChunkError as error:  # `Cube.read_chunk` has deleted the chunk
            raise CorruptIntermediateError(str(error), f"ingest/{source_name}") from error

    def _compute_terrain(self, source_name: str, year: int, window: Window) -> np.ndarray:
        """Return the `terrain.BANDS` of `window`, as (bands, pixels)."""
        info = self.sources[source_name]
        band_index = info.bands.index(info.roles["elevation"])
        first_day = self.season.get_first_day(year)
        padded_window = window.pad(1)
        elevation = np.full(padded_window.shape, np.nan, np.float32)
        for chunk in padded_window.intersect(self.grid.window).list_tile_indices():
            overlap = self.grid.get_tile_window(chunk).intersect(padded_window)
            layer = decode_chunk(self._read_chunk(source_name, year, chunk, overlap), first_day)
            slices = overlap.get_relative_slices(padded_window)
            elevation[slices] = layer.values[0, band_index].reshape(overlap.shape)
        pixel_size = self.grid.compute_pixel_size(window.row + np.arange(window.height)[:, None])
        layers = terrain.compute_slope_and_aspect(elevation, *pixel_size)
        return layers.reshape(len(terrain.BANDS), -1)


def has_terrain(info: SourceInfo) -> bool:
    """Return whether the observations of a source include the `terrain.BANDS`."""
    return info.static and "elevation" in info.roles


def compute_batch_size(stored_sources: Iterable[CubeChunk]) -> int:
    """Return how many pixels of `stored_sources` are decoded at once."""
    values_per_pixel = sum(len(data.values) * len(data.bands) for data in stored_sources)
    return max(_MAX_BATCH_VALUES // max(values_per_pixel, 1), 1)
