"""A study's settings and metadata, with access to its intermediate files."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from silvamap.config.loading import validate_settings
from silvamap.config.settings import Settings
from silvamap.core.grid import Chunk, Grid, Window
from silvamap.core.legend import Legend
from silvamap.core.model_inputs import View
from silvamap.core.observations import SourceInfo
from silvamap.features.pipeline_spec import FeaturePipelineSpec
from silvamap.io import paths
from silvamap.io.ownership import Publisher
from silvamap.io.point_store import PointBatch
from silvamap.models.input_type import InputType
from silvamap.sources.registry import resolve_sources
from silvamap.workflow.imagery import OpenSources, StudyImagery, parse_season_name
from silvamap.workflow.metadata import SampleSummary, SplitSummary, StudyMetadata
from silvamap.workflow.model_specs import ModelSpec, build_model_specs, limit_window_size
from silvamap.workflow.plan import Job, Plan
from silvamap.workflow.point_imagery import PointImagery
lazy from silvamap.evaluation.model_selection import select_best_model

# Lazy, so that each job imports only the libraries that it uses.
lazy from silvamap.evaluation.records import FitRecord
lazy from silvamap.features.observation_readers import CubeObservationReader, TableObservationReader
lazy from silvamap.features.point_reader import PointObservationReader
lazy from silvamap.features.reader import InputReader
lazy from silvamap.mapping.forest_mask import (
    MaskReader,
    create_forest_mask_reader,
    create_source_mask_reader,
)
lazy from silvamap.models.bundle import load_model
lazy from silvamap.models.model import Model
lazy from silvamap.sampling.sample_set import SampleSet
lazy from silvamap.sampling.signature import compute_sample_keys
lazy from silvamap.sampling.splits.split import Split

RANDOM_FOLD_PREFIX = "random-"  # of the folds of `split.compare_random`
SIMULATED_TAGS = {"data": "simulated"}


class Study:
    """The context of validation, the planner and every job.

    Args:
        settings: The validated settings.
        metadata: The results of validation.
        publisher: Receives the results of a job. None outside a job.
        open_sources: Sources that are already open.
    """

    def __init__(
        self,
        settings: Settings,
        metadata: StudyMetadata,
        publisher: Publisher | None = None,
        open_sources: OpenSources | None = None,
    ) -> None:
        self.settings = settings
        self.metadata = metadata
        self.season = settings.season.to_season()
        self._publisher = publisher
        self._open_sources = {} if open_sources is None else open_sources
        self._splits: dict[str, Split] = {}
        self.imagery = StudyImagery(settings, metadata, self._open_sources)

    @classmethod
    def from_plan(cls, plan: Plan, publisher: Publisher | None = None) -> Self:
        settings = validate_settings(plan.parse_settings(), plan.config_path.parent, "settings")
        return cls(resolve_sources(settings, plan.config_path), plan.metadata, publisher)

    def with_metadata(self, metadata: StudyMetadata) -> Self:
        return type(self)(self.settings, metadata, self._publisher, self._open_sources)

    # Outputs

    @property
    def publisher(self) -> Publisher:
        assert self._publisher, "only a job publishes results"
        return self._publisher

    def get_path(self, pattern: str, **fields: object) -> Path:
        """Return the absolute path for a pattern of `io.paths`."""
        return self.settings.output / pattern.format(**fields)

    def get_staging_path(self, pattern: str = "", **fields: object) -> Path:
        """Return where a job writes the result that is then published at `get_path(pattern)`."""
        return self.publisher.staging_directory / pattern.format(**fields)

    @property
    def is_simulated(self) -> bool:
        metadata = self.metadata
        bundles = filter(None, [metadata.mapping_bundle, *metadata.pretrained_bundles.values()])
        has_simulated_source = any(info.simulated for info in metadata.source_infos.values())
        return has_simulated_source or any(bundle.is_simulated for bundle in bundles)

    @property
    def output_tags(self) -> dict[str, str]:
        """Added to every table as columns, and to every raster as tags."""
        return dict(SIMULATED_TAGS) if self.is_simulated else {}

    # Imagery

    @property
    def grid(self) -> Grid:
        return self.imagery.region.grid

    @property
    def source_infos(self) -> dict[str, SourceInfo]:
        return self.metadata.source_infos

    @property
    def mapped_years(self) -> list[int]:
        return self.imagery.mapped_years

    @cached_property
    def points(self) -> PointImagery:
        imagery = StudyImagery(self.settings, self.metadata.to_label_grid(), self._open_sources)
        return PointImagery(imagery, self.metadata)

    @property
    def has_temporal_smoothing(self) -> bool:
        return self.settings.map.temporal_smoothing.enabled and len(self.mapped_years) > 1

    def find_missing_imagery(
        self, source_name: str, season_name: str, jobs: Sequence[Job]
    ) -> tuple[list[Chunk], list[PointBatch]]:
        """Return the chunks and the batches of a season's ingest `jobs` that are not stored."""
        cube = self.imagery.open_cube(source_name, parse_season_name(season_name))
        chunks = [chunk for job in jobs for chunk in job.chunks if not cube.has_chunk(chunk)]
        batch_indices = [index for job in jobs for index in job.batch_indices]
        return chunks, self.points.find_missing_batches(source_name, season_name, batch_indices)

    def create_map_reader(
        self, pipeline_spec: FeaturePipelineSpec, views: Sequence[View]
    ) -> InputReader:
        reader = self._create_cube_reader(lambda source_name, year: self.imagery.region_chunks)
        return InputReader(reader, pipeline_spec, views, self.grid)

    def create_mask_reader(self, year: int) -> MaskReader:
        """Return the reader of the forest mask of `year`."""
        mask = self.settings.map.mask
        if not (mask and mask.source) or mask.get_path(year):
            return create_forest_mask_reader(mask, year, self.grid)
        reader = self._create_cube_reader(lambda source_name, year: self.imagery.region_chunks)
        product = self.imagery.get_source(mask.source).spec.product
        forest_codes = mask.keep or (product.forest_codes if product else ())
        return create_source_mask_reader(reader, mask.source, year, forest_codes)

    def create_sample_reader(
        self, pipeline_spec: FeaturePipelineSpec, views: Sequence[View]
    ) -> InputReader:
        if self.settings.samples:
            chip_size = self.sample_summary.chip_size
            return InputReader(self._load_sample_table(), pipeline_spec, views, chip_size=chip_size)

        def list_label_chunks(source_name: str, year: int) -> set[Chunk]:
            return self.imagery.label_chunks[self.imagery.get_season_name(source_name, year)]

        cube_reader = self._create_cube_reader(list_label_chunks)
        if not (layout := self.points.layout):
            return InputReader(cube_reader, pipeline_spec, views, self.grid)
        reader = PointObservationReader(
            cube_reader,
            layout.grid,
            layout.region_window,
            self.season,
            self.points.open_store,
            self.points.list_year_batches,
        )
        return InputReader(
            reader, pipeline_spec, views, layout.grid, has_context=layout.has_context
        )

    def _create_cube_reader(
        self, list_chunks: Callable[[str, int], set[Chunk]]
    ) -> CubeObservationReader:
        return CubeObservationReader(
            self.source_infos, self.grid, self.season, self.imagery.open_cube, list_chunks
        )

    # Samples

    @property
    def sample_summary(self) -> SampleSummary:
        assert self.metadata.samples, "the settings have neither labels nor samples"
        return self.metadata.samples

    @property
    def split_summary(self) -> SplitSummary:
        assert self.sample_summary.split, "an evaluation has no split"
        return self.sample_summary.split

    @property
    def legend(self) -> Legend:
        return self.sample_summary.legend

    @property
    def sample_source_infos(self) -> dict[str, SourceInfo]:
        if self.settings.samples:
            return self.sample_summary.table_source_infos
        names = self.settings.model_source_names
        return {name: info for name, info in self.source_infos.items() if name in names}

    @property
    def sample_grid(self) -> Grid | None:
        """The label grid, which contains the region's grid. None for a sample table."""
        return self.points.imagery.region.grid if self.settings.labels else None

    @property
    def context_grid(self) -> Grid | None:
        """The label grid, or None if the samples have no neighbours for spatial filters to read."""
        layout = self.points.layout
        return None if layout and not layout.has_context else self.sample_grid

    @property
    def region_window(self) -> Window:
        """The region's grid, as a window of the label grid."""
        return self.points.layout.region_window if self.points.layout else self.grid.window

    @property
    def backtest_years(self) -> list[int]:
        """The mapped years in which the fits' own test predictions do not cover all samples."""
        if not (self.settings.labels and self.mapping_model_names):
            return []
        label_years = list(self.sample_summary.chunks_by_year)
        return [year for year in self.mapped_years if [year] != label_years]

    @cached_property
    def samples(self) -> SampleSet:
        return SampleSet.load(self.get_path(paths.SAMPLES))

    def compute_sample_keys(self, pipeline_spec: FeaturePipelineSpec) -> list[np.ndarray]:
        """Return the keys by which a model of `pipeline_spec` recognises each sample."""
        observations = self._load_sample_table().observations if self.settings.samples else None
        return compute_sample_keys(self.samples, observations, pipeline_spec.is_static)

    def load_split(self, fold: str) -> tuple[Split, str]:
        """Return the split that contains `fold`, and the fold's name in that split."""
        method = "random" if fold.startswith(RANDOM_FOLD_PREFIX) else "main"
        if method not in self._splits:
            self._splits[method] = Split.load(self.get_path(paths.SPLIT, method=method))
        return self._splits[method], fold.removeprefix(RANDOM_FOLD_PREFIX)

    def _load_sample_table(self) -> TableObservationReader:
        table_path = self.get_path(paths.SAMPLE_TABLE)
        return TableObservationReader.load(table_path, self.sample_source_infos)

    # Models

    @cached_property
    def model_specs(self) -> dict[str, ModelSpec]:
        sources = (
            self.sample_source_infos if self.settings.samples else self.settings.model_source_names
        )
        specs = build_model_specs(self.settings, list(sources))
        if not self.settings.labels:
            return specs
        return {name: limit_window_size(spec, self.grid) for name, spec in specs.items()}

    @property
    def mapping_model_names(self) -> list[str]:
        """The candidates for the model that maps. Empty if `map.bundle` is set."""
        if self.settings.map.bundle:
            return []
        if self.settings.map.model != "best":
            return [self.settings.map.model]
        return [name for name, spec in self.model_specs.items() if spec.can_map]

    def get_pipeline_spec(self, model: str) -> FeaturePipelineSpec:
        return self.metadata.pipeline_specs[model]

    def get_input_size(self, spec: ModelSpec) -> int:
        """Return the side length of a model's patch, chip or window, in pixels."""
        if spec.start_from:
            return self.metadata.pretrained_bundles[spec.name].patch_size
        if spec.window_size:
            return spec.window_size
        if self.settings.samples:
            return self.sample_summary.chip_size or 1
        return self.settings.patch_size if spec.options.reads == InputType.PATCH else 1

    def read_fit_record(self, model: str, fold: str | None = None) -> FitRecord:
        """Return the record of `fold`, which defaults to the final fold."""
        fold = fold or self.split_summary.final_fold
        return FitRecord.load(self.get_path(paths.FIT_RECORD, model=model, fold=fold))

    def select_best_model(self, names: Collection[str]) -> str:
        """Return the model that `map.model: best` selects among `names`."""
        records = {name: self.read_fit_record(name) for name in names}
        specs = self.model_specs
        ensemble_names = [name for name in names if specs[name].members]
        return select_best_model(records, ensemble_names, {n: specs[n].teacher for n in names})

    def get_fit_bundle_path(self, model: str, fold: str | None = None) -> Path:
        fold = fold or self.split_summary.final_fold
        return self.get_path(paths.FIT_BUNDLE, model=model, fold=fold)

    def get_mapping_bundle_path(self) -> Path:
        if self.settings.map.bundle:
            return self.settings.map.bundle
        return self.get_fit_bundle_path(self.select_best_model(self.mapping_model_names))

    def load_model(self, bundle_directory: Path, thread_count: int) -> Model:
        """Load a bundle, trusting the custom network modules that the settings name."""
        custom_modules = [getattr(model, "module", "") for model in self.settings.models.values()]
        trusted_modules = [*self.settings.map.trusted_modules, *custom_modules]
        return load_model(bundle_directory, self.settings.device, thread_count, trusted_modules)
