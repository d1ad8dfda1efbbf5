"""The storage format of imagery: one Zarr store per source, season and chunk.

A store holds `values` (date, band, y, x) in the product's dtype, with one scale and offset per
band, and optionally `lag` (date, y, x). Masked observations are stored as nodata.
"""

import os
import shutil
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import zarr
lazy from zarr.codecs import BloscCodec, Crc32cCodec

from silvamap.core.grid import Chunk, Grid, Window, divide_rounding_up
from silvamap.core.observations import PixelTimeSeries
from silvamap.core.storage import check_format_version, create_atomic_output

FORMAT_VERSION = 1


class StoreLayout(NamedTuple):
    chunk_size: int  # pixels per side of a Zarr chunk, which is decompressed as a whole
    compressor: Literal["lz4", "zstd"]
    level: int
    is_sharded: bool  # whether all Zarr chunks of an array are in one file


# A halo decompresses only part of a neighbouring store.
_CUBE_LAYOUT = StoreLayout(chunk_size=128, compressor="lz4", level=5, is_sharded=False)


@dataclass(frozen=True)
class CubeChunk:
    """The observations of one source over one chunk and season.

    Attributes:
        values: Stored values (dates, bands, rows, columns); there may be no dates. The physical
            value is `stored * scale + offset`.
        dates: Distinct and ascending. Empty for a static layer, whose date axis has length 1.
        bands: The band names.
        scale: One factor per band.
        offset: One offset per band.
        nodata: The stored value of a missing observation; None for floats, which use NaN.
        lag: uint8 (dates, rows, columns): days from a composite's date to the observation.
        scenes: The ids of the scenes that contributed.
        exponent: Of companded values: the magnitude of `stored * scale` is raised to it.
    """

    values: np.ndarray
    dates: tuple[date, ...]
    bands: tuple[str, ...]
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    nodata: int | None
    lag: np.ndarray | None = None
    scenes: tuple[str, ...] = ()
    exponent: int = 1


class CorruptChunkError(OSError):
    """A stored chunk could not be read. It has been deleted, so that a rerun ingests it again."""


@dataclass(frozen=True)
class Cube:
    """The stored chunks of one source in one season."""

    directory: Path
    grid: Grid

    def get_chunk_path(self, chunk: Chunk) -> Path:
        return self.directory / str(chunk[0]) / f"{chunk[1]}.zarr"

    def has_chunk(self, chunk: Chunk) -> bool:
        return self.get_chunk_path(chunk).exists()

    def write_chunk(self, chunk: Chunk, data: CubeChunk) -> None:
        """Store `data` atomically, unless `chunk` is stored already."""
        grid = self.grid.crop(self.grid.get_tile_window(chunk))
        attributes = {"format_version": FORMAT_VERSION, "grid": grid.to_json()}
        write_store(self.get_chunk_path(chunk), data, attributes, _CUBE_LAYOUT)

    def link_chunk(self, chunk: Chunk, other: Cube) -> None:
        """Store the `chunk` of `other` atomically, as hard links where they are supported."""
        with create_atomic_output(self.get_chunk_path(chunk), replace=False) as temporary_path:
            shutil.copytree(other.get_chunk_path(chunk), temporary_path, copy_function=_link_file)

    def read_chunk(self, chunk: Chunk, window: Window | None = None) -> CubeChunk:
        """Read stored values.

        Args:
            chunk: The chunk's row and column index.
            window: The pixels to read, in grid coordinates. By default the whole chunk.

        Raises:
            CorruptChunkError: If the chunk is missing or corrupt.
            UserError: If the chunk has another format version.
        """
        path = self.get_chunk_path(chunk)
        chunk_window = self.grid.get_tile_window(chunk)
        selection = (..., *(window or chunk_window).get_relative_slices(chunk_window))
        return read_store(path, selection, FORMAT_VERSION)


def write_store(
    path: Path, data: CubeChunk, extra_attributes: dict[str, Any], layout: StoreLayout
) -> None:
    """Write a Zarr store atomically, unless it exists."""
    attributes = {
        "dates": [day.isoformat() for day in data.dates],
        "bands": list(data.bands),
        "scale": list(data.scale),
        "offset": list(data.offset),
        "nodata": data.nodata,
        "exponent": data.exponent,
        "has_lag": data.lag is not None,
        "scenes": list(data.scenes),
        **extra_attributes,
    }
    with create_atomic_output(path, replace=False) as temporary_path:
        group = zarr.create_group(temporary_path)
        _write_array(group, "values", data.values, ("date", "band", "y", "x"), attributes, layout)
        if data.lag is not None:
            _write_array(group, "lag", data.lag, ("date", "y", "x"), {}, layout)


def read_store(path: Path, selection: tuple, format_version: int) -> CubeChunk:
    """Read `selection` of a Zarr store, or delete the store and raise CorruptChunkError."""
    try:
        array = zarr.open_array(path / "values", mode="r")
        attributes: dict[str, Any] = dict(array.attrs)
        check_format_version("imagery", path, attributes["format_version"], format_version)
        lag = None
        if attributes["has_lag"]:
            lag = _read_array(zarr.open_array(path / "lag", mode="r"), selection)
        values = _read_array(array, selection)
    except (FileNotFoundError, ValueError, RuntimeError) as error:
        shutil.rmtree(path, ignore_errors=True)
        raise CorruptChunkError(f"{path} is damaged or missing ({error})") from error
    return CubeChunk(
        values,
        tuple(map(date.fromisoformat, attributes["dates"])),
        tuple(attributes["bands"]),
        tuple(attributes["scale"]),
        tuple(attributes["offset"]),
        nodata=attributes["nodata"],
        lag=lag,
        scenes=tuple(attributes["scenes"]),
        exponent=attributes.get("exponent", 1),
    )


def decode_chunk(
    data: CubeChunk, first_day: date, pixels: np.ndarray | slice = slice(None)
) -> PixelTimeSeries:
    """Convert stored values to physical units.

    Args:
        data: The stored values.
        first_day: The date that is day 0 of the result.
        pixels: Row-major flat indices of the pixels to decode. By default all.

    Returns:
        float32 values (dates, bands, pixels), with NaN for nodata, and their days.
    """
    stored = select_stored_values(data, pixels)
    scale, offset = np.array([data.scale, data.offset], np.float32)[:, :, None]
    values = np.multiply(stored, scale, dtype=np.float32, order="C")
    if any(data.offset):
        values += offset
    if data.exponent != 1:
        values = apply_exponent(values, data.exponent)
    if data.nodata is not None:
        np.putmask(values, stored == data.nodata, np.nan)
    return PixelTimeSeries(values, decode_days(data, first_day, pixels))


def select_stored_values(data: CubeChunk, pixels: np.ndarray | slice) -> np.ndarray:
    """Return the undecoded values of `pixels`, as (dates, bands, pixels)."""
    date_count, band_count, height, width = data.values.shape
    return data.values.reshape(date_count, band_count, height * width)[:, :, pixels]


def decode_days(data: CubeChunk, first_day: date, pixels: np.ndarray | slice) -> np.ndarray:
    """Return `PixelTimeSeries.days` for the arguments of `decode_chunk`."""
    date_count, _, height, width = data.values.shape
    days = np.zeros((date_count, 1), np.float32)
    days[: len(data.dates), 0] = [(day - first_day).days for day in data.dates]
    if data.lag is not None:
        days = days + data.lag.reshape(date_count, height * width)[:, pixels]
    return days


def apply_exponent(values: np.ndarray, exponent: float) -> np.ndarray:
    """Raise the magnitude of float `values` to `exponent`, and keep their sign."""
    return np.copysign(np.abs(values) ** exponent, values)


def _link_file(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _write_array(
    group: Any,
    name: str,
    values: np.ndarray,
    dimension_names: tuple[str, ...],
    attributes: dict[str, Any],
    layout: StoreLayout,
) -> None:
    leading_shape = tuple(max(length, 1) for length in values.shape[:-2])
    spatial_shape = tuple(min(length, layout.chunk_size) for length in values.shape[-2:])
    chunk_counts = divide_rounding_up(np.array(values.shape[-2:]), spatial_shape)
    shard_shape = leading_shape + tuple((chunk_counts * spatial_shape).tolist())
    compressor = BloscCodec(cname=layout.compressor, clevel=layout.level, shuffle="shuffle")
    array = group.create_array(
        name,
        shape=values.shape,
        dtype=values.dtype,
        chunks=leading_shape + spatial_shape,
        shards=shard_shape if layout.is_sharded else None,
        compressors=[compressor, Crc32cCodec()],
        dimension_names=dimension_names,
        attributes=attributes,
        chunk_key_encoding={"name": "default", "separator": "."},
        config={"write_empty_chunks": True},
    )
    array[...] = values


def _read_array(array: Any, selection: tuple) -> np.ndarray:
    # Zarr reads a missing chunk file as the fill value, which is indistinguishable from data.
    file_count = sum(file.name != "zarr.json" for file in Path(array.store.root).iterdir())
    expected_count = min(array.size, 1) if array.shards else array.nchunks
    if file_count != expected_count:
        raise ValueError(f"it has {file_count} of {expected_count} chunk files")
    return np.asarray(array[selection])
