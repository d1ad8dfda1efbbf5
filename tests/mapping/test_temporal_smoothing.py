from itertools import pairwise, product

import numpy as np
import pytest

from silvamap.config.mapping import TemporalSmoothingSettings
from silvamap.core.legend import Legend
from silvamap.core.status import PixelStatus
from silvamap.mapping.postprocessing import QUANTIZATION_LEVELS
from silvamap.mapping.temporal_smoothing import (
    PROBABILITY_FLOOR,
    TemporalSmoother,
    YearlyPredictions,
    build_transition_matrix,
    compute_year_weights,
    find_frequent_transitions,
    quantize_probabilities,
)

LEGEND = Legend.from_names(["beech", "spruce", "open"], non_forest=["open"])
TRANSITIONS = build_transition_matrix(TemporalSmoothingSettings(), LEGEND)
BEECH, SPRUCE, OPEN = [0.9, 0.09, 0.01], [0.09, 0.9, 0.01], [0.02, 0.02, 0.96]
NO_PREDICTION = [np.nan] * 3


def smooth_series(
    series,
    years=None,
    statuses=None,
    counts=20,
    dissimilarities=1,
    transitions=TRANSITIONS,
    **options,
):
    """Return the pooled probabilities (years, classes) of one pixel."""
    shape = len(series), 1
    predictions = YearlyPredictions(
        quantize_probabilities(np.array(series, np.float32))[:, None],
        np.resize(np.array(statuses or PixelStatus.MAPPED, np.uint8), shape),
        np.resize(np.array(counts, np.uint16), shape),
        np.resize(np.array(dissimilarities, np.float32), shape),
    )
    years = tuple(years or range(2000, 2000 + len(series)))
    smoother = TemporalSmoother(years, transitions, LEGEND.forest_flags, (0.0,) * 3, **options)
    return smoother.apply(predictions)[:, 0] / QUANTIZATION_LEVELS


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([BEECH, BEECH, SPRUCE, BEECH], [0, 0, 0, 0]),
        ([BEECH, BEECH, BEECH, SPRUCE], [0, 0, 0, 0]),
        ([BEECH, BEECH, BEECH, OPEN], [0, 0, 0, 2]),
        ([BEECH, BEECH, OPEN, OPEN, SPRUCE, SPRUCE], [0, 0, 2, 2, 1, 1]),
        ([BEECH] * 6 + [SPRUCE] * 6, [0] * 6 + [1] * 6),
    ],
)
def test_smoothing_removes_noise_and_dates_change(series, expected):
    assert smooth_series(series).argmax(1).tolist() == expected


def test_one_year_is_unchanged():
    assert smooth_series([[0.5, 0.25, 0.25]]).tolist() == [[0.5, 0.25, 0.25]]


def test_persistent_error_does_not_become_certain():
    assert 0.7 < smooth_series([[0.7, 0.3, 0]] * 10)[0, 0] < 0.85


def test_shares_are_averaged():
    pooled = smooth_series([[0.75, 0.25, 0], [0.5, 0.5, 0]], has_shares=True)
    assert pooled.tolist() == [[0.625, 0.375, 0]] * 2


def test_compute_year_weights_fall_with_the_median_dissimilarity():
    dissimilarities = [[0.4, 0.4, 9], [0.5, 0.5, np.nan], [1.5, 1.5, 0], [np.nan] * 3]
    weights = compute_year_weights(np.array(dissimilarities))
    assert weights == pytest.approx([1, 0.8**4, 0.1, 0.1])


def test_year_weights_decide_a_period_but_do_not_hide_a_clearing():
    pooled = smooth_series([BEECH, SPRUCE, SPRUCE, OPEN], year_weights=(1, 0.1, 0.1, 0.1))
    assert pooled.argmax(1).tolist() == [0, 0, 0, 2]


def test_rates_scale_with_the_gap_between_years():
    assert len(set(smooth_series([BEECH, SPRUCE], [2000, 2001]).argmax(1))) == 1
    assert smooth_series([BEECH, SPRUCE], [1970, 2060]).argmax(1).tolist() == [0, 1]


def test_poorly_covered_year_has_little_weight():
    series = [[0.7, 0.3, 0], SPRUCE]
    assert smooth_series(series)[0].argmax() == 1
    assert smooth_series(series, counts=[40, 2])[0].argmax() == 0
    statuses = [PixelStatus.MAPPED, PixelStatus.INCOMPLETE]
    assert smooth_series(series, statuses=statuses)[0].argmax() == 0


def test_dissimilar_year_has_little_weight_unless_it_shows_a_change():
    assert smooth_series([[0.7, 0.3, 0], SPRUCE], dissimilarities=[0.5, 2])[1].argmax() == 0
    assert smooth_series([BEECH, OPEN], dissimilarities=[0.5, 20]).argmax(1).tolist() == [0, 2]


@pytest.mark.parametrize(("dissimilarity", "expected"), [(0.9, [0, 1]), (1.1, [0, 0])])
def test_one_extrapolated_year_cannot_change_the_species(dissimilarity, expected):
    pooled = smooth_series([[1, 0, 0], [0, 1, 0]], dissimilarities=[0.5, dissimilarity])
    assert pooled.argmax(1).tolist() == expected


@pytest.mark.parametrize(("status", "expected"), [("UNOBSERVED", 0), ("MASKED", 1)])
def test_year_without_prediction_stays_empty(status, expected):
    statuses = [PixelStatus.MAPPED, PixelStatus[status], PixelStatus.MAPPED]
    pooled = smooth_series([BEECH, NO_PREDICTION, [0.4, 0.6, 0]], statuses=statuses)
    assert not pooled[1].any()
    assert pooled[2].argmax() == expected


@pytest.mark.parametrize("seed", range(20))
def test_segments_follow_the_most_probable_path(seed):
    rng = np.random.default_rng(seed)
    series = rng.multinomial(QUANTIZATION_LEVELS, rng.dirichlet([0.3] * 3, 5)) / QUANTIZATION_LEVELS
    transitions = rng.dirichlet([1] * 3, 3) * 0.2 + 0.8 * np.eye(3)

    def score_path(path):
        evidence = np.log(series[range(5), path] + PROBABILITY_FLOOR).sum()
        return evidence + sum(np.log(transitions[pair]) for pair in pairwise(path))

    path = max(product(range(3), repeat=5), key=score_path)
    pooled = smooth_series(series, transitions=transitions)
    assert np.diff(pooled, axis=0).any(1).tolist() == (np.diff(path) != 0).tolist()
    np.testing.assert_allclose(pooled.sum(1), 1, atol=1e-3)


def test_transition_matrix_has_the_odds_of_the_settings():
    settings = TemporalSmoothingSettings(species_rate=0.01, loss_rate=0.02, gain_rate=0.1)
    odds = np.array([[1, 0.01, 0.02], [0.01, 1, 0.02], [0.1, 0.1, 1]])
    expected = odds / [[1.03], [1.03], [1.2]]
    np.testing.assert_allclose(build_transition_matrix(settings, LEGEND), expected)


def test_dynamic_classes_alternate_freely():
    classes = np.full((4, 300), 2)
    classes[:, :200] = (np.arange(4)[:, None] + np.arange(200)) % 2  # a rotation of two crops
    classes[1, -3:] = 0  # errors in the stable class
    levels = quantize_probabilities(np.eye(3, dtype=np.float32)[classes])
    is_frequent = find_frequent_transitions(range(2000, 2004), levels)
    assert is_frequent.tolist() == [[True, True, False]] * 2 + [[False] * 3]
    transitions = build_transition_matrix(TemporalSmoothingSettings(), LEGEND, is_frequent)
    pooled = smooth_series([BEECH, SPRUCE, BEECH], transitions=transitions)
    assert pooled.argmax(1).tolist() == [0, 1, 0]
