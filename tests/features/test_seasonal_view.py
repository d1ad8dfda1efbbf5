import numpy as np
import pytest
from support.cubes import create_optical_info

from silvamap.core.model_inputs import View
from silvamap.core.observations import PixelTimeSeries
from silvamap.core.season import Season
from silvamap.features.pipeline_spec import FeaturePipelineSpec
from silvamap.features.views import build_model_inputs

VIEW = View("seasonal", ("s",))


@pytest.mark.parametrize("year", [2023, 2024])
@pytest.mark.parametrize(
    ("settings", "period_count", "first_day", "day_count"),
    [
        ({}, 23, 0, 365),
        ({"step": 8}, 24, 0, 365),
        ({"step": 92}, 4, 0, 365),
        ({"step": 8, "composite": (5, 6, 7, 8, 9)}, 20, 120, 153),
        ({"step": "month", "composite": (6, 7)}, 2, 151, 61),
        ({"step": "month", "season": Season("11-01", "04-30")}, 6, 0, 181),
    ],
)
def test_seasonal_view_has_medians_of_equal_periods(
    year, settings, period_count, first_day, day_count
):
    spec = FeaturePipelineSpec({"s": create_optical_info("red")}, **settings)
    days = np.arange(len(spec.compute_calendar_months(year)), dtype=np.float32)
    observations = {"s": PixelTimeSeries(days[:, None, None], days[:, None])}
    pixels = build_model_inputs(spec, observations, year, [VIEW])[VIEW]
    expected_centres = first_day + (np.arange(period_count) + 0.5) * day_count / period_count - 0.5
    np.testing.assert_allclose(pixels.days[0], expected_centres, atol=1)
    np.testing.assert_allclose(pixels.values[0, :, 0], expected_centres, atol=2)
