"""Scoring the mapping model's stored test predictions in every mapped year."""

import numpy as np

from silvamap.evaluation.held_out import HeldOutPredictions
from silvamap.evaluation.year_scores import FoldSeries, build_year_score_table
from silvamap.io import paths
from silvamap.io.tables import write_csv
from silvamap.mapping.postprocessing import Postprocessor
from silvamap.mapping.temporal_smoothing import TemporalSmoother
from silvamap.workflow.metadata import TransitionRecord
from silvamap.workflow.study import Study


def write_year_scores(study: Study) -> None:
    """Stage year_scores.csv, unless no test sample is observed in a mapped year."""
    model_name = study.select_best_model(study.mapping_model_names)
    folds = (_load_fold_series(study, model_name, fold) for fold in study.split_summary.test_folds)
    trained_years = {*study.samples.years, *study.settings.training_years}
    table = build_year_score_table(folds, study.samples, trained_years)
    if not table.empty:
        table.insert(0, "model", model_name)
        write_csv(table, study.get_staging_path(paths.YEAR_SCORES_FILE), tags=study.output_tags)


def _load_fold_series(study: Study, model_name: str, fold_name: str) -> FoldSeries:
    years = study.settings.years
    predictions = {}
    for year in years:
        pattern = paths.BACKTEST if year in study.backtest_years else paths.HELD_OUT
        path = study.get_path(pattern, model=model_name, fold=fold_name, year=year, role="test")
        predictions[year] = HeldOutPredictions.load(path)
    parameters = study.read_fit_record(model_name, fold_name).postprocessing
    postprocessor = Postprocessor.from_settings(parameters, study.settings.map, study.context_grid)
    smoother = None
    if study.has_temporal_smoothing:
        record = TransitionRecord.load(study.get_path(paths.TRANSITION_RECORD))
        smoother = TemporalSmoother(
            tuple(years),
            np.array(record.probabilities),
            study.legend.forest_flags,
            postprocessor.calibration.decision_offsets,
            study.samples.has_shares,
            record.year_weights,
        )
    return FoldSeries(predictions, postprocessor, smoother)
