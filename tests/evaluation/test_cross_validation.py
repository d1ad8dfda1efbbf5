"""The held-out protocol, called on arrays and a reader without a study."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.cubes import YEAR, create_grid, create_optical_info, write_cubes

from silvamap.config.features import FeatureSettings
from silvamap.config.labels import SplitSettings
from silvamap.core.legend import Legend
from silvamap.core.model_inputs import View
from silvamap.core.season import Season
from silvamap.evaluation import cross_validation
from silvamap.evaluation.comparison import ModelComparison, ModelResults
from silvamap.evaluation.cross_validation import EnsembleMember, fit_ensemble_fold, fit_fold
from silvamap.evaluation.fold import Fold
from silvamap.evaluation.held_out import OutOfFoldPredictions
from silvamap.evaluation.records import FitRecord
from silvamap.evaluation.training_summary import _fit_coverage_profile
from silvamap.features.pipeline_spec import build_pipeline_spec
from silvamap.features.reader import InputReader
from silvamap.mapping.postprocessing import Postprocessor
from silvamap.models.model import Model
from silvamap.models.options.tabular import EnsembleOptions, RandomForestOptions
from silvamap.models.tabular.random_forest import RandomForestPredictor
from silvamap.sampling.sample_set import SampleSet
from silvamap.sampling.splits.builder import make_split
from silvamap.sampling.splits.split import FINAL_FOLD, TEST, TRAIN, VALIDATION
from silvamap.training import fit
from silvamap.training.context import FitContext

GRID = create_grid(36, 36)
LEGEND = Legend.from_names(["ash", "fir", "oak"])
TRUE_CLASSES = np.add.outer(np.arange(36) // 6, np.arange(36) // 6) % 3
FOREST = RandomForestOptions(trees=10, min_samples_leaf=1)
STUMP = RandomForestOptions(trees=1, max_depth=1)
CONTEXT = FitContext(len(LEGEND), seed=0, device="cpu")


@pytest.fixture(scope="module")
def fold(tmp_path_factory):
    """The first of three folds, with every second pixel in both directions labelled."""
    values = np.random.default_rng(0).normal(0.1 + 0.1 * TRUE_CLASSES, 0.03, (4, 2, 36, 36))
    info = create_optical_info("red", "nir")
    observations = write_cubes(tmp_path_factory.mktemp("cubes"), GRID, {"s": (info, values)}, 90)
    pipeline_spec = build_pipeline_spec(FeatureSettings(step=92), {"s": info}, Season(), 10)
    rows, columns = np.mgrid[:36:2, :36:2].reshape(2, -1)
    x, y = GRID.compute_pixel_centres(rows, columns)
    frame = pd.DataFrame({"year": YEAR, "row": rows, "column": columns, "x": x, "y": y})
    samples = SampleSet(
        LEGEND, frame.assign(label=TRUE_CLASSES[rows, columns]), GRID.crs, grid=GRID
    )
    split = make_split(
        samples,
        SplitSettings(folds=3, block_size=60, buffer=0),
        patch_metres=10,
        max_per_class=1000,
        max_scored=1000,
        seed=0,
    )
    return Fold(
        samples=samples,
        split=split,
        name=split.folds[0],
        model_name="forest",
        options=FOREST,
        reader=InputReader(observations, pipeline_spec, [View("regular", ("s",))], GRID),
        input_size=1,
        max_per_class=1000,
        seed=0,
    )


def get_labels(fold):
    return fold.samples.frame["label"].to_numpy()


def replace_labels(fold, labels):
    samples = replace(fold.samples, frame=fold.samples.frame.assign(label=labels))
    return replace(fold, samples=samples)


def measure_raw_accuracy(fold, predictions):
    predicted = predictions.raw_probabilities.argmax(1)
    return np.mean(predicted == get_labels(fold)[predictions.sample_indices])


def cross_validate(fold, **changes):
    records = {}
    parts = []
    for name in fold.split.folds:
        if name != FINAL_FOLD:
            result = fit_fold(replace(fold, name=name, **changes), CONTEXT)
            records[name] = result.to_record()
            postprocessor = Postprocessor(result.postprocessing.get_calibration())
            parts.append(
                OutOfFoldPredictions.from_held_out(
                    result.test_predictions, postprocessor, name, get_labels(fold)
                )
            )
    return ModelResults(
        architecture="random-forest",
        predictions=OutOfFoldPredictions.concatenate(parts),
        records=records,
        final_record=records[fold.name],
        postprocessor=postprocessor,
    )


def test_fit_fold_predicts_held_out_samples_and_calibrates_each_smoothing(fold, tmp_path):
    result = fit_fold(fold, CONTEXT)
    predictions_by_role = {VALIDATION: result.validation_predictions, TEST: result.test_predictions}
    for role, predictions in predictions_by_role.items():
        np.testing.assert_array_equal(predictions.sample_indices, fold.get_sample_indices(role))
        assert measure_raw_accuracy(fold, predictions) > 0.95
    assert list(result.postprocessing.calibrations) == ["none", "light", "medium", "strong"]
    assert result.scores.validation_macro_f1 > 0.95
    inner_indices = np.sort(result.inner_predictions.sample_indices)
    np.testing.assert_array_equal(inner_indices, fold.get_sample_indices(TRAIN))
    assert result.scores.inner_macro_f1 > 0.9
    result.to_record("hash").save(tmp_path / "fit.json")
    assert FitRecord.load(tmp_path / "fit.json") == result.to_record("hash")


def test_fit_fold_is_independent_of_test_labels(fold):
    labels = get_labels(fold).copy()
    test_indices = fold.get_sample_indices(TEST)
    labels[test_indices] = (labels[test_indices] + 1) % 3
    expected = fit_fold(fold, CONTEXT, is_final=True)
    actual = fit_fold(replace_labels(fold, labels), CONTEXT, is_final=True)
    assert actual.postprocessing == expected.postprocessing
    np.testing.assert_array_equal(
        actual.test_predictions.probabilities, expected.test_predictions.probabilities
    )


@pytest.mark.parametrize("is_final", [False, True])
def test_fit_fold_refits_to_test_samples_only_when_final(fold, is_final):
    """Labels are random, so only memorising them gives more than chance."""
    fold = replace_labels(fold, np.random.default_rng(0).integers(3, size=len(fold.samples)))
    result = fit_fold(fold, CONTEXT, is_final=is_final)
    assert measure_raw_accuracy(fold, result.validation_predictions) < 0.55
    assert measure_raw_accuracy(fold, result.test_predictions) < 0.55
    assert measure_raw_accuracy(fold, result.inner_predictions) < 0.55
    assert measure_raw_accuracy(fold, fold.predict(result.predictor, VALIDATION)) > 0.8
    assert (measure_raw_accuracy(fold, fold.predict(result.predictor, TEST)) > 0.8) == is_final


@pytest.mark.parametrize(("refit", "expected_tree_counts"), [(True, [100, 120]), (False, [120])])
def test_fit_fold_grows_a_whole_forest_once(fold, monkeypatch, refit, expected_tree_counts):
    tree_counts = []
    fit_arrays = RandomForestPredictor.fit_arrays

    def record_tree_count(options, table, **arguments):
        tree_counts.append(options.trees)
        return fit_arrays(options, table, **arguments)

    monkeypatch.setattr(RandomForestPredictor, "fit_arrays", record_tree_count)
    monkeypatch.setattr(cross_validation, "AMPLE_VALIDATION_COUNT", 0)
    monkeypatch.setattr(fit, "REFIT_SAMPLE_THRESHOLD", 0)
    result = fit_fold(replace(fold, options=RandomForestOptions(trees=120, refit=refit)), CONTEXT)
    assert tree_counts == expected_tree_counts
    assert len(result.tested_predictor.arrays["roots"]) == 120


def test_coverage_profiles_are_shared_only_for_equal_samples(fold, tmp_path):
    (view,) = fold.reader.views
    relabelled = replace_labels(fold, np.random.default_rng(0).permutation(get_labels(fold)))
    for current, expected_file_count in [
        (fold, 1),
        (replace(fold, options=STUMP), 1),
        (relabelled, 2),
    ]:
        expected = _fit_coverage_profile(current, view, None).to_json()
        assert _fit_coverage_profile(current, view, tmp_path).to_json() == expected
        assert len(list(tmp_path.iterdir())) == expected_file_count


def test_fit_fold_marks_class_only_in_test_samples_as_untrained_until_final_refit(fold):
    labels = get_labels(fold).copy()
    labels[fold.get_sample_indices(TRAIN, VALIDATION)] %= 2
    result = fit_fold(replace_labels(fold, labels), CONTEXT, is_final=True)
    assert result.postprocessing.get_calibration().untrained_classes == (2,)
    assert result.bundle_postprocessing.get_calibration().untrained_classes == ()


def test_fit_ensemble_fold_weights_the_more_accurate_member_higher(fold):
    members = {}
    for name, options in {"forest": FOREST, "stump": STUMP}.items():
        result = fit_fold(replace(fold, options=options), CONTEXT)
        model = Model(result.predictor, "random-forest", options, LEGEND, {}, result.postprocessing)
        members[name] = EnsembleMember.from_raw_predictions(
            model,
            result.to_record(),
            result.validation_predictions,
            result.test_predictions,
            result.inner_predictions,
        )
    result = fit_ensemble_fold(replace(fold, options=EnsembleOptions()), members)
    assert result.predictor.weights["forest"] > 0.55
    np.testing.assert_allclose(
        result.test_predictions.raw_probabilities,
        fold.predict(result.predictor, TEST).raw_probabilities,
        atol=1e-5,
    )


def test_model_comparison_scores_the_samples_that_all_models_observed(fold, tmp_path):
    forest = cross_validate(fold)
    stump = cross_validate(fold, options=STUMP)
    observed_indices = np.arange(10, len(fold.samples))
    stump = replace(stump, predictions=stump.predictions.select_samples(observed_indices[::-1]))
    comparison = ModelComparison({"forest": forest, "stump": stump}, fold.samples, fold.split, 0)
    tables = comparison.build_tables()
    scores = tables["comparison.csv"].set_index("model")
    assert scores["samples"].tolist() == [len(observed_indices)] * 2
    assert scores.loc["forest", "accuracy"] > 0.95
    assert scores.loc["stump", "accuracy_lead_high"] < -0.1
    assert tables["models/forest/predictions.csv"]["sample"].tolist() == observed_indices.tolist()
    assert comparison.list_warnings()[0].startswith("10 test samples lack a clear observation")
    comparison.predictions["forest"].save(tmp_path / "predictions.npz")
    loaded = OutOfFoldPredictions.load(tmp_path / "predictions.npz")
    np.testing.assert_equal(vars(loaded), vars(comparison.predictions["forest"]))
