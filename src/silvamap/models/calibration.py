"""Probability calibration: prior-shift correction, temperature scaling and decision offsets.

Library calibrators fit the class mix of the validation set. Here the target prior is known, and
the fit is regularised by the effective sample size, so this is written by hand.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from silvamap.core import metrics
from silvamap.models.class_weights import (
    compute_class_totals,
    compute_effective_sample_size,
    has_fractional_targets,
    scale_to_effective_sample_size,
)

# Divided among the classes. A forest's probability of 0 means "less than one vote".
MAX_TOTAL_PROBABILITY_FLOOR = 0.01
MAX_CALIBRATION_SAMPLES = 20_000
# Standard deviations of the normal priors on the fitted parameters.
LOG_TEMPERATURE_STD = 1.0
SHIFT_STRENGTH_STD = 0.5
BIAS_STD = 0.2
OFFSET_STD = 0.5
# Before any evidence, offsets undo this power of the class shares.
EXPECTED_OFFSET_EXPONENT = 0.3
SOFT_ARGMAX_TEMPERATURE = 0.1  # makes the fit of the offsets smooth and convex
HALF_OFFSET_SAMPLE_COUNT = 10  # independent validation samples that count as much as that prior
MIN_ACCURACY_GAIN = 0.01
RAW_RULE_FRACTIONS = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Calibration:
    """Maps raw to calibrated probabilities, and those to a class.

    The calibrated probabilities are
    `softmax(inverse_temperature * log(raw + probability_floor) + bias)`.

    The most probable class would underestimate the area of every rare class, so the mapped class
    maximises `log(probability) + decision_offsets`. The offsets change no probability.
    `untrained_classes` had no training samples, and their probability is 0.
    """

    inverse_temperature: float
    bias: tuple[float, ...]
    decision_offsets: tuple[float, ...]
    probability_floor: float = 1e-12
    untrained_classes: tuple[int, ...] = ()

    @staticmethod
    def create_identity(class_count: int) -> Calibration:
        return Calibration(1.0, (0.0,) * class_count, (0.0,) * class_count)

    @staticmethod
    def fit(
        probabilities: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        trained_prior: np.ndarray,
        prior: np.ndarray,
        independent_count: int | None = None,
    ) -> Calibration:
        """Fit a calibration to validation samples.

        Bayes' rule shifts the model from `trained_prior` to `prior` (Saerens et al. 2002). The
        samples adjust that shift in proportion to their number. Without samples it is unchanged.

        Args:
            probabilities: Raw probabilities (samples, classes).
            targets: Class shares (samples, classes), one-hot for labels.
            weights: Sample weights (samples,).
            trained_prior: The class shares in the training loss. A class with share 0 keeps its
                raw probability and gets no offset.
            prior: The class shares of the area to map.
            independent_count: The effective sample size, since the errors of a stand's pixels are
                correlated. By default, all samples are independent.
        """
        trained_prior = np.asarray(trained_prior, float)
        prior = np.asarray(prior, float)
        prior = np.maximum(prior / prior.sum(), 1e-6)
        class_count = len(prior)
        is_trained = trained_prior > 0
        prior_shift = np.log(prior / np.where(is_trained, trained_prior, prior))
        # Samples of an untrained class say nothing about the confidence in the other classes.
        indices = np.flatnonzero((weights > 0) & is_trained[targets.argmax(1)])
        if not len(indices):
            identity = Calibration.create_identity(class_count)
            return replace(identity, bias=tuple(prior_shift.tolist()))
        indices = np.random.default_rng(0).permutation(indices)[:MAX_CALIBRATION_SAMPLES]
        # Low enough that a confident prediction of a very rare class outweighs the prior shift.
        floor = float(
            min(MAX_TOTAL_PROBABILITY_FLOOR / class_count, np.exp(-np.ptp(prior_shift) - 3))
        )
        logits = np.log(probabilities[indices].astype(float) + floor)[:, is_trained]
        targets = targets[indices][:, is_trained]
        weights = scale_to_effective_sample_size(weights[indices], independent_count)
        effective_size = weights.sum()
        # The validation blocks have their own class mix, which must not become the map's.
        class_totals = compute_class_totals(targets, weights)
        oversampling = (class_totals + 1) / (prior[is_trained] * effective_size + 1)
        bias = np.zeros(class_count)
        inverse_temperature, bias[is_trained] = _fit_temperature_and_bias(
            logits, targets, weights, prior_shift[is_trained], np.log(oversampling)
        )
        offsets = np.zeros(class_count)
        if not has_fractional_targets(targets):
            # Predicted counts are matched to probabilities, not labels, so every pixel counts.
            weights = scale_to_effective_sample_size(weights, None) * (targets @ (1 / oversampling))
            calibrated_logits = inverse_temperature * logits + bias[is_trained]
            log_prior = np.log(prior[is_trained])
            expected = EXPECTED_OFFSET_EXPONENT * (log_prior.mean() - log_prior)
            deviations = _fit_offset_deviations(calibrated_logits, weights, expected)
            offsets[is_trained] = expected + _compute_shrinkage(effective_size) * deviations
        return Calibration(
            inverse_temperature, tuple(bias.tolist()), tuple(offsets.tolist()), floor
        )

    def apply(self, probabilities: np.ndarray) -> np.ndarray:
        """Return float32 calibrated probabilities for raw ones (..., classes). NaN stays NaN."""
        # Classes come first, as reductions over a short last axis are several times slower.
        raw = np.array(probabilities.reshape(-1, len(self.bias)).T, np.float32, order="C")
        bias = np.array(self.bias, np.float32)
        bias[list(self.untrained_classes)] = -np.inf
        calibrated = softmax(
            self.inverse_temperature * np.log(raw + self.probability_floor) + bias[:, None], axis=0
        )
        return np.ascontiguousarray(calibrated.T).reshape(probabilities.shape)

    def select_classes(self, calibrated: np.ndarray) -> np.ndarray:
        """Return the class index for `calibrated` probabilities of shape (..., classes)."""
        if any(self.decision_offsets):
            calibrated = calibrated * np.exp(np.array(self.decision_offsets, np.float32))
        return calibrated.argmax(-1)

    def select_map_classes(self, calibrated: np.ndarray) -> np.ndarray:
        """Return `select_classes(calibrated)` as int16, with -1 where `calibrated` is NaN."""
        classes = self.select_classes(calibrated).astype(np.int16)
        classes[np.isnan(calibrated[..., 0])] = -1
        return classes

    def remove_offsets(self) -> Calibration:
        return replace(self, decision_offsets=(0.0,) * len(self.bias))

    def to_json(self) -> dict[str, Any]:
        return {
            "power": self.inverse_temperature,
            "bias": self.bias,
            "decision_offsets": self.decision_offsets,
            "floor": self.probability_floor,
            "untrained_classes": self.untrained_classes,
        }

    @staticmethod
    def from_json(content: dict[str, Any]) -> Calibration:
        return Calibration(
            inverse_temperature=content["power"],
            bias=tuple(content["bias"]),
            decision_offsets=tuple(content["decision_offsets"]),
            probability_floor=content["floor"],
            untrained_classes=tuple(content.get("untrained_classes", ())),  # not in format 1
        )


def select_decision_rule(
    calibration: Calibration,
    raw_probabilities: np.ndarray,
    labels: np.ndarray,
    independent_count: int | None = None,
    weights: np.ndarray | None = None,
) -> Calibration:
    """Select the decision offsets that score best on validation samples.

    The fitted offsets are kept unless the most probable class scores clearly higher: the best of
    several rules on a few stands is mostly best by chance. A model that follows its class weights
    only in part, as a forest does, loses its rare classes to the prior shift. So a rule
    interpolated towards the raw argmax is used if it scores higher, is no less accurate, and has
    class totals closer to those of `labels`. The raw argmax itself is used if it scores higher, and
    is more accurate than both that rule and the most probable class. The calibrated probabilities
    are the same in every case.

    Args:
        calibration: The result of `Calibration.fit`.
        raw_probabilities: Shape (samples, classes).
        labels: Class indices (samples,).
        independent_count: The effective sample size. By default, all samples are independent.
        weights: Per sample, to give the samples the class mix of the area.

    Returns:
        `calibration` with the selected offsets.
    """
    calibrated = calibration.apply(raw_probabilities)
    class_count = raw_probabilities.shape[1]

    @cache
    def compute_confusion(rule: Calibration) -> np.ndarray:
        predicted = rule.select_classes(calibrated)
        return metrics.compute_confusion_matrix(labels, predicted, class_count, weights)

    def score_rule(rule: Calibration) -> np.ndarray:
        return compute_accuracy_and_macro_f1(compute_confusion(rule))

    def measure_area_error(rule: Calibration) -> float:
        matrix = compute_confusion(rule)
        return float(np.abs(matrix.sum(0) - matrix.sum(1)).sum())

    def interpolate_to_raw(fraction: float) -> Calibration:
        offsets = np.array(calibration.decision_offsets)
        offsets = (1 - fraction) * offsets - fraction * np.array(calibration.bias)
        return replace(calibration, decision_offsets=tuple(offsets.tolist()))

    effective_size = compute_effective_sample_size(len(labels), independent_count)
    margin = 1 / np.sqrt(max(effective_size, 1))  # about the standard error of the summed scores
    best_rule = calibration
    most_probable_rule = calibration.remove_offsets()
    if score_rule(most_probable_rule).sum() > score_rule(calibration).sum() + margin:
        best_rule = most_probable_rule
    shrinkage = _compute_shrinkage(effective_size)
    closer_rules = [
        rule
        for rule in (interpolate_to_raw(shrinkage * fraction) for fraction in RAW_RULE_FRACTIONS)
        if measure_area_error(rule) < measure_area_error(best_rule)
        and score_rule(rule)[0] >= score_rule(best_rule)[0]
    ]
    best_rule = max([best_rule, *closer_rules], key=lambda rule: score_rule(rule).sum())
    raw_rule = interpolate_to_raw(1)
    # Offsets cost some accuracy by design, which is no evidence against the prior shift.
    shifted_accuracy = max(score_rule(best_rule)[0], score_rule(most_probable_rule)[0])
    is_more_accurate = score_rule(raw_rule)[0] > shifted_accuracy + MIN_ACCURACY_GAIN
    if is_more_accurate and score_rule(raw_rule).sum() > score_rule(best_rule).sum():
        best_rule = raw_rule
    return best_rule


def compute_accuracy_and_macro_f1(confusion_matrix: np.ndarray) -> np.ndarray:
    """Return the two scores by which post-processing is selected; 0 without samples."""
    scores = metrics.compute_overall_scores(confusion_matrix)
    return np.nan_to_num([scores["accuracy"], scores["macro_f1"]])


def softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def compute_temperature_scaled_loss(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> float:
    """Return the cross-entropy at the best temperature: the loss that calibration leaves."""

    def compute_loss(inverse_temperature: float) -> float:
        log_probabilities = np.log(softmax(inverse_temperature * logits) + 1e-30)
        return float(-np.average((targets * log_probabilities).sum(-1), weights=weights))

    return min(map(compute_loss, np.geomspace(0.2, 3, 15).tolist()))


def _compute_shrinkage(effective_size: float) -> float:
    return effective_size / (effective_size + HALF_OFFSET_SAMPLE_COUNT)


def _fit_temperature_and_bias(
    logits: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    prior_shift: np.ndarray,
    log_oversampling: np.ndarray,
) -> tuple[float, np.ndarray]:
    """Return the maximum a posteriori inverse temperature and class biases.

    The parameters are the log inverse temperature, the change in the strength of `prior_shift`,
    and one residual bias per class.
    """
    from scipy.optimize import minimize

    # Label smoothing worth one sample keeps an error-free validation set from implying certainty.
    targets = targets + (softmax(logits / 2) - targets) / (weights.sum() + 1)
    stds = np.array([LOG_TEMPERATURE_STD, SHIFT_STRENGTH_STD, *[BIAS_STD] * len(prior_shift)])

    def unpack_parameters(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        return float(np.exp(parameters[0])), (1 + parameters[1]) * prior_shift + parameters[2:]

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        inverse_temperature, bias = unpack_parameters(parameters)
        posterior = softmax(inverse_temperature * logits + bias + log_oversampling)
        loss = -weights @ (targets * np.log(posterior + 1e-300)).sum(1)
        residuals = weights[:, None] * (posterior - targets)
        bias_gradient = residuals.sum(0)
        temperature_gradient = inverse_temperature * (residuals * logits).sum()
        gradient = np.array([temperature_gradient, bias_gradient @ prior_shift, *bias_gradient])
        return loss + np.square(parameters / stds).sum() / 2, gradient + parameters / stds**2

    bounds = [(-3, 3)] * len(stds)
    result = minimize(compute_loss_and_gradient, np.zeros(len(stds)), jac=True, bounds=bounds)
    return unpack_parameters(result.x)


def _fit_offset_deviations(
    logits: np.ndarray, weights: np.ndarray, expected_offsets: np.ndarray
) -> np.ndarray:
    """Return what to add to `expected_offsets`, for each class's count to equal its probability."""
    from scipy.optimize import minimize

    expected_counts = weights @ softmax(logits)

    def compute_loss_and_gradient(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        scores = (logits + expected_offsets + offsets) / SOFT_ARGMAX_TEMPERATURE
        assignments = softmax(scores)
        soft_maxima = SOFT_ARGMAX_TEMPERATURE * (scores.max(1) - np.log(assignments.max(1)))
        penalty = offsets @ offsets / OFFSET_STD**2 / 2
        loss = weights @ soft_maxima - expected_counts @ offsets + penalty
        return loss, weights @ assignments - expected_counts + offsets / OFFSET_STD**2

    initial_offsets = np.zeros(len(expected_counts))
    return minimize(compute_loss_and_gradient, initial_offsets, jac=True, method="L-BFGS-B").x
