"""The report of a small simulated study, against the files that its jobs wrote."""

import pandas as pd
import pytest
from support.studies import run_in_process, write_test_study

from silvamap.models.bundle import read_manifest

pytestmark = pytest.mark.integration


def test_report_agrees_with_result_files(tmp_path, parse_report):
    config = write_test_study(
        tmp_path,
        years=[2021, 2022, 2023],
        split={"block_size": 480, "folds": 2},
        models={
            "lda": None,
            "random-forest": {"trees": 10, "explain": False},
            "ensemble": {"members": ["lda", "random-forest"]},
        },
        map={"model": "ensemble"},
        areas={"groups": {"conifers": ["spruce", "pine"]}},
        report={"coordinates": True},
    )
    output_directory = run_in_process(config)
    report = parse_report(output_directory / "report.html")
    summary = report.get_text("summary")

    weights = read_manifest(output_directory / "models/ensemble/bundle").predictor_state["weights"]
    for name, weight in weights.items():
        assert f"{name} ({weight:.0%})" in summary

    areas = pd.read_csv(output_directory / "areas.csv").query("year == 2023")
    hectares = areas.groupby("level")["mapped_ha"].sum()
    assert f"divides {hectares['class']:.0f} ha" in summary
    assert f"conifers (group) {hectares['group']:.0f}" in summary

    scores = pd.read_csv(output_directory / "year_scores.csv").query("year == 2023")
    single_year, smoothed = scores.sort_values("temporal_smoothing")["accuracy"]
    assert f"2023 {smoothed:.1%} with temporal smoothing, and {single_year:.1%} without" in summary
    assert "Adding 2023 revised" in summary

    fold = pd.read_csv(output_directory / "models/ensemble/folds.csv").iloc[0]
    assert f"{fold['samples']:,} {fold['accuracy']:.1%}" in report.get_text("models")
    assert "Transition matrix of ensemble, 2021 to 2023" in report.get_text("change")
    assert "Year of change, 2021 to 2023" in report.get_text("map")
    assert "Permutation importance for ensemble" in report.get_text("explanations")
    assert "Show on map" in report.get_text("review")
