from dataclasses import replace

import numpy as np
import pytest
from support.examples import (
    CLASS_COUNT,
    compute_accuracy,
    get_pixels,
    make_labelled_patches,
    replace_pixels,
)

from silvamap.core.errors import UserError
from silvamap.core.model_inputs import Patches
from silvamap.models.class_weights import compute_class_totals
from silvamap.models.input_schema import InputSchema
from silvamap.models.input_type import InputType
from silvamap.models.options.tabular import (
    GradientBoostingOptions,
    LdaOptions,
    MlpOptions,
    RandomForestOptions,
    SvmOptions,
)
from silvamap.models.tabular.base import FeatureTable, build_feature_rows
from silvamap.models.tabular.gradient_boosting import (
    GradientBoostingPredictor,
    fit_booster,
    pack_booster,
)
from silvamap.models.tabular.random_forest import (
    RandomForestPredictor,
)
from silvamap.models.tabular.svm import SvmPredictor
from silvamap.ops.cpu import tree_masks
from silvamap.ops.cpu.tree_traversal import encode_sortable_floats
from silvamap.training.context import FitContext
from silvamap.training.fit import (
    fit_model,
    limit_samples_per_class,
    refit_with_validation,
)
from silvamap.training.tabular import assign_inner_folds

svm = pytest.importorskip("sklearn.svm")
pytest.importorskip("xgboost")

CONTEXT = FitContext(CLASS_COUNT, seed=0)
MODEL_OPTIONS = [
    RandomForestOptions(trees=20),
    GradientBoostingOptions(rounds=15),
    SvmOptions(tune=0),
    LdaOptions(),
    MlpOptions(steps=100, width=16),
]
parametrize_models = pytest.mark.parametrize(
    "options", MODEL_OPTIONS, ids=["forest", "boosting", "svm", "lda", "mlp"]
)


def make_noisy_table(seed=0, scene_size=17):
    samples = make_labelled_patches(seed=seed, scene_size=scene_size, noise=2.5)
    schema = InputSchema.fit(samples.patches.inputs, samples.patches.index)
    features = build_feature_rows(get_pixels(samples), schema, GradientBoostingOptions())
    return schema, FeatureTable(features, samples.targets, samples.weights, samples.blocks)


def drop_class(samples, label):
    return samples.take(np.flatnonzero(samples.targets[:, label] == 0))


@parametrize_models
def test_fit_model_learns_and_predict_window_equals_predict_samples(options):
    test = make_labelled_patches(seed=1)
    predictor = fit_model(
        options, make_labelled_patches(), test.take(np.arange(0)), CONTEXT
    ).predictor
    assert compute_accuracy(predictor, test) > 0.95
    prediction_mask = np.random.default_rng(0).random((24, 24)) < 0.4
    window_probabilities = predictor.predict_window(test.patches.inputs, prediction_mask)
    np.testing.assert_allclose(
        window_probabilities,
        predictor.predict_samples(test.patches)[prediction_mask.ravel()],
        atol=1e-5,
    )
    np.testing.assert_allclose(window_probabilities.sum(1), 1, atol=1e-5)
    assert predictor.predict_window(test.patches.inputs, prediction_mask & False).shape == (
        0,
        CLASS_COUNT,
    )


@pytest.mark.parametrize("max_node_count", [0, 7_000], ids=["traversal", "masks"])
@pytest.mark.parametrize(
    "options",
    [
        RandomForestOptions(trees=37, min_samples_leaf=1, differences=False),
        RandomForestOptions(trees=5, max_depth=3, differences=False),
    ],
)
def test_random_forest_equals_scikit_learn_at_thresholds(options, max_node_count, monkeypatch):
    monkeypatch.setattr(tree_masks, "MAX_TREE_NODE_COUNT", max_node_count)
    schema, table = make_noisy_table()
    from benchmarks.forest import RandomForestClassifier, pack_forest

    forest = RandomForestClassifier(options.trees, max_depth=options.max_depth, random_state=0)
    forest.fit(table.features, table.targets.argmax(1))
    predictor = RandomForestPredictor(
        options, schema, pack_forest(forest, CLASS_COUNT), CLASS_COUNT, 1
    )
    rows = make_noisy_table(seed=1, scene_size=25)[1].features
    for row, estimator in enumerate(forest.estimators_):
        rows[row, estimator.tree_.feature[0]] = estimator.tree_.threshold[0]
    np.testing.assert_allclose(predictor.predict_rows(rows), forest.predict_proba(rows), atol=1e-6)


def test_encode_sortable_floats_preserves_order():
    values = np.array([-np.inf, -3, -1e-40, -0.0, 0, 1e-40, 2, np.inf], np.float32)
    keys = encode_sortable_floats(values)
    np.testing.assert_array_equal(keys[:, None] > keys, values[:, None] > values)


def test_gradient_boosting_equals_xgboost():
    (schema, table) = make_noisy_table()
    options = GradientBoostingOptions(rounds=10)
    booster = fit_booster(options, table, seed=0)
    arrays = pack_booster(booster, np.ones(CLASS_COUNT, bool))
    predictor = GradientBoostingPredictor(options, schema, arrays, CLASS_COUNT, 1).predict_rows(
        table.features
    )
    np.testing.assert_allclose(predictor, booster.inplace_predict(table.features), atol=1e-6)


@pytest.mark.parametrize("class_count", [2, 3])
def test_svm_margins_equal_scikit_learn(class_count):
    (schema, table) = make_noisy_table()
    options = SvmOptions(cost=2, gamma=0.5)
    table = table.take(table.targets.argmax(1) < class_count)
    predictor = SvmPredictor(
        options, schema, SvmPredictor.fit_arrays(options, table, seed=0), CLASS_COUNT, 1
    )
    points = (table.features - table.features.mean(0)) / table.features.std(0)
    reference_svc = svm.SVC(C=2, gamma=0.5 / points.shape[1], decision_function_shape="ovo")
    expected = reference_svc.fit(points, table.targets.argmax(1)).decision_function(points)
    margins = predictor.compute_margins(table.features)[:, *np.triu_indices(class_count, 1)]
    np.testing.assert_allclose(
        margins, -expected[:, None] if class_count == 2 else expected, atol=0.01
    )


@parametrize_models
def test_absent_class_has_zero_probability_until_refit(options):
    train = drop_class(make_labelled_patches(), 1)
    validation = make_labelled_patches(seed=1, scene_size=12)
    fit_result = fit_model(options, train, validation, CONTEXT)
    assert fit_result.trained_prior.tolist() == [0.5, 0, 0.5]
    assert not fit_result.predictor.predict_samples(validation.patches)[:, 1].any()
    assert (
        compute_accuracy(
            refit_with_validation(fit_result, train, validation, CONTEXT),
            make_labelled_patches(seed=2),
        )
        > 0.9
    )


@parametrize_models
def test_single_class_is_always_predicted(options):
    train = drop_class(drop_class(make_labelled_patches(), 0), 1)
    predicted = fit_model(options, train, train, CONTEXT).predictor.predict_samples(
        make_labelled_patches().patches
    )
    assert (predicted == [0, 0, 1]).all()


@parametrize_models
def test_non_finite_values_give_finite_probabilities(options):
    samples = make_labelled_patches()
    values = get_pixels(samples).values
    values[::5, 2] = np.nan
    values[7] = np.nan
    values[9, 0] = np.inf
    predictor = fit_model(options, samples, samples, CONTEXT).predictor
    assert np.isfinite(predictor.predict_samples(samples.patches)).all()
    assert compute_accuracy(predictor, samples) > 0.9


@parametrize_models
def test_fit_model_learns_class_fractions(options):
    samples = make_labelled_patches()
    fractional_samples = replace(
        samples, targets=0.7 * samples.targets + 0.3 * np.roll(samples.targets, 1, 1)
    )
    predictor = fit_model(options, fractional_samples, fractional_samples, CONTEXT).predictor
    predicted = predictor.predict_samples(make_labelled_patches(seed=1).patches)
    assert (predicted.argsort(1) == fractional_samples.targets.argsort(1)).all(1).mean() > 0.7


@parametrize_models
def test_fit_model_is_independent_of_thread_count(options):
    samples = make_labelled_patches(scene_size=50, noise=2)
    first, second = (
        fit_model(
            options,
            samples.take(np.arange(300)),
            samples,
            replace(CONTEXT, thread_count=thread_count),
        )
        for thread_count in (1, 2)
    )
    np.testing.assert_array_equal(
        *(result.predictor.predict_samples(samples.patches) for result in (first, second))
    )


def test_balance_sets_trained_prior():
    samples = make_labelled_patches()
    labels = samples.targets.argmax(1)
    rows = [np.flatnonzero(labels == label)[:count] for label, count in enumerate((144, 36, 4))]
    train = samples.take(np.concatenate(rows))
    prior = fit_model(RandomForestOptions(trees=2), train, train, CONTEXT).trained_prior
    np.testing.assert_allclose(prior, [0.6, 0.3, 0.1])


def test_subsample_by_class_keeps_rare_samples_and_prior():
    labels = np.repeat([0, 1], [990, 10])
    table = FeatureTable(np.zeros((1000, 1)), np.eye(2)[labels], np.ones(1000), labels)
    subsample = table.subsample_by_class(100, np.random.default_rng(0))
    assert subsample.targets.sum(0).tolist() == [90, 10]
    np.testing.assert_allclose(
        compute_class_totals(subsample.targets, subsample.weights), [99, 1], rtol=1e-5
    )


def test_tuning_replaces_bad_options_and_refit_keeps_them():
    train = make_labelled_patches(noise=1.5, scene_size=16)
    validation = make_labelled_patches(seed=1, noise=1.5)
    fit_result = fit_model(SvmOptions(gamma=300, tune=3), train, validation, CONTEXT)
    assert fit_result.predictor.options.gamma <= 1
    assert compute_accuracy(fit_result.predictor, validation) > 0.7
    assert (
        refit_with_validation(fit_result, train, validation, CONTEXT).options
        == fit_result.predictor.options
    )


def test_assign_inner_folds_does_not_split_blocks():
    blocks = np.random.default_rng(0).integers(30, size=600)
    folds = assign_inner_folds(blocks, np.random.default_rng(0))
    assert all(len(set(folds[blocks == block])) == 1 for block in range(30))
    assert np.ptp(np.bincount(folds)) < 25


def test_refit_can_be_disabled():
    fit_result = fit_model(
        RandomForestOptions(trees=2, refit=False),
        make_labelled_patches(),
        make_labelled_patches(),
        CONTEXT,
    )
    assert (
        refit_with_validation(fit_result, make_labelled_patches(), make_labelled_patches(), CONTEXT)
        is fit_result.predictor
    )


def test_fit_model_accepts_only_static_channels():
    samples = make_labelled_patches()
    pixels = get_pixels(samples)
    wide = replace_pixels(
        samples,
        values=pixels.values[:, :1, :0],
        days=pixels.days[:, :1],
        static=pixels.values[:, ::2, 0][:, :2],
        channels=(),
        static_channels=pixels.channels,
    )
    assert (
        compute_accuracy(
            fit_model(SvmOptions(differences=True), wide, wide, CONTEXT).predictor, wide
        )
        > 0.9
    )


def test_build_feature_rows_appends_differences_after_series():
    samples = make_labelled_patches()
    schema = InputSchema.fit(samples.patches.inputs, np.arange(9))
    pixels = get_pixels(samples)
    features = build_feature_rows(pixels, schema, RandomForestOptions(differences=True))
    np.testing.assert_array_equal(
        features[:, 12:-1], np.diff(pixels.values, axis=1).reshape(-1, 10)
    )


def test_tree_predictor_rejects_out_of_bounds_indices():
    schema, table = make_noisy_table()
    options = RandomForestOptions(trees=2)
    arrays = RandomForestPredictor.fit_arrays(options, table, seed=0)
    for name in ("child", "feature", "vote_classes", "vote_starts", "roots"):
        with pytest.raises(ValueError, match="tree arrays are invalid"):
            RandomForestPredictor(
                options, schema, {**arrays, name: arrays[name] + 1000}, CLASS_COUNT, 1
            )


def test_fit_model_rejects_only_unlabelled_samples():
    samples = make_labelled_patches()
    with pytest.raises(UserError, match="no labelled training sample"):
        fit_model(MODEL_OPTIONS[0], replace(samples, weights=0 * samples.weights), samples, CONTEXT)


def test_predict_samples_reads_centre_pixels():
    predictor = fit_model(
        MODEL_OPTIONS[0], make_labelled_patches(), make_labelled_patches(), CONTEXT
    ).predictor
    patches = make_labelled_patches(patch_size=5, seed=1).patches
    centres = Patches(patches.inputs, patches.centre_indices[:, None, None])
    np.testing.assert_array_equal(*map(predictor.predict_samples, (patches, centres)))


@pytest.mark.parametrize(
    ("max_count", "train_count", "validation_count"), [(20, 15, 5), (45, 30, 15), (500, 30, 30)]
)
def test_limit_samples_per_class_splits_limit_between_train_and_validation(
    max_count, train_count, validation_count
):
    all_samples = make_labelled_patches(scene_size=17)
    rows = [np.flatnonzero(all_samples.targets[:, label])[:30] for label in range(CLASS_COUNT)]
    samples = all_samples.take(np.concatenate(rows))
    train, validation = limit_samples_per_class(samples, samples, max_count, 0, InputType.PIXEL)
    assert train.targets.sum(0).tolist() == [train_count] * CLASS_COUNT
    assert validation.targets.sum(0).tolist() == [validation_count] * CLASS_COUNT
