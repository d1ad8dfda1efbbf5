"""The entry points for fitting any architecture. torch is imported only to fit a network."""

from collections.abc import Sequence

import numpy as np

from silvamap.core.errors import UserError
from silvamap.core.model_inputs import LabelledPatches
from silvamap.models.class_weights import compute_class_totals
from silvamap.models.input_type import InputType
from silvamap.models.options import NetworkOptions, Options
from silvamap.models.options.tabular import TabularOptions
from silvamap.models.predictor import Predictor
from silvamap.models.tabular.base import TabularPredictor
from silvamap.training.context import FitContext, FitResult
from silvamap.training.tabular import fit_tabular_model, refit_tabular_model

# With this many training samples in every class, 20% more do not justify a second fit.
REFIT_SAMPLE_THRESHOLD = 5_000


def fit_model(
    options: Options, train: LabelledPatches, validation: LabelledPatches, context: FitContext
) -> FitResult:
    """Fit a network or a tabular model.

    Args:
        options: The options of a registered architecture other than the ensemble.
        train: The training samples.
        validation: Samples for a network's early stopping. It may be empty.
        context: The class count, seed, device and checkpoint directory.

    Returns:
        The uncalibrated predictor, with its training history and class prior.

    Raises:
        UserError: If `train` has no labelled sample, training diverges or runs out of GPU memory,
            or `context.pretrained_predictor` cannot be fine-tuned with `options`.
        TypeError: If `options` are those of an ensemble.
    """
    if not (train.weights > 0).any():
        raise UserError(
            f"{context.progress_label or 'The model'} has no labelled training sample. Add labels, "
            "or lower split.buffer or split.block_size."
        )
    if isinstance(options, NetworkOptions):
        from silvamap.training.network import fit_network

        return fit_network(options, train, validation, context)
    if not isinstance(options, TabularOptions):
        raise TypeError(f"{type(options).__name__} is not fitted to samples; see fit_ensemble")
    if context.pretrained_predictor is not None:
        raise UserError("Only a network can be fine-tuned. Train trees and SVMs from scratch.")
    return fit_tabular_model(options, train, context)


def refit_with_validation(
    fit_result: FitResult, train: LabelledPatches, validation: LabelledPatches, context: FitContext
) -> Predictor:
    """Refit to `train` and `validation`, if `validation` adds to a class with few samples.

    A preliminary fit with cheaper options is always replaced.

    The result may have been trained on `validation`, which must not be used for any later model
    selection. See `refit_model` for the arguments.
    """
    train_totals = compute_class_totals(train.targets, train.weights)
    validation_totals = compute_class_totals(validation.targets, validation.weights)
    adds_evidence = np.any((validation_totals > 0) & (train_totals < REFIT_SAMPLE_THRESHOLD))
    if not (adds_evidence or fit_result.refit_options):
        return fit_result.predictor
    return refit_model(fit_result, [train, validation], context)


def refit_model(
    fit_result: FitResult, datasets: Sequence[LabelledPatches], context: FitContext
) -> Predictor:
    """Refit to more samples, keeping the schema and the tuned options of the first fit.

    Classes are weighted to `fit_result.trained_prior`, so the first fit's calibration stays valid.

    Args:
        fit_result: The first fit. Its predictor is not modified.
        datasets: All samples to fit to.
        context: The context of the first fit.

    Returns:
        A new predictor, or the first one if its `refit` option is false.
    """
    if isinstance(fit_result.predictor, TabularPredictor):
        return refit_tabular_model(fit_result, datasets, context)
    from silvamap.training.network import refit_network

    return refit_network(fit_result, LabelledPatches.concatenate(datasets), context)


def limit_samples_per_class(
    train: LabelledPatches,
    validation: LabelledPatches,
    max_count: int,
    seed: int,
    input_type: InputType,
) -> tuple[LabelledPatches, LabelledPatches]:
    """Subsample `train` and `validation` to at most `max_count` samples per class in total.

    In a class above the limit, validation samples make up a quarter, or more if `train` has too
    few. Windows are returned unchanged: their cost does not depend on their labelled pixel count.
    """
    if input_type == InputType.WINDOW:
        return train, validation
    rng = np.random.default_rng(seed)
    train_labels = train.targets.argmax(1)
    validation_labels = validation.targets.argmax(1)
    train_mask = np.ones(len(train), bool)
    validation_mask = np.ones(len(validation), bool)
    for label in range(train.targets.shape[1]):
        train_rows = rng.permutation(np.flatnonzero(train_labels == label))
        validation_rows = rng.permutation(np.flatnonzero(validation_labels == label))
        validation_quota = max(max_count // 4, max_count - len(train_rows))
        validation_count = min(len(validation_rows), validation_quota)
        train_mask[train_rows[max_count - validation_count :]] = False
        validation_mask[validation_rows[validation_count:]] = False
    return train.take(np.flatnonzero(train_mask)), validation.take(np.flatnonzero(validation_mask))
