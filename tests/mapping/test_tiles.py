import tracemalloc
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import torch
from support.cubes import YEAR, create_grid, create_optical_info, write_cubes

from silvamap.config.mapping import MapSettings
from silvamap.core.errors import UserError
from silvamap.core.legend import Legend
from silvamap.core.model_inputs import View
from silvamap.core.status import PixelStatus
from silvamap.evaluation.held_out import predict_held_out
from silvamap.features.pipeline_spec import FeaturePipelineSpec
from silvamap.features.reader import InputReader
from silvamap.io.region import Region
from silvamap.mapping import tile_store
from silvamap.mapping.inference import dilate_mask
from silvamap.mapping.mosaic import TaxonAggregator, write_mosaic
from silvamap.mapping.postprocessing import Postprocessor
from silvamap.mapping.tile_store import PROBABILITY_SCALE, TileStore, predict_tiles
from silvamap.mapping.validation import (
    PredictionStatistics,
    compute_prediction_statistics,
    validate_prediction_statistics,
)
from silvamap.models.applicability import Applicability
from silvamap.models.calibration import Calibration
from silvamap.models.manifest import ModelMetadata, PostprocessingParameters
from silvamap.models.model import Model
from silvamap.models.predictor import Predictor
from silvamap.models.registry import ARCHITECTURES
from silvamap.ops import time_series

VIEW = View("composite", ("s",))
LEGEND = Legend.from_names(["dark", "bright"], {"bright": 7})
CLASS_VALUES = np.array([1, 7])
CALIBRATION = Calibration.create_identity(2)
NO_POSTPROCESSING = Postprocessor(CALIBRATION)


class PatchMeanPredictor(Predictor):
    """Predicts the patch's mean value as the probability of `bright`."""

    views = (VIEW,)

    def __init__(self, halo):
        self.halo = halo
        self.patch_size = 2 * halo + 1
        self.predicted_pixel_count = 0

    def predict_samples(self, patches):
        raise NotImplementedError

    def predict_window(self, inputs, prediction_mask):
        self.predicted_pixel_count += prediction_mask.sum()
        image = inputs[VIEW].values.reshape(np.add(prediction_mask.shape, 2 * self.halo))
        means = compute_patch_means(image, self.patch_size)[prediction_mask]
        return np.stack([1 - means, means], 1)


def compute_patch_means(image, size):
    return np.lib.stride_tricks.sliding_window_view(np.nan_to_num(image), (size, size)).mean((2, 3))


def create_reader(directory, image):
    grid = create_grid(*image.shape, left=1000.25)
    layers = {"s": (create_optical_info("red"), image[None, None])}
    cubes = write_cubes(directory / "cubes", grid, layers)
    return InputReader(cubes, FeaturePipelineSpec(cubes.sources), [VIEW], grid)


def create_model(predictor):
    features = np.float32([[0], [0.5], [1], [0.7]])
    return Model(
        predictor,
        "random-forest",
        ARCHITECTURES["random-forest"].options_class(),
        LEGEND,
        {},
        PostprocessingParameters.from_calibration(CALIBRATION),
        ModelMetadata(gap_costs={"s": np.zeros((2, 23, 23)).tolist()}),
        Applicability.fit(features, np.arange(4) % 2, np.arange(4), 0).to_arrays(),
    )


def predict_region(directory, reader, predictor, tile_size, outline=None, forest_mask=None):
    """Predict every tile of the region, and return the store and the tile indices."""
    grid = reader.grid
    if forest_mask is None:
        forest_mask = np.ones(grid.window.shape, bool)
    region = Region(grid, outline)
    store = TileStore(directory / f"tiles-{tile_size}", grid, tile_size, len(LEGEND))
    tiles = region.list_tile_indices(tile_size)

    def read_mask(window):
        return forest_mask[window.get_relative_slices(grid.window)]

    predict_tiles(create_model(predictor), reader, region, read_mask, YEAR, store, tiles, 1, 1)
    return store, tiles


def compute_map(
    directory, reader, predictor, tile_size, postprocessor=NO_POSTPROCESSING, **options
):
    """Predict and mosaic the region, and return each layer's array by name."""
    store, tiles = predict_region(directory, reader, predictor, tile_size, **options)
    write_mosaic(store, set(tiles), postprocessor, LEGEND, None, directory / "map", {}, 1)
    layers = {}
    for path in (directory / "map").glob("*.tif"):
        with rasterio.open(path) as raster:
            assert raster.transform == reader.grid.transform
            layers[path.stem] = raster.read()
    return layers


@pytest.mark.parametrize("shape", [(70, 45), (24, 4), (3, 530)])
@pytest.mark.parametrize("halo", [0, 4])
def test_tiled_map_equals_untiled_prediction(tmp_path, shape, halo):
    image = np.random.default_rng(0).random(shape, np.float32)
    layers = compute_map(tmp_path, create_reader(tmp_path, image), PatchMeanPredictor(halo), 32)
    probabilities = layers["probabilities"]
    expected = compute_patch_means(np.pad(image, halo, mode="reflect"), 2 * halo + 1)
    np.testing.assert_allclose(probabilities[1], expected, atol=4e-4)
    np.testing.assert_array_equal(layers["species"][0], CLASS_VALUES[probabilities.argmax(0)])
    np.testing.assert_array_equal(layers["confidence"][0], probabilities.max(0))


@pytest.mark.parametrize("error", [None, torch.OutOfMemoryError])
def test_preprocessing_in_pytorch_gives_the_same_tiles(error, tmp_path, monkeypatch):
    reader = create_reader(tmp_path, np.random.default_rng(0).random((20, 270), np.float32))
    expected, tiles = predict_region(tmp_path / "numba", reader, PatchMeanPredictor(2), 200)
    compute_medians = Mock(wraps=time_series.compute_binned_medians, side_effect=error)
    monkeypatch.setattr(time_series, "compute_binned_medians", compute_medians)
    monkeypatch.setattr(tile_store, "select_preprocessing_device", lambda predictor: "cpu")
    actual, _ = predict_region(tmp_path / "torch", reader, PatchMeanPredictor(2), 200)
    assert compute_medians.called
    for tile in tiles:
        for field in actual.dtype.names:
            values = (store.load_tile(tile)[field].astype(float) for store in (actual, expected))
            np.testing.assert_allclose(*values, rtol=1e-3 if field == "dissimilarity" else 0)


@pytest.mark.parametrize(
    ("device", "variable", "expected"),
    [("cpu", "1", None), ("cuda", "", None), ("cuda:1", "1", "cuda:1")],
)
def test_preprocessing_on_a_gpu_is_opt_in(device, variable, expected, monkeypatch):
    monkeypatch.setenv("SILVAMAP_EXPERIMENTAL_GPU", variable)
    assert tile_store.select_preprocessing_device(Mock(device=device)) == expected


@pytest.mark.parametrize("tile_size", [8, 32])
def test_predict_tiles_raises_the_error_of_a_failed_write(tile_size, tmp_path, monkeypatch):
    reader = create_reader(tmp_path, np.zeros((20, 20), np.float32))
    monkeypatch.setattr(TileStore, "save_tile", Mock(side_effect=OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        predict_region(tmp_path, reader, PatchMeanPredictor(0), tile_size)


def test_postprocessing_is_seamless_and_matches_held_out_predictions(tmp_path):
    image = np.random.default_rng(1).random((40, 540), np.float32)
    reader = create_reader(tmp_path, image)
    predictor = PatchMeanPredictor(0)
    postprocessor = Postprocessor(CALIBRATION, "medium", 3)
    tiled = compute_map(tmp_path, reader, predictor, 24, postprocessor)
    untiled = compute_map(tmp_path, reader, predictor, 1024, postprocessor)
    stored = np.rint(np.stack([1 - image, image], -1) * PROBABILITY_SCALE)
    expected_classes, _ = postprocessor.apply(stored * np.float32(1 / PROBABILITY_SCALE))
    np.testing.assert_array_equal(tiled["species"], untiled["species"])
    np.testing.assert_array_equal(tiled["species"][0], CLASS_VALUES[expected_classes])

    rows, columns = [0, 20, 39, 21], [0, 255, 539, 256]
    samples = pd.DataFrame({"year": YEAR, "row": rows, "column": columns})
    held_out = predict_held_out(reader, predictor, samples, np.arange(4), np.arange(0), 2)
    classes, probabilities = held_out.apply_postprocessing(postprocessor)
    assert classes.tolist() == expected_classes[rows, columns].tolist()
    np.testing.assert_allclose(probabilities.T, tiled["probabilities"][:, rows, columns], atol=5e-4)


def test_predict_held_out_excludes_training_pixels_from_smoothing(tmp_path):
    samples = pd.DataFrame({"year": [YEAR, YEAR - 1], "row": [5, 5], "column": [5, 6]})
    reader = create_reader(tmp_path, np.ones((11, 11), np.float32))
    predictor = PatchMeanPredictor(0)
    held_out = predict_held_out(reader, predictor, samples, np.array([0]), np.array([1]), 2)
    assert len(held_out.pixel_keys) == 9 * 9 - 1


def test_predict_tiles_skips_unobserved_masked_and_outside_pixels(tmp_path):
    image = np.zeros((16, 32), np.float32)
    image[0, 1] = np.nan
    forest_mask = np.ones((16, 32), bool)
    forest_mask[8:, :8] = False
    reader = create_reader(tmp_path, image)
    predictor = PatchMeanPredictor(1)
    left, bottom, _, top = reader.grid.bounds
    outline = shapely.box(left, bottom, left + 120, top)
    layers = compute_map(tmp_path, reader, predictor, 8, outline=outline, forest_mask=forest_mask)
    indices = (0, [0, 0, 9, 0], [0, 1, 0, 20])
    assert layers["status"][indices].tolist() == [
        PixelStatus.MAPPED,
        PixelStatus.UNOBSERVED,
        PixelStatus.MASKED,
        PixelStatus.OUTSIDE,
    ]
    assert layers["species"][indices].tolist() == [1, 0, 0, 0]
    assert np.isnan(layers["probabilities"][indices]).tolist() == [False, True, True, True]
    assert layers["observations"][indices].tolist() == [1, 0, 65535, 65535]
    assert predictor.predicted_pixel_count == 16 * 12 - 64 - 1


def test_predict_tiles_memory_is_independent_of_region_size(tmp_path):
    peak_bytes = {}
    for name, size in (("warm-up", 256), ("small", 512), ("large", 2048)):
        reader = create_reader(tmp_path / name, np.zeros((size, size), np.float32))
        forest_mask = np.ones((size, size), bool)
        tracemalloc.start()
        predict_region(tmp_path / name, reader, PatchMeanPredictor(0), 256, forest_mask=forest_mask)
        _, peak_bytes[name] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes["large"] < 1.5 * peak_bytes["small"]


def test_taxon_aggregator_replaces_uncertain_species_with_confident_group():
    species = Legend.from_names(["spruce", "fir", "beech"])
    aggregator = TaxonAggregator.from_groups(species, {"spruce": "conifer", "fir": "conifer"}, 0.7)
    probabilities = np.float32([[0.8, 0.1, 0.1], [0.5, 0.4, 0.1], [0.4, 0.2, 0.4], [0.2, 0.2, 0.6]])
    taxa = aggregator.apply(probabilities.argmax(1), probabilities, probabilities.max(1))
    names = [aggregator.legend.names[index] for index in taxa]
    assert names == ["spruce", "conifer (group)", "spruce", "beech"]


@pytest.mark.parametrize("radius", [0, 1, 3])
def test_dilate_mask_pads_and_fills_squares(radius):
    mask = np.random.default_rng(0).random((6, 9)) < 0.1
    expected = np.zeros((6 + 2 * radius, 9 + 2 * radius), bool)
    for row, column in np.argwhere(mask):
        expected[row : row + 2 * radius + 1, column : column + 2 * radius + 1] = True
    np.testing.assert_array_equal(dilate_mask(mask, radius), expected, strict=True)


def test_compute_prediction_statistics_counts_only_observed_pixels(tmp_path):
    store = TileStore(tmp_path, create_grid(7, 7), 7, 2)
    pixels = np.zeros((7, 7), store.dtype)
    pixels["status"][:3] = PixelStatus.MAPPED
    pixels["status"][3] = PixelStatus.INCOMPLETE
    pixels["dissimilarity"] = np.array([0.5, 1, 2, 30, 30, 30, 30])[:, None]
    store.save_tile((0, 0), pixels)
    statistics = compute_prediction_statistics(store, [(0, 0)])
    assert statistics == PredictionStatistics(0.75, 0.5, 0.25, 0)


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        (PredictionStatistics(1, 1, 0.95, 0), "on another scale"),
        (PredictionStatistics(1, 0, 0, 0.99), "on another scale"),
        (PredictionStatistics(0.01, 0, 0, 0), "only 1% of the observed pixels"),
    ],
)
def test_validate_prediction_statistics_rejects_implausible_map(statistics, message):
    with pytest.raises(UserError, match=message):
        validate_prediction_statistics(statistics, YEAR, MapSettings(), is_trained_on_table=False)
