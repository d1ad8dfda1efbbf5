"""The comparison of cross-validated models on the test samples that all of them observed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pandas as pd

from silvamap.core.errors import UserError
from silvamap.evaluation import scoring
from silvamap.evaluation.held_out import CONTEXT_RADIUS, OutOfFoldPredictions
from silvamap.evaluation.model_selection import compute_selection_scores
from silvamap.evaluation.records import FitRecord
from silvamap.io import paths
from silvamap.mapping.postprocessing import Postprocessor
from silvamap.sampling.sample_set import FILE_COLUMN, FILE_FIELD, SampleSet
from silvamap.sampling.splits.split import FINAL_FOLD, TEST, Split

BASELINE_ARCHITECTURE = "random-forest"
VARIANT_SEPARATOR = "--"  # an ablation variant is named "PARENT--VARIANT"

type TableRow = dict[str, str | float | None]


@dataclass(frozen=True, kw_only=True)
class ModelResults:
    """One model's results across folds.

    Attributes:
        architecture: The name in the model registry.
        predictions: Pooled over the test folds.
        records: By fold. An ablation variant has only the test folds.
        final_record: Of the final fit; for a variant, of its first fold.
        postprocessor: That of `final_record`, with the map settings applied.
        parent: For an ablation variant, the name of the full model.
        teacher: The name of the model that it was distilled from.
        is_ablated: Whether the model is listed in `ablations.csv`.
        random_split_predictions: Pooled over the folds of a random split, to show its optimism.
    """

    architecture: str
    predictions: OutOfFoldPredictions
    records: Mapping[str, FitRecord]
    final_record: FitRecord
    postprocessor: Postprocessor
    parent: str | None = None
    teacher: str | None = None
    is_ablated: bool = False
    random_split_predictions: OutOfFoldPredictions | None = None


class ModelComparison:
    """Paired scores of several models.

    Mixed pixels of a label raster are scored separately, as `mixed_accuracy`.

    Args:
        results: By model name, in the order of the tables' rows.
        samples: All labelled samples.
        split: The split that `results` were fitted on.
        seed: For the bootstrap.

    Attributes:
        predictions: By model, for the unmixed test samples that every model observed.

    Raises:
        UserError: If there is no such sample.
    """

    def __init__(
        self, results: Mapping[str, ModelResults], samples: SampleSet, split: Split, seed: int
    ) -> None:
        self._results = results
        self._samples = samples
        self._split = split
        self._seed = seed
        self._selection_scores = compute_selection_scores(
            {name: model.final_record for name, model in results.items() if not model.parent},
            [name for name, model in results.items() if model.architecture == "ensemble"],
            {name: model.teacher for name, model in results.items() if not model.parent},
        )
        self._is_mixed = samples.frame["mixed"].to_numpy()
        observed_indices = (np.sort(model.predictions.sample_indices) for model in results.values())
        shared_indices = reduce(np.intersect1d, observed_indices)
        self._mixed_indices = shared_indices[self._is_mixed[shared_indices]]
        self._scored_indices = shared_indices[~self._is_mixed[shared_indices]]
        if not len(self._scored_indices):
            raise UserError(
                "No test sample has a clear observation. Check that sources cover the labels."
            )
        self.predictions = {
            name: model.predictions.select_samples(self._scored_indices)
            for name, model in results.items()
        }

    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Return all non-empty score tables, by path relative to the output directory."""
        model_names = [name for name, model in self._results.items() if not model.parent]
        tables = {
            paths.COMPARISON_FILE: pd.DataFrame([self._rows[name] for name in model_names]),
            paths.ABLATIONS_FILE: self._build_ablation_table(),
        }
        for name in model_names:
            model_directory = paths.MODEL_DIRECTORY.format(model=name)
            for filename, table in self._build_model_tables(name).items():
                tables[f"{model_directory}/{filename}"] = table
        return {path: table for path, table in tables.items() if not table.empty}

    def build_review_table(self, model_name: str) -> pd.DataFrame:
        """Return the model's prediction table in the form that the label review takes."""
        table = scoring.build_prediction_table(
            self.predictions[model_name], self._samples, self._samples.legend.names
        )
        # A scattered multipart feature has one identifier, and is reviewed part by part.
        return table.assign(unit=self._samples.frame["stand"].to_numpy()[self._scored_indices])

    def list_warnings(self) -> list[str]:
        warnings = []
        observed_count = len(self._scored_indices) + len(self._mixed_indices)
        if unobserved_count := int((self._split.roles == TEST).sum()) - observed_count:
            warnings.append(
                f"{unobserved_count:,} test samples lack a clear observation in some source, and "
                "are not scored."
            )
        if any(model.postprocessor.min_pixels > CONTEXT_RADIUS for model in self._results.values()):
            warnings.append(
                f"Held-out scores see {CONTEXT_RADIUS} pixels around each sample, so they apply "
                "the minimum mapping unit only approximately at the edge of the labelled area."
            )
        return warnings

    @cached_property
    def _rows(self) -> dict[str, TableRow]:
        """The row of `comparison.csv` for each model, variants included."""
        forest_names = (
            name
            for name, model in self._results.items()
            if model.architecture == BASELINE_ARCHITECTURE and not model.parent
        )
        default_baseline = next(forest_names, None)
        baselines = {
            name: model.parent or default_baseline for name, model in self._results.items()
        }
        intervals = scoring.compute_bootstrap_intervals(
            next(iter(self.predictions.values())).reference_labels,
            {name: predictions.predicted_labels for name, predictions in self.predictions.items()},
            self._split.blocks[self._scored_indices],
            len(self._samples.legend),
            baselines,
            self._seed,
        )
        rows: dict[str, TableRow] = {}
        for name, model in self._results.items():
            rows[name] = {**self._build_row(name), "baseline": baselines[name], **intervals[name]}
            if len(self._mixed_indices):
                scores = self._score_samples(model.predictions, self._mixed_indices)
                rows[name]["mixed_accuracy"] = scores["accuracy"]
        return rows

    def _build_row(self, name: str) -> TableRow:
        model = self._results[name]
        scores = scoring.score_predictions(self.predictions[name], len(self._samples.legend))
        training_seconds = [
            record.training_seconds for fold, record in model.records.items() if fold != FINAL_FOLD
        ]
        row: TableRow = {
            "model": name,
            "architecture": model.architecture,
            **{metric: scores.pop(metric) for metric in scoring.HEADLINE_METRICS},
            "parameters": model.final_record.parameter_count,
            "train_seconds": round(float(np.mean(training_seconds)), 2),
            "macs": model.final_record.macs,
            "pixels_per_second": model.final_record.pixels_per_second,
            "validation_macro_f1": model.final_record.validation_macro_f1,
            "selection_macro_f1": self._selection_scores.get(name),
            "smoothing": model.postprocessor.smoothing,
            **scores,
        }
        if (predictions := model.random_split_predictions) is not None:
            indices = predictions.sample_indices
            scores = self._score_samples(predictions, indices[~self._is_mixed[indices]])
            row |= {f"random_{metric}": scores[metric] for metric in ("accuracy", "macro_f1")}
        return row

    def _score_samples(
        self, predictions: OutOfFoldPredictions, sample_indices: np.ndarray
    ) -> dict[str, float]:
        selected = predictions.select_samples(sample_indices)
        return scoring.compute_overall_scores(
            selected.reference_labels, selected.predicted_labels, len(self._samples.legend)
        )

    def _build_ablation_table(self) -> pd.DataFrame:
        rows = []
        for name, model in self._results.items():
            if not model.is_ablated:
                continue
            # The full model's lead is over the random forest, which is not part of this table.
            scores = {
                column: value
                for column, value in self._rows[name].items()
                if column not in ("model", "baseline") and (model.parent or "_lead" not in column)
            }
            variant = name.partition(VARIANT_SEPARATOR)[2] or "full"
            rows.append({"model": model.parent or name, "variant": variant, **scores})
        return pd.DataFrame(rows)

    def _iter_subsets(self, folds: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yield the kind, name and mask of each fold or site, and of each label file."""
        sites = self._split.field_values
        for fold in self._split.folds if len(self._split.folds) > 1 else ():
            yield "site" if sites else "fold", sites.get(fold, fold), folds == fold
        if FILE_COLUMN in self._samples.frame:
            files = self._samples.fold_fields[FILE_FIELD][self._scored_indices]
            for name in files.categories:
                yield "file", name, files == name

    def _build_fold_table(self, predictions: OutOfFoldPredictions) -> pd.DataFrame:
        rows = []
        for kind, name, mask in self._iter_subsets(predictions.folds):
            if mask.any():
                scores = scoring.score_subset(
                    predictions.reference_labels[mask],
                    predictions.predicted_labels[mask],
                    self._split.blocks[self._scored_indices[mask]],
                    len(self._samples.legend),
                    self._seed,
                )
                rows.append({"by": kind, "name": name, **scores})
        return pd.DataFrame(rows)

    def _build_model_tables(self, name: str) -> dict[str, pd.DataFrame]:
        predictions = self.predictions[name]
        legend = self._samples.legend
        tables = scoring.build_score_tables(predictions, self._samples, legend.names)
        tables[paths.FOLDS_FILE] = self._build_fold_table(predictions)
        tables[paths.HISTORY_FILE] = pd.DataFrame(
            {"fold": fold, **epoch}
            for fold, record in self._results[name].records.items()
            for epoch in record.history
        )
        if self._samples.has_shares:
            folds, fold_indices = np.unique(predictions.folds, return_inverse=True)
            priors = np.array([self._split.get_class_prior(fold) for fold in folds])
            reference = self._samples.get_targets(predictions.sample_indices)
            tables[paths.SHARES_FILE] = scoring.compute_share_errors(
                predictions.probabilities, reference, priors[fold_indices], legend
            )
        return tables
