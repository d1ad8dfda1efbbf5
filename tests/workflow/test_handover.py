"""One study with several label files: its tables, importances, QGIS styles and release."""

import json
import os
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import yaml
from PIL import Image
from support.cubes import create_grid
from support.studies import (
    count_pending_jobs,
    plan_run,
    read_map,
    run_in_process,
    write_test_study,
)

import silvamap
from silvamap.core.errors import UserError
from silvamap.sources.simulated import Landscape
from silvamap.sources.simulated.inventory import write_stands
from silvamap.workflow.execution.launcher import load_study_settings
from silvamap.workflow.export import export_release

pytestmark = pytest.mark.integration
GRID = create_grid(48, 64, resolution=30.0)
QGIS_PREFIX = os.environ.get("QGIS_ENVIRONMENT")
LABELS = {"class_field": "species", "year": 2022}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("handover")
    write_stands(directory / "simulated.gpkg", Landscape(), GRID, 2022)
    stands = geopandas.read_file(directory / "simulated.gpkg")
    centres = stands.representative_point()
    stands["site"] = np.where(centres.x < centres.x.median(), "west", "east")
    stands["use"] = np.where(stands.index % 4, "stand", "plot")
    stands.to_file(directory / "inventory.gpkg")
    stands.set_geometry(centres)[stands["use"] == "plot"].to_file(directory / "plots.gpkg")
    groups = {"common": stands["species"].value_counts().index[:2].tolist()}
    config = write_test_study(
        directory,
        GRID,
        years=[2022, 2023],
        labels=[
            {"path": "inventory.gpkg", "where": "use = 'stand'", "inner_buffer": 5, **LABELS},
            {"path": "plots.gpkg", "max_per_class": 60, **LABELS},
        ],
        split={"fold_field": "site", "block_size": 240},
        models={
            "random-forest": {"trees": 10},
            "lda": {},
            "ensemble": {"members": ["random-forest", "lda"]},
        },
        map={"most_confident_year": True, "model": "ensemble"},
        areas={
            "zones": {"path": "zones.gpkg", "name_field": "name"},
            "stands": {"path": "inventory.gpkg"},
            "groups": groups,
        },
    )
    run_in_process(config)
    return config


@pytest.fixture
def output(config):
    return config.parent / "results"


def list_layer_files(output):
    patterns = ("*.gpkg", "review/*.gpkg", "maps/*/*.gpkg", "maps/*/*.tif", "change/**/*.tif")
    return [path for pattern in patterns for path in sorted(output.glob(pattern))]


def test_scores_by_site_and_file_match_the_predictions(output):
    scores = pd.read_csv(output / "models/lda/folds.csv").set_index(["by", "name"])
    predictions = pd.read_csv(output / "models/lda/predictions.csv")
    is_correct = predictions["reference"] == predictions["predicted"]
    subsets = {
        ("site", "east"): predictions["fold"] == 0,
        ("site", "west"): predictions["fold"] == 1,
        ("file", "inventory.gpkg"): predictions["stand"].str.startswith("inventory.gpkg"),
        ("file", "plots.gpkg"): predictions["stand"].str.startswith("plots.gpkg"),
    }
    assert list(scores.index) == list(subsets)
    for key, mask in subsets.items():
        row = scores.loc[key]
        assert (row["samples"], row["accuracy"]) == pytest.approx(
            (mask.sum(), is_correct[mask].mean())
        )
        assert row["accuracy_low"] <= row["accuracy"] <= row["accuracy_high"]


@pytest.mark.parametrize("model", ["random-forest", "lda", "ensemble"])
def test_every_model_has_importances_by_band_and_date(output, model):
    table = pd.read_csv(output / f"models/{model}/explanations/importance.csv")
    by_band = table[table["by"] == "band"].set_index("band")["importance"]
    assert {"s2.B04", "s2.B08", "s2.B11"} <= set(by_band.index)
    assert by_band.max() > 0.05
    assert (table["by"] == "date").sum() == 12
    assert (table["by"] == "band and date").sum() == 12 * len(by_band)


def test_stand_table_has_the_inventory_species_of_filtered_stands_too(config, output):
    inventory = geopandas.read_file(config.parent / "inventory.gpkg")
    table = geopandas.read_file(output / "maps/2022/stands.gpkg")
    assert table["inventory"].tolist() == inventory["species"].tolist()
    assert table["dominant"].notna().all()
    assert table["agrees"].tolist() == (table["dominant"] == table["inventory"]).tolist()


def test_group_rows_sum_their_classes(config, output):
    members = load_study_settings(config).areas.groups["common"]
    areas = pd.read_csv(output / "areas.csv").set_index(["year", "zone"])
    expected = areas[areas["class"].isin(members)].groupby(["year", "zone"])["mapped_ha"].sum()
    actual = areas.loc[areas["level"] == "group", "mapped_ha"].sort_index()
    pd.testing.assert_series_equal(actual, expected)


def test_check_rejects_bad_filters_columns_and_groups(config):
    labels = {"path": str(config.parent / "inventory.gpkg"), **LABELS}
    split = {"block_size": 240}
    for overrides, message in (
        ({"labels": labels | {"where": "use = "}}, "labels.where: .* not a valid SQL condition"),
        ({"labels": labels | {"where": "uses = 1"}}, "labels.where: .* no column 'uses'"),
        ({"areas.stands.class_field": "specie"}, "areas.stands.path: .* no column 'specie'"),
        ({"areas.groups": {"palms": "palm"}}, "areas.groups.palms: 'palm' is not a class"),
        ({"labels.year": 2021}, "labels is a list"),
    ):
        with pytest.raises(UserError, match=message):
            plan_run(config, overrides | {"split": split})


def test_new_groups_and_explanations_retrain_nothing(config):
    final_rules = {"provenance", "report"}
    assert set(count_pending_jobs(config, {"areas.groups": {}})) == {"areas", *final_rules}
    pending = count_pending_jobs(config, {"models.lda.explain": False})
    assert set(pending) == {"importance", *final_rules}


def test_every_layer_has_a_style_and_classes_have_their_colors(output):
    assert all(path.with_suffix(".qml").is_file() for path in list_layer_files(output))
    legend = pd.read_csv(output / "maps/2022/legend.csv")
    entries = ElementTree.parse(output / "maps/2022/species.qml").iter("paletteEntry")
    actual = [
        [int(entry.get("value")), entry.get("label"), entry.get("color")] for entry in entries
    ]
    assert actual == legend[["value", "class", "color"]].to_numpy().tolist()


def test_release_has_pinned_versions_and_settings_that_reproduce_the_map(config, output, tmp_path):
    release = tmp_path / "release"
    export_release(load_study_settings(config), 2022, release, None, None, includes_bundle=True)
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=release, check=True)
    assert "  bundle/members/0/model.json" in (release / "SHA256SUMS").read_text()
    assert (release / "species.qml").read_text() == (output / "maps/2022/species.qml").read_text()
    requirements = (release / "requirements.txt").read_text().splitlines()
    assert {f"{name}=={version(name)}" for name in ("rasterio", "llvmlite")} <= set(requirements)
    assert f"# GDAL {rasterio.__gdal_version__}" in requirements
    assert any(line.startswith("# PROJ ") for line in requirements)
    assert not any(line.startswith("pytest==") for line in requirements)
    assert str(config.parent) not in (release / "settings.yaml").read_text()
    with rasterio.open(release / "species.tif") as raster:
        assert silvamap.load_model(release / "bundle").hash == raster.tags()["bundle"]

    remapped = run_in_process(release / "map.yaml")
    np.testing.assert_array_equal(read_map(remapped), read_map(output))
    copy = shutil.copy(release / "settings.yaml", config.parent)
    actual, expected = (load_study_settings(Path(path)) for path in (copy, config))
    assert actual.model_dump(exclude={"output"}) == expected.model_dump(exclude={"output"})
    assert yaml.safe_load(Path(copy).read_text())["labels"][1]["path"] == "plots.gpkg"


@pytest.mark.system
@pytest.mark.skipif(not QGIS_PREFIX, reason="QGIS_ENVIRONMENT names no conda environment with QGIS")
def test_qgis_applies_every_style(output, tmp_path):
    prefix = Path(QGIS_PREFIX)
    files = list_layer_files(output)
    environment = {
        "HOME": str(tmp_path),
        "QT_QPA_PLATFORM": "offscreen",
        "QGIS_PREFIX_PATH": str(prefix),
        "PROJ_DATA": str(prefix / "share/proj"),
        "PYTHONPATH": str(prefix / "share/qgis/python"),
        "GDAL_PAM_ENABLED": "NO",  # the class names must come from the style
    }
    probe = Path(__file__).parents[1] / "support/qgis_probe.py"
    command = [prefix / "bin/python", "-P", probe, tmp_path, *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    layers = {
        Path(path).relative_to(output).as_posix(): layer
        for path, layer in json.loads(result.stdout).items()
    }
    (tmp_path / "layers.json").write_text(json.dumps(layers))

    legend = pd.read_csv(output / "maps/2022/legend.csv").set_index("value")
    names = legend["class"].tolist()
    assert layers["maps/2022/species.tif"]["legend"][1:] == names  # after the band's name
    assert layers["maps/2022/stands.gpkg"]["legend"] == [*names, "not mapped"]
    assert layers["split.gpkg"]["legend"] == ["train", "validation", "test", "buffer"]
    assert layers["maps/most-confident/year.tif"]["legend"][1:] == ["2022", "2023"]
    for name in ("zones.gpkg", "review/new_plots.gpkg", "review/contradicted.gpkg"):
        assert layers[name]["has_labels"], name
    for name in (name for name in layers if name.endswith(".tif")):
        assert layers[name]["renderer"] in ("paletted", "singlebandpseudocolor"), name
        assert len(layers[name]["legend"]) < 60, name
    image = Image.open(layers["maps/2022/species.tif"]["image"]).convert("RGB")
    # QGIS centres the map in the image.
    scale = min(image.width / GRID.width, image.height / GRID.height)
    species = read_map(output)
    for row, column in np.argwhere(species > 0)[::37]:
        x = image.width / 2 + (column + 0.5 - GRID.width / 2) * scale
        y = image.height / 2 + (row + 0.5 - GRID.height / 2) * scale
        actual = "#" + bytes(image.getpixel((int(x), int(y)))).hex()
        assert actual == legend.loc[species[row, column], "color"]
