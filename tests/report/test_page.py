"""The text of the report, for each kind of study."""

import re
from dataclasses import replace

import pytest

from silvamap.core.errors import UserError
from silvamap.core.observations import SourceInfo
from silvamap.core.season import Season
from silvamap.features.pipeline_spec import FeaturePipelineSpec
from silvamap.report import areas, formatters, write_report
from silvamap.report.heat_maps import ROW_HEIGHT
from silvamap.report.products import get_channel_unit
from silvamap.report.summary import LabelSummary, StudySummary
from silvamap.sources.products import PRODUCTS


def test_summary_shows_latest_year_with_estimates(results):
    report = results.add_maps().add_estimates(2022).add_models().render_report()
    summary = report.get_text("summary")
    assert "divides 5,400 ha of forest into 3 classes, for 2022 and 2023" in summary
    assert "The largest in 2022 is spruce, with an estimated 1,620 ± 123 ha" in summary
    assert "Overall map accuracy 81.2% ± 3.4 points (95%); 150 reference plots" in summary
    assert "Overall accuracy, test set 90.0%" in summary
    assert "The hectares of 2023 are pixel counts" in summary
    # 1,620 ± 123 on an axis that ends at the mapped 1,800.
    assert 'class="whisker" style="left:83.2%;width:13.7%"' in report.sections["summary"]
    assert "West 1,530 ± 123 810 ± 123" in report.get_text("areas")
    assert "the reference sample does not cover 2023" in report.get_text("areas")
    assert "spruce oak 100" in report.get_text("change")
    assert report.get_text().startswith("Simulated data.")


def test_stored_model_without_mask_or_plots_reports_neither_forest_nor_accuracy(results):
    results.add_maps([2022], zone_names=None)
    results.update_summary(land_cover="all land", is_simulated=False)
    report = results.render_report()
    assert list(report.sections) == ["summary", "map", "areas", "methods", "provenance"]
    summary = report.get_text("summary")
    assert "5,400 ha of land" in summary
    assert "Hectares in 2022: all land, not forest" in summary
    assert "accuracy was not measured here" in summary
    assert "declares no probability sample" in summary
    assert "Areas: all land, not forest" in report.get_text("areas")
    assert "±" not in report.get_text()
    assert "Simulated" not in report.get_text()


def test_stored_model_does_not_take_scores_of_model_with_same_name(results):
    results.add_maps([2022], zone_names=None).add_models()
    results.update_summary(is_stored_model=True)
    assert "90" not in results.render_report().get_text("summary")


def test_chip_study_has_no_map_and_reports_random_split(results):
    results.add_models(["forest"])
    results.update_labels(chip_size=64, split_method="random", buffer_metres=0)
    report = results.render_report()
    assert list(report.sections) == ["summary", "methods", "split", "models", "provenance"]
    assert "scores one model on 3,000 image chips of 3 classes" in report.get_text("summary")
    for section in ("summary", "methods", "split"):
        assert "split at random" in report.get_text(section)
    assert "Difference" not in report.get_text("models")


def test_raster_labels_report_agreement_and_mixed_pixels(results):
    results.add_maps([2022], zone_names=None).add_models(mixed_accuracy=0.543)
    results.update_labels(from_raster=True)
    report = results.render_report()
    assert "Overall agreement, test set 90.0%" in report.get_text("summary")
    assert "54.3% on mixed pixels" in report.get_text("summary")
    assert "Raw agreement Final agreement On mixed pixels" in report.get_text("models")
    assert "Overall accuracy" not in report.get_text("models")


def test_models_section_shows_differences_costs_errors_and_ablations(results):
    results.add_models(random_accuracy=0.975)
    variant = {
        **results.comparison_rows[1],
        "variant": "no-graph",
        "model": "net",
        "accuracy_lead": -0.021,
    }
    results.write_table("ablations.csv", [variant])
    errors = {"mae": 0.05, "rmse": 0.07, "mean_composition_mae": 0.11, "mean_composition_rmse": 0.2}
    results.write_table("models/net/shares.csv", [{"class": "all", **errors}])
    text = results.render_report().get_text("models")
    net = results.comparison_rows[0]
    assert f"90.0% {net['accuracy_low']:.1%} to {net['accuracy_high']:.1%}" in text
    assert f"+10.0 +{100 * net['accuracy_lead_low']:.1f} to" in text
    assert "net 77.7% 90.0% 97.5% 66.6% 90.0%" in text
    assert "net 1.23 M 2 min" in text
    assert "spruce 90 10 beech 90 10 oak 10 90" in text
    assert "2021 240 0.0% 2022 60 50.0%" in text
    assert "10 150 20.0% 20 150 0.0%" in text
    assert "Ablations of net" in text
    assert "−2.1" in text
    assert "All classes 5.0 11.0 7.0 20.0" in text


def test_warnings_name_inaccurate_classes_and_area_outside_applicability(results):
    results.add_maps().add_most_confident_map().add_models(sample_count=900)
    classes = {
        "class": results.legend.names,
        "samples": [100, 100, 3],
        "recall": [0.9, 0.4, 0.1],
        "precision": 0.95,
    }
    results.write_table("models/net/classes.csv", classes)
    results.provenance["maps"][2023]["outside_applicability"] = 0.31
    change = {"zone": "all", "kind": ["change", "uncertain"], "from": "oak", "to": "beech"}
    results.write_table("change/2022-2023/transitions.csv", {**change, "mapped_ha": [20, 300]})
    summary = results.render_report().get_text("summary")
    assert "320 ha are mapped differently, but only 20 ha with confidence" in summary
    assert "Accuracy is low for beech." in summary
    assert "confuses most are spruce and beech: 30 test samples, or 33% of its errors" in summary
    assert "The accuracy of oak is uncertain" in summary
    assert "About 31% of the 2023 map is outside the area of applicability" in summary
    assert "most-confident-year map can hide change" in summary


def test_methods_follow_settings_and_list_only_cited_references(results):
    results.add_maps([2022], zone_names=None).add_models()
    results.settings["map"] |= {"minimum_ha": 0.5, "model": "net"}
    season = Season("09-01", "02-29")
    pipeline_spec = replace(results.summary.pipeline_spec, season=season, indices={"NDVI": ""})
    results.update_summary(pipeline_spec=pipeline_spec)
    methods = results.render_report().get_text("methods")
    assert "simulated Sentinel-2 (red and nir), from 1 September to 29 February" in methods
    for expected in (
        "derived NDVI",
        "unit is 0.5 ha",
        "chosen by the study's authors",
        "Breiman (2001). Random",
    ):
        assert expected in methods
    assert "Olofsson" not in methods
    assert "doi:10.1016/j.rse.2014.02.015" in results.add_estimates().render_report().get_text(
        "methods"
    )


def test_attribution_heat_map_peaks_at_band_and_day(results):
    results.add_models().add_explanations()
    results.summary.explained_model_names.append("forest")  # a model without explanation files
    report = results.render_report()
    cells = report.decode_image("Heat map of spruce")
    cells = cells[::ROW_HEIGHT]
    rows, days = (cells == "#0f5941").nonzero()
    assert cells.shape[0] == 3
    assert set(rows) == {1}
    assert days.mean() == pytest.approx(200, abs=1)
    for expected in (
        "red nir slope",
        "head 2",
        "oak 25% 25% 25% 25%",
        "Learned features",
        "profiles",
    ):
        assert expected in report.get_text("explanations")
    assert "forest" not in report.get_text("explanations")


def test_importance_ranks_bands_and_peaks_at_band_and_day(results):
    report = results.add_models().add_importance().render_report()
    assert "nir 25.0 slope 5.0 red 0.0 By date" in report.get_text("explanations")
    cells = report.decode_image("Heat map of all classes")[::ROW_HEIGHT]
    rows, days = (cells == "#0f5941").nonzero()
    assert set(rows) == {1}
    assert days.mean() == pytest.approx(195, abs=1)


def test_site_far_below_pooled_score_is_a_limitation(results):
    report = results.add_models().add_site_scores().render_report()
    assert "much lower for the site Karst (53.0%). The pooled overall accuracy of 90.0%" in (
        report.get_text("summary")
    )
    assert "01 200 95.0% 50.0% 40.0% Karst 97 53.0%" in report.get_text("models")
    assert "Pooled 300 90.0%" in report.get_text("models")


@pytest.mark.parametrize(
    ("architecture", "validation_score", "selection_score", "expected"),
    [
        ("mlp", 0.85, 0.85, "the highest validation macro-F1 (85.0%, against 75.0% for forest)"),
        ("ensemble", 0.74, 0.76, "no single model led it by a standard error in macro-F1 (on"),
        ("lda", 0.74, 0.76, "in cross-validation within the training set, together (on"),
        ("mlp", 0.748, 0.751, "because it imitates forest, maps faster and is about as accurate"),
        ("lda", 0.7, 0.7, "It was the only model that can map."),
    ],
)
def test_summary_explains_model_selection(
    results, architecture, validation_score, selection_score, expected
):
    selected, baseline = results.add_models().comparison_rows
    selected |= {"architecture": architecture, "validation_macro_f1": validation_score}
    selected["selection_macro_f1"] = selection_score
    results.settings["models"] = {"net": {"teacher": "forest"} if architecture == "mlp" else {}}
    results.write_table("comparison.csv", [selected, {**baseline, "selection_macro_f1": 0.75}])
    summary = results.render_report().get_text("summary")
    assert "The selected model is net." in summary
    assert expected in summary


def test_matrices_name_their_model_and_only_provenance_names_settings(results):
    results.add_maps().add_estimates().add_models().add_explanations().add_year_results()
    results.settings["map"] |= {"model": "net", "allow_incomplete": True}
    results.provenance["maps"][2023]["coverage"] = 0.5
    results.provenance["models"] = {"net": {"options": {"refit": True}}}
    report = results.render_report()
    for name in ("net", "forest"):
        assert f"Confusion matrix of {name}, test set" in report.get_text("models")
    assert "Difference from random forest: macro-F1" in report.get_text("models")
    for section in report.sections.keys() - {"provenance"}:
        pattern = r"\b(map|areas|labels|split|report)\.[a-z]|[a-z]_[a-z]|backend"
        assert not re.search(pattern, report.get_text(section)), section


def test_confidential_review_section_names_files_but_no_position(results):
    results.add_maps([2022]).add_models().add_review_layers()
    report = results.render_report()
    text = report.get_text("review")
    assert "review/new_plots.gpkg ranks 2 locations" in text
    assert "review/contradicted.gpkg ranks 2 labels" in text
    assert "spruce beech 2" in text
    assert "secret" not in report.html
    assert not re.search(r"data-pixel|50\.5", report.sections["review"])
    assert "review" not in results.render_report(year=2022, coordinates=True).sections


def test_methods_credit_real_products_and_mask(results):
    sources = {
        "s2": SourceInfo(("red",), product="sentinel-2", simulated=True),
        "e": SourceInfo(("A00", "A01"), product="alphaearth", radiometry="embedding"),
    }
    results.add_maps([2022]).update_summary(pipeline_spec=FeaturePipelineSpec(sources))
    results.settings["sources"] = {"cover": {"provider": "stac", "product": "worldcover"}}
    results.settings["map"]["mask"] = {"source": "cover"}
    methods = results.render_report().get_text("methods")
    assert "AlphaEarth Foundations embeddings (2 dimensions)" in methods
    assert "the forest mask from ESA WorldCover" in methods
    credits = " ".join(PRODUCTS[name].attribution for name in ("alphaearth", "worldcover"))
    assert f"Data: {credits}" in methods


@pytest.mark.parametrize(
    ("channel_name", "expected"),
    [
        ("modis.red", "Reflectance (0 to 1)"),
        ("modis.ndvi", "Index (dimensionless)"),
        ("modis.NBR", "Index (dimensionless)"),
        ("s1.vv", "Backscatter (dB)"),
        ("table.height", "Value (in the input's unit)"),
    ],
)
def test_get_channel_unit_follows_source_and_band(channel_name, expected):
    optical = SourceInfo(("red", "ndvi"), radiometry="surface reflectance", roles={"ndvi": "ndvi"})
    sources = {"modis": optical, "s1": SourceInfo(("vv",), kind="radar")}
    spec = FeaturePipelineSpec(sources, indices={"NBR": ""})
    assert get_channel_unit(spec, channel_name) == expected


def test_release_contains_only_its_year_and_zone(results):
    results.add_maps().add_estimates().add_most_confident_map().add_models()
    report = results.render_report(year=2023, zone="East")
    assert "restricted to the year 2023 and the zone East" in report.get_text()
    assert "divides 2,700 ha of forest in East" in report.get_text("summary")
    for section in ("summary", "map", "areas"):
        for excluded in ("2022", "West", "most confident", "81"):
            assert excluded not in report.get_text(section).replace("2022 to 2023", "")
    assert "2022 to 2023: 0 ha of confident change" in report.get_text("change")
    assert "change" not in results.render_report(year=2022).sections
    assert "side by side" not in report.get_text("models")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"year": 2021}, "2021 is not mapped"), ({"zone": "east"}, "Did you mean 'East'")],
)
def test_write_report_rejects_unknown_year_or_zone(results, options, message):
    results.add_maps([2022])
    with pytest.raises(UserError, match=message):
        results.render_report(**options)
    assert not (results.directory / "report.html").exists()


def test_summary_keeps_released_keys(results):
    summary = results.add_models().summary
    content = summary.to_json()
    assert StudySummary.from_json(content) == summary
    assert set(content) == {
        "simulated", "title", "years", "legend", "recipe", "model", "architecture", "stored_model",
        "best", "models", "explained", "covers", "labels", "scene_dates", "notes",
    }  # fmt: skip
    del content["labels"]["stand_overlap"]  # absent from earlier releases
    assert LabelSummary.from_json(content["labels"]) == summary.labels
    assert set(content["labels"]) == {
        "count", "counts", "folds", "final", "method", "buffer", "block_size",
        "suggested_block_size", "has_shares", "from_raster", "chip_size",
    }  # fmt: skip


def test_write_report_rejects_unfinished_study(tmp_path):
    with pytest.raises(UserError, match="Finish `silvamap run`"):
        write_report(tmp_path, tmp_path / "report.html")


def test_zone_table_is_truncated_between_zones(results, monkeypatch):
    monkeypatch.setattr(areas, "MAX_ZONE_TABLE_CELLS", 8)
    text = results.add_maps().render_report().get_text("areas")
    assert "Hectares of 2 zones, 2023" in text
    assert "zones, 2022" not in text
    assert "The rest are in areas.csv" in text


def test_page_omits_directories_accounts_and_keys(results):
    results.add_maps([2022])
    source = {
        "catalog": "https://user:password@stac.example/v1?key=secret",
        "project": "secret-project",
    }
    results.settings["sources"] = {"s2": source}
    results.provenance["inputs"] = {"/home/a name/plots.csv": {"sha256": "abc123"}}
    results.summary.notes["areas"] = ["See /home/a name/plots.csv and /srv/secret/b.tif, 1/2 ha."]
    report = results.render_report()
    for private_value in (str(results.directory), "secret", "user:password", "/home"):
        assert private_value not in report.get_text()
    assert "See plots.csv and b.tif, 1/2 ha." in report.get_text("provenance")
    assert "sources.s2.catalog stac.example" in report.get_text("provenance")


@pytest.mark.parametrize(
    ("formatter", "value", "expected"),
    [
        (formatters.format_hectares, 21157.8, "21,158"),
        (formatters.format_hectares, 0.04, "0.04"),
        (formatters.format_percent, float("nan"), "–"),
        (formatters.format_percentage_points, -0.0003, "−0.03"),
        (formatters.format_percentage_points, 0.000002, "+0.0002"),
        (formatters.format_percentage_points, -1e-17, "0.0"),
        (formatters.format_si_prefix, 999_900, "1 M"),
        (formatters.format_distance, 231.656, "232\N{NBSP}m"),
        (formatters.format_distance, 2e6, "2,000\N{NBSP}km"),
        (formatters.format_years, [2019, 2020, 2021], "2019 to 2021"),
        (formatters.format_years, [2019, 2020, 2022], "2019, 2020 and 2022"),
    ],
)
def test_formatters_round_and_label_values(formatter, value, expected):
    assert formatter(value) == expected
