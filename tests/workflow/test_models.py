"""Each input type, and each way of comparing models, through the workflow.

`tests/models/test_learning.py` trains, stores and applies the other architectures.
"""

import json

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import yaml
from support.cubes import create_grid
from support.networks import SMALL_OPTIONS
from support.studies import plan_run, read_map, run_in_process, write_test_study

from silvamap.config.region import RegionSettings
from silvamap.config.sources import SourceSettings
from silvamap.core.errors import UserError
from silvamap.core.season import Season
from silvamap.core.status import PixelStatus
from silvamap.io.cube import Cube, decode_chunk
from silvamap.io.paths import get_bundled_directory
from silvamap.io.region import build_region
from silvamap.sources import open_source
from silvamap.sources.ingest import ingest_chunks
from silvamap.sources.simulated import Landscape
from silvamap.sources.simulated.inventory import write_stands

pytestmark = pytest.mark.integration

TWO_CLASSES = {
    **dict.fromkeys(("spruce", "fir", "pine"), "evergreen"),
    **dict.fromkeys(("larch", "beech", "oak", "birch", "non-forest"), "other"),
}
LABELS = {"path": "stands.gpkg", "class_field": "species", "year": 2022, "max_scored": 150}
CUSTOM_NETWORK_SOURCE = """
from torch import nn

class Linear(nn.Sequential):
    def __init__(self, channels, dates, classes):
        super().__init__(nn.Flatten(), nn.Linear(channels * dates, classes))
"""


def get_small_options(architecture, **changes):
    """Return `SMALL_OPTIONS` as settings, which have lists in place of tuples."""
    return json.loads(json.dumps({**SMALL_OPTIONS.get(architecture, {}), **changes}))


def write_series_table(path, grid, source_settings):
    """Write every third pixel's series and true class, and return the band columns."""
    source = open_source("modis", SourceSettings(**source_settings), grid, Season(), 0)
    cube = Cube(path.with_name("cube"), grid)
    ingest_chunks(source, 2022, source.find_scenes(2022), [(0, 0)], cube, 1)
    chunk = cube.read_chunk((0, 0))
    pixel_indices = np.arange(0, grid.height * grid.width, 3)
    values = decode_chunk(chunk, Season().get_first_day(2022), pixel_indices).values
    x, y = grid.compute_pixel_centres(*np.divmod(pixel_indices, grid.width))
    class_names, true_classes = Landscape().truth(grid, 2022)
    species = np.take(class_names, true_classes.ravel()[pixel_indices])
    plots = pd.DataFrame({"plot": pixel_indices, "x": x, "y": y, "species": species})
    # In upper case and in reverse order, as a published table might have them.
    band_columns = [band.upper() for band in reversed(chunk.bands)]
    tables = (
        plots.assign(date=date, **dict(zip(band_columns, bands[::-1], strict=True)))
        for date, bands in zip(chunk.dates, values, strict=True)
    )
    pd.concat(tables).to_csv(path, index=False)
    return band_columns


def write_template_labels(path, grid, year):
    path.parent.mkdir()
    if path.suffix == ".tif":
        profile = {"crs": grid.crs, "transform": grid.transform, "dtype": "uint8", "nodata": 0}
        with rasterio.open(path, "w", "GTiff", grid.width, grid.height, 1, **profile) as raster:
            raster.write(Landscape().truth(grid, year)[1] + 1, 1)
    else:
        write_stands(path.with_stem("undated"), Landscape(), grid, year)
        geopandas.read_file(path.with_stem("undated")).assign(year=year).to_file(path)


def test_pixel_patch_and_window_models_train_and_map_as_an_ensemble(tmp_path):
    (tmp_path / "linear_network.py").write_text(CUSTOM_NETWORK_SOURCE)
    training = {"epochs": 6, "learning_rate": 5e-3, "batch_size": 32}
    window_training = {"epochs": 2, "min_steps_per_epoch": 5}
    models = {
        "random-forest": {"trees": 20},
        "custom": {"module": "linear_network:Linear", **training},
        "gds-mamba": get_small_options("gds-mamba", **training),
        "m-moenet": get_small_options("m-moenet", **window_training),
        "ensemble": {"members": ["random-forest", "custom", "gds-mamba", "m-moenet"]},
    }
    config = write_test_study(
        tmp_path,
        labels={**LABELS, "classes": TWO_CLASSES, "max_per_class": 100},
        features={"step": 61, "composite": [3, 4]},
        models={name: {**options, "explain": False} for name, options in models.items()},
        # To map, the ensemble loads every other model from its bundle.
        map={"model": "ensemble"},
    )
    results = run_in_process(config)
    scores = pd.read_csv(results / "comparison.csv", index_col="model")
    assert list(scores.index) == list(models)
    assert scores["mean_recall"].min() > 0.6, scores["mean_recall"]
    predictions = pd.read_csv(results / "models/ensemble/predictions.csv")
    assert (predictions["reference"] == predictions["predicted"]).mean() > 0.85
    assert set(np.unique(read_map(results))) == {1, 2}


def test_workflow_scores_source_ablations_and_a_random_split(tmp_path):
    config = write_test_study(
        tmp_path,
        years=[],
        labels={**LABELS, "max_scored": 1000},
        sources={
            "s2": {
                "provider": "simulated",
                "product": "sentinel-2",
                "bands": ["B04", "B08", "B11"],
            },
            "terrain": {"provider": "simulated", "product": "dem"},
        },
        models={"random-forest": {"trees": 20, "ablate": True, "explain": False}},
        split={"block_size": 480, "ratios": [6, 2, 2], "compare_random": True},
    )
    results = run_in_process(config)
    scores = pd.read_csv(results / "comparison.csv")
    assert scores["model"].tolist() == ["random-forest"]
    assert scores["random_accuracy"][0] > scores["accuracy"][0]
    ablations = pd.read_csv(results / "ablations.csv", index_col="variant")
    assert list(ablations.index) == ["full", "without-s2", "without-terrain"]
    assert ablations.loc["without-s2", "accuracy_lead_high"] < 0


def test_batch_graph_model_is_scored_but_rejected_for_mapping(tmp_path):
    models = {
        "batched": {"architecture": "gds-mamba", "batch_graph": True, "epochs": 5},
        "random-forest": {"trees": 5},
    }
    config = write_test_study(
        tmp_path,
        years=[],
        labels={**LABELS, "classes": TWO_CLASSES, "max_per_class": 200},
        features={"step": 61},
        models={name: {**options, "explain": False} for name, options in models.items()},
    )
    results = run_in_process(config)
    assert pd.read_csv(results / "comparison.csv")["mean_recall"][0] > 0.75
    overrides = {"labels": None, "models": None, "split": None}
    map_settings = {"bundle": "../results/models/batched/bundle"}
    with pytest.raises(UserError, match="can only be scored"):
        plan_run(write_test_study(tmp_path / "mapping", map=map_settings, **overrides))


def test_fine_tuning_starts_from_the_stored_weights(tmp_path):
    def train_and_get_first_loss(name, year, **options):
        config = write_test_study(
            tmp_path / name,
            years=[],
            labels={**LABELS, "year": year},
            models={"tempcnn": {"explain": False, **options}},
        )
        return pd.read_csv(run_in_process(config) / "models/tempcnn/history.csv")["train_loss"][0]

    initial_loss = train_and_get_first_loss("first", 2022, epochs=4)
    bundle = "../first/results/models/tempcnn/bundle"
    fine_tuning_loss = train_and_get_first_loss("second", 2023, epochs=1, start_from=bundle)
    assert fine_tuning_loss < 0.7 * initial_loss


def test_model_trained_on_a_series_table_maps_imagery(tmp_path):
    source = {"provider": "simulated", "product": "mod13q1"}
    grid = create_grid(48, 48, resolution=500.0)
    samples = {
        "path": "table.csv",
        "id": "plot",
        "date": "date",
        "bands": write_series_table(tmp_path / "table.csv", grid, source),
        "class_field": "species",
        "x": "x",
        "y": "y",
        "crs": "EPSG:32633",
    }
    config = write_test_study(
        tmp_path, grid, labels=None, samples=samples, sources={"modis": source}, split={}
    )
    results = run_in_process(config)
    legend = pd.read_csv(results / "maps/2022/legend.csv", index_col="value")["class"]
    mapped_names = legend.reindex(read_map(results).ravel()).to_numpy()
    class_names, true_classes = Landscape().truth(grid, 2022)
    assert (mapped_names == np.take(class_names, true_classes.ravel())).mean() > 0.55


@pytest.mark.parametrize(
    ("template", "min_kappa"),
    [
        ("alberta-modis", 0.7),
        ("heilongjiang-multisensor", 0.5),
        ("thuringia-sentinel2", 0.9),
        ("national-plots", 0.6),
    ],
)
def test_template_runs_on_simulated_sources(template, min_kappa, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_bytes((get_bundled_directory() / f"templates/{template}.yaml").read_bytes())
    settings = yaml.safe_load(config.read_bytes())
    year = settings["years"][0]
    resolution = settings["region"]["resolution"]
    extent = (96 if resolution == 10 else 64) * resolution
    left, bottom, _, _ = settings["region"]["bounds"]
    bounds = [left, bottom, left + extent, bottom + extent]
    grid = build_region(RegionSettings(**{**settings["region"], "bounds": bounds})).grid
    write_template_labels(tmp_path / settings["labels"]["path"], grid, year)
    published_model = next(iter(settings["models"]))
    overrides = {
        "region.bounds": bounds,
        "split.block_size": extent / 4,
        "split.buffer": 0,
        "labels.max_per_class": 30,
        "labels.max_scored": 100,
        "map.model": published_model,
        **{f"sources.{name}.provider": "simulated" for name in settings["sources"]},
    }
    tabular_options = {
        "random-forest": {"trees": 20},
        "mlp": {"steps": 20},
        "lda": {"explain": False},
        "xgboost": {"rounds": 10},
    }
    for name in settings["models"]:
        options = tabular_options.get(name) or get_small_options(name, epochs=1)
        overrides |= {f"models.{name}.{key}": value for key, value in options.items()}
        overrides[f"models.{name}.explain"] = False
    results = run_in_process(config, overrides)

    scores = pd.read_csv(results / "comparison.csv", index_col="model")
    assert list(scores.index) == list(settings["models"])
    # One epoch does not train a network, so the forest shows that the features carry the classes.
    assert scores.loc["random-forest", "kappa"] > min_kappa
    assert json.loads((results / "summary.json").read_text())["model"] == published_model
    species = read_map(results, year)
    is_unmasked = read_map(results, year, "status") != PixelStatus.MASKED
    assert 0.5 < is_unmasked.mean() < 1 and (species[is_unmasked] > 0).mean() > 0.95
    legend = pd.read_csv(results / f"maps/{year}/legend.csv", dtype={"class": str})
    areas = pd.read_csv(results / "areas.csv", dtype={"class": str})
    pixel_counts = areas[areas["year"] == year].set_index("class")["pixels"][legend["class"]]
    assert pixel_counts.tolist() == [(species == value).sum() for value in legend["value"]]
    assert "all land" not in set(areas["covers"])
