"""The relative Mahalanobis distance (Ren et al. 2021), which detects a class close to known ones.

It is the squared Mahalanobis distance to the nearest class minus that to all samples. Variation
that all classes share, such as haze, adds to both terms and cancels. Each class has its own
covariance, and each series is reduced to its lowest cosine frequencies: species differ smoothly in
time, and noise does not.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numba import njit

from silvamap.models.predictor import NamedArrays

FREQUENCY_COUNT = 6
MAX_COEFFICIENTS = 48
MIN_SAMPLES_PER_COEFFICIENT = 10
# A class with fewer samples per coefficient is padded with the pooled covariance.
MIN_CLASS_SAMPLES_PER_COEFFICIENT = 2
RIDGE = 1e-4  # relative to a coefficient's variance
BLOCK_SIZE = 64  # pixels per iteration of the kernel's vectorised loops
_STORED_NAME_PREFIX = "mahalanobis."


@dataclass(frozen=True)
class RelativeMahalanobis:
    """One Gaussian for all samples, then one per class, over weighted sums of features.

    Attributes:
        feature_indices: int32 (coefficients, terms): the features that each coefficient sums.
        feature_means: float32 (coefficients, terms), subtracted from those features.
        feature_weights: float32 (coefficients, terms).
        whitenings: float32 (Gaussians, coefficients, coefficients), lower triangular.
        whitened_means: float32 (Gaussians, coefficients).
    """

    feature_indices: np.ndarray
    feature_means: np.ndarray
    feature_weights: np.ndarray
    whitenings: np.ndarray
    whitened_means: np.ndarray

    @staticmethod
    def fit(
        features: np.ndarray, labels: np.ndarray, mean: np.ndarray, series_shape: tuple[int, int]
    ) -> RelativeMahalanobis | None:
        """Select the coefficients and fit the Gaussians.

        Args:
            features: float32 (samples, features). NaN is missing.
            labels: Class indices (samples,).
            mean: float32 (features,), which replaces missing values.
            series_shape: The dates and channels that the leading features hold, date by date.

        Returns:
            None if there is only one class, or too few samples for one channel.
        """
        if len(np.unique(labels)) < 2:
            return None
        indices, weights, channels = _build_cosine_basis(series_shape, features.shape[1])
        coefficients = _project_features(features, indices, mean[indices], weights)
        std = coefficients.std(0, dtype=np.float64)
        varying = np.flatnonzero(std > 1e-6 * np.abs(mean[indices]).max(1))
        standardized = coefficients[:, varying] / std[varying]
        selected = varying[_select_channels(standardized, labels, channels[varying])]
        if not len(selected):
            return None
        indices = indices[selected]
        weights = (weights[selected] / std[selected, None]).astype(np.float32)
        unfitted = RelativeMahalanobis(indices, mean[indices], weights, np.empty(0), np.empty(0))
        return unfitted.refit(features, labels)

    def refit(self, features: np.ndarray, labels: np.ndarray) -> RelativeMahalanobis:
        """Return a model with the same coefficients, and Gaussians fitted to these samples."""
        coefficients = self._project(features).astype(np.float64)
        coefficient_count = coefficients.shape[1]
        pooled_covariance = _compute_within_class_covariance(coefficients, labels)
        means = []
        covariances = []
        for group in (
            coefficients,
            *(coefficients[labels == label] for label in np.unique(labels)),
        ):
            means.append(group.mean(0))
            residuals = group - means[-1]
            padded_count = max(MIN_CLASS_SAMPLES_PER_COEFFICIENT * coefficient_count, len(group))
            scatter = residuals.T @ residuals + (padded_count - len(group)) * pooled_covariance
            covariances.append(scatter / padded_count + RIDGE * np.eye(coefficient_count))
        whitenings = np.tril(np.linalg.inv(np.linalg.cholesky(covariances)))
        whitened_means = np.einsum("gij,gj->gi", whitenings, means)
        return replace(
            self,
            whitenings=whitenings.astype(np.float32, order="C"),
            whitened_means=whitened_means.astype(np.float32, order="C"),
        )

    def compute_distances(self, features: np.ndarray) -> np.ndarray:
        """Return the relative distances (pixels,) as float32. They may be negative."""
        return _compute_relative_distances(
            self._project(features), self.whitenings, self.whitened_means
        )

    def build_basis(self, feature_count: int) -> np.ndarray:
        """Return the matrix (coefficients, features) that projects features minus their mean."""
        basis = np.zeros((len(self.feature_indices), feature_count), np.float32)
        rows = np.arange(len(basis))[:, None]
        np.add.at(basis, (rows, self.feature_indices), self.feature_weights)
        return basis

    def to_arrays(self) -> NamedArrays:
        return {_STORED_NAME_PREFIX + name: array for name, array in vars(self).items()}

    @staticmethod
    def from_arrays(arrays: NamedArrays, feature_count: int) -> RelativeMahalanobis | None:
        """Return the model in `arrays`, or None for a bundle that was stored without one.

        Raises:
            ValueError: If the arrays are inconsistent, since the kernels do not check bounds.
        """
        fields = {
            name.removeprefix(_STORED_NAME_PREFIX): np.array(array, order="C")
            for name, array in arrays.items()
            if name.startswith(_STORED_NAME_PREFIX)
        }
        if not fields:
            return None
        model = RelativeMahalanobis(**fields)
        indices = model.feature_indices
        gaussian_count = len(model.whitenings)
        if not (
            np.all((indices >= 0) & (indices < feature_count))
            and indices.shape == model.feature_means.shape == model.feature_weights.shape
            and model.whitenings.shape == (gaussian_count, len(indices), len(indices))
            and model.whitened_means.shape == (gaussian_count, len(indices))
        ):
            raise ValueError("The arrays of the area of applicability are inconsistent.")
        return model

    def _project(self, features: np.ndarray) -> np.ndarray:
        return _project_features(
            features, self.feature_indices, self.feature_means, self.feature_weights
        )


def _build_cosine_basis(
    series_shape: tuple[int, int], feature_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each coefficient's feature indices, weights and channel. A static channel has one."""
    date_count, channel_count = series_shape
    frequency_count = min(FREQUENCY_COUNT, date_count)
    dates = np.arange(date_count)
    cosines = np.cos(np.pi * np.arange(frequency_count)[:, None] * (dates + 0.5) / date_count)
    series_channels = np.arange(channel_count).repeat(frequency_count)
    static_indices = np.arange(date_count * channel_count, feature_count)
    indices = [
        series_channels[:, None] + channel_count * dates,
        static_indices[:, None].repeat(date_count, 1),
    ]
    weights = [np.tile(cosines, (channel_count, 1)), np.tile(dates == 0, (len(static_indices), 1))]
    return (
        np.concatenate(indices, dtype=np.int32),
        np.concatenate(weights, dtype=np.float32),
        np.concatenate([series_channels, static_indices]),
    )


def _compute_within_class_covariance(coefficients: np.ndarray, labels: np.ndarray) -> np.ndarray:
    classes, class_indices = np.unique(labels, return_inverse=True)
    class_means = np.array([coefficients[labels == label].mean(0) for label in classes])
    residuals = coefficients - class_means[class_indices]
    return residuals.T @ residuals / len(residuals)


def _select_channels(
    coefficients: np.ndarray, labels: np.ndarray, channels: np.ndarray
) -> np.ndarray:
    """Return the coefficient indices of whole channels, by forward selection on Wilks' lambda."""
    max_count = min(MAX_COEFFICIENTS, len(labels) // MIN_SAMPLES_PER_COEFFICIENT)
    if len(channels) <= max_count:
        return np.arange(len(channels))
    covariances = RIDGE * np.eye(len(channels)) + [
        _compute_within_class_covariance(coefficients, groups) for groups in (labels, 0 * labels)
    ]

    def compute_log_lambda(indices: np.ndarray) -> float:
        within, total = np.linalg.slogdet(covariances[:, indices[:, None], indices]).logabsdet
        return within - total

    selected = np.zeros(0, int)
    while candidates := [
        np.concatenate([selected, np.flatnonzero(channels == channel)])
        for channel in np.setdiff1d(channels, channels[selected])
        if len(selected) + np.count_nonzero(channels == channel) <= max_count
    ]:
        selected = min(candidates, key=compute_log_lambda)
    return np.sort(selected)


# A pixel's result must not depend on its position in the batch, which BLAS does not guarantee.
@njit(cache=True, nogil=True, fastmath={"contract"})
def _project_features(
    features: np.ndarray, indices: np.ndarray, means: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the coefficients (pixels, coefficients), as a view of a pixel-last array."""
    pixel_count, feature_count = features.shape
    coefficients = np.empty((len(indices), pixel_count), np.float32)
    block = np.zeros((feature_count, BLOCK_SIZE), np.float32)
    totals = np.empty(BLOCK_SIZE, np.float32)
    used_features = np.unique(indices)
    for start in range(0, pixel_count, BLOCK_SIZE):
        lane_count = min(BLOCK_SIZE, pixel_count - start)
        for lane in range(np.uint64(lane_count)):
            pixel = features[start + np.int64(lane)]
            for feature in used_features:
                block[np.uint32(feature), lane] = pixel[np.uint32(feature)]
        for row in range(len(indices)):
            totals[:] = 0
            for term in range(indices.shape[1]):
                values = block[indices[row, term]]
                mean, weight = means[row, term], weights[row, term]
                for lane in range(BLOCK_SIZE):
                    value = values[lane] - mean
                    totals[lane] += weight * (value if abs(value) < np.inf else np.float32(0))
            for lane in range(lane_count):
                coefficients[row, start + lane] = totals[lane]
    return coefficients.T


@njit(cache=True, nogil=True, fastmath={"contract"})
def _compute_relative_distances(
    coefficients: np.ndarray, whitenings: np.ndarray, whitened_means: np.ndarray
) -> np.ndarray:
    pixel_count, coefficient_count = coefficients.shape
    distances = np.empty(pixel_count, np.float32)
    block = np.zeros((coefficient_count, BLOCK_SIZE), np.float32)
    whitened = np.empty(BLOCK_SIZE, np.float32)
    squared_norms = np.empty((len(whitenings), BLOCK_SIZE), np.float32)
    for start in range(0, pixel_count, BLOCK_SIZE):
        lane_count = min(BLOCK_SIZE, pixel_count - start)
        for row in range(coefficient_count):
            for lane in range(lane_count):
                block[row, lane] = coefficients[start + lane, row]
        squared_norms[:] = 0
        for gaussian in range(len(whitenings)):
            for row in range(coefficient_count):
                whitened[:] = -whitened_means[gaussian, row]
                for column in range(row + 1):
                    weight = whitenings[gaussian, row, column]
                    for lane in range(BLOCK_SIZE):
                        whitened[lane] += weight * block[column, lane]
                for lane in range(BLOCK_SIZE):
                    squared_norms[gaussian, lane] += whitened[lane] * whitened[lane]
        for lane in range(lane_count):
            nearest = np.float32(np.inf)
            for gaussian in range(1, len(whitenings)):
                nearest = min(nearest, squared_norms[gaussian, lane])
            distances[start + lane] = nearest - squared_norms[0, lane]
    return distances
