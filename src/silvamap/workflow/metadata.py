"""What validation determines about a study, and what jobs report to later jobs.

`planning.validation.validate_study` builds `StudyMetadata` once, in the order of its fields. The
planner and the jobs only read it.
"""

from collections.abc import Mapping
from datetime import date
from typing import Annotated

from pydantic import Field

from silvamap.core.grid import Chunk, Grid, Window
from silvamap.core.legend import Legend
from silvamap.core.observations import SourceInfo
from silvamap.features.pipeline_spec import FeaturePipelineSpec
from silvamap.io.point_store import PointBatch
from silvamap.io.value_levels import BandStatistics
from silvamap.models.manifest import SeasonExtent
from silvamap.workflow.serialization import JsonCodec, JsonModel

# Lazy, because it imports pandas, which a run with cached validation results does not need.
lazy from silvamap.sampling.splits.split import FINAL_FOLD


class RegionSummary(JsonModel):
    grid: Annotated[Grid, JsonCodec]
    outline_wkb: str | None  # hexadecimal; None if the region is the whole grid
    chunks: tuple[Chunk, ...] | None  # those that the outline intersects
    pixel_metres: float  # the longer side of a pixel


class ClassCount(JsonModel):
    fold: str
    role: str
    class_name: str
    sample_count: int


class SplitSummary(JsonModel):
    folds: tuple[str, ...]
    final_fold: str  # the fold whose fit becomes the model's bundle
    random_folds: tuple[str, ...]  # test folds of `split.compare_random`, without their prefix
    method: str
    buffer: float  # metres
    block_size: float | None  # metres
    suggested_block_size: float | None  # metres
    stand_overlap: float  # the share of test samples whose stand is also fitted on
    class_counts: tuple[ClassCount, ...]
    max_training_count: int  # training samples in the largest fold

    @property
    def test_folds(self) -> list[str]:
        """The folds that have test samples."""
        return [fold for fold in self.folds if fold != FINAL_FOLD]


class PointLayout(JsonModel):
    """The samples that are read from batches of pixels, and not from the chunks of cubes."""

    grid: Annotated[Grid, JsonCodec]  # the label grid, on which samples and batches are defined
    region_window: Window  # the region's grid, as a window of `grid`
    has_context: bool  # whether batches also hold the pixels that smoothing reads
    outside_batches: Mapping[int, tuple[PointBatch, ...]]  # by year: beyond the region's chunks
    # By year: they replace the year's chunks with labels, unless that year is mapped.
    sparse_batches: Mapping[int, tuple[PointBatch, ...]]


class SampleSummary(JsonModel):
    """The samples of the setting `labels` or `samples`."""

    cache_key: str  # of all inputs that determine the samples and their splits
    legend: Annotated[Legend, JsonCodec]
    class_aliases: dict[str, str]
    sample_count: int
    unsampled_feature_share: float
    has_shares: bool
    from_raster: bool
    chip_size: int | None
    warnings: tuple[str, ...]
    chunks_by_year: Mapping[int, tuple[Chunk, ...]]  # the imagery to ingest; empty for a table
    points: PointLayout | None = None
    table_source_infos: dict[str, Annotated[SourceInfo, JsonCodec]]  # empty for labels
    table_magnitudes: Mapping[str, float]  # by "source.band"; empty for labels
    split: SplitSummary | None  # None in `silvamap evaluate`


class BundleSummary(JsonModel):
    """A stored model that the settings name, matched to the study's sources."""

    hash: str
    pipeline_spec: Annotated[FeaturePipelineSpec, JsonCodec]
    required_sources: tuple[str, ...]  # by their names in this study
    patch_size: int
    halo: int
    alignment: int
    legend: Annotated[Legend, JsonCodec]
    class_aliases: dict[str, str]
    magnitudes: Mapping[str, float]  # of the training values, by "source.band"
    season_extents: Mapping[str, SeasonExtent]
    is_network: bool
    is_simulated: bool


class SeasonSummary(JsonModel):
    """The scenes of one source and season, and the estimated cost of ingesting them."""

    chunk_count: int
    scene_count: int
    request_count: int
    download_bytes: int
    stored_bytes: int  # before compression
    point_pixel_bytes: float = 0  # for each pixel of a batch, before compression
    dates: tuple[date, ...]
    levels: tuple[BandStatistics, ...]
    warnings: tuple[str, ...]


class StudyMetadata(JsonModel):
    """The results of validation. Each field may depend on the fields before it."""

    is_evaluation: bool = False  # whether the run is `silvamap evaluate`
    region: RegionSummary | None = None
    source_infos: dict[str, Annotated[SourceInfo, JsonCodec]] = Field(default_factory=dict)
    samples: SampleSummary | None = None
    mapping_bundle: BundleSummary | None = None  # of `map.bundle`
    pretrained_bundles: Mapping[str, BundleSummary] = {}  # of `start_from`, by model
    pipeline_specs: Mapping[str, Annotated[FeaturePipelineSpec, JsonCodec]] = {}  # by model
    # By source, then season. Paths are relative to the cube cache, and end in the cube's key.
    cube_paths: Mapping[str, Mapping[str, str]] = {}
    label_cube_paths: Mapping[str, Mapping[str, str]] = {}  # likewise, on the label grid
    seasons: Mapping[str, Mapping[str, SeasonSummary]] = {}  # by source, then season

    def to_label_grid(self) -> StudyMetadata:
        """Return this metadata with the label grid as its region, if the two grids differ."""
        layout = self.samples.points if self.samples else None
        if not (layout and self.region) or layout.grid == self.region.grid:
            return self
        region = self.region.model_copy(
            update={"grid": layout.grid, "outline_wkb": None, "chunks": None}
        )
        return self.model_copy(update={"region": region, "cube_paths": self.label_cube_paths})

    def list_imagery_warnings(self) -> list[str]:
        return [
            f"{source_name}, {season_name}: {warning}"
            for source_name, seasons in self.seasons.items()
            for season_name, season in seasons.items()
            for warning in season.warnings
        ]


class AreaSummary(JsonModel):
    """The areas job's record, at `paths.AREA_SUMMARY`."""

    land_cover: str  # what the areas cover: "forest", "forest and non-forest" or "all land"
    warnings: tuple[str, ...]


class DeviceRecord(JsonModel):
    """Where a year's tiles were predicted."""

    device: str
    scan_backend: str | None


class TransitionRecord(JsonModel):
    """The parameters of the temporal smoothing, at `paths.TRANSITION_RECORD`."""

    probabilities: list[list[float]]  # for one year, from the row's class to the column's
    year_weights: tuple[float, ...] | None


class MapSummary(JsonModel):
    """A mosaic job's record, at `paths.MAP_SUMMARY`."""

    tags: Mapping[str, str | int]  # of the map's rasters
    statistics: Mapping[str, float]  # shares of the observed pixels, by name in provenance.json
    device: DeviceRecord
