"""An ensemble: the weighted mean of other models' calibrated probabilities."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from silvamap.core.errors import UserError
from silvamap.core.model_inputs import Inputs, Patches, PixelFeatures, View
from silvamap.models.class_weights import scale_to_effective_sample_size
from silvamap.models.input_type import InputType
from silvamap.models.model import Model
from silvamap.models.options.tabular import EnsembleOptions
from silvamap.models.predictor import Predictor, PredictorState

EM_ITERATION_COUNT = 200


class EnsemblePredictor(Predictor):
    """A mixture of `members`, whose `weights` have the same keys and sum to 1."""

    def __init__(self, members: dict[str, Model], weights: dict[str, float]) -> None:
        self.members = members
        self.weights = weights
        predictors = [member.predictor for member in members.values()]
        self.views = tuple(dict.fromkeys(view for p in predictors for view in p.views))
        self.patch_size = max(
            (p.patch_size for p in predictors if p.input_type is not InputType.WINDOW), default=1
        )
        self.halo = max(p.halo for p in predictors)
        self.alignment = math.lcm(*(p.alignment for p in predictors))
        self.parameter_count = sum(p.parameter_count for p in predictors)
        self.backend = next((p.backend for p in predictors if p.backend), None)
        self.device = next((p.device for p in predictors if p.device != "cpu"), "cpu")

    def mix_probabilities(self, probabilities: dict[str, np.ndarray]) -> np.ndarray:
        """Return the weighted mean of the members' calibrated `probabilities` (..., classes)."""
        terms = (weight * probabilities[name] for name, weight in self.weights.items())
        return np.asarray(sum(terms), np.float32)

    def predict_samples(self, patches: Patches) -> np.ndarray:
        probabilities = {}
        for name, member in self.members.items():
            patch_size = member.predictor.patch_size
            start = patches.index.shape[1] // 2 - patch_size // 2
            crop = slice(start, start + patch_size)
            cropped_patches = replace(patches, index=patches.index[:, crop, crop])
            probabilities[name] = member.predict_samples(cropped_patches)
        return self.mix_probabilities(probabilities)

    def predict_window(self, inputs: Inputs, prediction_mask: np.ndarray) -> np.ndarray:
        height, width = (length + 2 * self.halo for length in prediction_mask.shape)
        pixel_indices = np.arange(height * width).reshape(height, width)

        @cache  # members with the same halo share their input
        def crop_view(view: View, excess_halo: int) -> PixelFeatures:
            if not excess_halo:
                return inputs[view]
            crop = slice(excess_halo, -excess_halo)
            return inputs[view].take(pixel_indices[crop, crop].ravel())

        probabilities = {}
        for name, member in self.members.items():
            excess_halo = self.halo - member.predictor.halo
            member_inputs = {view: crop_view(view, excess_halo) for view in member.predictor.views}
            probabilities[name] = member.predict_window(member_inputs, prediction_mask)
        return self.mix_probabilities(probabilities)

    def get_state(self) -> PredictorState:
        return {"weights": self.weights}, {}


class LabelledProbabilities(NamedTuple):
    """Members' calibrated held-out probabilities (samples, classes), with the truth.

    Attributes:
        probabilities: By member name.
        targets: Class shares (samples, classes).
        weights: Sample weights (samples,).
        independent_count: The effective sample size. By default, all samples are independent.
    """

    probabilities: dict[str, np.ndarray]
    targets: np.ndarray
    weights: np.ndarray
    independent_count: int | None = None


def fit_ensemble(
    members: dict[str, Model],
    validation: LabelledProbabilities,
    options: EnsembleOptions,
    inner: LabelledProbabilities | None = None,
) -> EnsemblePredictor:
    """Fit mixture weights by maximum likelihood, with shrinkage towards equal weights.

    Members with `inner` predictions are first weighted among themselves, on both sets of samples.
    Their mixture then competes with the other members on `validation`. Calibrate the result with
    `trained_prior` equal to `prior`.

    Args:
        members: The models to combine, by name.
        validation: The predictions of all members.
        options: The shrinkage, and the weight below which a member is dropped.
        inner: Out-of-fold predictions on the training blocks, of the members that have them.

    Raises:
        UserError: If `members` is empty.
    """
    if not members:
        raise UserError("An ensemble needs other models to combine. List some under models.")
    inner_names = list(inner.probabilities) if inner else []
    # Each row holds the weights of one mixture of members.
    mixtures = np.eye(len(members))[[name not in inner_names for name in members]]
    likelihoods, counts = _compute_likelihoods(validation, members)
    if inner and inner_names:
        is_inner = np.array([name in inner_names for name in members])
        inner_likelihoods, inner_counts = _compute_likelihoods(inner, compress(members, is_inner))
        inner_mixture = np.zeros(len(members))
        inner_mixture[is_inner] = _fit_mixture_weights(
            np.hstack([likelihoods[is_inner], inner_likelihoods]),
            np.concatenate([counts, inner_counts]),
            np.full(len(inner_names), options.shrinkage),
        )
        mixtures = np.vstack([mixtures, inner_mixture])
    pseudo_counts = options.shrinkage * np.count_nonzero(mixtures, axis=1)
    weights = _fit_mixture_weights(mixtures @ likelihoods, counts, pseudo_counts) @ mixtures
    weights[weights < min(options.min_weight, weights.max())] = 0
    weights /= weights.sum()
    retained = {name: float(w) for name, w in zip(members, weights, strict=True) if w}
    return EnsemblePredictor({name: members[name] for name in retained}, retained)


def _compute_likelihoods(
    samples: LabelledProbabilities, names: Iterable[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (members, labels) probabilities of the true labels, and each label's weight."""
    indices, labels = np.nonzero((samples.targets > 0) & (samples.weights > 0)[:, None])
    weights = samples.weights
    if len(indices):
        weights = scale_to_effective_sample_size(weights, samples.independent_count)
    likelihoods = np.stack([samples.probabilities[name][indices, labels] for name in names])
    return likelihoods + 1e-6, samples.targets[indices, labels] * weights[indices]


def _fit_mixture_weights(
    likelihoods: np.ndarray, counts: np.ndarray, pseudo_counts: np.ndarray
) -> np.ndarray:
    """Run expectation-maximisation, with a Dirichlet prior of `pseudo_counts`."""
    weights = np.full(len(likelihoods), 1 / len(likelihoods))
    for _ in range(EM_ITERATION_COUNT):
        joint = weights[:, None] * likelihoods
        weights = joint / joint.sum(0) @ counts + pseudo_counts + 1e-12
        weights /= weights.sum()
    return weights
