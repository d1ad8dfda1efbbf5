"""The area of applicability: where pixels resemble the training samples.

After Meyer and Pebesma (2021), who weight each feature by its importance. In a time series, cloud
and illumination then dominate the differences between species, so distances are measured along the
linear discriminants instead. To run on every pixel of a map, they are measured to a bounded set of
k-means prototypes. A species that resembles the known ones stays close to the prototypes, so the
index also includes a relative Mahalanobis distance.

scikit-learn's discriminant analysis and k-means take 5 and 1.5 times as long as the versions here.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numba import njit

from silvamap.core.model_inputs import PixelFeatures
from silvamap.models.input_schema import compute_mean_and_std
from silvamap.models.predictor import NamedArrays
from silvamap.models.relative_mahalanobis import RelativeMahalanobis
from silvamap.models.tabular.base import flatten_to_rows

# Ratios of root mean squares
MAX_SERIES_SCALE_RATIO = 5.0
MAX_STATIC_SCALE_RATIO = 50.0

MAX_DISCRIMINANTS = 16
MAX_PROTOTYPES = 256
MAX_TRAINING_SAMPLES = 10_000
FOLD_COUNT = 5
KMEANS_ITERATION_COUNT = 4
MIN_THRESHOLD = 1e-3
RIDGE_FRACTION = 0.01  # of the mean within-class variance
# The relative distance has no physical scale, so it must not trigger the check for wrong units.
MAX_RELATIVE_DISSIMILARITY = 2.0
_STORED_ARRAY_NAMES = ("centre", "scale", "axes", "prototypes", "limits")  # in field order


def flatten_features(pixels: PixelFeatures) -> np.ndarray:
    """Return a regular or composite view as float32 (pixels, features), static channels last."""
    return flatten_to_rows(pixels.values, pixels.static)


@dataclass(frozen=True)
class Applicability:
    """A dissimilarity index relative to the training samples. All arrays are float32.

    Attributes:
        mean: Shape (features,).
        inverse_std: Shape (features,); 0 for a constant feature.
        discriminants: Shape (axes, features).
        prototypes: Shape (axes, prototypes).
        thresholds: The distances to the nearest prototype and to `mean` at which the
            dissimilarity is 1. With `mahalanobis`, then the relative distances at which it is 0
            and 1.
        mahalanobis: None with too few samples, and in bundles of earlier versions.
    """

    mean: np.ndarray
    inverse_std: np.ndarray
    discriminants: np.ndarray
    prototypes: np.ndarray
    thresholds: np.ndarray
    mahalanobis: RelativeMahalanobis | None = None

    @staticmethod
    def fit(
        features: np.ndarray,
        labels: np.ndarray,
        blocks: np.ndarray,
        seed: int,
        series_shape: tuple[int, int] = (1, 0),
    ) -> Applicability:
        """Fit the index to training samples.

        Each sample's distances are measured to models that were fitted to other spatial blocks.
        The share of prototype distances above their upper whisker is the false alarm rate, and the
        thresholds of the prototype and relative distances together flag that share.

        Args:
            features: float32 (samples, features). NaN is missing.
            labels: Class indices (samples,).
            blocks: Spatial block identifiers (samples,).
            seed: For subsampling, the folds and k-means.
            series_shape: The dates and channels that the leading features hold, as in
                `flatten_features`. By default all features are static.
        """
        rng = np.random.default_rng(seed)
        indices = _subsample_by_class(labels, rng)
        features = features[indices]
        labels = labels[indices]
        block_ids, block_indices = np.unique(blocks[indices], return_inverse=True)
        if len(block_ids) > 1:
            folds = rng.permutation(len(block_ids))[block_indices] % FOLD_COUNT
        else:
            folds = np.arange(len(indices)) % FOLD_COUNT
        applicability = _fit_prototypes(features, labels, rng)
        mahalanobis = RelativeMahalanobis.fit(features, labels, applicability.mean, series_shape)
        distances = np.zeros((2 if mahalanobis else 1, len(indices)), np.float32)
        for fold in np.unique(folds) if len(indices) > 1 else ():
            is_held_out = folds == fold
            training_samples = features[~is_held_out], labels[~is_held_out]
            held_out = features[is_held_out]
            fold_model = _fit_prototypes(*training_samples, rng)
            distances[0, is_held_out] = fold_model._measure_distances(held_out)[:, 0]
            if mahalanobis:
                fold_mahalanobis = mahalanobis.refit(*training_samples)
                distances[1, is_held_out] = fold_mahalanobis.compute_distances(held_out)
        limits = _compute_joint_thresholds(distances)
        max_radius = applicability._measure_distances(features)[:, 1].max()
        thresholds = [max(limits[0], MIN_THRESHOLD), max(max_radius, MIN_THRESHOLD)]
        if mahalanobis:
            median = np.median(distances[1])
            thresholds += [median, max(limits[1], median + 1)]
        return replace(
            applicability, thresholds=np.array(thresholds, np.float32), mahalanobis=mahalanobis
        )

    def compute_dissimilarity(self, features: np.ndarray) -> np.ndarray:
        """Compute the dissimilarity index. A pixel above 1 is outside the area of applicability.

        The discriminants ignore variation that all classes share, so a pixel is also outside when
        it is farther from `mean` than every training sample.

        Args:
            features: Shape (pixels, features). A missing value counts as the feature's mean.

        Returns:
            float32 of shape (pixels,).

        Raises:
            ValueError: If the number of features differs from training.
        """
        features = np.ascontiguousarray(features, np.float32)
        distances = list(self._measure_distances(features).T)
        if self.mahalanobis:
            distances.append(self.mahalanobis.compute_distances(features))
        return self.combine_distances(*distances)

    def combine_distances(
        self, to_prototype: np.ndarray, to_mean: np.ndarray, relative: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the dissimilarity of pixels with these distances."""
        dissimilarity = np.maximum(to_prototype / self.thresholds[0], to_mean / self.thresholds[1])
        if relative is None:
            return dissimilarity
        origin, threshold = self.thresholds[2:]
        excess = (relative - origin) / (threshold - origin)
        return np.fmax(dissimilarity, np.sqrt(excess.clip(0, MAX_RELATIVE_DISSIMILARITY**2)))

    def find_scale_errors(self, pixels: PixelFeatures) -> np.ndarray:
        """Return which pixels have a channel whose magnitude is unlike that in training."""
        _, date_count, channel_count = pixels.values.shape
        variance = np.divide(
            1, self.inverse_std**2, out=np.zeros_like(self.inverse_std), where=self.inverse_std > 0
        )
        series, static = np.split(self.mean**2 + variance, [date_count * channel_count])
        series = series.reshape(date_count, channel_count).mean(0)
        training_mean_squares = np.concatenate([series, static])
        mean_squares = np.einsum("pdc,pdc->pc", pixels.values, pixels.values) / date_count
        mean_squares = np.hstack([mean_squares, pixels.static**2])
        # Terrain and phenology differ between regions by any factor.
        max_ratios = [MAX_SERIES_SCALE_RATIO] * channel_count + [
            np.inf if channel.group in ("terrain", "phenology") else MAX_STATIC_SCALE_RATIO
            for channel in pixels.static_channels
        ]
        with np.errstate(divide="ignore", invalid="ignore"):
            log_ratios = np.abs(np.log(mean_squares / training_mean_squares))
            excess = log_ratios / (2 * np.log(max_ratios, dtype=np.float32))
        return (np.isfinite(excess) & (excess > 1)).any(1)

    def to_arrays(self) -> NamedArrays:
        arrays = self.mean, self.inverse_std, self.discriminants, self.prototypes, self.thresholds
        named_arrays = dict(zip(_STORED_ARRAY_NAMES, arrays, strict=True))
        return named_arrays | (self.mahalanobis.to_arrays() if self.mahalanobis else {})

    @staticmethod
    def from_arrays(arrays: NamedArrays) -> Applicability:
        mean, inverse_std, discriminants, prototypes, thresholds = (
            _copy_as_float32(arrays[name]) for name in _STORED_ARRAY_NAMES
        )
        mahalanobis = RelativeMahalanobis.from_arrays(arrays, len(mean))
        return Applicability(mean, inverse_std, discriminants, prototypes, thresholds, mahalanobis)

    def validate_feature_count(self, features: np.ndarray) -> None:
        if features.shape[1] != len(self.mean):
            raise ValueError(f"Expected {len(self.mean)} features, got {features.shape[1]}.")

    def _measure_distances(self, features: np.ndarray) -> np.ndarray:
        self.validate_feature_count(features)
        features = np.ascontiguousarray(features, np.float32)
        return _compute_distances(
            features, self.mean, self.inverse_std, self.discriminants, self.prototypes
        )


def _copy_as_float32(array: np.ndarray) -> np.ndarray:
    """Return a writable, C-ordered copy, so that the kernel is compiled for one signature."""
    return np.array(array, np.float32, order="C")


def _compute_joint_thresholds(distances: np.ndarray) -> np.ndarray:
    """Return the same quantile of each row of `distances` (measures, samples).

    As many samples exceed at least one threshold as exceed the upper whisker of the first row.
    """
    lower_quartile, upper_quartile = np.quantile(distances[0], [0.25, 0.75])
    whisker = upper_quartile + 1.5 * (upper_quartile - lower_quartile)
    outlier_count = np.count_nonzero(distances[0] > whisker)
    max_ranks = distances.argsort(1).argsort(1).max(0)
    return np.sort(distances)[:, np.sort(max_ranks)[-1 - outlier_count]]


def _subsample_by_class(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return sample indices, with the same maximum count for each class."""
    classes = np.unique(labels)
    max_count = MAX_TRAINING_SAMPLES // len(classes)
    return np.concatenate(
        [rng.permutation(np.flatnonzero(labels == label))[:max_count] for label in classes]
    )


def _fit_prototypes(
    features: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> Applicability:
    """Fit everything except the thresholds, which are 1."""
    mean, std = compute_mean_and_std(features, constant_std=np.inf, residual_dtype=np.float32)
    mean = mean.astype(np.float32)
    inverse_std = (1 / std).astype(np.float32)
    standardized = np.where(np.isfinite(features), features - mean, 0) * inverse_std
    classes, class_indices = np.unique(labels, return_inverse=True)
    class_masks = [labels == label for label in classes]
    class_means = np.array([standardized[mask].mean(0) for mask in class_masks])
    residuals = standardized - class_means[class_indices]
    discriminants = _fit_discriminants(class_means, residuals).astype(np.float32)
    projected = standardized @ discriminants.T
    cluster_count = max(MAX_PROTOTYPES // len(classes), 1)
    prototypes = np.concatenate(
        [_fit_kmeans(projected[mask], cluster_count, rng) for mask in class_masks]
    )
    return Applicability(
        mean,
        inverse_std,
        _copy_as_float32(discriminants),
        _copy_as_float32(prototypes.T),
        np.ones(2, np.float32),
    )


def _fit_discriminants(class_means: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the axes that separate `class_means`, in within-class standard deviations."""
    covariance = (residuals.T @ residuals).astype(float) / len(residuals)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    ridge = RIDGE_FRACTION * max(eigenvalues.mean(), 1e-3)
    whitening = eigenvectors / np.sqrt(eigenvalues.clip(0) + ridge)
    whitened_means = (class_means - class_means.mean(0)) @ whitening
    axes = np.linalg.svd(whitened_means, full_matrices=False).Vh
    return axes[: np.clip(len(class_means) - 1, 1, MAX_DISCRIMINANTS)] @ whitening.T


def _fit_kmeans(points: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return at most `cluster_count` centroids. Empty clusters are dropped."""
    centroids = points[rng.permutation(len(points))[:cluster_count]]
    for _ in range(KMEANS_ITERATION_COUNT if len(points) > cluster_count else 0):
        assignments = (np.square(centroids).sum(1) - 2 * points @ centroids.T).argmin(1)
        membership = (assignments == np.unique(assignments)[:, None]).astype(np.float32)
        centroids = membership @ points / membership.sum(1, keepdims=True)
    return centroids


# A pixel's result must not depend on its position in the batch, which BLAS does not guarantee.
@njit(cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"})
def _compute_distances(
    features: np.ndarray,
    mean: np.ndarray,
    inverse_std: np.ndarray,
    discriminants: np.ndarray,
    prototypes: np.ndarray,
) -> np.ndarray:
    """Return (pixels, 2): distances to the nearest prototype and, in all features, to `mean`."""
    distances = np.empty((len(features), 2), np.float32)
    standardized = np.empty(len(mean), np.float32)
    squared_distances = np.empty(prototypes.shape[1], np.float32)
    # Non-negative floats order as their bit patterns do, and an integer minimum vectorises.
    distance_bits = squared_distances.view(np.int32)
    for pixel in range(len(features)):
        squared_norm = np.float32(0)
        for feature in range(len(mean)):
            value = (features[pixel, feature] - mean[feature]) * inverse_std[feature]
            standardized[feature] = value if abs(value) < np.inf else np.float32(0)
            squared_norm += standardized[feature] * standardized[feature]
        squared_distances[:] = 0
        for axis in range(len(discriminants)):
            projection = np.float32(0)
            for feature in range(len(mean)):
                projection += standardized[feature] * discriminants[axis, feature]
            for prototype in range(len(squared_distances)):
                difference = projection - prototypes[axis, prototype]
                squared_distances[prototype] += difference * difference
        min_bits = distance_bits[0]
        for prototype in range(len(squared_distances)):
            min_bits = min(min_bits, distance_bits[prototype])
        distance_bits[0] = min_bits
        distances[pixel, 0] = np.sqrt(squared_distances[0])
        distances[pixel, 1] = np.sqrt(squared_norm)
    return distances
