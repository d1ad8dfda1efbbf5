import json
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from silvamap.config.features import FeatureSettings
from silvamap.config.labels import SampleSettings
from silvamap.core.model_inputs import View
from silvamap.core.season import Season
from silvamap.features.pipeline_spec import FeaturePipelineSpec, build_pipeline_spec
from silvamap.features.views import build_model_inputs
from silvamap.sampling.labels.table import read_sample_table

DAYS = [0, 2, 3, 7, 40, 41, 90, 200, 203, 364]
SAMPLE_COUNT = 6


def read_table(directory, days_by_sample):
    rows = [
        (sample, "ab"[sample % 2], date(2021, 1, 1) + timedelta(day), (day % 7 + sample) / 20)
        for sample, days in enumerate(days_by_sample)
        for day in days
    ]
    table = pd.DataFrame(rows, columns=["id", "species", "date", "evi"])
    table.to_csv(directory / "table.csv", index=False)
    settings = SampleSettings(
        path=directory / "table.csv", id="id", date="date", bands=["evi"], class_field="species"
    )
    _, infos, observations = read_sample_table(settings, Season())
    return table, infos, observations


def test_shared_irregular_dates_are_the_steps_of_the_regular_series(tmp_path):
    table, infos, observations = read_table(tmp_path, [DAYS] * SAMPLE_COUNT)
    spec = build_pipeline_spec(FeatureSettings(), infos, Season(), None)
    assert FeaturePipelineSpec.from_json(json.loads(json.dumps(spec.to_json()))) == spec
    (pixels,) = build_model_inputs(spec, observations, 2021, [View("regular", ("table",))]).values()
    assert pixels.days[0].tolist() == DAYS
    np.testing.assert_allclose(pixels.values.ravel(), table["evi"], rtol=1e-6)
    assert spec.compute_step_indices(2024)[[4, 6, 23, 24, 150, 365]].tolist() == [2, 3, 3, 4, -1, 9]
    assert build_pipeline_spec(FeatureSettings(step=30), infos, Season(), None).step == 30


@pytest.mark.parametrize(
    "days_by_sample",
    [
        [[0, 50, 110, 200, 300]] * SAMPLE_COUNT,
        [[day + 9 * sample for day in DAYS[:-1]] for sample in range(SAMPLE_COUNT)],
    ],
    ids=["sparse", "not shared"],
)
def test_other_dates_keep_equal_steps(tmp_path, days_by_sample):
    _, infos, _ = read_table(tmp_path, days_by_sample)
    assert build_pipeline_spec(FeatureSettings(), infos, Season(), None).step == 16
