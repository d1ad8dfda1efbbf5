"""Fitting a model to a DataFrame, by the protocol of a study's final fit."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter
lazy from sklearn.base import BaseEstimator

from silvamap.api.arguments import emit_warnings, translate_validation_errors
from silvamap.api.model import Model
from silvamap.api.tables import (
    KEY_COLUMNS,
    TABLE_NAME,
    ParsedTable,
    TableMetadata,
    TableSource,
    assign_training_columns,
    find_column,
    parse_table,
    require_column,
)
from silvamap.config.base import reject_unknown_keys, validate_crs
from silvamap.config.features import FeatureSettings
from silvamap.config.labels import ClassSettings, SplitSettings
from silvamap.config.models import ModelSettings
from silvamap.config.region import SeasonSettings
from silvamap.core.errors import UserError, format_suggestion
from silvamap.core.legend import Legend
from silvamap.core.model_inputs import View
from silvamap.evaluation.cross_validation import fit_fold
from silvamap.evaluation.fold import Fold
from silvamap.evaluation.training_summary import add_training_summary
from silvamap.features.observation_readers import has_terrain
from silvamap.features.pipeline_spec import FeaturePipelineSpec, build_pipeline_spec
from silvamap.features.reader import InputReader
from silvamap.io.parsing import parse_numeric_column
from silvamap.io.vectors import validate_geographic_coordinates
from silvamap.models.input_type import InputType
from silvamap.models.manifest import ModelMetadata
from silvamap.models.options import NetworkOptions, Options
from silvamap.models.options.estimator import EstimatorInstanceOptions, SklearnOptions
from silvamap.models.options.tabular import EnsembleOptions
from silvamap.sampling.labels.base import InputWarnings, build_sample_set
from silvamap.sampling.labels.encoder import ClassEncoder
from silvamap.sampling.labels.predictors import validate_scale
from silvamap.sampling.labels.table import add_table_calendar
from silvamap.sampling.labels.targets import read_targets
from silvamap.sampling.sample_set import UNASSIGNED, SampleSet, extract_fold_fields
from silvamap.sampling.signature import compute_sample_keys
from silvamap.sampling.splits.builder import make_split
from silvamap.sampling.splits.split import Split
from silvamap.training.context import FitContext

_CLASS_SETTINGS = ClassSettings(class_field="class")


def fit_model(
    samples: pd.DataFrame,
    architecture: str | BaseEstimator,
    bands: Sequence[str] | None = None,
    *,
    season: tuple[str, str] | None = None,
    crs: str | None = None,
    features: Mapping[str, Any] | None = None,
    split: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    **options: Any,
) -> Model:
    """Fit a model to a long table of labelled series, as a study fits the model that maps.

    Spatial blocks are held out for early stopping and calibration. The model is then refitted to
    all samples, so score it on other samples.

    Args:
        samples: The columns `sample`, `date` and `class`, the bands, and optionally `x` and `y`, as
            in `read_samples`. A table from there supplies `season`, `crs` and `features`.
        architecture: A name as in the settings, such as `"lda"`, or a scikit-learn classifier or
            pipeline, which is cloned. A network reads single pixels, since a table has no patches.
        bands: The columns to learn from. By default all other numeric columns.
        season: Its first and last day, such as `("09-01", "08-31")`. By default the calendar year.
        crs: The CRS of `x` and `y`. Without one, samples are held out at random.
        features: Keys of the settings section `features`, such as `{"indices": ["NDVI"]}`.
        split: Keys of the settings section `split`, such as `{"block_size": 2000}`.
        seed: Seeds every random choice.
        device: A torch device for networks, or `"auto"` for a GPU if there is one.
        threads: The number of CPU threads. By default, one per core.
        **options: The architecture's options, such as `trees=200`.

    Returns:
        The fitted model.

    Raises:
        UserError: If the table or an argument is invalid, or there are too few samples.
    """
    metadata = TableMetadata.from_frame(samples)
    model_options = _build_options(architecture, options)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not '{device}'.")
    if season is not None:
        with translate_validation_errors("season"):
            start, end = season
            metadata = metadata.model_copy(
                update={"season": SeasonSettings(start=start, end=end).to_season()}
            )
    if crs is not None:
        with translate_validation_errors("crs"):
            metadata = metadata.model_copy(update={"crs": validate_crs(str(crs))})
    sources = assign_training_columns(samples, metadata, _select_band_columns(samples, bands))
    warnings = InputWarnings(TABLE_NAME)
    table = parse_table(samples, sources, metadata.season, warnings)
    pipeline_spec = _build_pipeline_spec(table, sources, metadata, features or {})
    sample_set = _build_sample_set(samples, table, metadata, pipeline_spec, warnings)
    sample_split = _split_samples(sample_set, split, metadata.block_size, seed)
    # No score is returned, so the split's warnings about scored classes do not apply.
    emit_warnings(sample_set.warnings)
    if not sample_set.has_coordinates:
        emit_warnings(["Without x, y and crs, calibration uses randomly held-out samples."])

    name = architecture if isinstance(architecture, str) else "sklearn"
    observation_reader = replace(table.reader, sources=pipeline_spec.sources)
    fold = Fold(
        samples=sample_set,
        split=sample_split,
        name=sample_split.final_fold,
        model_name=name,
        options=model_options,
        reader=InputReader(
            observation_reader, pipeline_spec, [View(model_options.view, tuple(sources))]
        ),
        input_size=1,
        max_per_class=_CLASS_SETTINGS.max_per_class,
        seed=seed,
    )
    thread_count = threads or os.process_cpu_count() or 1
    context = FitContext(len(sample_set.legend), seed, device, thread_count, progress_label=name)
    result = fit_fold(fold, context, is_final=True)
    model = Model(
        predictor=result.predictor,
        architecture=name,
        options=_to_storable_options(model_options),
        legend=sample_set.legend,
        pipeline_spec=pipeline_spec.to_json(),
        postprocessing=result.bundle_postprocessing,
        metadata=ModelMetadata(
            name=name,
            validation_macro_f1=result.scores.validation_macro_f1,
            is_simulated=metadata.is_simulated or _has_simulated_tag(samples),
            has_network=isinstance(model_options, NetworkOptions),
            can_map=model_options.can_map,
            class_aliases=sample_set.class_aliases,
        ),
    )
    rows = sample_set.frame["row"].to_numpy()
    observations = {name: series.take(rows) for name, series in table.reader.observations.items()}
    sample_keys = compute_sample_keys(sample_set, observations, pipeline_spec.is_static)
    return Model.from_internal(add_training_summary(model, fold, sample_keys))


def _build_options(architecture: str | BaseEstimator, raw_options: dict[str, Any]) -> Options:
    options: Options
    with translate_validation_errors("fit_model"):
        if study_keys := raw_options.keys() & ModelSettings.model_fields.keys():
            raise ValueError(f"{', '.join(sorted(study_keys))} applies only to a study's settings")
        if isinstance(architecture, str):
            options = ModelSettings(architecture=architecture).build_options(**raw_options)
        elif isinstance(architecture, type):
            raise ValueError(f"give an instance, such as {architecture.__name__}(), not a class")
        else:
            option_names = {field.name for field in fields(SklearnOptions)}
            reject_unknown_keys(raw_options, option_names - {"module", "arguments"})
            module = f"{type(architecture).__module__}:{type(architecture).__name__}"
            options = TypeAdapter(EstimatorInstanceOptions).validate_python(
                {**raw_options, "module": module, "estimator": architecture}
            )
        if isinstance(options, SklearnOptions):
            options.create_estimator()
    if isinstance(options, EnsembleOptions) or options.reads == InputType.WINDOW:
        raise UserError(
            f"fit_model: {architecture} needs other models or whole windows of imagery, which a "
            "table lacks. List it under models in a study, and use silvamap.run."
        )
    if isinstance(options, NetworkOptions) and options.pretrain_epochs:
        raise UserError("fit_model: pretrain_epochs needs a study's imagery. Use silvamap.run.")
    if getattr(options, "teacher", None) is not None:
        raise UserError("fit_model: teacher needs a study's other models. Use silvamap.run.")
    return options


def _to_storable_options(options: Options) -> Options:
    """Replace an estimator instance by its class and its JSON-compatible parameters."""
    if not isinstance(options, EstimatorInstanceOptions):
        return options
    values = {field.name: getattr(options, field.name) for field in fields(SklearnOptions)}
    values["arguments"] = {
        name: value
        for name, value in options.estimator.get_params(deep=False).items()
        if value is None or type(value) in (bool, int, float, str)
    }
    return SklearnOptions(**values)


def _select_band_columns(frame: pd.DataFrame, bands: Sequence[str] | None) -> list[str]:
    numeric_columns = [
        column
        for column in frame.select_dtypes("number").columns
        if isinstance(column, str) and column not in KEY_COLUMNS
    ]
    if bands is None:
        columns = numeric_columns
    else:
        columns = []
        for band in [bands] if isinstance(bands, str) else bands:
            if (column := find_column(frame, band)) is None:
                raise UserError(
                    f"bands: samples has no column '{band}'. "
                    f"{format_suggestion(band, numeric_columns)} To derive a spectral index, "
                    'pass features={"indices": [NAME]}.'
                )
            columns.append(column)
    if not columns or "class" in columns:
        raise UserError("bands must name at least one numeric column, and not class.")
    for column in columns:
        if frame[column].isna().all():
            raise UserError(f"samples: column '{column}' is empty. Leave it out of bands.")
    return list(dict.fromkeys(columns))


def _build_pipeline_spec(
    table: ParsedTable,
    sources: Mapping[str, TableSource],
    metadata: TableMetadata,
    overrides: Mapping[str, Any],
) -> FeaturePipelineSpec:
    infos = {name: source.info for name, source in sources.items()}
    for name, rows in table.series_rows.items():
        if name not in metadata.sources:
            validate_scale(rows.values, rows.days, infos[name].bands, TABLE_NAME)
            infos[name] = add_table_calendar(infos[name], rows, table.reader.observations[name])
    # The study's indices, phenology and fusion may need bands that are not selected.
    has_all_bands = all(sources.get(name) == source for name, source in metadata.sources.items())
    defaults = metadata.features.model_dump(
        include=None if has_all_bands else {"step", "composite"}
    )
    with translate_validation_errors("features"):
        settings = FeatureSettings.model_validate({**defaults, **overrides})
    includes_terrain = all(
        source.has_terrain_columns for source in sources.values() if has_terrain(source.info)
    )
    settings = settings.model_copy(update={"terrain": settings.terrain and includes_terrain})
    return build_pipeline_spec(settings, infos, metadata.season, metadata.pixel_metres)


def _build_sample_set(
    frame: pd.DataFrame,
    table: ParsedTable,
    metadata: TableMetadata,
    pipeline_spec: FeaturePipelineSpec,
    warnings: InputWarnings,
) -> SampleSet:
    """Return the labelled samples. The `row` of each is its pixel in `table.reader`."""
    require_column(frame, "class")
    attributes = frame.assign(sample=table.sample_indices).dropna(subset="class")
    attributes = attributes.drop_duplicates(["sample", "class"]).sort_values("sample")
    if (is_conflict := attributes["sample"].duplicated()).any():
        sample_id = table.sample_ids[attributes["sample"][is_conflict].iloc[0]]
        raise UserError(f"samples: '{sample_id}' has two classes. Give each series its own id.")
    warnings.add_count("samples without a class", len(table.sample_ids) - len(attributes))
    encoder = ClassEncoder(_CLASS_SETTINGS, TABLE_NAME)
    labels = read_targets(attributes, encoder, warnings).labels
    rows = attributes["sample"].to_numpy()
    is_usable = (labels != UNASSIGNED) & ((table.years[rows] > 0) | pipeline_spec.is_static)
    attributes, rows = attributes[is_usable], rows[is_usable]
    columns = {"row": rows, "year": table.years[rows], "label": labels[is_usable]}
    crs = None
    if "x" in frame and "y" in frame and frame["x"].notna().any():
        x, y = (parse_numeric_column(attributes, axis, TABLE_NAME) for axis in "xy")
        if np.isnan(x + y).any():
            sample_id = table.sample_ids[rows[np.isnan(x + y).argmax()]]
            raise UserError(f"samples: '{sample_id}' has a blank x or y. Fill it in, or remove it.")
        if crs := metadata.crs:
            validate_geographic_coordinates(x, y, crs, TABLE_NAME, "crs")
        columns |= {"x": x, "y": y, "location_id": pd.factorize(x + 1j * y)[0]}
    sample_set = build_sample_set(pd.DataFrame(columns), None, encoder, warnings)
    sample_set.crs = crs
    sample_set.fold_fields = extract_fold_fields(attributes, np.arange(len(attributes)))
    if metadata.legend:
        _apply_study_legend(sample_set, metadata.legend, metadata.class_aliases)
    return sample_set


def _apply_study_legend(
    sample_set: SampleSet, study_legend: Legend, aliases: Mapping[str, str]
) -> None:
    """Give the classes that the study has their order, values and colours there."""
    fitted_names = sample_set.legend.names
    names = [
        name for name in dict.fromkeys([*study_legend.names, *fitted_names]) if name in fitted_names
    ]
    sample_set.frame["label"] = np.array([names.index(name) for name in fitted_names])[
        sample_set.frame["label"]
    ]
    sample_set.legend = Legend.from_names(
        names,
        dict(zip(study_legend.names, study_legend.values, strict=True)),
        dict(zip(study_legend.names, study_legend.colors, strict=True)),
        [name for name in study_legend.non_forest if name in names],
    )
    sample_set.class_aliases = {code: name for code, name in aliases.items() if name in names}


def _split_samples(
    sample_set: SampleSet,
    raw_settings: Mapping[str, Any] | None,
    study_block_size: float | None,
    seed: int,
) -> Split:
    def split_with(content: Mapping[str, Any]) -> Split:
        with translate_validation_errors("split"):
            settings = SplitSettings.model_validate(dict(content))
        return make_split(
            sample_set,
            settings,
            patch_metres=0,
            max_per_class=_CLASS_SETTINGS.max_per_class,
            max_scored=_CLASS_SETTINGS.max_scored,
            seed=seed,
        )

    if raw_settings is None and study_block_size and sample_set.has_coordinates:
        # The study's blocks fit its stands, which the table does not record.
        with suppress(UserError):  # a subset of the samples may fill too few of them
            return split_with({"block_size": study_block_size})
    return split_with(raw_settings or {})


def _has_simulated_tag(frame: pd.DataFrame) -> bool:
    return "data" in frame and bool(frame["data"].eq("simulated").any())
