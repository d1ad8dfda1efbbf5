"""The description of the model that made the maps, and of why it was selected."""

from dataclasses import dataclass

from silvamap.io import paths
from silvamap.models.bundle import read_manifest
from silvamap.report.formatters import format_list, format_percent
from silvamap.report.results import StudyResults
from silvamap.report.scores import ScoreSection

_ENSEMBLE = "ensemble"
_VALIDATION_COLUMN = "validation_macro_f1"
_SELECTION_COLUMN = "selection_macro_f1"


@dataclass(frozen=True)
class ModelChoice:
    """Whole sentences, each of which is empty where it does not apply."""

    composition: str
    reason: str


def describe_model_choice(results: StudyResults, scores: ScoreSection | None) -> ModelChoice:
    if scores is None or scores.selected_model is None:
        return ModelChoice("", "")
    return ModelChoice(_describe_members(results), _describe_reason(results, scores))


def _describe_members(results: StudyResults) -> str:
    summary = results.summary
    bundle_directory = results.directory / paths.BUNDLE_DIRECTORY.format(model=summary.model_name)
    if summary.architecture != _ENSEMBLE or not bundle_directory.is_dir():
        return ""
    weights = read_manifest(bundle_directory).predictor_state["weights"]
    members = (
        f"{name} ({format_percent(weights[name], 0)})"
        for name in sorted(weights, key=weights.get, reverse=True)
    )
    return f"It is the weighted mean of the probabilities of {format_list(members)}."


def _describe_reason(results: StudyResults, scores: ScoreSection) -> str:
    selected, *others = (model.metrics for model in scores.models)
    if not others:
        return "It was the only model trained."
    if results.settings["map"]["model"] != "best":
        return "It was chosen by the study's authors, not by its scores."
    if any(_VALIDATION_COLUMN not in row for row in (selected, *others)):
        return "It was selected on the validation set."
    # Results of earlier releases have no selection score.
    column = _SELECTION_COLUMN if _SELECTION_COLUMN in selected else _VALIDATION_COLUMN
    # A model with a higher score than the selected one is one that cannot make a map.
    rivals = [row for row in others if row[column] <= selected[column]]
    scope = " of the models that can map" if len(rivals) < len(others) else ""
    if not rivals:
        return "It was the only model that can map."
    rival = max(rivals, key=lambda row: row[_VALIDATION_COLUMN])
    score, rival_score = selected[_VALIDATION_COLUMN], rival[_VALIDATION_COLUMN]
    figures = f"{format_percent(score)}, against {format_percent(rival_score)} for {rival['model']}"
    if score >= rival_score:
        return f"It was selected for the highest validation macro-F1{scope} ({figures})."
    if teacher := results.settings["models"][selected["model"]].get("teacher"):
        return (
            f"It was selected because it imitates {teacher}, maps faster and is about as accurate "
            f"(macro-F1 on the validation set: {figures})."
        )
    if selected["architecture"] == _ENSEMBLE:
        return (
            "It was selected because no single model led it by a standard error in macro-F1 "
            f"(on the validation set, {figures})."
        )
    return (
        "It was selected for the highest macro-F1 on the validation set and in cross-validation "
        f"within the training set, together (on the validation set alone, {figures})."
    )
