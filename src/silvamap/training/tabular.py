"""Fitting of tabular models, with a seeded random search over their options."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from silvamap.core.model_inputs import LabelledPatches
from silvamap.core.progress import Progress
from silvamap.models.calibration import compute_temperature_scaled_loss
from silvamap.models.class_weights import compute_balanced_prior, compute_class_totals
from silvamap.models.input_schema import InputSchema
from silvamap.models.options.tabular import TabularOptions
from silvamap.models.registry import import_model_class
from silvamap.models.tabular.base import FeatureTable, TabularPredictor, build_feature_rows
from silvamap.training.context import FitContext, FitResult

INNER_FOLD_COUNT = 4
MAX_TUNING_SAMPLE_COUNT = 2_000
MAX_INNER_SAMPLE_COUNT = 4_000


def fit_tabular_model(
    options: TabularOptions, train: LabelledPatches, context: FitContext
) -> FitResult:
    """Tune `options` if `options.tune` is positive, then fit to all of `train`."""
    start_time = time.monotonic()
    schema = InputSchema.fit(train.patches.inputs, train.patches.centre_indices[train.weights > 0])
    table = _build_table(schema, options, [train])
    class_totals = compute_class_totals(table.targets, table.weights)
    prior = compute_balanced_prior(class_totals, options.balance)
    fit_predictor = partial(_fit_predictor, schema, prior, context)
    if options.tune:
        options = tune_options(options, table.reweight_to_prior(prior), fit_predictor, context)
    first_options = options.to_preliminary_options() if context.is_preliminary else options
    predictor = fit_predictor(first_options, table)
    refit_options = None if first_options == options else options
    return FitResult(predictor, [], time.monotonic() - start_time, prior, refit_options)


def refit_tabular_model(
    fit_result: FitResult, datasets: Sequence[LabelledPatches], context: FitContext
) -> TabularPredictor:
    """Fit to `datasets` with the schema, the tuned options and the prior of `fit_result`."""
    predictor = fit_result.predictor
    assert isinstance(predictor, TabularPredictor)
    options = fit_result.refit_options or predictor.options
    if not options.refit:
        return predictor
    table = _build_table(predictor.schema, options, datasets)
    return _fit_predictor(predictor.schema, fit_result.trained_prior, context, options, table)


def predict_inner_folds(
    predictor: TabularPredictor, prior: np.ndarray, train: LabelledPatches, context: FitContext
) -> tuple[np.ndarray, np.ndarray]:
    """Cross-validate a cheaper form of `predictor` over the blocks of `train`.

    Args:
        predictor: Supplies the schema and the tuned options.
        prior: The class proportions that it was trained under.
        train: Its training samples.
        context: The context of its fit.

    Returns:
        Indices into `train`, and their raw out-of-fold probabilities (samples, classes).
    """
    rng = np.random.default_rng(context.seed)
    indices = np.flatnonzero(train.weights > 0)
    indices = np.sort(rng.permutation(indices)[:MAX_INNER_SAMPLE_COUNT])
    table = _build_table(predictor.schema, predictor.options, [train.take(indices)])
    folds = assign_inner_folds(table.blocks, rng)
    labels = table.targets.argmax(1)
    is_scored = np.isin(labels, _find_classes_in_several_folds(labels, folds))
    if not is_scored.any():
        return indices[:0], np.empty((0, table.class_count), np.float32)
    fit_predictor = partial(_fit_predictor, predictor.schema, prior, context)
    probabilities = _cross_validate(predictor.options.reduce_cost(), table, folds, fit_predictor)
    return indices[is_scored], probabilities[is_scored].astype(np.float32)


def tune_options(
    options: TabularOptions,
    table: FeatureTable,
    fit_predictor: Callable[[TabularOptions, FeatureTable], TabularPredictor],
    context: FitContext,
) -> TabularOptions:
    """Return the best of `options` and `options.tune` random points of its search space.

    The criterion is the temperature-scaled loss in a cross-validation over the blocks of `table`.
    """
    rng = np.random.default_rng(context.seed)
    table = table.subsample_by_class(MAX_TUNING_SAMPLE_COUNT, rng)
    folds = assign_inner_folds(table.blocks, rng)
    labels = table.targets.argmax(1)
    scored_classes = _find_classes_in_several_folds(labels, folds)
    if len(scored_classes) < 2:
        return options
    is_scored = np.isin(labels, scored_classes)
    grid = (
        replace(options, **dict(zip(options.search_space, values, strict=True)))
        for values in product(*options.search_space.values())
    )
    alternatives = [candidate for candidate in grid if candidate != options]
    sampled_indices = rng.permutation(len(alternatives))[: options.tune]
    candidates = [options, *(alternatives[index] for index in sampled_indices)]
    progress = Progress(f"{context.progress_label} tuning".strip(), len(candidates))

    def compute_loss(candidate: TabularOptions) -> float:
        probabilities = _cross_validate(candidate, table, folds, fit_predictor)
        progress.advance()
        logits = np.log(probabilities[is_scored] + 1e-3)
        return compute_temperature_scaled_loss(
            logits, table.targets[is_scored], table.weights[is_scored]
        )

    losses = np.array([compute_loss(candidate) for candidate in candidates])
    # Offset selection bias: an alternative must beat `options` by a relative 0.5 / sqrt(n).
    losses[0] *= 1 - 0.5 / np.sqrt(is_scored.sum())
    return candidates[losses.argmin()]


def assign_inner_folds(blocks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each sample's fold. Blocks are assigned, largest first, to the smallest fold.

    scikit-learn's `GroupKFold` has no seeded tie-breaking, and rejects fewer blocks than folds.
    """
    _, block_indices, block_sizes = np.unique(blocks, return_inverse=True, return_counts=True)
    block_folds = np.zeros(len(block_sizes), int)
    fold_sizes = np.zeros(INNER_FOLD_COUNT)
    for block in np.argsort(-(block_sizes + rng.random(len(block_sizes)))):
        block_folds[block] = fold_sizes.argmin()
        fold_sizes[block_folds[block]] += block_sizes[block]
    return block_folds[block_indices]


def _find_classes_in_several_folds(labels: np.ndarray, folds: np.ndarray) -> list[int]:
    """A class that occurs in one fold only is absent from that fold's training set."""
    return [label for label in np.unique(labels) if np.ptp(folds[labels == label]) > 0]


def _cross_validate(
    options: TabularOptions,
    table: FeatureTable,
    folds: np.ndarray,
    fit_predictor: Callable[[TabularOptions, FeatureTable], TabularPredictor],
) -> np.ndarray:
    probabilities = np.empty_like(table.targets)
    for fold in np.unique(folds):
        is_held_out = folds == fold
        predictor = fit_predictor(options, table.take(~is_held_out))
        probabilities[is_held_out] = predictor.predict_rows(table.features[is_held_out])
    return probabilities


def _build_table(
    schema: InputSchema, options: TabularOptions, datasets: Sequence[LabelledPatches]
) -> FeatureTable:
    """Concatenate the centre pixels of the samples with positive weight."""
    dataset_arrays = []
    for dataset in datasets:
        labelled = dataset.take(np.flatnonzero(dataset.weights > 0))
        patches = labelled.patches
        pixels = schema.select_channels(patches.inputs).take(patches.centre_indices)
        features = build_feature_rows(pixels, schema, options)
        dataset_arrays.append(
            (features, labelled.targets, labelled.weights, labelled.blocks, labelled.stand_ids)
        )
    return FeatureTable(*(np.concatenate(arrays) for arrays in zip(*dataset_arrays, strict=True)))


def _fit_predictor(
    schema: InputSchema,
    prior: np.ndarray,
    context: FitContext,
    options: TabularOptions,
    table: FeatureTable,
) -> TabularPredictor:
    predictor_class: type[TabularPredictor] = import_model_class(options)
    arrays = predictor_class.fit_arrays(
        options,
        table.reweight_to_prior(prior),
        seed=context.seed,
        thread_count=context.thread_count,
        progress_label=context.progress_label,
    )
    return predictor_class(options, schema, arrays, context.class_count, context.thread_count)
