"""The inputs and stored results of a study's fits, in the forms that `evaluation` takes."""

from collections.abc import Sequence
from dataclasses import replace

from silvamap.core.grid import CHUNK_SIZE, Chunk
from silvamap.core.storage import compute_cache_key
from silvamap.evaluation import profiling
from silvamap.evaluation.comparison import ModelResults
from silvamap.evaluation.cross_validation import EnsembleMember, FoldResult
from silvamap.evaluation.distillation import Teacher
from silvamap.evaluation.fold import Fold
from silvamap.evaluation.held_out import HeldOutPredictions, OutOfFoldPredictions
from silvamap.evaluation.records import FitRecord
from silvamap.evaluation.training_years import TrainingYears
from silvamap.io import paths
from silvamap.mapping.postprocessing import Postprocessor
from silvamap.models.ensemble import EnsemblePredictor
from silvamap.models.manifest import ModelMetadata
from silvamap.models.model import Model
from silvamap.models.predictor import Predictor
from silvamap.training.context import FitContext
from silvamap.workflow.plan import Job
from silvamap.workflow.season_coverage import compute_training_extents, list_label_years
from silvamap.workflow.study import RANDOM_FOLD_PREFIX, Study


def open_fold(study: Study, model_name: str, fold_name: str) -> Fold:
    """Return a model's data in a fold. `fold_name` may start with `RANDOM_FOLD_PREFIX`."""
    spec = study.model_specs[model_name]
    split, split_fold_name = study.load_split(fold_name)
    return Fold(
        samples=study.samples,
        split=split,
        name=split_fold_name,
        model_name=model_name,
        options=spec.options,
        reader=study.create_sample_reader(study.get_pipeline_spec(model_name), [spec.view]),
        input_size=study.get_input_size(spec),
        max_per_class=study.settings.class_settings.max_per_class,
        seed=study.settings.seed,
    )


def list_stored_chunks(study: Study) -> dict[int, set[Chunk]]:
    """Return, by labelled year, the chunks that are ingested whole for training."""
    # The region's chunks are aligned with those of the label grid, on which the fold reads.
    layout = study.points.layout
    top, left = (
        offset // CHUNK_SIZE for offset in (layout.region_window[:2] if layout else (0, 0))
    )
    return {
        year: {(row + top, column + left) for row, column in study.imagery.label_chunks[str(year)]}
        for year in list_label_years(study)
    }


def open_training_years(study: Study, model_name: str) -> TrainingYears | None:
    if not (years := study.settings.training_years):
        return None
    views = [study.model_specs[model_name].view]
    reader = study.create_map_reader(study.get_pipeline_spec(model_name), views)
    return TrainingYears(tuple(years), reader, study.region_window)


def has_tested_bundle(study: Study, model_name: str, fold_name: str) -> bool:
    """Return whether the fit's bundle has seen its test samples, so that it stores a second one."""
    split = study.split_summary
    spec = study.model_specs[model_name]
    is_final_test_fold = fold_name == split.final_fold and fold_name in split.test_folds
    return bool(study.settings.labels and is_final_test_fold and not (spec.parent or spec.members))


def load_tested_predictor(
    study: Study, model_name: str, fold_name: str, thread_count: int
) -> Predictor:
    """Return the predictor that made a fold's test predictions."""

    def load_tested_model(name: str) -> Model:
        is_refitted = has_tested_bundle(study, name, fold_name)
        pattern = paths.TESTED_BUNDLE if is_refitted else paths.FIT_BUNDLE
        return study.load_model(study.get_path(pattern, model=name, fold=fold_name), thread_count)

    predictor = load_tested_model(model_name).predictor
    if isinstance(predictor, EnsemblePredictor):
        members = {name: load_tested_model(name) for name in predictor.members}
        return EnsemblePredictor(members, predictor.weights)
    return predictor


def load_teacher(study: Study, fold: Fold, fold_name: str, thread_count: int) -> Teacher | None:
    """Return the teacher of the model of `fold`, if it has one."""
    if not (name := study.model_specs[fold.model_name].teacher):
        return None
    return Teacher(
        load_tested_predictor(study, name, fold_name, thread_count),
        study.load_model(study.get_fit_bundle_path(name, fold_name), thread_count).predictor,
        study.read_fit_record(name, fold_name).postprocessing.get_calibration(),
        open_fold(study, name, fold_name).reader,
        list_stored_chunks(study),
        fold,
    )


def create_fit_context(
    study: Study, job: Job, thread_count: int, model_name: str, fold_name: str
) -> FitContext:
    checkpoint_root = study.get_path(paths.FIT_CHECKPOINTS, model=model_name, fold=fold_name)
    checkpoint_key = compute_cache_key([job.parameter_key, study.sample_summary.cache_key])
    return FitContext(
        class_count=len(study.samples.legend),
        seed=study.settings.seed,
        device=study.settings.device,
        thread_count=thread_count,
        checkpoint_directory=checkpoint_root / checkpoint_key,
        progress_label=f"{model_name}, fold {fold_name}",
    )


def load_ensemble_members(
    study: Study, member_names: Sequence[str], fold_name: str, thread_count: int
) -> dict[str, EnsembleMember]:
    return {
        name: EnsembleMember.from_raw_predictions(
            study.load_model(study.get_fit_bundle_path(name, fold_name), thread_count),
            study.read_fit_record(name, fold_name),
            _load_held_out(study, name, fold_name, "validation"),
            _load_held_out(study, name, fold_name, "test"),
            _load_held_out(study, name, fold_name, "inner"),
        )
        for name in member_names
    }


def build_model(study: Study, model_name: str, result: FoldResult) -> Model:
    """Return the fitted predictor with the legend and metadata that its bundle stores."""
    spec = study.model_specs[model_name]
    samples = study.samples
    metadata = ModelMetadata(
        name=model_name,
        validation_macro_f1=result.scores.validation_macro_f1,
        is_simulated=study.is_simulated,
        has_network=any(study.model_specs[n].is_network for n in (model_name, *spec.members)),
        can_map=spec.options.can_map,
        has_shares=samples.has_shares,
        class_aliases=samples.class_aliases,
        season_extents=compute_training_extents(study, spec.sources),
    )
    return Model(
        predictor=result.predictor,
        architecture=spec.architecture,
        options=spec.options,
        legend=samples.legend,
        pipeline_spec=study.get_pipeline_spec(model_name).to_json(),
        postprocessing=result.bundle_postprocessing,
        metadata=metadata,
    )


def profile_final_fit(study: Study, fold: Fold, model: Model, record: FitRecord) -> FitRecord:
    """Write the model's preview, and return `record` with its inference cost."""
    predictor = model.predictor
    member_names = list(predictor.members) if isinstance(predictor, EnsemblePredictor) else []
    if study.sample_grid:
        member_previews = {name: load_preview(study, name) for name in member_names}
        preview = profiling.predict_preview(model, fold, member_previews)
        preview.save(study.get_path(paths.FIT_PREVIEW, model=fold.model_name))
    if member_names:
        member_records = list(map(study.read_fit_record, member_names))
        throughput, macs = profiling.combine_member_costs(member_records)
    else:
        throughput = profiling.measure_fold_throughput(model, fold)
        macs = profiling.count_model_macs(model)
    return replace(record, macs=macs, pixels_per_second=round(throughput))


def save_fit(
    study: Study, model_name: str, fold_name: str, result: FoldResult, record: FitRecord
) -> None:
    fields = {"model": model_name, "fold": fold_name}
    result.validation_predictions.save(study.get_path(paths.HELD_OUT, **fields, role="validation"))
    result.test_predictions.save(study.get_path(paths.HELD_OUT, **fields, role="test"))
    result.inner_predictions.save(study.get_path(paths.HELD_OUT, **fields, role="inner"))
    record.save(study.get_path(paths.FIT_RECORD, **fields))


def load_preview(study: Study, model_name: str) -> profiling.Preview:
    return profiling.Preview.load(study.get_path(paths.FIT_PREVIEW, model=model_name))


def load_model_results(study: Study, model_name: str) -> ModelResults:
    """Load a model's fits on all folds, and post-process their test predictions."""
    spec = study.model_specs[model_name]
    split = study.split_summary
    folds = split.test_folds if spec.parent else split.folds
    records = {fold: study.read_fit_record(model_name, fold) for fold in folds}
    final_record = records[folds[0] if spec.parent else split.final_fold]
    random_split_predictions = None
    if split.random_folds and not spec.parent:
        random_folds = [RANDOM_FOLD_PREFIX + fold for fold in split.random_folds]
        random_split_predictions = _pool_test_predictions(study, model_name, random_folds)
    return ModelResults(
        architecture=spec.architecture,
        predictions=_pool_test_predictions(study, model_name, split.test_folds),
        records=records,
        final_record=final_record,
        postprocessor=_create_postprocessor(study, final_record),
        parent=spec.parent,
        teacher=spec.teacher,
        is_ablated=bool(study.settings.models[spec.parent or model_name].ablate),
        random_split_predictions=random_split_predictions,
    )


def _pool_test_predictions(
    study: Study, model_name: str, fold_names: Sequence[str]
) -> OutOfFoldPredictions:
    labels = study.samples.frame["label"].to_numpy(int)
    parts = []
    for fold_name in fold_names:
        held_out = _load_held_out(study, model_name, fold_name, "test")
        postprocessor = _create_postprocessor(study, study.read_fit_record(model_name, fold_name))
        parts.append(OutOfFoldPredictions.from_held_out(held_out, postprocessor, fold_name, labels))
    return OutOfFoldPredictions.concatenate(parts)


def _create_postprocessor(study: Study, record: FitRecord) -> Postprocessor:
    return Postprocessor.from_settings(
        record.postprocessing, study.settings.map, study.context_grid
    )


def _load_held_out(study: Study, model_name: str, fold_name: str, role: str) -> HeldOutPredictions:
    path = study.get_path(paths.HELD_OUT, model=model_name, fold=fold_name, role=role)
    return HeldOutPredictions.load(path)
