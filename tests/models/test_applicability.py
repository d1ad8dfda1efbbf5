import numpy as np
import pytest
from support.scans import requires_gpu

from silvamap.core.model_inputs import Channel, PixelFeatures
from silvamap.models.applicability import Applicability, flatten_features
from silvamap.models.device_applicability import DeviceApplicability
from silvamap.models.relative_mahalanobis import (
    FREQUENCY_COUNT,
    MAX_COEFFICIENTS,
    RelativeMahalanobis,
)

FEATURE_COUNT = 40
# The classes differ only in the first 20 features.
CLASS_MEANS = np.random.default_rng(0).normal(size=(5, FEATURE_COUNT))
CLASS_MEANS[:, 20:] = 0


def simulate_features(labels, seed):
    noise = np.random.default_rng(seed).normal(0, 0.3, (len(labels), FEATURE_COUNT))
    return (CLASS_MEANS[labels] + noise).astype(np.float32)


@pytest.fixture(scope="module")
def applicability():
    labels = np.repeat([0, 1, 2, 3], [2000, 2000, 2000, 30])
    blocks = np.arange(len(labels)) % 17
    return Applicability.fit(simulate_features(labels, 1), labels, blocks, seed=0)


def test_dissimilarity_separates_trained_and_absent_classes(applicability):
    outside_rates = [
        (applicability.compute_dissimilarity(simulate_features(np.full(300, label), 2)) > 1).mean()
        for label in range(5)
    ]
    assert max(outside_rates[:3]) < 0.08
    assert outside_rates[3] < 0.5  # 30 samples leave gaps, but most of a rare class is inside
    assert outside_rates[4] > 0.95


def test_dissimilarity_detects_outliers_orthogonal_to_the_discriminants(applicability):
    orthogonal_direction = np.linalg.svd(applicability.discriminants).Vh[-1]
    features = CLASS_MEANS[0] + np.outer([3, 30], orthogonal_direction / applicability.inverse_std)
    near, far = applicability.compute_dissimilarity(features)
    assert near < 1 < far


def test_dissimilarity_is_independent_of_batch_and_serialization(applicability):
    features = simulate_features(np.arange(101) % 5, 3)
    arrays = applicability.to_arrays()
    assert list(arrays)[:5] == ["centre", "scale", "axes", "prototypes", "limits"]
    restored = Applicability.from_arrays(arrays)
    unbatched = np.concatenate([restored.compute_dissimilarity(row[None]) for row in features])
    np.testing.assert_array_equal(unbatched, applicability.compute_dissimilarity(features))


def test_arrays_of_earlier_versions_give_the_prototype_and_radius_index():
    applicability = Applicability.from_arrays(
        {
            "centre": np.array([1, 1]),
            "scale": np.array([1, 0.5]),
            "axes": np.array([[1, 0]]),
            "prototypes": np.array([[-1, 2]]),
            "limits": np.array([0.5, 10]),
        }
    )
    dissimilarity = applicability.compute_dissimilarity(np.array([[4, 1], [0, 1], [3, 41]]))
    assert dissimilarity == pytest.approx([2, 0.1, np.hypot(2, 20) / 10])


def test_from_arrays_rejects_feature_indices_out_of_range(applicability):
    arrays = applicability.to_arrays()
    arrays["mahalanobis.feature_indices"] = arrays["mahalanobis.feature_indices"] + 1
    with pytest.raises(ValueError, match="inconsistent"):
        Applicability.from_arrays(arrays)


@pytest.mark.parametrize("seed", range(3))
def test_relative_mahalanobis_matches_its_definition(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(900) % 3
    mixing = rng.normal(size=(3, 19, 19))
    features = np.einsum("sij,sj->si", mixing[labels], rng.normal(size=(900, 19))) + labels[:, None]
    features = features.astype(np.float32)
    model = RelativeMahalanobis.fit(features, labels, features.mean(0), series_shape=(9, 2))
    dct = pytest.importorskip("scipy.fft").dct
    estimator = pytest.importorskip("sklearn.covariance").EmpiricalCovariance()
    series = dct(features[:, :18].reshape(-1, 9, 2), axis=1)[:, :FREQUENCY_COUNT]
    coefficients = np.hstack([series.reshape(900, -1), features[:, 18:]])
    overall, *by_class = (
        estimator.fit(coefficients[mask]).mahalanobis(coefficients)
        for mask in (labels >= 0, *(labels == label for label in range(3)))
    )
    expected = np.min(by_class, 0) - overall
    np.testing.assert_allclose(model.compute_distances(features), expected, atol=0.15, rtol=0.01)


def test_relative_mahalanobis_selects_informative_channels_from_many():
    labels = np.arange(2000) % 3
    series = np.random.default_rng(0).normal(size=(2000, 8, 30)).astype(np.float32)
    series[labels == 1, :, 27] += 1
    series[labels == 2, :4, 13] += 1
    features = series.reshape(2000, -1)
    model = RelativeMahalanobis.fit(features, labels, features.mean(0), series_shape=(8, 30))
    assert len(model.feature_indices) == MAX_COEFFICIENTS
    assert {13, 27} <= set(model.feature_indices[:, 0].tolist())


def test_dissimilarity_rejects_wrong_feature_count(applicability):
    with pytest.raises(ValueError, match="Expected 40 features, got 39"):
        applicability.compute_dissimilarity(np.zeros((1, 39)))


def test_fit_takes_the_threshold_from_other_blocks():
    rng = np.random.default_rng(0)

    def simulate_clustered_features(blocks):
        block_means = rng.normal(size=(blocks.max() + 1, 10))
        return (block_means[blocks] + rng.normal(0, 0.05, (len(blocks), 10))).astype(np.float32)

    blocks = np.arange(1000) % 40
    fitted = Applicability.fit(simulate_clustered_features(blocks), blocks % 2, blocks, seed=0)
    new_block_features = simulate_clustered_features(np.arange(200))
    assert (fitted.compute_dissimilarity(new_block_features) > 1).mean() < 0.15


@pytest.mark.parametrize("sample_count", [1, 2, 50])
def test_dissimilarity_is_finite_with_gaps_constants_and_few_samples(sample_count):
    labels = np.arange(sample_count) % 2
    features = simulate_features(labels, 4)
    features[:, 0] = np.nan
    features[:, 1] = 50_000
    features[::3, 2] = np.nan
    fitted = Applicability.fit(features, labels, np.zeros(sample_count, int), seed=0)
    features = np.vstack([features, np.full((1, FEATURE_COUNT), np.nan, np.float32)])
    assert np.isfinite(fitted.compute_dissimilarity(features)).all()


def test_flatten_features_orders_dates_before_static_channels():
    pixels = PixelFeatures(
        values=np.float32([[[1, 2], [3, 4]]]),
        days=np.float32([[0, 1]]),
        static=np.float32([[9]]),
        channels=(Channel("s.a", "optical"), Channel("s.b", "optical")),
        static_channels=(Channel("d.h", "terrain"),),
    )
    assert flatten_features(pixels).tolist() == [[1, 2, 3, 4, 9]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
@pytest.mark.parametrize("sample_count", [8, 900])
def test_device_dissimilarity_matches_the_kernels(sample_count, device, monkeypatch):
    monkeypatch.setattr("silvamap.models.device_applicability.BLOCK_SIZE", 200)
    labels = np.arange(sample_count) % 4
    applicability = Applicability.fit(simulate_features(labels, 1), labels, labels, 0, (12, 3))
    assert (applicability.mahalanobis is None) == (sample_count == 8)
    features = simulate_features(np.arange(500) % 5, 2)
    features[::7, 3], features[::11, 39], features[5] = np.nan, np.inf, np.nan
    on_device = DeviceApplicability(applicability, device)
    expected = applicability.compute_dissimilarity(features)
    np.testing.assert_allclose(on_device.compute_dissimilarity(features), expected, rtol=1e-4)
    with pytest.raises(ValueError, match="Expected 40 features, got 39"):
        on_device.compute_dissimilarity(features[:, 1:])
