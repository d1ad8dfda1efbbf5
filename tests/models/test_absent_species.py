"""The area of applicability on the simulated landscape. `pytest -s` prints the rates."""

from datetime import date, timedelta

import numpy as np
import pytest
from support.cubes import create_grid

from silvamap.models.applicability import Applicability

pytest.importorskip("pydantic")

from silvamap.sources.simulated import CLASSES, Landscape
from silvamap.sources.simulated.sensors import SensorModel

BANDS = ("blue", "green", "red", "nir", "swir1", "swir2")
ACQUISITION_DAYS = np.arange(3, 365, 5)
STEP_DAYS = np.arange(8, 365, 16)
PIXEL_COUNT = 6000
MAX_FALSE_ALARM_RATE = 0.035
# Spruce is fir without its summer contrast, so it lies within the variation of mixed fir stands.
MIN_DETECTION_RATES = {
    "spruce": 0.04,
    "fir": 0.5,
    "pine": 0.45,
    "larch": 0.4,
    "beech": 0.75,
    "oak": 0.5,
    "birch": 0.7,
    "non-forest": 0.98,
}


@pytest.fixture(scope="module")
def landscape_samples():
    """Cloudy series interpolated to 23 steps, their class fractions, and blocks of 900 m."""
    rows, columns = np.random.default_rng(1).integers(600, size=(2, PIXEL_COUNT))
    points = Landscape(1).sample_pixels(create_grid(600, 600, resolution=30), rows, columns)
    sensor = SensorModel(points, 2022)
    reflectances = []
    clear_masks = []
    for day in ACQUISITION_DAYS.tolist():
        sky = sensor.simulate_sky(str(day), date(2022, 1, 1) + timedelta(day), 0, True)
        reflectances.append(sensor.simulate_reflectance(str(day), BANDS, day, sky))
        clear_masks.append(~(sky.cloud | sky.shadow | sky.snow | sky.outside_swath))
    pixels = zip(np.transpose(reflectances), np.transpose(clear_masks), strict=True)
    series = [
        [np.interp(STEP_DAYS, ACQUISITION_DAYS[is_clear], band[is_clear]) for band in bands]
        for bands, is_clear in pixels
    ]
    features = np.float32(series).swapaxes(1, 2).reshape(PIXEL_COUNT, -1)
    return features, points.compute_class_fractions(2022), rows // 30 * 20 + columns // 30


@pytest.mark.parametrize("class_name", CLASSES)
def test_applicability_detects_a_class_absent_from_training(landscape_samples, class_name):
    features, class_fractions, blocks = landscape_samples
    labels = class_fractions.argmax(0)
    absent_label = CLASSES.index(class_name)
    lacks_class = class_fractions[absent_label] == 0
    is_held_out = blocks % 7 < 3
    is_training = ~is_held_out & lacks_class
    applicability = Applicability.fit(
        features[is_training],
        labels[is_training],
        blocks[is_training],
        seed=0,
        series_shape=(len(STEP_DAYS), len(BANDS)),
    )
    is_outside = applicability.compute_dissimilarity(features) > 1
    detection_rate = is_outside[labels == absent_label].mean()
    false_alarm_rate = is_outside[is_held_out & lacks_class].mean()
    print(f"\n{class_name}: {detection_rate:.0%} detected, {false_alarm_rate:.1%} false alarms")
    assert false_alarm_rate < MAX_FALSE_ALARM_RATE
    assert detection_rate > max(MIN_DETECTION_RATES[class_name], 2 * false_alarm_rate)
