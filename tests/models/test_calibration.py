import json
from dataclasses import replace

import numpy as np
import pytest

from silvamap.core.metrics import compute_calibration_error
from silvamap.models.calibration import Calibration, select_decision_rule, softmax

PRIOR = np.array([0.6, 0.25, 0.12, 0.03])
UNIFORM_PRIOR = np.full(4, 0.25)
PRIOR_WITHOUT_RARE_CLASS = np.array([0.6, 0.25, 0.15, 0])
UNIFORM_PRIOR_WITHOUT_RARE_CLASS = np.array([1, 1, 1, 0]) / 3


def simulate_predictions(sample_count, seed, prior=PRIOR, inverse_temperature=1.0, separation=2.0):
    """Return probabilities and targets. At temperature 1, they are exact for a uniform prior."""
    rng = np.random.default_rng(seed)
    targets = np.eye(len(prior))[rng.choice(len(prior), sample_count, p=prior)]
    features = separation * targets + rng.normal(size=targets.shape)
    return softmax(inverse_temperature * separation * features), targets


def fit_calibration(
    probabilities, targets, trained_prior=UNIFORM_PRIOR, prior=PRIOR, independent_count=None
):
    weights = np.ones(len(targets))
    return Calibration.fit(probabilities, targets, weights, trained_prior, prior, independent_count)


def evaluate_calibration(calibration, **simulation_options):
    """Return the calibration error, and each class's ratio of mapped to true area."""
    probabilities, targets = simulate_predictions(40_000, 99, **simulation_options)
    calibrated = calibration.apply(probabilities)
    predicted = calibration.select_classes(calibrated)
    confidences = calibrated[np.arange(len(predicted)), predicted]
    error = compute_calibration_error(confidences, predicted == targets.argmax(1))
    return error, np.bincount(predicted, minlength=4) / targets.sum(0)


@pytest.mark.parametrize("inverse_temperature", [0.4, 1, 2])
def test_fit_corrects_confidence_and_areas_after_balanced_training(inverse_temperature):
    validation = simulate_predictions(3_000, 0, inverse_temperature=inverse_temperature)
    error, area_ratios = evaluate_calibration(
        fit_calibration(*validation), inverse_temperature=inverse_temperature
    )
    assert error < 0.02
    np.testing.assert_allclose(area_ratios[:-1], 1, atol=0.02)
    assert area_ratios[-1] == pytest.approx(1, abs=0.1)


def test_decision_offsets_restore_the_area_of_a_rare_class():
    calibration = fit_calibration(*simulate_predictions(3_000, 0, separation=1.3))
    _, ratios_without_offsets = evaluate_calibration(calibration.remove_offsets(), separation=1.3)
    _, ratios = evaluate_calibration(calibration, separation=1.3)
    assert ratios_without_offsets[-1] < 0.5
    assert ratios[-1] == pytest.approx(1, abs=0.2)


def test_fit_ignores_the_class_mix_of_the_validation_set():
    calibration = fit_calibration(*simulate_predictions(3_000, 0, PRIOR[::-1]))
    _, area_ratios = evaluate_calibration(calibration)
    np.testing.assert_allclose(area_ratios, 1, atol=0.06)


def test_fit_neither_drops_nor_inflates_a_class_absent_from_50_samples():
    calibrations = (
        fit_calibration(*simulate_predictions(50, seed, PRIOR_WITHOUT_RARE_CLASS))
        for seed in range(9)
    )
    errors, area_ratios = map(np.array, zip(*map(evaluate_calibration, calibrations), strict=True))
    rare_ratios = area_ratios[:, -1]
    assert errors.max() < 0.04
    assert np.median(rare_ratios) == pytest.approx(1, abs=0.12)
    assert rare_ratios.min() > 0.6
    assert rare_ratios.max() < 1.4


def test_fit_without_samples_applies_bayes_rule():
    calibration = fit_calibration(*simulate_predictions(0, 0))
    np.testing.assert_allclose(calibration.apply(UNIFORM_PRIOR), PRIOR, rtol=1e-5)


def test_confident_prediction_outweighs_the_prior_of_a_very_rare_class():
    prior = np.array([0.9, 0.09, 0.00999, 0.00001])
    calibration = fit_calibration(*simulate_predictions(200, 0, prior), prior=prior)
    assert calibration.apply(np.array([0, 0, 0, 1.0])).argmax() == 3


def test_fit_ignores_samples_of_an_untrained_class():
    probabilities, targets = simulate_predictions(2_000, 0, UNIFORM_PRIOR)
    probabilities[:, 3] = 0
    probabilities /= probabilities.sum(1, keepdims=True)
    calibration = fit_calibration(
        probabilities, targets, UNIFORM_PRIOR_WITHOUT_RARE_CLASS, UNIFORM_PRIOR
    )
    assert calibration.inverse_temperature == pytest.approx(1, abs=0.15)
    assert (calibration.apply(probabilities).argmax(1) != 3).all()


def test_fit_recovers_fractional_targets():
    probabilities, _ = simulate_predictions(2_000, 0, UNIFORM_PRIOR, separation=1)
    shares = probabilities * PRIOR / (probabilities @ PRIOR)[:, None]
    calibration = fit_calibration(probabilities, shares, prior=shares.mean(0))
    assert np.abs(calibration.apply(probabilities) - shares).mean() < 0.01


@pytest.mark.parametrize("seed", range(20))
def test_apply_and_select_classes_follow_their_definitions(seed):
    rng = np.random.default_rng(seed)
    class_count = int(rng.integers(1, 12))
    bias, offsets = (tuple(rng.normal(size=class_count).tolist()) for _ in range(2))
    calibration = Calibration(float(rng.uniform(0.3, 3)), bias, offsets, 1e-3)
    probabilities = rng.dirichlet(np.full(class_count, 0.5), (6, 50))
    probabilities[2, 3] = np.nan
    is_finite = np.isfinite(probabilities[..., 0])
    calibrated = calibration.apply(probabilities)
    assert np.isnan(calibrated[2, 3]).all()
    assert calibrated[is_finite].min() >= 0
    np.testing.assert_allclose(calibrated[is_finite].sum(-1), 1, atol=1e-5)
    scores = calibration.inverse_temperature * np.log(probabilities + 1e-3) + bias + offsets
    expected_classes = np.where(is_finite, scores.argmax(-1), -1)
    np.testing.assert_array_equal(calibration.select_map_classes(calibrated), expected_classes)
    assert calibration.apply(probabilities[:0]).shape == (0, 50, class_count)
    assert Calibration.from_json(json.loads(json.dumps(calibration.to_json()))) == calibration


def test_fit_ignores_duplicate_stand_pixels():
    probabilities, targets = simulate_predictions(60, 0)
    stand_indices = np.repeat(np.arange(60), 40)
    expected = fit_calibration(probabilities, targets)
    actual = fit_calibration(
        probabilities[stand_indices], targets[stand_indices], independent_count=60
    )
    assert actual.inverse_temperature == pytest.approx(expected.inverse_temperature, abs=1e-3)
    np.testing.assert_allclose(actual.bias, expected.bias, atol=1e-3)


def test_predicted_counts_match_summed_probabilities_with_few_stands():
    probabilities, targets = simulate_predictions(3000, 0)
    calibration = fit_calibration(probabilities, targets, independent_count=50)
    calibrated = calibration.apply(probabilities)
    predicted_counts = np.bincount(calibration.select_classes(calibrated))
    np.testing.assert_allclose(predicted_counts, calibrated.sum(0), rtol=0.12)


def test_decision_offsets_change_the_class_but_not_the_probabilities():
    calibration = Calibration(1.0, (0.0, 0.0), (0.0, 1.2))
    calibrated = calibration.apply(np.array([0.75, 0.25]))
    np.testing.assert_allclose(calibrated, [0.75, 0.25], rtol=1e-6)
    assert calibration.select_classes(calibrated) == 1
    assert calibration.remove_offsets().select_classes(calibrated) == 0


def test_decision_offsets_shrink_to_a_power_of_the_prior_with_the_effective_sample_size():
    validation = simulate_predictions(3000, 0, separation=1.3)
    small_range, large_range = (
        np.ptp(
            fit_calibration(*validation, independent_count=count).decision_offsets
            + 0.3 * np.log(PRIOR)
        )
        for count in (1, 3000)
    )
    assert small_range < 0.15 * large_range


def test_select_decision_rule_keeps_offsets_that_lose_by_chance_on_few_samples():
    calibration = fit_calibration(*simulate_predictions(3_000, 0, separation=1.3))
    for seed in range(20):
        probabilities, targets = simulate_predictions(60, seed, separation=1.3)
        selected = select_decision_rule(calibration, probabilities, targets.argmax(1))
        assert evaluate_calibration(selected, separation=1.3)[1][-1] > 0.7


def test_select_decision_rule_keeps_offsets_of_an_unshifted_model_that_cost_little_accuracy():
    # The offset gains 4 of the 10 rare samples and loses 13 of the 90 common ones.
    rare_probabilities = np.repeat([0.1, 0.4, 0.4, 0.6, 0.1], [77, 13, 4, 1, 5])
    probabilities = np.column_stack([1 - rare_probabilities, rare_probabilities])
    labels = np.repeat([0, 1], [90, 10])
    calibration = Calibration(1.0, (0.0, 0.0), (0.0, 0.6))
    selected = select_decision_rule(calibration, probabilities, labels, independent_count=20)
    assert selected.decision_offsets[1] > 0


def test_untrained_class_gets_no_offset_and_zero_probability():
    validation = simulate_predictions(30, 0, PRIOR_WITHOUT_RARE_CLASS)
    calibration = fit_calibration(
        *validation, UNIFORM_PRIOR_WITHOUT_RARE_CLASS, PRIOR_WITHOUT_RARE_CLASS
    )
    assert (calibration.bias[3], calibration.decision_offsets[3]) == (0, 0)
    calibration = replace(calibration, untrained_classes=(3,))
    assert calibration.apply(np.array([0, 0, 0.01, 0.99]))[3] == 0


@pytest.mark.parametrize("field", ["decision_offsets", "bias"])
def test_select_decision_rule_discards_a_rule_that_lowers_accuracy(field):
    probabilities, targets = simulate_predictions(500, 0, UNIFORM_PRIOR)
    calibration = replace(Calibration.create_identity(4), **{field: (0.0, 0.0, 0.0, 6.0)})
    selected = select_decision_rule(calibration, probabilities, targets.argmax(1))
    predicted = selected.select_classes(selected.apply(probabilities))
    np.testing.assert_array_equal(predicted, probabilities.argmax(1))


def test_select_decision_rule_restores_rare_class_of_a_partly_balanced_model():
    probabilities, targets = simulate_predictions(4000, 0, separation=1.3)
    probabilities *= PRIOR**0.25
    probabilities /= probabilities.sum(1, keepdims=True)
    labels = targets.argmax(1)
    shifted = fit_calibration(*simulate_predictions(0, 0))
    selected = select_decision_rule(shifted, probabilities, labels)

    def measure_rare_area_ratio(predicted):
        return (predicted == 3).sum() / (labels == 3).sum()

    calibrated = shifted.apply(probabilities)
    assert measure_rare_area_ratio(probabilities.argmax(1)) > 2.5
    assert measure_rare_area_ratio(shifted.select_classes(calibrated)) < 0.2
    assert 0.67 < measure_rare_area_ratio(selected.select_classes(calibrated)) < 1.05
    np.testing.assert_array_equal(selected.apply(probabilities), calibrated)
