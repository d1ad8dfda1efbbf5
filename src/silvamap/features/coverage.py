"""Temporal coverage: whether a pixel's clear dates suffice for a trained model.

A gap is a run of periods without a clear observation. Each possible gap has two costs, learned
from the training samples, and a pixel's costs are the sums over its gaps:

- the accuracy that proxy classifiers lose when the gap is filled by interpolation, so that a cloudy
  winter costs little and a missing summer much. The model itself may be too slow to evaluate on
  every gap;
- the share of the training samples' observed periods that the gap removes, which still applies
  where the proxy classifiers are too weak to lose accuracy.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING

import numpy as np
from numba import njit
lazy from sklearn.ensemble import RandomForestClassifier

from silvamap.core.model_inputs import PixelFeatures
from silvamap.features.pipeline_spec import FeaturePipelineSpec

if TYPE_CHECKING:
    from silvamap.models.manifest import ModelMetadata

MAX_ACCURACY_LOSS = 0.15
MAX_MISSING_SHARE = 0.35
TRAINING_SHARE_QUANTILE = 0.99
PROXY_TREE_COUNT = 20
MAX_PROXY_TEST_SAMPLES = 500
MAX_FORMAT_1_GAP_MONTHS = 3.0  # in addition to the months that were empty in training
DAYS_PER_MONTH = 30.4


@dataclass(frozen=True)
class CoverageProfile:
    """By series: costs (2, first period, last period) of each gap, in units of their limits."""

    gap_costs: dict[str, np.ndarray]

    @staticmethod
    def fit(
        pixels: PixelFeatures,
        period_masks: Mapping[str, np.ndarray],
        labels: np.ndarray,
        blocks: np.ndarray,
        prior: np.ndarray,
        is_read: np.ndarray,
    ) -> CoverageProfile:
        """Learn the cost of each gap from training samples.

        Args:
            pixels: The samples, in the regular view of `FeaturePipelineSpec.to_coverage_spec()`.
            period_masks: By series, each sample's bit mask of observed periods.
            labels: The class index of each sample.
            blocks: The spatial block of each sample.
            prior: The class shares of the labelled area.
            is_read: For each period, whether the model's input depends on it.
        """
        proxy = _ProxyModels(np.nan_to_num(pixels.values), labels, blocks, prior)
        gap_costs = {}
        for name, masks in period_masks.items():
            is_source_channel = np.array(
                [channel.name.startswith(f"{name}.") for channel in pixels.channels]
            )
            is_observed = masks[:, None] >> np.arange(len(is_read)) & 1 == 1
            losses = proxy.measure_accuracy_losses(is_source_channel, is_observed)
            costs = np.stack([losses, _measure_missing_shares(is_observed, is_read)])
            # The model was trained with the gaps of the median sample, so the limits allow those.
            training_costs = _sum_gap_costs(masks, costs)
            median_loss, median_share = np.median(training_costs, axis=0)
            loss_limit = MAX_ACCURACY_LOSS + 2 * median_loss
            # With few dates, ordinary clouds remove a large share from many training samples too.
            margin = MAX_MISSING_SHARE * (1 - median_share)
            share_limit = np.clip(
                np.quantile(training_costs[:, 1], TRAINING_SHARE_QUANTILE, method="higher") + 0.01,
                median_share + margin,
                median_share + 2 * margin,
            )
            gap_costs[name] = (costs / np.reshape([loss_limit, share_limit], (2, 1, 1))).round(4)
        return CoverageProfile(gap_costs)

    @staticmethod
    def from_metadata(
        metadata: ModelMetadata, pipeline_spec: FeaturePipelineSpec
    ) -> CoverageProfile:
        """Return a model's stored profile. Format 1 has none, so there gap length is the cost."""
        if metadata.gap_costs is not None:
            return CoverageProfile.from_json(metadata.gap_costs)
        coverage_spec = pipeline_spec.to_coverage_spec()
        centres = coverage_spec.step_centres
        gap_costs = {}
        for name, info in pipeline_spec.sources.items():
            if info.static:
                continue
            assert metadata.observed_month_count is not None
            extent = metadata.season_extents.get(name)
            first_day = extent.first_day if extent else 0
            last_day = extent.last_day if extent else pipeline_spec.season.length
            is_trained = (centres >= first_day) & (centres <= last_day)
            assert isinstance(coverage_spec.step, int)
            period_months = is_trained * coverage_spec.step / DAYS_PER_MONTH
            empty_months = max(period_months.sum() - metadata.observed_month_count, 0)
            period_ends = np.cumsum(period_months)
            gap_months = period_ends - (period_ends - period_months)[:, None]
            is_too_long = gap_months > empty_months + MAX_FORMAT_1_GAP_MONTHS
            gap_costs[name] = np.stack([2.0 * is_too_long] * 2)
        return CoverageProfile(gap_costs)

    @staticmethod
    def from_json(content: Mapping[str, list[list[list[float]]]]) -> CoverageProfile:
        return CoverageProfile({name: np.array(costs) for name, costs in content.items()})

    def to_json(self) -> dict[str, list[list[list[float]]]]:
        return {name: costs.tolist() for name, costs in self.gap_costs.items()}

    def find_covered_pixels(self, period_masks: Mapping[str, np.ndarray]) -> np.ndarray | bool:
        """Return whether each pixel's gap costs are within the limits in every series."""
        is_covered: np.ndarray | bool = True
        for name, masks in period_masks.items():
            is_covered &= (_sum_gap_costs(masks, self.gap_costs[name]) <= 1).all(1)
        return is_covered


class _ProxyModels:
    """Two classifiers of `series` (samples, periods, channels), with held-out samples.

    The forest relies on a few dates and their differences, as trees do. The nearest-centroid
    classifier relies on the level of the whole series, as networks and the SVM do.
    """

    def __init__(
        self, series: np.ndarray, labels: np.ndarray, blocks: np.ndarray, prior: np.ndarray
    ) -> None:
        # Losses are measured on other blocks, because the forest overfits its training samples.
        is_test = np.unique(blocks, return_inverse=True)[1] % 3 == 1
        training_series = series[~is_test]
        training_labels = labels[~is_test]
        self._forest = RandomForestClassifier(PROXY_TREE_COUNT, min_samples_leaf=3, random_state=0)
        self._forest.fit(_flatten_series(training_series), training_labels)
        classes, indices = np.unique(training_labels, return_inverse=True)
        means = np.array(
            [training_series[training_labels == label].mean(0, dtype=float) for label in classes]
        )
        variances = (training_series - means[indices]).var(0)
        variances += 0.1 * variances.mean(0) + 1e-6 * training_series.var((0, 1)) + 1e-30
        self._coefficients = (means / variances).reshape(len(classes), -1).T
        self._intercepts = -(means**2 / variances).sum((1, 2)) / 2
        test_indices = np.flatnonzero(is_test if is_test.any() else ~is_test)
        self._test_indices = test_indices[:: math.ceil(len(test_indices) / MAX_PROXY_TEST_SAMPLES)]
        self._series = series[self._test_indices]
        self._labels = labels[self._test_indices]
        # Samples are capped per class, so weight them to estimate area-weighted accuracy.
        self._weights = prior[self._labels] / np.bincount(self._labels)[self._labels] + 1e-12

    def measure_accuracy_losses(self, has_gap: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
        """Return the larger loss (first period, last period) of gaps in `has_gap` channels."""
        period_count = is_observed.shape[1]
        is_observed = is_observed[self._test_indices]
        accuracies = self._measure_accuracies(self._series[None])
        affected = self._series[..., has_gap]
        losses = np.zeros((period_count, period_count))
        for first in range(period_count):
            variants = np.stack([self._series] * (period_count - first))
            for last, variant in enumerate(variants, first):
                variant[..., has_gap] = _fill_gap(affected, is_observed, first, last)
            losses[first, first:] = (accuracies - self._measure_accuracies(variants)).max(0)
        return losses.clip(0)

    def _measure_accuracies(self, variants: np.ndarray) -> np.ndarray:
        """Return (classifier, variant) accuracies for variants of the held-out series."""
        series = np.concatenate(variants)
        scores = series.reshape(len(series), -1) @ self._coefficients + self._intercepts
        predicted = [
            self._forest.predict(_flatten_series(series)),
            self._forest.classes_[scores.argmax(1)],
        ]
        is_correct = np.reshape(predicted, (2, len(variants), -1)) == self._labels
        return np.average(is_correct, axis=2, weights=self._weights)


def _flatten_series(series: np.ndarray) -> np.ndarray:
    """Return values and their differences in time, which a gap disturbs most."""
    return np.hstack([series, np.diff(series, axis=1)]).reshape(len(series), -1)


def _fill_gap(series: np.ndarray, is_observed: np.ndarray, first: int, last: int) -> np.ndarray:
    """Fill periods `first` to `last` as in model input: linearly, and constant at the ends."""
    period_count = series.shape[1]
    filled = series.copy()
    removes_observation = is_observed[:, first : last + 1].any(1) & (last > first)

    def get_border_values(period: int, direction: int) -> np.ndarray:
        # An unobserved border was interpolated from inside the gap, so the next period is used.
        outer = np.clip(period + direction, 0, period_count - 1)
        depends_on_gap = removes_observation & ~is_observed[:, period]
        return np.where(depends_on_gap[:, None], series[:, outer], series[:, period])[:, None]

    after = (
        get_border_values(last + 1, 1)
        if last + 1 < period_count
        else get_border_values(first - 1, -1)
    )
    before = get_border_values(first - 1, -1) if first else after
    fractions = np.linspace(0, 1, last - first + 3)[1:-1, None]
    filled[:, first : last + 1] = before + fractions * (after - before)
    return filled


def _measure_missing_shares(is_observed: np.ndarray, is_read: np.ndarray) -> np.ndarray:
    period_count = len(is_read)
    presence = is_observed.mean(0) * is_read
    presence /= max(presence.sum(), 1e-9)
    shares = np.zeros((period_count, period_count))
    for first, last in combinations_with_replacement(range(period_count), 2):
        # A period next to an observed one is not missing: acquisition dates shift between years.
        start, stop = first + (first > 0), last + (last == period_count - 1)
        shares[first, last] = presence[start:stop].sum()
    return shares


@njit(cache=True, nogil=True)
def _sum_gap_costs(masks: np.ndarray, costs: np.ndarray) -> np.ndarray:
    period_count = costs.shape[1]
    totals = np.zeros((len(masks), 2))
    for pixel, mask in enumerate(masks):
        first = 0
        for period in range(period_count + 1):
            if period == period_count or mask >> period & 1:
                if period > first:
                    totals[pixel, 0] += costs[0, first, period - 1]
                    totals[pixel, 1] += costs[1, first, period - 1]
                first = period + 1
    return totals
