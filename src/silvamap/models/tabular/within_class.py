"""Within-class variation, which LDA, the MLP and network training estimate in the same way."""

import numpy as np

MAX_COVARIANCE_SAMPLE_COUNT = 20_000
EIGENVALUE_FLOOR = 0.01  # relative to the mean; bounds the gain on directions without variance


def compute_class_means(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the (classes, features) weighted means; 0 for a class without samples."""
    class_weights = (targets * weights[:, None]).astype(features.dtype)
    return class_weights.T @ features / np.maximum(class_weights.sum(0), 1e-12)[:, None]


def compute_residuals(
    features: np.ndarray, targets: np.ndarray, class_means: np.ndarray
) -> np.ndarray:
    """Return the deviations from their class means of an evenly spaced subset of the rows."""
    rows = slice(None, None, len(features) // MAX_COVARIANCE_SAMPLE_COUNT + 1)
    return features[rows] - targets[rows].astype(features.dtype) @ class_means


def compute_partial_whitening(features: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the within-class covariance to the power -1/4, scaled to give a unit output variance.

    Species differ along directions in which correlated dates and bands vary little, and gradient
    descent finds those slowly. Full whitening (the power -1/2) would amplify noise.
    """
    eigenvalues, eigenvectors = np.linalg.eigh((residuals.T @ residuals).astype(float))
    floor = EIGENVALUE_FLOOR * eigenvalues.mean() + 1e-12
    matrix = (eigenvectors * (eigenvalues.clip(0) + floor) ** -0.25) @ eigenvectors.T
    sample = features[:: len(features) // 2_000 + 1]
    return (matrix / max(float((sample @ matrix).std()), 1e-6)).astype(np.float32)


def select_residual_scale(independent_count: int) -> float:
    """Return the strength of residual augmentation: the fewer independent stands, the stronger."""
    return float(np.clip(0.7 * (2_000 / max(independent_count, 1)) ** 0.2, 0.7, 1.2))
