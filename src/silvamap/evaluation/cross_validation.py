"""The protocol for one fold: fit, validate, refit, test, and select the post-processing.

No choice uses the test samples. Calibration and smoothing are selected on validation predictions
that were made before the refit.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from silvamap.core.model_inputs import LabelledPatches
from silvamap.evaluation.distillation import Teacher
from silvamap.evaluation.fold import Fold
from silvamap.evaluation.held_out import HeldOutPredictions
from silvamap.evaluation.postprocessing_selection import SelectionScores, select_postprocessing
from silvamap.evaluation.records import FitRecord
from silvamap.evaluation.training_years import TrainingYears
from silvamap.models.class_weights import compute_class_totals
from silvamap.models.ensemble import LabelledProbabilities, fit_ensemble
from silvamap.models.manifest import PostprocessingParameters
from silvamap.models.model import Model
from silvamap.models.options.tabular import EnsembleOptions
from silvamap.models.predictor import Predictor
from silvamap.models.tabular.base import TabularPredictor
from silvamap.sampling.splits.split import TEST, TRAIN, VALIDATION
from silvamap.training.context import FitContext, FitResult
from silvamap.training.fit import (
    fit_model,
    limit_samples_per_class,
    refit_model,
    refit_with_validation,
)
from silvamap.training.tabular import predict_inner_folds

# With this many independent validation samples, inner cross-validation adds too little evidence.
AMPLE_VALIDATION_COUNT = 1_000


@dataclass(frozen=True, kw_only=True)
class FoldResult:
    """One model's fit on one fold.

    Attributes:
        predictor: The model to store. In a final fit it is refitted to all labels.
        tested_predictor: The model that made `test_predictions`. None for an ensemble, whose
            members hold theirs.
        validation_predictions: From before any refit.
        test_predictions: From before the refit to all labels.
        inner_predictions: Out-of-fold predictions on the training blocks. Empty for a model that
            is too costly to cross-validate, and where the validation set is large.
        postprocessing: For `test_predictions`.
        untrained_classes: The classes for which `predictor` had no training samples.
        scores: Of the selected post-processing.
        training_seconds: Excluding the refit to all labels.
        history: The metrics of each epoch. Empty unless the model is a network.
    """

    predictor: Predictor
    tested_predictor: Predictor | None = None
    validation_predictions: HeldOutPredictions
    test_predictions: HeldOutPredictions
    inner_predictions: HeldOutPredictions
    postprocessing: PostprocessingParameters
    untrained_classes: tuple[int, ...]
    scores: SelectionScores
    training_seconds: float
    history: list[dict[str, float]]

    @property
    def bundle_postprocessing(self) -> PostprocessingParameters:
        """The post-processing for `predictor`, which may have more classes than the tested fit."""
        calibrations = {
            smoothing: replace(calibration, untrained_classes=self.untrained_classes)
            for smoothing, calibration in self.postprocessing.calibrations.items()
        }
        return replace(self.postprocessing, calibrations=calibrations)

    def to_record(self, bundle_hash: str = "") -> FitRecord:
        return FitRecord(
            postprocessing=self.postprocessing,
            **self.scores._asdict(),
            parameter_count=self.predictor.parameter_count,
            device=self.predictor.device,
            backend=self.predictor.backend,
            bundle_hash=bundle_hash,
            training_seconds=self.training_seconds,
            history=self.history,
        )


@dataclass(frozen=True)
class EnsembleMember:
    """A member's fit on the ensemble's fold. Its held-out probabilities are calibrated."""

    model: Model
    record: FitRecord
    validation_predictions: HeldOutPredictions
    test_predictions: HeldOutPredictions
    inner_predictions: HeldOutPredictions

    @staticmethod
    def from_raw_predictions(
        model: Model, record: FitRecord, *predictions: HeldOutPredictions
    ) -> EnsembleMember:
        """Calibrate the validation, test and inner `predictions`."""
        calibration = record.postprocessing.get_calibration()
        calibrated = (
            replace(part, probabilities=calibration.apply(part.probabilities))
            for part in predictions
        )
        return EnsembleMember(model, record, *calibrated)


def fit_fold(
    fold: Fold,
    context: FitContext,
    *,
    is_final: bool = False,
    pretrained_model: Model | None = None,
    training_years: TrainingYears | None = None,
    teacher: Teacher | None = None,
) -> FoldResult:
    """Train a model on one fold, and predict the fold's validation and test samples.

    Args:
        fold: The samples, and the model's options.
        context: The seed, device and checkpoint directory of the training.
        is_final: Whether the result will map. With `fold.should_refit`, it is then refitted to all
            labels, after the test predictions are made.
        pretrained_model: A network to fine-tune. Classes are matched by name.
        training_years: Adds training examples. Validation and test samples keep their own year.
        teacher: Adds unlabelled pixels to the training examples.

    Raises:
        UserError: If no training sample is labelled and observed.
    """
    class_names = fold.samples.legend.names
    is_pretrained_class = np.zeros(len(class_names), bool)
    if pretrained_model:
        pretrained_names = pretrained_model.legend.names
        class_indices = [
            pretrained_names.index(name) if name in pretrained_names else -1 for name in class_names
        ]
        context = replace(
            context,
            pretrained_predictor=pretrained_model.predictor,
            pretrained_class_indices=class_indices,
        )
        unknown_indices = [-1, *pretrained_model.calibration.untrained_classes]
        is_pretrained_class = ~np.isin(class_indices, unknown_indices)

    def find_untrained_classes(*datasets: LabelledPatches) -> tuple[int, ...]:
        totals = sum(compute_class_totals(dataset.targets, dataset.weights) for dataset in datasets)
        return tuple(np.flatnonzero((totals == 0) & ~is_pretrained_class).tolist())

    def add_examples(examples: LabelledPatches, role: int | None) -> LabelledPatches:
        if training_years:
            examples = training_years.extend_examples(fold, examples, role)
        return teacher.extend_examples(examples, role) if teacher else examples

    is_refitted_for_test = fold.should_refit and len(fold.get_sample_indices(TEST)) > 0
    is_refitted_for_map = fold.should_refit and is_final
    context = replace(context, is_preliminary=is_refitted_for_test or is_refitted_for_map)
    train = fold.read_role_examples(TRAIN)
    validation = fold.read_role_examples(VALIDATION)
    first_fit = fit_model(fold.options, add_examples(train, TRAIN), validation, context)
    validation_predictions = fold.predict(first_fit.predictor, VALIDATION)
    inner_predictions = _create_empty_predictions(fold)
    if not teacher:  # it has seen the labels of every inner fold
        inner_predictions = _predict_training_blocks(fold, first_fit, train, context)

    predictor = first_fit.predictor
    training_seconds = first_fit.training_seconds
    untrained_classes = find_untrained_classes(train)
    if is_refitted_for_test:
        start_time = time.perf_counter()
        train, validation = limit_samples_per_class(
            train, validation, fold.max_per_class, fold.seed, fold.options.reads
        )
        predictor = refit_with_validation(
            first_fit, add_examples(train, TRAIN), add_examples(validation, VALIDATION), context
        )
        untrained_classes = find_untrained_classes(train, validation)
        training_seconds += time.perf_counter() - start_time
    del train, validation  # frees memory for the examples of all labels
    tested_predictor = predictor
    test_predictions = fold.predict(predictor, TEST)
    postprocessing, scores = select_postprocessing(
        fold, validation_predictions, inner_predictions, first_fit.trained_prior, untrained_classes
    )

    if is_refitted_for_map:
        all_examples = fold.read_examples(fold.final_training_indices)
        predictor = refit_model(first_fit, [add_examples(all_examples, None)], context)
        untrained_classes = find_untrained_classes(all_examples)
    return FoldResult(
        predictor=predictor,
        tested_predictor=tested_predictor,
        validation_predictions=validation_predictions,
        test_predictions=test_predictions,
        inner_predictions=inner_predictions,
        postprocessing=postprocessing,
        untrained_classes=untrained_classes,
        scores=scores,
        training_seconds=training_seconds,
        history=first_fit.history,
    )


def fit_ensemble_fold(fold: Fold, members: Mapping[str, EnsembleMember]) -> FoldResult:
    """Fit an ensemble's weights to its members' held-out predictions, without running them.

    Args:
        fold: The samples, with `EnsembleOptions`.
        members: Fits on the same fold, by name. Their predictions cover the same pixels.
    """
    assert isinstance(fold.options, EnsembleOptions)
    validation = {name: member.validation_predictions for name, member in members.items()}
    inner = {
        name: member.inner_predictions
        for name, member in members.items()
        if len(member.inner_predictions.sample_indices)
    }
    aligned_inner = _align_predictions(fold, inner) if inner else None
    predictor = fit_ensemble(
        {name: member.model for name, member in members.items()},
        _align_predictions(fold, validation),
        fold.options,
        aligned_inner,
    )
    retained = {name: members[name] for name in predictor.members}

    def mix_predictions(parts: Mapping[str, HeldOutPredictions]) -> HeldOutPredictions:
        probabilities = {name: parts[name].probabilities for name in retained}
        template = parts[next(iter(retained))]
        return replace(template, probabilities=predictor.mix_probabilities(probabilities))

    validation_predictions = mix_predictions(validation)
    inner_predictions = _create_empty_predictions(fold)
    if aligned_inner and retained.keys() <= inner.keys():
        aligned_indices = _intersect_samples(inner.values())
        coordinates = fold.samples.pixel_coordinates
        inner_predictions = HeldOutPredictions.from_samples(
            aligned_indices,
            coordinates[aligned_indices],
            predictor.mix_probabilities(aligned_inner.probabilities),
        )
    records = [member.record for member in retained.values()]
    postprocessing, scores = select_postprocessing(
        fold,
        validation_predictions,
        inner_predictions,
        fold.class_prior,
        _intersect_untrained_classes(record.postprocessing for record in records),
    )
    return FoldResult(
        predictor=predictor,
        validation_predictions=validation_predictions,
        test_predictions=mix_predictions({n: m.test_predictions for n, m in retained.items()}),
        inner_predictions=inner_predictions,
        postprocessing=postprocessing,
        untrained_classes=_intersect_untrained_classes(
            member.model.postprocessing for member in retained.values()
        ),
        scores=scores,
        training_seconds=sum(member.record.training_seconds for member in members.values()),
        history=[],
    )


def _predict_training_blocks(
    fold: Fold, fit_result: FitResult, train: LabelledPatches, context: FitContext
) -> HeldOutPredictions:
    validation_count = fold.count_independent_samples(fold.get_sample_indices(VALIDATION))
    predictor = fit_result.predictor
    if not isinstance(predictor, TabularPredictor) or validation_count >= AMPLE_VALIDATION_COUNT:
        return _create_empty_predictions(fold)
    indices, probabilities = predict_inner_folds(
        predictor, fit_result.trained_prior, train, context
    )
    coordinates = train.pixel_coordinates[indices]
    sample_indices = fold.find_sample_indices(coordinates)
    return HeldOutPredictions.from_samples(sample_indices, coordinates, probabilities)


def _create_empty_predictions(fold: Fold) -> HeldOutPredictions:
    probabilities = np.empty((0, len(fold.samples.legend)), np.float32)
    coordinates = np.empty((0, 3), np.int64)
    return HeldOutPredictions.from_samples(coordinates[:, 0], coordinates, probabilities)


def _align_predictions(
    fold: Fold, predictions: Mapping[str, HeldOutPredictions]
) -> LabelledProbabilities:
    """Return the probabilities at the samples that every member observed, in ascending order."""
    observed = {name: part.drop_unobserved() for name, part in predictions.items()}
    indices = _intersect_samples(observed.values())
    probabilities = {}
    for name, part in observed.items():
        _, rows, _ = np.intersect1d(part.sample_indices, indices, return_indices=True)
        probabilities[name] = part.raw_probabilities[rows]
    targets, weights = fold.get_targets_and_weights(indices)
    return LabelledProbabilities(
        probabilities, targets, weights, fold.count_independent_samples(indices)
    )


def _intersect_samples(predictions: Iterable[HeldOutPredictions]) -> np.ndarray:
    return np.unique(reduce(np.intersect1d, (part.sample_indices for part in predictions)))


def _intersect_untrained_classes(members: Iterable[PostprocessingParameters]) -> tuple[int, ...]:
    class_sets = (set(member.get_calibration().untrained_classes) for member in members)
    return tuple(sorted(set.intersection(*class_sets)))
