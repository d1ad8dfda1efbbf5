"""Reading and splitting a study's samples.

Validation needs the samples, to report errors early and to plan the jobs. It caches them, and the
samples job moves the cached files into place, so labels are rasterised and split once.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
lazy import shapely

from silvamap.core.errors import UserError
from silvamap.core.grid import CHUNK_SIZE, Chunk, Window
from silvamap.core.storage import compute_cache_key, create_atomic_output
from silvamap.core.version import __version__
from silvamap.features.pipeline_spec import FeaturePipelineSpec
from silvamap.io import paths
from silvamap.io.value_levels import measure_magnitudes
from silvamap.models.input_type import InputType
from silvamap.workflow.keys import describe_inputs
from silvamap.workflow.metadata import ClassCount, PointLayout, SampleSummary, SplitSummary
from silvamap.workflow.model_specs import find_max_patch_size
from silvamap.workflow.study import Study

# Lazy, because every launch imports this module, and most find the sample summary cached.
lazy from silvamap.features.observation_readers import TableObservationReader
lazy from silvamap.models.bundle import read_extras, read_manifest
lazy from silvamap.sampling.labels.extent import build_label_grid
lazy from silvamap.sampling.labels.reader import read_labels
lazy from silvamap.sampling.labels.table import read_sample_table
lazy from silvamap.sampling.sample_set import FILE_COLUMN, SampleSet
lazy from silvamap.sampling.signature import compute_sample_keys, find_training_samples
lazy from silvamap.sampling.splits.builder import make_split
lazy from silvamap.sampling.splits.split import FINAL_FOLD, Split
lazy from silvamap.sampling.splits.variogram import suggest_block_size
lazy from silvamap.workflow.point_layout import NO_CONTEXT_WARNING, build_point_layout

MAX_MEASURED_SAMPLES = 50_000
EXTRA_HALO = 5  # pixels beyond a patch, for smoothing held-out predictions and for slope


@dataclass(frozen=True)
class PreparedSamples:
    samples: SampleSet
    table: TableObservationReader | None  # the observations of a sample table
    splits: dict[str, Split]  # "main" and, with `split.compare_random`, "random"

    def save(self, directory: Path) -> None:
        """Write `directory` atomically, with the layout of `paths.SAMPLE_DIRECTORY`."""
        with create_atomic_output(directory) as temporary_directory:
            self.samples.save(temporary_directory / Path(paths.SAMPLES).name)
            if self.table:
                self.table.save(temporary_directory / Path(paths.SAMPLE_TABLE).name)
            for method, split in self.splits.items():
                split.save(temporary_directory / Path(paths.SPLIT.format(method=method)).name)


def compute_sample_cache_key(study: Study) -> str:
    """Return the key of all inputs that determine the samples and their splits."""
    settings = study.settings
    section_names = ("labels", "samples", "season", "seed", "split")
    content = {name: describe_inputs(getattr(settings, name)) for name in section_names}
    content["pretrained"] = [read_manifest(path).hash for path in _list_pretrained_bundles(study)]
    content["is_evaluation"] = study.metadata.is_evaluation
    content["is_simulated"] = study.is_simulated
    if settings.labels and (region := study.metadata.region):
        content["region"] = [region.grid.to_json(), region.outline_wkb]
        is_undated = any(labels.is_undated for labels in settings.label_files)
        content["years"] = settings.years if is_undated else None
        content["patch_size"] = find_max_patch_size(settings, study.model_specs.values())
        content["halo"] = _get_halo(study)
        if _includes_outside_labels(study):  # elsewhere the layout changes no value that is read
            content["points"] = describe_point_layout(study)
    return compute_cache_key(content)


def describe_point_layout(study: Study) -> object:
    """Return what determines `SampleSummary.points` besides the samples, as JSON data."""
    if not study.settings.labels:
        return None
    return [_get_input_radius(study), _reads_whole_chunks(study)]


def summarize_samples(study: Study, cache_key: str, *, write_cache: bool) -> SampleSummary:
    """Prepare the samples and describe them. With `write_cache`, keep them for the samples job."""
    prepared = prepare_samples(study)
    if write_cache:
        prepared.save(_get_cache_directory(study, cache_key))
    samples = prepared.samples
    table = prepared.table
    split = prepared.splits.get("main")
    chunks_by_year = {} if table else _find_label_chunks(study, samples)
    points = None if table else _build_point_layout(study, samples, chunks_by_year)
    point_warnings = [NO_CONTEXT_WARNING] if points and not points.has_context else []
    return SampleSummary(
        cache_key=cache_key,
        legend=samples.legend,
        class_aliases=samples.class_aliases,
        sample_count=len(samples.frame),
        unsampled_feature_share=samples.unsampled_feature_share,
        has_shares=samples.has_shares,
        from_raster=samples.from_raster,
        chip_size=samples.chip_size,
        warnings=(*samples.warnings, *(split.warnings if split else ()), *point_warnings),
        chunks_by_year=chunks_by_year,
        points=points,
        table_source_infos=dict(table.sources) if table else {},
        table_magnitudes=_measure_table_magnitudes(table) if table else {},
        split=_summarize_split(samples, split, prepared.splits.get("random")) if split else None,
    )


def publish_samples(study: Study) -> None:
    """Move the cached samples to `paths.SAMPLE_DIRECTORY`, preparing them if none are cached."""
    cache_directory = _get_cache_directory(study, study.sample_summary.cache_key)
    if not cache_directory.exists():
        prepare_samples(study).save(cache_directory)
    with create_atomic_output(study.get_path(paths.SAMPLE_DIRECTORY)) as temporary_directory:
        cache_directory.rename(temporary_directory)
    # Other entries are from runs that stopped before their samples job.
    shutil.rmtree(cache_directory.parent, ignore_errors=True)


def prepare_samples(study: Study) -> PreparedSamples:
    """Read the labels or the sample table, and split the samples unless this is an evaluation."""
    settings = study.settings
    if settings.labels and (region := study.metadata.region):
        outline = study.imagery.region.outline
        grid, _ = build_label_grid(settings.label_files, study.grid)
        if outline is None and grid != study.grid:
            outline = shapely.box(*study.grid.bounds)
        samples = read_labels(
            settings.label_files, grid, study.season, settings.years, settings.seed, outline
        )
        table = None
        patch_size = find_max_patch_size(settings, study.model_specs.values())
        patch_metres = patch_size * region.pixel_metres
    else:
        assert settings.samples
        samples, source_infos, observations = read_sample_table(settings.samples, study.season)
        table = TableObservationReader(source_infos, observations)
        patch_metres = 0.0
    if study.metadata.is_evaluation:
        return PreparedSamples(samples, table, {})

    split_settings_by_method = {"main": settings.split}
    if settings.split.compare_random:
        split_settings_by_method["random"] = settings.split.to_random_split()
    splits = {
        method: make_split(
            samples,
            split_settings,
            patch_metres=patch_metres,
            seed=settings.seed,
            max_per_class=settings.class_settings.max_per_class,
            max_scored=settings.class_settings.max_scored,
        )
        for method, split_settings in split_settings_by_method.items()
    }
    is_pretrained = _find_pretrained_samples(study, samples, table)
    for split in splits.values():
        split.exclude_from_scoring(is_pretrained)
    return PreparedSamples(samples, table, splits)


def check_label_year_unchanged(study: Study) -> None:
    """Raise UserError if a change of `years` would re-date labels that have no year."""
    previous_samples_path = study.get_path(paths.SAMPLES)
    for index, labels in enumerate(study.settings.label_files):
        has_periods = labels.valid_from_field or labels.valid_to_field
        if has_periods or not (labels.is_undated and previous_samples_path.exists()):
            continue
        with np.load(previous_samples_path) as arrays:
            years = arrays["year"]
            file_indices = arrays.get(FILE_COLUMN, np.zeros_like(years))
            previous_years = np.unique(years[file_indices == index]).tolist()
        if previous_years != study.settings.years and any(previous_years):
            raise UserError(
                f"labels.year is missing. The previous run dated {labels.path.name} to "
                f"{previous_years[-1]}, and years is now {study.settings.years[0]}. Set "
                "labels.year to the year in which the labels were true."
            )


def _get_cache_directory(study: Study, cache_key: str) -> Path:
    return study.get_path(paths.SAMPLE_CACHE, key=compute_cache_key([__version__, cache_key]))


def _summarize_split(samples: SampleSet, split: Split, random_split: Split | None) -> SplitSummary:
    counts = split.count_samples(samples)
    training_counts = counts[counts["role"] == "train"].groupby("fold")["samples"].sum()
    random_folds = random_split.folds if random_split else []
    return SplitSummary(
        folds=tuple(split.folds),
        final_fold=split.final_fold,
        random_folds=tuple(fold for fold in random_folds if fold != FINAL_FOLD),
        method=split.method,
        buffer=split.buffer,
        block_size=split.block_size,
        suggested_block_size=suggest_block_size(samples),
        stand_overlap=split.measure_stand_overlap(samples),
        class_counts=tuple(
            ClassCount(
                fold=row["fold"],
                role=row["role"],
                class_name=row["class"],
                sample_count=row["samples"],
            )
            for row in counts.to_dict("records")
        ),
        max_training_count=int(training_counts.max()),
    )


def _measure_table_magnitudes(table: TableObservationReader) -> dict[str, float]:
    values_by_channel = {
        f"{name}.{band}": table.observations[name].values[:, band_index, :MAX_MEASURED_SAMPLES]
        for name, info in table.sources.items()
        for band_index, band in enumerate(info.bands)
    }
    return measure_magnitudes(values_by_channel)


def _find_pretrained_samples(
    study: Study, samples: SampleSet, table: TableObservationReader | None
) -> np.ndarray:
    """Return a mask of the samples that a `start_from` bundle was trained on."""
    is_pretrained = np.zeros(len(samples), bool)
    observations = table.observations if table else None
    for bundle_directory in _list_pretrained_bundles(study):
        pipeline_spec = FeaturePipelineSpec.from_json(read_manifest(bundle_directory).pipeline_spec)
        sample_keys = compute_sample_keys(samples, observations, pipeline_spec.is_static)
        is_pretrained |= find_training_samples(read_extras(bundle_directory), sample_keys)
    return is_pretrained


def _list_pretrained_bundles(study: Study) -> list[Path]:
    models = () if study.metadata.is_evaluation else study.settings.models.values()
    return [model.start_from for model in models if model.start_from]


def _get_halo(study: Study) -> int:
    """Return how many pixels around a sample must be ingested."""
    if study.metadata.is_evaluation and study.settings.map.bundle:
        return min(read_manifest(study.settings.map.bundle).halo + EXTRA_HALO, CHUNK_SIZE // 2)
    return find_max_patch_size(study.settings, study.model_specs.values()) // 2 + EXTRA_HALO


def _get_input_radius(study: Study) -> int:
    """Return how many rows and columns around a sample the models read to predict it."""
    if study.metadata.is_evaluation and study.settings.map.bundle:
        manifest = read_manifest(study.settings.map.bundle)
        return manifest.halo + manifest.alignment - 1
    specs = study.model_specs.values()
    window_sizes = (spec.window_size or 0 for spec in specs)
    return max(find_max_patch_size(study.settings, specs) // 2, *window_sizes, 0)


def _reads_whole_chunks(study: Study) -> bool:
    """Return whether a model reads windows, or pretrains on the pixels between the labels."""
    if study.metadata.is_evaluation and study.settings.map.bundle:
        return read_manifest(study.settings.map.bundle).alignment > 1
    return any(
        spec.options.reads == InputType.WINDOW
        or getattr(spec.options, "pretrain_epochs", 0)
        or spec.teacher
        for spec in study.model_specs.values()
    )


def _includes_outside_labels(study: Study) -> bool:
    return any(labels.extent == "all" for labels in study.settings.label_files)


def _locate_region(study: Study, samples: SampleSet) -> Window:
    """Return the region's grid as a window of the label grid."""
    assert samples.grid
    rows, columns = samples.grid.locate_points(*study.grid.compute_pixel_centres(*np.zeros((2, 1))))
    return Window(int(rows[0]), int(columns[0]), *study.grid.window.shape)


def _build_point_layout(
    study: Study, samples: SampleSet, chunks_by_year: dict[int, tuple[Chunk, ...]]
) -> PointLayout | None:
    return build_point_layout(
        samples,
        _locate_region(study, samples),
        study.imagery.region_chunks,
        chunks_by_year,
        _get_input_radius(study),
        allows_sparse=not _reads_whole_chunks(study),
        includes_outside=_includes_outside_labels(study),
    )


def _find_label_chunks(study: Study, samples: SampleSet) -> dict[int, tuple[Chunk, ...]]:
    """Return, by year, the chunks of the region that contain a sample or its halo."""
    halo = _get_halo(study)
    grid = study.grid
    region_window = _locate_region(study, samples)
    chunks_per_row = grid.width // CHUNK_SIZE + 1
    chunks_by_year = {}
    for _, year_frame in samples.frame.groupby("year"):
        rows = year_frame["row"].to_numpy(np.int64) - region_window.row
        columns = year_frame["column"].to_numpy(np.int64) - region_window.column
        is_near = grid.window.pad(halo).contains_pixels(rows, columns)
        rows, columns = rows[is_near], columns[is_near]
        flat_indices = [
            (rows + row_offset).clip(0, grid.height - 1) // CHUNK_SIZE * chunks_per_row
            + (columns + column_offset).clip(0, grid.width - 1) // CHUNK_SIZE
            for row_offset in (-halo, halo)
            for column_offset in (-halo, halo)
        ]
        chunks = {divmod(index, chunks_per_row) for index in np.unique(flat_indices).tolist()}
        year = int(year_frame["year"].iloc[0])
        chunks_by_year[year] = tuple(sorted(chunks & study.imagery.region_chunks))
    return chunks_by_year
