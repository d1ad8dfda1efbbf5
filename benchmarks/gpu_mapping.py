"""The predict job's tile loop with GDS-Mamba on a GPU, from a simulated cube to stored tiles."""

import tempfile
from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from affine import Affine

from benchmarks import gds_mamba
from benchmarks.harness import BenchmarkRow, time_call
from silvamap.core.grid import CHUNK_SIZE, Grid
from silvamap.core.legend import Legend
from silvamap.core.observations import SourceInfo
from silvamap.core.season import Season
from silvamap.features.observation_readers import CubeObservationReader
from silvamap.features.pipeline_spec import FeaturePipelineSpec
from silvamap.features.reader import InputReader
from silvamap.io.cube import Cube, CubeChunk
from silvamap.io.region import Region
from silvamap.mapping import tile_store
from silvamap.models.applicability import Applicability, flatten_features
from silvamap.models.calibration import Calibration
from silvamap.models.manifest import ModelMetadata, PostprocessingParameters
from silvamap.models.model import Model

YEAR = 2021


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    if not torch.cuda.is_available():
        return
    for tile_count in (2,) if quick else (2, 20):
        with tempfile.TemporaryDirectory() as directory:
            yield measure_tiles(Path(directory), 4, tile_count, "cuda")


def measure_tiles(directory: Path, row_count: int, column_count: int, device: str) -> BenchmarkRow:
    size = gds_mamba.TILE_SIZE
    grid = Grid("", Affine.identity(), row_count * size, column_count * size)
    reader = _create_reader(directory / "cube", grid)
    model = _create_model(reader, device)
    tiles = grid.window.list_tile_indices(size)

    def predict_tiles(store: tile_store.TileStore) -> None:
        tile_store.predict_tiles(
            model, reader, Region(grid), lambda window: np.ones(window.shape, bool), YEAR, store,
            tiles, 1, gds_mamba.THREAD_COUNT,
        )  # fmt: skip

    stores = [
        tile_store.TileStore(directory / name, grid, size, gds_mamba.CLASS_COUNT)
        for name in ("device", "host")
    ]
    with patch.object(tile_store, "select_preprocessing_device", return_value=device):
        seconds = time_call(partial(predict_tiles, stores[0]), repeats=3)
    with patch.object(tile_store, "select_preprocessing_device", return_value=None):
        baseline_seconds = time_call(partial(predict_tiles, stores[1]), repeats=1)
    actual, expected = (store.require_tile(tiles[-1]) for store in stores)
    for field in ("probabilities", "observations", "status"):
        np.testing.assert_array_equal(actual[field], expected[field])
    np.testing.assert_allclose(actual["dissimilarity"], expected["dissimilarity"], atol=0.01)
    megapixels = grid.height * grid.width / 1e6
    return BenchmarkRow(
        f"Cube to tiles with GDS-Mamba, {megapixels:.1f} M pixels, {device}",
        seconds,
        baseline_seconds,
        "preprocessing on the CPU",
        note=f"{megapixels / seconds:.2f} M pixels a second, {gds_mamba.THREAD_COUNT} threads",
    )


def _create_reader(directory: Path, grid: Grid) -> InputReader:
    values = gds_mamba.create_stored_values(CHUNK_SIZE)
    bands = tuple(f"band{band}" for band in range(values.shape[1]))
    dates = tuple(date(YEAR, 1, 1) + timedelta(16 * step) for step in range(len(values)))
    data = CubeChunk(values, dates, bands, (1e-4,) * len(bands), (0.0,) * len(bands), nodata=0)
    cube = Cube(directory, grid)
    chunks = grid.window.list_tile_indices()
    cube.write_chunk(chunks[0], data)
    for chunk in chunks[1:]:
        cube.get_chunk_path(chunk).parent.mkdir(exist_ok=True)
        cube.get_chunk_path(chunk).symlink_to(cube.get_chunk_path(chunks[0]))
    sources = {"s": SourceInfo(bands, "optical")}
    cubes = CubeObservationReader(sources, grid, Season(), lambda *_: cube, lambda *_: chunks)
    return InputReader(cubes, FeaturePipelineSpec(sources), [gds_mamba.VIEW], grid)


def _create_model(reader: InputReader, device: str) -> Model:
    indices = np.arange(5000)
    pixels = reader.read_pixels(YEAR, *np.divmod(indices, CHUNK_SIZE)).inputs[gds_mamba.VIEW]
    predictor = gds_mamba.create_predictor(pixels, device)
    class_count = gds_mamba.CLASS_COUNT
    applicability = Applicability.fit(
        flatten_features(pixels), indices % class_count, indices % 7, 0, pixels.values.shape[1:]
    )
    return Model(
        predictor,
        "gds-mamba",
        predictor.options,
        Legend.from_names([f"class{index}" for index in range(class_count)], {}),
        {},
        PostprocessingParameters.from_calibration(Calibration.create_identity(class_count)),
        ModelMetadata(gap_costs={"s": np.zeros((2, 23, 23)).tolist()}),
        applicability.to_arrays(),
    )
