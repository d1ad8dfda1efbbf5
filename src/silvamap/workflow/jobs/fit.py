"""The job that fits one model on one fold, and predicts that fold's held-out samples."""

import shutil
from dataclasses import replace

from silvamap.evaluation.cross_validation import fit_ensemble_fold, fit_fold
from silvamap.evaluation.pretraining import load_pretrained
from silvamap.evaluation.training_summary import add_training_summary
from silvamap.io import paths
from silvamap.models.bundle import save_model
from silvamap.models.options import NetworkOptions
from silvamap.workflow import fits
from silvamap.workflow.plan import Job
from silvamap.workflow.study import Study


def run_job(study: Study, job: Job, thread_count: int, model_name: str, fold_name: str) -> None:
    spec = study.model_specs[model_name]
    fold = fits.open_fold(study, model_name, fold_name)
    is_final = fold_name == study.split_summary.final_fold and not spec.parent
    checkpoint_root = study.get_path(paths.FIT_CHECKPOINTS, model=model_name, fold=fold_name)
    if spec.members:
        members = fits.load_ensemble_members(study, spec.members, fold_name, thread_count)
        result = fit_ensemble_fold(fold, members)
    else:
        context = fits.create_fit_context(study, job, thread_count, model_name, fold_name)
        if isinstance(spec.options, NetworkOptions) and spec.options.pretrain_epochs:
            path = study.get_path(paths.PRETRAINED, model=model_name, fold=fold_name)
            context = replace(
                context,
                pretrained_predictor=load_pretrained(path, spec.options, context),
                pretrained_class_indices=[-1] * context.class_count,
            )
        pretrained = study.load_model(spec.start_from, thread_count) if spec.start_from else None
        result = fit_fold(
            fold,
            context,
            is_final=is_final,
            pretrained_model=pretrained,
            training_years=fits.open_training_years(study, model_name),
            teacher=fits.load_teacher(study, fold, fold_name, thread_count),
        )

    model = fits.build_model(study, model_name, result)
    if result.tested_predictor and fits.has_tested_bundle(study, model_name, fold_name):
        tested_model = replace(
            model, predictor=result.tested_predictor, postprocessing=result.postprocessing
        )
        save_model(
            tested_model, study.get_path(paths.TESTED_BUNDLE, model=model_name, fold=fold_name)
        )
    if is_final:
        sample_keys = study.compute_sample_keys(fold.reader.pipeline_spec)
        model = add_training_summary(model, fold, sample_keys, study.get_path(paths.COVERAGE_CACHE))
    if not spec.parent:  # ablation variants are only scored
        save_model(model, study.get_fit_bundle_path(model_name, fold_name))
    record = result.to_record(model.hash)
    if is_final:
        record = fits.profile_final_fit(study, fold, model, record)
    fits.save_fit(study, model_name, fold_name, result, record)
    shutil.rmtree(checkpoint_root, ignore_errors=True)
