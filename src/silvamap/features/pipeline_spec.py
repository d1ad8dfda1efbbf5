"""The specification of the feature pipeline, which is stored in each bundle."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from silvamap.core.errors import UserError, format_suggestion
from silvamap.core.observations import SourceInfo
from silvamap.core.season import Season
from silvamap.features import indices, phenology

if TYPE_CHECKING:
    from silvamap.config.features import FeatureSettings

DEFAULT_STEP_DAYS = 16
_COMMON_YEAR = 2001  # neither it nor an adjacent year is a leap year
MAX_PERIOD_COUNT = 24
MAX_SEASONAL_COMPOSITES = 24


@dataclass(frozen=True)
class FeaturePipelineSpec:
    """How observations become model input.

    Attributes:
        sources: The sources by name, in channel order.
        season: The part of each year that is read.
        step: The interval of the regular series: a number of days, or calendar months. A tuple
            lists the day of each step, which takes the nearest days within 16.
        composite: The calendar months of the seasonal and composite views. None selects all.
        indices: The formula of each spectral index, by name.
        phenology: Whether to add the start, end and length of the growing season.
        terrain: Whether to add slope and aspect to an elevation source.
        fusion: The names of the fine and the coarse source to fuse.
        pixel_metres: The pixel size in training. None for a sample table.
    """

    sources: dict[str, SourceInfo]
    season: Season = field(default_factory=Season)
    step: int | Literal["month"] | tuple[int, ...] = DEFAULT_STEP_DAYS
    composite: tuple[int, ...] | None = None
    indices: dict[str, str] = field(default_factory=dict)
    phenology: bool = False
    terrain: bool = True
    fusion: tuple[str, str] | None = None
    pixel_metres: float | None = None

    def compute_calendar_months(self, year: int) -> np.ndarray:
        """Return the calendar month (1 to 12) of each day of the season of `year`."""
        first = self.season.get_first_day(year)
        last = self.season.get_last_day(year)
        days = np.arange(np.datetime64(first), np.datetime64(last + timedelta(1)))
        return days.astype("datetime64[M]").astype(int) % 12 + 1

    def compute_step_indices(self, year: int) -> np.ndarray:
        """Return the step of the regular series for each day of the season of `year`, or -1."""
        months = self.compute_calendar_months(year)
        if self.step == "month":
            return np.cumsum(np.diff(months, prepend=months[0]) != 0)
        if isinstance(self.step, tuple):
            borders = np.add(self.step[:-1], self.step[1:]) / 2
            days = np.arange(len(months))
            steps = np.searchsorted(borders, days)
            return np.where(abs(days - self.step_centres[steps]) <= DEFAULT_STEP_DAYS, steps, -1)
        # A leap day joins the last step, so that all seasons have the same step count.
        return np.minimum(np.arange(len(months)), self.season.length - 1) // self.step

    @property
    def step_centres(self) -> np.ndarray:
        """The centre of each step, in days from the start of the season."""
        if isinstance(self.step, tuple):
            return np.array(self.step, np.float32)
        steps = self.compute_step_indices(_COMMON_YEAR)
        return (np.bincount(steps, np.arange(len(steps))) / np.bincount(steps)).astype(np.float32)

    def compute_composite_mask(self, year: int) -> np.ndarray:
        """Return whether each day of the season of `year` is in one of the `composite` months."""
        return np.isin(self.compute_calendar_months(year), self.composite or range(1, 13))

    def compute_seasonal_indices(self, year: int) -> np.ndarray:
        """Return the seasonal composite of each day of the season of `year`, or -1 for none.

        The days in the `composite` months are divided into equal periods of at least one `step`.
        """
        steps = self.compute_step_indices(_COMMON_YEAR)[self.compute_composite_mask(_COMMON_YEAR)]
        period_count = min(len(np.unique(steps)), MAX_SEASONAL_COMPOSITES)
        mask = self.compute_composite_mask(year)
        return np.where(mask, (np.cumsum(mask) - 1) * period_count // mask.sum(), -1)

    @property
    def seasonal_centres(self) -> np.ndarray:
        """The centre of each seasonal composite, in days from the start of the season."""
        periods = self.compute_seasonal_indices(_COMMON_YEAR)
        (days,) = np.nonzero(periods >= 0)
        return (np.bincount(periods[days], days) / np.bincount(periods[days])).astype(np.float32)

    @property
    def is_static(self) -> bool:
        return all(info.static for info in self.sources.values())

    def estimate_pixel_bytes(self, view_kind: str) -> int:
        """Return the approximate size of one pixel's features in a view of `view_kind`."""
        band_count = sum(len(info.bands) for info in self.sources.values())
        channel_count = band_count + len(self.indices) + 1
        step_count = len(self.step_centres)
        date_counts = {
            "regular": step_count,
            "irregular": 3 * step_count,
            "seasonal": min(step_count, MAX_SEASONAL_COMPOSITES),
        }
        return 4 * channel_count * (1 if self.is_static else date_counts.get(view_kind, 1))

    def to_coverage_spec(self) -> FeaturePipelineSpec:
        """Return the spec whose steps are the periods in which temporal coverage is measured."""
        step = math.ceil(self.season.length / MAX_PERIOD_COUNT)
        return replace(self, step=step, indices={}, phenology=False)

    def get_computable_indices(self, source: str) -> dict[str, str]:
        """Return the indices whose bands `source` has, except those that it already stores."""
        info = self.sources[source]
        stored_bands = {band.lower() for band in info.bands}
        return {
            name: formula
            for name, formula in self.indices.items()
            if name.lower() not in stored_bands
            and indices.extract_band_roles(formula) <= set(info.roles)
        }

    def has_ndvi(self, source: str) -> bool:
        info = self.sources[source]
        return not info.static and ("ndvi" in info.roles or {"nir", "red"} <= set(info.roles))

    def select_sources(self, names: Sequence[str]) -> FeaturePipelineSpec:
        fusion = self.fusion if self.fusion and set(self.fusion) <= set(names) else None
        selected_sources = {name: info for name, info in self.sources.items() if name in names}
        return replace(self, sources=selected_sources, fusion=fusion)

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Its keys are part of the bundle format."""
        return {
            # Lists of pairs, because the order of sources and indices is the order of channels.
            "sources": [[name, info.to_json()] for name, info in self.sources.items()],
            "season": [self.season.start, self.season.end],
            "step": list(self.step) if isinstance(self.step, tuple) else self.step,
            "composite": self.composite and list(self.composite),
            "indices": [list(pair) for pair in self.indices.items()],
            "phenology": self.phenology,
            "terrain": self.terrain,
            "fusion": self.fusion and list(self.fusion),
            "pixel_metres": self.pixel_metres,
        }

    @staticmethod
    def from_json(content: Mapping[str, Any]) -> FeaturePipelineSpec:
        return FeaturePipelineSpec(
            sources={name: SourceInfo.from_json(info) for name, info in content["sources"]},
            season=Season(*content["season"]),
            step=tuple(step) if isinstance(step := content["step"], list) else step,
            composite=content["composite"] and tuple(content["composite"]),
            indices=dict(content["indices"]),
            phenology=content["phenology"],
            terrain=content["terrain"],
            fusion=content["fusion"] and tuple(content["fusion"]),
            pixel_metres=content["pixel_metres"],
        )


def build_pipeline_spec(
    settings: FeatureSettings,
    sources: dict[str, SourceInfo],
    season: Season,
    pixel_metres: float | None,
) -> FeaturePipelineSpec:
    """Resolve the `features` settings against a study's sources.

    Args:
        settings: The `features` section.
        sources: The sources that the model reads, by name.
        season: The study's season.
        pixel_metres: The pixel size, or None for a sample table.

    Raises:
        UserError: If an index, the composite, phenology or fusion needs bands, months or sources
            that the study lacks.
    """
    series = [info for info in sources.values() if not info.static]
    cadences = [info.cadence or DEFAULT_STEP_DAYS for info in series]
    # Phenology is smoothed over equal steps.
    own_days = series[0].observation_days if len(series) == 1 and not settings.phenology else ()
    spec = FeaturePipelineSpec(
        sources,
        season,
        step=settings.step or own_days or max(cadences, default=DEFAULT_STEP_DAYS),
        composite=tuple(sorted(settings.composite)) if settings.composite else None,
        indices=dict(map(indices.lookup_index, settings.indices)),
        phenology=settings.phenology,
        terrain=settings.terrain,
        fusion=_resolve_fusion_sources(settings, sources),
        pixel_metres=pixel_metres,
    )
    _validate_pipeline_spec(spec)
    return spec


def _validate_pipeline_spec(spec: FeaturePipelineSpec) -> None:
    sources = spec.sources
    stored_bands = {band.lower() for info in sources.values() for band in info.bands}
    computable_indices = {
        name for source in sources for name in spec.get_computable_indices(source)
    }
    for name, formula in spec.indices.items():
        if name.lower() not in stored_bands and name not in computable_indices:
            roles = ", ".join(sorted(indices.extract_band_roles(formula)))
            raise UserError(
                f"features.indices: {name} needs {roles} in one source. Add those bands, or "
                "remove the index."
            )
    season_months = spec.compute_calendar_months(_COMMON_YEAR)
    if spec.composite and not np.isin(spec.composite, season_months).any():
        raise UserError("features.composite names no month of the season. Change one of them.")
    if spec.phenology and not any(map(spec.has_ndvi, sources)):
        raise UserError("features.phenology needs a series with NDVI, or with red and NIR bands.")
    if spec.phenology and len(spec.step_centres) < phenology.SMOOTHING_STEPS:
        raise UserError(
            f"features.phenology needs {phenology.SMOOTHING_STEPS} steps in the season, and there "
            f"are {len(spec.step_centres)}. Lower features.step."
        )


def _resolve_fusion_sources(
    settings: FeatureSettings, sources: dict[str, SourceInfo]
) -> tuple[str, str] | None:
    if settings.fusion is False:
        return None
    if settings.fusion is True:
        names_by_product = {info.product: name for name, info in sources.items()}
        if not {"landsat", "mod09a1"} <= set(names_by_product):
            raise UserError(
                "features.fusion: true needs a landsat and a mod09a1 source. Add them, or name "
                "others with fine and coarse."
            )
        fine = names_by_product["landsat"]
        coarse = names_by_product["mod09a1"]
    else:
        fine = settings.fusion.fine
        coarse = settings.fusion.coarse
    for name in (fine, coarse):
        if name not in sources or sources[name].static:
            raise UserError(
                f"features.fusion: '{name}' is not a time series. "
                f"{format_suggestion(name, sources)}"
            )
    for band in sources[fine].bands:
        if find_matching_band(band, sources[fine], sources[coarse]) is None:
            raise UserError(
                f"features.fusion: {coarse} has no band like {band} of {fine}. Remove it from "
                f"sources.{fine}.bands."
            )
    return fine, coarse


def find_matching_band(band: str, source: SourceInfo, other: SourceInfo) -> int | None:
    """Return the index of the band of `other` with the role, or else the name, of `band`."""
    roles = [role for role, name in source.roles.items() if name == band] or [band.lower()]
    for role in roles:
        if role in other.roles:
            return other.bands.index(other.roles[role])
    names = [name.lower() for name in other.bands]
    return names.index(band.lower()) if band.lower() in names else None
