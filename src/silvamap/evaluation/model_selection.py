"""The choice of the model that maps, from evidence outside the test set."""

import math
from collections.abc import Collection, Mapping
from statistics import fmean

from silvamap.evaluation.records import FitRecord

MAX_STUDENT_DEFICIT = 0.005  # in validation macro-F1, behind its teacher


def select_best_model(
    records: Mapping[str, FitRecord],
    ensemble_names: Collection[str],
    teacher_names: Mapping[str, str | None] | None = None,
) -> str:
    """Return the name with the highest `compute_selection_scores`. Ties go to the first listed."""
    scores = compute_selection_scores(records, ensemble_names, teacher_names)
    return max(scores, key=scores.__getitem__)


def compute_selection_scores(
    records: Mapping[str, FitRecord],
    ensemble_names: Collection[str],
    teacher_names: Mapping[str, str | None] | None = None,
) -> dict[str, float]:
    """Return each model's validation macro-F1, adjusted for choosing among them.

    Models that were also cross-validated on the training blocks are ranked among themselves by both
    sets of samples. An ensemble is preferred unless a single model leads it by a standard error,
    because the highest of several noisy scores overstates that model. A student that is within
    `MAX_STUDENT_DEFICIT` of its teacher is preferred to it, because it maps faster.

    Args:
        records: The final fits of the candidates.
        ensemble_names: Those of them that are ensembles.
        teacher_names: By candidate, the model that it was distilled from.
    """
    scores = {name: record.validation_macro_f1 for name, record in records.items()}
    # Inner folds have another class mix and less training data, so only differences are used.
    inner_leads = {
        name: record.inner_macro_f1 - record.validation_macro_f1
        for name, record in records.items()
        if record.inner_count
    }
    for name, lead in inner_leads.items():
        record = records[name]
        inner_fraction = record.inner_count / (record.inner_count + record.validation_count)
        scores[name] += inner_fraction * (lead - fmean(inner_leads.values()))
    for name in scores.keys() & ensemble_names:
        record = records[name]
        variance = record.validation_macro_f1 * (1 - record.validation_macro_f1)
        scores[name] += math.sqrt(variance / max(record.validation_count, 1))
    for name, teacher in (teacher_names or {}).items():
        if teacher is not None and teacher in records:
            deficit = records[teacher].validation_macro_f1 - records[name].validation_macro_f1
            if deficit <= MAX_STUDENT_DEFICIT:
                scores[name] = max(scores[name], scores[teacher] + 1e-6)
    return scores
