"""Temporal smoothing: a hidden Markov model over each pixel's yearly class probabilities.

The Viterbi path divides a pixel's years into segments of one class, and the probabilities are
pooled within each segment. The model's own posterior is not used: it assumes independent errors,
so ten years of one error would become certainty.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import njit

from silvamap.config.mapping import TemporalSmoothingSettings
from silvamap.core.legend import Legend
from silvamap.core.status import PixelStatus
from silvamap.mapping.postprocessing import QUANTIZATION_LEVELS

# Added to each probability, which bounds the evidence of one year against a class.
PROBABILITY_FLOOR = 0.001
# Outside the area of applicability a model can be confidently wrong, so this share of the
# probability of forest is added to each species, and likewise for non-forest classes.
EXTRAPOLATION_FLOOR = 0.02
ERROR_CORRELATION = 0.5  # between two years' errors at one pixel
INCOMPLETE_WEIGHT = 0.25  # of a year with the status INCOMPLETE, if it is classified at all
MIN_DISSIMILARITY = 0.3  # a year that is closer to the training samples gets no more weight
MAX_MEDIAN_DISSIMILARITY = 2.0  # also that of a year without a classified pixel in the sample
YEAR_WEIGHT_EXPONENT = 4
MIN_YEAR_WEIGHT = 0.1
# Shares of a class's confident pixels that confidently have another class a year later.
MAX_NOISE_RATE = 0.25
MAX_STABLE_RATE = 0.05
MIN_DYNAMIC_CHANGE_SHARE = 0.03  # of all confident pixels; errors in a rare class stay below it
MIN_CONFIDENCE = 0.8
MIN_CONFIDENT_PIXEL_COUNT = 30
_MASKED_WEIGHT = np.float32(-1)


class YearlyPredictions(NamedTuple):
    """Single-year predictions of the same pixels, in ascending order of year.

    Attributes:
        levels: uint16 (years, pixels, classes): calibrated probabilities in `QUANTIZATION_LEVELS`.
            They are all 0 where a pixel has no prediction.
        statuses: `PixelStatus` values (years, pixels).
        observation_counts: The clear observations (years, pixels).
        dissimilarities: The dissimilarity indices (years, pixels).
    """

    levels: np.ndarray
    statuses: np.ndarray
    observation_counts: np.ndarray
    dissimilarities: np.ndarray

    def drop_last_year(self) -> YearlyPredictions:
        return YearlyPredictions(*(array[:-1] for array in self))


@dataclass(frozen=True)
class TemporalSmoother:
    """Pools each pixel's probabilities over the years in which its class is unchanged.

    Attributes:
        years: Ascending, with any gaps.
        transitions: The probabilities (classes, classes) of going from one class to another
            within one year. Each row sums to 1.
        is_forest: By class.
        decision_offsets: Those of the calibration, by class.
        has_shares: Whether the probabilities are species shares, which are only averaged.
        year_weights: From `compute_year_weights`. By default all years count equally.
    """

    years: tuple[int, ...]
    transitions: np.ndarray
    is_forest: tuple[bool, ...]
    decision_offsets: tuple[float, ...]
    has_shares: bool = False
    year_weights: tuple[float, ...] | None = None

    def apply(self, predictions: YearlyPredictions) -> np.ndarray:
        """Return the pooled `predictions.levels`. A year without a prediction gets none."""
        class_count = len(self.transitions)
        steps = [np.linalg.matrix_power(self.transitions, gap) for gap in np.diff(self.years)]
        log_transitions = np.log(np.reshape(steps, (-1, class_count, class_count)) + 1e-30)
        probabilities = np.arange(QUANTIZATION_LEVELS + 1) / QUANTIZATION_LEVELS
        dissimilarities = np.fmax(predictions.dissimilarities, np.float32(MIN_DISSIMILARITY))
        year_weights = np.array(self.year_weights or [1] * len(self.years), np.float32)
        return _smooth_pixels(
            predictions.levels,
            _compute_weights(predictions),
            dissimilarities > 1,
            year_weights[:, None] / dissimilarities**2,
            np.array(self.is_forest),
            np.log(probabilities + PROBABILITY_FLOOR).astype(np.float32),
            np.array(self.decision_offsets, np.float32),
            log_transitions.astype(np.float32),
            1.0 if self.has_shares else ERROR_CORRELATION,
        )


def compute_year_weights(dissimilarities: np.ndarray) -> tuple[float, ...]:
    """Return each year's weight in pooling: a model errs more in a year unlike its training data.

    Args:
        dissimilarities: (years, pixels) of a sample of the map; NaN where a pixel has no class.
    """
    medians = np.ma.median(np.ma.masked_invalid(dissimilarities), axis=1).filled(np.inf)
    medians = medians.clip(MIN_DISSIMILARITY, MAX_MEDIAN_DISSIMILARITY)
    weights = (medians.min() / medians) ** YEAR_WEIGHT_EXPONENT
    return tuple(weights.clip(MIN_YEAR_WEIGHT).tolist())


def quantize_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Convert the result of `Postprocessor.apply` to `YearlyPredictions.levels`."""
    return (np.fmax(probabilities, 0) * QUANTIZATION_LEVELS).astype(np.uint16)


def restore_probabilities(levels: np.ndarray, is_predicted: np.ndarray) -> np.ndarray:
    """Invert `quantize_probabilities`. The result is NaN where not `is_predicted`."""
    probabilities = levels * np.float32(1 / QUANTIZATION_LEVELS)
    probabilities[~is_predicted] = np.nan
    return probabilities


def build_transition_matrix(
    settings: TemporalSmoothingSettings, legend: Legend, is_frequent: np.ndarray | None = None
) -> np.ndarray:
    """Return `TemporalSmoother.transitions`.

    Args:
        settings: The yearly rates, as the odds of each new class against no change.
        legend: The classes.
        is_frequent: From `find_frequent_transitions`. These are as probable as no change, unless
            they are forest loss or gain.
    """
    is_forest = np.array(legend.forest_flags)
    odds = np.full((len(legend), len(legend)), settings.species_rate)
    if is_frequent is not None:
        odds[is_frequent] = 1
    odds[np.ix_(is_forest, ~is_forest)] = settings.loss_rate
    odds[np.ix_(~is_forest, is_forest)] = settings.gain_rate
    np.fill_diagonal(odds, 1)
    return odds / odds.sum(1, keepdims=True)


def find_frequent_transitions(years: Sequence[int], levels: np.ndarray) -> np.ndarray:
    """Return a mask (classes, classes) of the changes that are usual, as in a crop rotation.

    Only pixels that are confident in two consecutive years count. A class is dynamic if its median
    yearly rate of change exceeds `MAX_NOISE_RATE`, which one bad year of many cannot cause. It may
    alternate with any class whose own mean rate is not below `MAX_STABLE_RATE`, and become any
    class that takes more than that share of its pixels.

    Args:
        years: Ascending.
        levels: `YearlyPredictions.levels` of a sample of the map.
    """
    class_count = levels.shape[-1]
    classes = levels.argmax(-1)
    is_confident = levels.max(-1) >= MIN_CONFIDENCE * QUANTIZATION_LEVELS
    counts = np.zeros((len(years) - 1, class_count, class_count))
    steps, pixels = np.nonzero(is_confident[:-1] & is_confident[1:])
    np.add.at(counts, (steps, classes[steps, pixels], classes[steps + 1, pixels]), 1)
    exposures = counts.sum(2) * np.diff(years)[:, None]  # in pixel-years
    counts *= ~np.eye(class_count, dtype=bool)
    is_dynamic = np.zeros(class_count, bool)
    for index, class_exposures in enumerate(exposures.T):
        if (is_counted := class_exposures >= MIN_CONFIDENT_PIXEL_COUNT).any():
            rates = counts[is_counted, index].sum(1) / class_exposures[is_counted]
            is_dynamic[index] = np.median(rates) > MAX_NOISE_RATE
    is_dynamic &= counts[:, is_dynamic].sum() > MIN_DYNAMIC_CHANGE_SHARE * exposures.sum()
    is_stable = counts.sum((0, 2)) < MAX_STABLE_RATE * exposures.sum(0)
    is_frequent = np.outer(is_dynamic, ~is_stable)
    is_observed = counts.sum(0) > MAX_STABLE_RATE * exposures.sum(0)[:, None]
    return is_frequent | is_frequent.T | (is_observed & is_dynamic[:, None])


def _compute_weights(predictions: YearlyPredictions) -> np.ndarray:
    """Return each year's weight (years, pixels), which falls with its share of observations."""
    statuses = predictions.statuses
    is_observed = (statuses == PixelStatus.MAPPED) | (statuses == PixelStatus.INCOMPLETE)
    counts = predictions.observation_counts.astype(np.float32) * is_observed
    mean_counts = counts.sum(0) / np.maximum(is_observed.sum(0, dtype=np.float32), 1)
    weights = np.minimum(counts / np.maximum(mean_counts, 1), 1)
    weights[statuses == PixelStatus.INCOMPLETE] *= INCOMPLETE_WEIGHT
    weights[statuses == PixelStatus.MASKED] = _MASKED_WEIGHT
    return weights


@njit(cache=True, nogil=True)
def _smooth_pixels(
    levels: np.ndarray,
    weights: np.ndarray,
    is_extrapolated: np.ndarray,
    reliabilities: np.ndarray,
    is_forest: np.ndarray,
    log_probabilities: np.ndarray,
    offsets: np.ndarray,
    log_transitions: np.ndarray,
    error_correlation: float,
) -> np.ndarray:
    year_count, pixel_count, class_count = levels.shape
    pooled = np.zeros_like(levels)
    scores = np.empty((year_count, class_count), np.float32)
    year_weights = np.empty(year_count, np.float32)
    sums = np.empty(class_count, np.float32)
    for pixel in range(pixel_count):
        for year in range(year_count):
            # A masked year is not forest, so the classes before and after it are unrelated.
            is_first = year == 0 or weights[year - 1, pixel] < 0
            weight = max(weights[year, pixel], np.float32(0))
            level_sum = forest_sum = 0
            for k in range(class_count):
                level_sum += levels[year, pixel, k]
                forest_sum += levels[year, pixel, k] * is_forest[k]
            floor = EXTRAPOLATION_FLOOR if is_extrapolated[year, pixel] else 0.0
            forest_floor, other_floor = (
                int(floor * forest_sum),
                int(floor * (level_sum - forest_sum)),
            )
            for k in range(class_count):
                level = levels[year, pixel, k] + (forest_floor if is_forest[k] else other_floor)
                level = min(level, QUANTIZATION_LEVELS)
                best = np.float32(0)
                if not is_first:
                    best = np.float32(-np.inf)
                    for j in range(class_count):
                        best = max(best, scores[year - 1, j] + log_transitions[year - 1, j, k])
                sums[k] = best
                scores[year, k] = best + weight * (log_probabilities[level] + offsets[k])
            if level_sum == 0:
                weight = np.float32(0)
                for k in range(class_count):
                    scores[year, k] = sums[k]
            year_weights[year] = weight
        # Backtrack, and pool each segment on reaching its first year.
        stop = year_count
        state = scores[year_count - 1].argmax()
        for year in range(year_count - 1, -1, -1):
            previous_state = -1
            is_first = year == 0 or weights[year - 1, pixel] < 0
            if year > 0:
                best = np.float32(-np.inf)
                for j in range(class_count):
                    score = scores[year - 1, j]
                    if not is_first:
                        score += log_transitions[year - 1, j, state]
                    if score > best:
                        best, previous_state = score, j
            if is_first or previous_state != state:
                _pool_segment(
                    levels,
                    pixel,
                    year,
                    stop,
                    year_weights,
                    reliabilities,
                    error_correlation,
                    sums,
                    pooled,
                )
                stop = year
            state = previous_state
    return pooled


@njit(cache=True, nogil=True, inline="always")
def _pool_segment(
    levels: np.ndarray,
    pixel: int,
    start: int,
    stop: int,
    weights: np.ndarray,
    reliabilities: np.ndarray,
    error_correlation: float,
    sums: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Write the weighted mean of the years `start:stop`, raised to their effective number."""
    class_count = len(sums)
    sums[:] = 0
    total_weight = max_weight = total_pooling_weight = np.float32(0)
    for year in range(start, stop):
        total_weight += weights[year]
        max_weight = max(max_weight, weights[year])
        # Not in the path's weights: a clearing may be unlike all training samples.
        pooling_weight = weights[year] * reliabilities[year, pixel]
        total_pooling_weight += pooling_weight
        for k in range(class_count):
            sums[k] += pooling_weight * levels[year, pixel, k]
    if total_weight == 0:
        return
    year_count = total_weight / max_weight
    exponent = np.float32(year_count / (1 + (year_count - 1) * error_correlation))
    scale = 1 / total_pooling_weight
    if exponent > 1:
        total = np.float32(0)
        for k in range(class_count):
            sums[k] **= exponent
            total += sums[k]
        scale = QUANTIZATION_LEVELS / total
    for year in range(start, stop):
        if weights[year] > 0:
            for k in range(class_count):
                pooled[year, pixel, k] = np.uint16(sums[k] * scale + 0.5)
