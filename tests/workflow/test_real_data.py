"""Shortened studies of real data."""

import pandas as pd
import pytest
from support.shared import shared_path
from support.studies import read_map, run_in_process

pytestmark = pytest.mark.system  # trains GDS-Mamba on a real study, which takes minutes


def test_workflow_maps_real_sentinel_2_imagery_from_polygons(tmp_path):
    overrides = {
        "split": {"block_size": 200, "ratios": [6, 2, 2]},
        "models": {"gds-mamba": {"epochs": 10}, "random-forest": {"trees": 50}},
        "output": tmp_path,
    }
    run_in_process(shared_path("acceptance/slovenia.yaml"), overrides)
    scores = pd.read_csv(tmp_path / "comparison.csv", index_col="model")
    assert scores.loc["random-forest", "accuracy"] > 0.8
    assert (scores["accuracy"] > scores["majority_accuracy"]).all()
    assert (scores["accuracy"] > scores["raw_accuracy"] - 0.01).all()
    assert scores["macro_f1"].min() > 0.55
    legend = pd.read_csv(tmp_path / "maps/2017/legend.csv", index_col="class")
    forest_share = (read_map(tmp_path, 2017) == legend.loc["forest", "value"]).mean()
    assert 0.65 < forest_share < 0.9
