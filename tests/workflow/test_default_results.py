"""Inputs for which a default run must give the correct map and areas, or a `UserError`."""

import json

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
from PIL import Image
from support.file_study import (
    FOREST,
    GRID,
    LABELS,
    REFERENCE,
    SPECIES,
    STAND_CLASSES,
    TRUE_CLASSES,
    draw_plots,
    simulate_scene,
    write_config,
    write_file_study,
    write_raster,
    write_scene,
    write_stands,
)
from support.studies import plan_run, read_map, run_in_process

from silvamap.areas.summary import assess_map
from silvamap.config.areas import PlotSettings
from silvamap.core.errors import UserError
from silvamap.core.status import PixelStatus

pytestmark = pytest.mark.integration

YEARS = [2020, 2021]
IMAGERY_KEYS = ("region", "years", "sources", "labels")


def add_clouds(directory, months, columns):
    for month in months:
        with rasterio.open(directory / f"scenes/2021-{month:02}-12.tif") as scene:
            values = scene.read()
        values[..., columns] = np.nan
        write_scene(directory, 2021, month, values)


def evaluate_bundle(config, bundle, output_directory):
    run_in_process(config, {"map.bundle": bundle, "output": output_directory}, evaluating=True)
    return json.loads((output_directory / "evaluation.json").read_text())


def read_area_warnings(results):
    return " ".join(json.loads((results / "summary.json").read_text())["notes"]["areas"])


def test_incomplete_pixels_get_a_status_and_an_area_row(tmp_path):
    config = write_file_study(tmp_path, years=YEARS)
    add_clouds(tmp_path, range(5, 10), slice(0, 6))
    add_clouds(tmp_path, [6, 7], slice(6, 12))
    add_clouds(tmp_path, set(range(1, 13)) - {7}, slice(12, 18))
    add_clouds(tmp_path, [1, 2, 3, 12], slice(18, 30))  # the species are alike in winter
    results = run_in_process(config)
    status = read_map(results, 2021, "status")
    species = read_map(results, 2021)
    assert (status[:, :18] == PixelStatus.INCOMPLETE).all() and not species[:, :18].any()
    assert (species == TRUE_CLASSES + 1)[:, 18:].mean() > 0.95
    areas = pd.read_csv(results / "areas.csv").set_index(["year", "class"])["pixels"]
    assert areas[2021, "incomplete"] == 18 * 48
    assert (2020, "incomplete") not in areas
    assert "could not be mapped in 2021" in (results / "report.html").read_text()


def test_incomplete_pixels_stay_unmapped_in_the_training_year(tmp_path):
    config = write_file_study(tmp_path, years=[2021], labels={**LABELS, "year": 2021})
    add_clouds(tmp_path, range(5, 10), slice(0, 18))
    species = read_map(run_in_process(config), 2021)
    assert not species[:, :18].any()
    assert (species == TRUE_CLASSES + 1)[:, 18:].mean() > 0.95


def test_year_below_min_coverage_is_rejected(tmp_path):
    config = write_file_study(tmp_path, years=YEARS)
    add_clouds(tmp_path, [6, 7, 8], slice(0, 36))
    with pytest.raises(UserError, match=r"season 2021, only 2\d% .* map\.min_coverage"):
        run_in_process(config)
    assert (read_map(run_in_process(config, {"map.min_coverage": 0.2}), 2021) > 0).mean() == 0.25
    assert read_map(run_in_process(config, {"map.allow_incomplete": True}), 2021).all()


def test_year_without_summer_scenes_is_rejected_before_training(tmp_path):
    config = write_file_study(tmp_path, years=YEARS)
    for path in tmp_path.glob("scenes/2021-0[5-9]*"):
        path.unlink()
    with pytest.raises(UserError, match=r"season 2021 .* gaps of up to 183 days"):
        plan_run(config)


def test_listed_class_without_samples_is_never_mapped_and_counts_as_unseen(tmp_path):
    labels = {**LABELS, "classes": [*SPECIES.tolist(), "elm"]}
    models = {"tempcnn": {"epochs": 1, "explain": False}, "ensemble": {"members": ["tempcnn"]}}
    results = run_in_process(write_file_study(tmp_path, labels=labels, models=models))
    assert not read_map(results, 2020, "probabilities")[3].any()
    assert read_map(results, 2020).max() == 3
    plots = draw_plots(seed=3)
    plots.loc[:8, "species"] = "elm"
    plots.to_csv(tmp_path / "plots.csv", index=False)
    labels |= {"path": "plots.csv", "crs": "EPSG:32633", "year": 2021}
    evaluation_config = write_config(tmp_path, "other.yaml", labels=labels)
    scores = evaluate_bundle(
        evaluation_config, results / "models/ensemble/bundle", tmp_path / "scores"
    )
    assert (scores["unseen_classes"], scores["unseen_share"]) == (["elm"], 0.1)
    assert (scores["samples"], scores["excluded_training_samples"]) == (90, 0)


def test_final_refit_uses_test_blocks_without_affecting_scores(tmp_path):
    """Labels are random, so only memorising them gives more than chance."""
    models = {"random-forest": {"trees": 30, "min_samples_leaf": 1, "explain": False}}
    settings = {"smoothing": "none", "decision_offsets": False}
    config = write_file_study(tmp_path, models=models, map=settings, split={"ratios": [5, 2, 3]})
    write_stands(tmp_path / "stands.gpkg", np.random.default_rng(0).choice(SPECIES, 64))
    results = run_in_process(config)
    predictions = pd.read_csv(results / "models/random-forest/predictions.csv")
    mapped = SPECIES[
        read_map(results, 2020)[GRID.locate_points(predictions["x"], predictions["y"])] - 1
    ]
    assert (mapped == predictions["reference"]).mean() > 0.8
    scores = pd.read_csv(results / "comparison.csv").iloc[0]
    assert scores["accuracy"] < 0.55
    assert scores["majority_accuracy"] == pytest.approx(
        predictions["reference"].value_counts(normalize=True).max()
    )
    page = (results / "report.html").read_text()
    assert "The model is not clearly better than always naming the largest class" in page


def test_evaluation_excludes_or_rejects_training_samples(tmp_path):
    config = write_file_study(tmp_path)
    stands = geopandas.read_file(tmp_path / "stands.gpkg")
    stands.iloc[:40].to_crs(4326).to_file(tmp_path / "first.geojson")
    training_config = write_config(
        tmp_path, "first.yaml", labels={**LABELS, "path": "first.geojson"}
    )
    bundle = run_in_process(training_config) / "models/random-forest/bundle"
    with pytest.raises(UserError, match="was trained on all of these samples"):
        evaluate_bundle(training_config, bundle, tmp_path / "rejected")
    scores = evaluate_bundle(config, bundle, tmp_path / "scores")
    assert (scores["samples"], scores["excluded_training_samples"]) == (24 * 9, 40 * 9)


def test_fine_tuned_model_is_not_scored_on_pretraining_samples(tmp_path):
    config = write_file_study(tmp_path, models={"tempcnn": {"epochs": 1, "explain": False}})
    geopandas.read_file(tmp_path / "stands.gpkg").iloc[:32].to_file(tmp_path / "north.gpkg")
    north = {"labels.path": tmp_path / "north.gpkg"}
    bundle = run_in_process(config, {**north, "output": tmp_path / "a"}) / "models/tempcnn/bundle"
    fine_tuning = {"models.tempcnn.start_from": bundle, "split.folds": 3}
    counts = plan_run(config, fine_tuning).metadata.samples.split.class_counts
    assert sum(count.sample_count for count in counts if count.role == "test") == 32 * 9
    with pytest.raises(UserError, match="start_from: the stored model was trained on all test"):
        plan_run(config, fine_tuning | north)
    stands = geopandas.read_file(tmp_path / "stands.gpkg").iloc[32:]
    stands[stands["species"] != "oak"].to_file(tmp_path / "south.gpkg")
    south = {"labels.path": tmp_path / "south.gpkg", "labels.classes": [*SPECIES.tolist(), "elm"]}
    results = run_in_process(config, {"models.tempcnn.start_from": bundle, **south})
    # The stored model was trained on oak, so only elm is untrained.
    assert read_map(results, 2020, "probabilities").any((1, 2)).tolist() == [True] * 3 + [False]


def test_reference_sample_rejects_training_labels_but_allows_chance_overlap(tmp_path):
    config = write_file_study(tmp_path, areas={"reference": REFERENCE})
    results = run_in_process(config)
    assert pd.read_csv(results / "areas.csv")["estimated_ha"].sum() == pytest.approx(23.04)
    assert "reference plots lie on training labels; chance gives 23" in read_area_warnings(results)
    reference = {**LABELS, "design": "simple"}
    with pytest.raises(UserError, match="holds the training labels"):
        plan_run(write_config(tmp_path, areas={"reference": reference}))
    write_stands(tmp_path / "copy.gpkg", SPECIES[STAND_CLASSES])
    areas = {"reference": {**reference, "path": "copy.gpkg"}}
    bundle_settings = {"map": {"bundle": "results/models/random-forest/bundle"}, "labels": None}
    for changes in ({}, {**bundle_settings, "output": "stored"}):
        results = run_in_process(write_config(tmp_path, areas=areas, **changes))
        assert "estimated_ha" not in pd.read_csv(results / "areas.csv")
        assert "No estimates. 64 of 64 reference plots lie on training" in read_area_warnings(
            results
        )


def test_class_merges_apply_to_reference_plots_in_the_workflow_and_in_assess(tmp_path):
    labels = {**LABELS, "classes": {"fir": "fir", "ash": "broadleaf", "oak": "broadleaf"}}
    config = write_file_study(tmp_path, labels=labels, areas={"reference": REFERENCE})
    results = run_in_process(config)
    plots = PlotSettings(**{**REFERENCE, "path": tmp_path / "plots.csv"})
    assess_map(results / "maps/2020/species.tif", plots, tmp_path / "assessed")
    for directory in (results, tmp_path / "assessed"):
        areas = pd.read_csv(directory / "areas.csv", index_col="class")["estimated_ha"]
        assert list(areas.index) == ["fir", "broadleaf"]
        assert areas["broadleaf"] == pytest.approx((TRUE_CLASSES != 1).sum() / 100, rel=0.05)


def test_non_forest_class_under_a_mask_is_not_counted_as_forest(tmp_path):
    write_raster(tmp_path / "mask.tif", np.ones((1, 48, 48), "uint8"))
    changes = {"labels": {**LABELS, "non_forest": "fir"}, "map": {"mask": "mask.tif"}}
    results = run_in_process(write_file_study(tmp_path, **changes))
    areas = pd.read_csv(results / "areas.csv", index_col="class")
    assert set(areas["covers"]) == {"forest and non-forest"}
    forest_ha = areas["mapped_ha"].drop("fir").sum()
    assert f"{forest_ha:.0f} ha of it is forest" in (results / "report.html").read_text()


def test_default_buffer_depends_on_the_listed_models(tmp_path):
    config = write_file_study(tmp_path, patch_size=5)
    assert plan_run(config).metadata.samples.split.buffer == 10
    assert plan_run(config, {"models.gds-mamba": {}}).metadata.samples.split.buffer == 50


def test_inventory_estimate_uses_the_mapping_model(tmp_path):
    models = {"random-forest": FOREST, "stump": {"architecture": "random-forest", **FOREST}}
    models["stump"] |= {"max_depth": 1, "trees": 1}
    changes = {"models": models, "split": {"folds": 3}, "areas": {"inventory": "simple"}}
    config = write_file_study(tmp_path, **changes)
    run_in_process(config, {"map.model": "stump"})
    rerun, fresh = (
        pd.read_csv(
            run_in_process(config, {"map.model": "random-forest", **overrides}) / "areas.csv"
        )
        for overrides in ({}, {"output": tmp_path / "fresh"})
    )
    pd.testing.assert_frame_equal(rerun, fresh)
    small_plots = {"labels.path": tmp_path / "plots.csv", "labels.crs": "EPSG:32633"}
    plots = pd.read_csv(tmp_path / "plots.csv")
    plots.loc[:29, ["x", "y"]] += 5  # on a pixel corner, so that no pixel is mostly covered
    plots.to_csv(tmp_path / "plots.csv", index=False)
    with pytest.raises(UserError, match="33% of the labelled plots give no sample"):
        plan_run(config, {**small_plots, "labels.radius": 5})


@pytest.mark.parametrize("factor", [10, 10_000])
def test_table_on_another_scale_than_the_imagery_is_rejected(tmp_path, factor):
    samples = {"path": "series.csv", "id": "plot", "date": "date", "bands": ["red", "nir"]}
    config = write_file_study(tmp_path, labels=None, samples={**samples, "class_field": "species"})
    plots = draw_plots().rename_axis("plot").reset_index()
    tables = []
    for month in range(1, 13):
        red, nir = (
            factor * simulate_scene(2020, month)[:, *GRID.locate_points(plots["x"], plots["y"])]
        )
        tables.append(plots.assign(date=f"2020-{month:02}-12", red=red, nir=nir))
    pd.concat(tables).to_csv(tmp_path / "series.csv", index=False)
    with pytest.raises(UserError, match=r"another scale.*samples\.scale"):
        # A large factor is found before any job runs.
        (plan_run if factor > 100 else run_in_process)(config)
    results = run_in_process(config, {"samples.scale": 1 / factor})
    assert (read_map(results, 2020) == TRUE_CLASSES + 1).mean() > 0.85
    bundle_settings = {"map.bundle": results / "models/random-forest/bundle", "samples": None}
    with pytest.raises(UserError, match=r"another scale .* by a factor of 0\.01\b"):
        plan_run(
            config, {**bundle_settings, "sources.optical.scale": 0.01, "sources.optical.offset": 0}
        )


@pytest.mark.parametrize("form", ["wide table", "chips"])
def test_samples_without_dates_or_coordinates_are_scored_and_recognised(tmp_path, form):
    labels = np.arange(60) % 2
    values = np.random.default_rng(0).integers(100, size=(60, 4, 4, 3), dtype=np.uint8)
    values[labels == 1] += 150
    samples = {"path": "table.csv", "bands": ["a", "b", "c"], "class_field": "species"}
    table = pd.DataFrame(values[:, 0, 0], columns=samples["bands"])
    table.assign(species=SPECIES[labels]).to_csv(tmp_path / "table.csv", index=False)
    for index, chip in enumerate(values):
        directory = tmp_path / "chips" / SPECIES[labels[index]]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(chip).save(directory / f"{index}.png")
    samples = {"chips": "chips"} if form == "chips" else samples
    config = write_config(tmp_path, samples=samples, **dict.fromkeys(IMAGERY_KEYS))
    results = run_in_process(config)
    assert pd.read_csv(results / "comparison.csv")["accuracy"][0] == 1
    with pytest.raises(UserError, match="was trained on all of these samples"):
        evaluate_bundle(config, results / "models/random-forest/bundle", tmp_path / "scores")


def test_contradicted_labels_keep_the_stand_identifier(tmp_path):
    config = write_file_study(tmp_path, split={"folds": 3})
    stands = geopandas.read_file(tmp_path / "stands.gpkg")
    stands["Stand ID"] = [f"K{number}" for number in range(64)]
    stands.loc[50, "species"] = SPECIES[(STAND_CLASSES.ravel()[50] + 1) % 3]
    first, second = np.flatnonzero(stands["species"] == "ash")[:2]
    stands.loc[first, "geometry"] = stands.geometry[first].union(stands.geometry[second])
    stands.drop(second).to_file(tmp_path / "multipart.gpkg")
    results = run_in_process(config, {"labels.path": tmp_path / "multipart.gpkg"})
    assert geopandas.read_file(results / "review/contradicted.gpkg")["stand"].tolist() == ["K50"]


def test_check_reports_every_independent_error(tmp_path):
    sources = {
        "optical": {"provider": "files", "pattern": "scenes/{date}.tif"},
        "radar": {"provider": "files", "pattern": "absent/{date}.tif"},
    }
    changes = {"labels": {**LABELS, "class_field": "specie"}, "map": {"mask": "forest.tif"}}
    areas = {"zones": {"path": "zones.gpkg", "name_field": "name"}}
    areas["reference"] = {**REFERENCE, "class_field": "tree"}
    config = write_file_study(tmp_path, years=[2018, 2019], sources=sources, areas=areas, **changes)
    with pytest.raises(UserError) as raised:
        plan_run(config)
    for expected in ("absent", "specie", "forest.tif", "zones.gpkg", "tree", "2018", "2019"):
        assert expected in str(raised.value)
