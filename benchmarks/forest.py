"""Our traversal of a forest and of boosted trees, against the libraries that grew them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from benchmarks.harness import BenchmarkRow, time_call
from silvamap.core.model_inputs import Channel, Inputs, PixelFeatures, View
from silvamap.models.input_schema import InputSchema
from silvamap.models.options.tabular import GradientBoostingOptions, RandomForestOptions
from silvamap.models.predictor import NamedArrays
from silvamap.models.tabular.base import FeatureTable, TabularPredictor
from silvamap.models.tabular.gradient_boosting import (
    GradientBoostingPredictor,
    fit_booster,
    pack_booster,
)
from silvamap.models.tabular.random_forest import RandomForestPredictor
from silvamap.models.tabular.tree_arrays import Tree, pack_trees

CLASS_COUNT = 8
DATE_COUNT = 23
BAND_COUNT = 6
STAND_WIDTH = 20


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    """On one thread, over simulated rows that cross a stand every 20 pixels."""
    trees, pixels = (50, 4_000) if quick else (500, 40_000)
    inputs, _ = _simulate_inputs(pixels, STAND_WIDTH)
    schema = InputSchema.fit(inputs, np.arange(pixels))
    for samples in (2_000,) if quick else (2_000, 10_000):
        options = RandomForestOptions(trees=trees, differences=False)
        table = _simulate_table(samples)
        forest = RandomForestClassifier(trees, min_samples_leaf=3, random_state=0)
        fit_baseline = partial(forest.fit, table.features, table.targets.argmax(1))
        yield BenchmarkRow(
            f"Growing {trees} trees on {samples:,} samples",
            time_call(partial(RandomForestPredictor.fit_arrays, options, table, seed=0), 1),
            time_call(fit_baseline, 1, 0),
            "scikit-learn",
            goal=2,
        )
        arrays = RandomForestPredictor.fit_arrays(options, table, seed=0)
        grown = RandomForestPredictor(options, schema, arrays, CLASS_COUNT, 1)
        features = _flatten_inputs(inputs)
        yield BenchmarkRow(
            f"Each side's own {trees} trees from {samples:,} samples, {pixels:,} pixels",
            time_call(partial(grown.predict_rows, features), 3),
            time_call(partial(forest.predict_proba, features), 3, 0),
            "scikit-learn",
            goal=2,
        )
        predictor = RandomForestPredictor(
            options, schema, pack_forest(forest, CLASS_COUNT), CLASS_COUNT, 1
        )
        description = f"scikit-learn's {trees} trees from {samples:,} samples"
        yield _compare_traversal(
            description, predictor, inputs, forest.predict_proba, "scikit-learn", goal=2
        )
    boosting = GradientBoostingOptions(rounds=20 if quick else 200)
    booster = fit_booster(boosting, _simulate_table(2_000), seed=0)
    arrays = pack_booster(booster, np.ones(CLASS_COUNT, bool))
    boosted = GradientBoostingPredictor(boosting, schema, arrays, CLASS_COUNT, 1)
    description = f"Boosting of {boosting.rounds} rounds"
    yield _compare_traversal(
        description, boosted, inputs, booster.inplace_predict, "XGBoost", goal=1
    )


def pack_forest(forest: Any, class_count: int) -> NamedArrays:
    """Convert a scikit-learn `forest`, so that both sides traverse the same trees."""

    def convert_tree(tree: Any) -> Tree:
        votes = np.zeros((tree.node_count, class_count))
        votes[:, forest.classes_] = tree.value[:, 0]
        return Tree(tree.children_left, tree.children_right, tree.feature, tree.threshold, votes)

    return pack_trees(convert_tree(estimator.tree_) for estimator in forest.estimators_)


def _compare_traversal(
    description: str,
    predictor: TabularPredictor,
    inputs: Inputs,
    baseline: Callable[[np.ndarray], np.ndarray],
    name: str,
    goal: float,
) -> BenchmarkRow:
    features = _flatten_inputs(inputs)
    run_silvamap = partial(predictor.predict_window, inputs, np.ones((1, len(features)), bool))
    run_baseline = partial(baseline, features)
    np.testing.assert_allclose(run_silvamap(), run_baseline(), atol=1e-5)
    description, note = (
        f"{description}, {len(features):,} pixels",
        f"{predictor.parameter_count:,} nodes",
    )
    return BenchmarkRow(
        description, time_call(run_silvamap, 3, 0), time_call(run_baseline, 3, 0), name, goal, note
    )


def _simulate_inputs(count: int, stand: int) -> tuple[Inputs, np.ndarray]:
    rng = np.random.default_rng(0)
    curves = rng.normal(size=(12, DATE_COUNT, BAND_COUNT)).cumsum(1)
    traits = rng.normal(size=(CLASS_COUNT, 12))
    stands = np.arange(count) // stand
    labels = rng.integers(CLASS_COUNT, size=count)[stands]
    deviations = 0.7 * rng.normal(size=(count, 12))[stands] + 0.5 * rng.normal(size=(count, 12))
    values = np.tensordot(traits[labels] + deviations, curves, 1)
    values += 2 * rng.normal(size=values.shape)
    pixels = PixelFeatures(
        values.astype(np.float32),
        np.tile(16 * np.arange(DATE_COUNT, dtype=np.float32), (count, 1)),
        np.zeros((count, 0), np.float32),
        tuple(Channel(f"s.{band}", "optical") for band in range(BAND_COUNT)),
        (),
    )
    return {View("regular", ("s",)): pixels}, labels


def _flatten_inputs(inputs: Inputs) -> np.ndarray:
    (pixels,) = inputs.values()
    return pixels.values.reshape(len(pixels), -1)


def _simulate_table(count: int) -> FeatureTable:
    inputs, labels = _simulate_inputs(count, stand=1)
    return FeatureTable(
        _flatten_inputs(inputs), np.eye(CLASS_COUNT)[labels], np.ones(count), np.arange(count)
    )
