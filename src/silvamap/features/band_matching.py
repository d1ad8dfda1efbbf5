"""Matching the sources that a model was trained on to the sources of a study."""

from dataclasses import dataclass

import numpy as np

from silvamap.core.errors import UserError
from silvamap.core.observations import Observations, PixelTimeSeries, SourceInfo
from silvamap.core.season import Season
from silvamap.features import terrain
from silvamap.features.pipeline_spec import FeaturePipelineSpec, find_matching_band

_RESOLUTION_TOLERANCE = 0.1  # relative; MODIS's "250 m" is 232 m


@dataclass(frozen=True)
class BandMapping:
    """For each source of a pipeline spec, the study's (source name, band index) of each band."""

    bands: dict[str, list[tuple[str, int]]]

    @property
    def required_sources(self) -> list[str]:
        return list(dict.fromkeys(source for bands in self.bands.values() for source, _ in bands))

    def select_bands(self, observations: Observations) -> Observations:
        """Rearrange the study's `observations` into the pipeline spec's sources and band order."""
        selected = {}
        for name, bands in self.bands.items():
            first_source = bands[0][0]
            series = observations[first_source]
            if bands != [(first_source, index) for index in range(series.shape[1])]:
                layers = [observations[source].values[:, index] for source, index in bands]
                series = PixelTimeSeries(np.stack(layers, 1), series.days)
            selected[name] = series
        return selected


def match_source_bands(
    pipeline_spec: FeaturePipelineSpec, sources: dict[str, SourceInfo], key: str = "map.bundle"
) -> BandMapping:
    """Find each band of `pipeline_spec` in `sources`, by role or name and never by position.

    Args:
        pipeline_spec: The model's feature pipeline.
        sources: The study's sources, by name.
        key: The setting that error messages name.

    Raises:
        UserError: If a band is missing, two sources match equally well, or the matching source has
            another sensor or radiometry.
    """
    return BandMapping(
        {
            name: _match_source(name, expected, sources, key)
            for name, expected in pipeline_spec.sources.items()
        }
    )


def check_season_and_resolution(
    pipeline_spec: FeaturePipelineSpec, season: Season, pixel_metres: float | None, key: str
) -> None:
    """Raise a UserError naming `key` if `season` or `pixel_metres` differs from the model's."""
    if season != pipeline_spec.season and not pipeline_spec.is_static:
        raise UserError(
            f"{key}: the model was trained on seasons from {pipeline_spec.season.start} to "
            f"{pipeline_spec.season.end}, not {season.start} to {season.end}. Set season to match."
        )
    training_metres = pipeline_spec.pixel_metres
    if not (training_metres and pixel_metres):
        return
    if abs(pixel_metres / training_metres - 1) > _RESOLUTION_TOLERANCE:
        raise UserError(
            f"{key}: the model was trained on pixels of {training_metres:.4g} m, not "
            f"{pixel_metres:.4g} m. Set region.resolution to match."
        )


def _match_source(
    name: str, expected: SourceInfo, sources: dict[str, SourceInfo], key: str
) -> list[tuple[str, int]]:
    """Return the (source name, band index) in `sources` of each band of the model's source."""
    band_indices = {
        candidate: {band: find_matching_band(band, expected, info) for band in expected.bands}
        for candidate, info in sources.items()
        if info.static == expected.static
    }
    # Prefer the fewest missing bands, then the same product, then the same name.
    mismatches = {
        candidate: (
            sum(index is None for index in indices.values()),
            sources[candidate].product != expected.product,
            candidate != name,
        )
        for candidate, indices in band_indices.items()
    }
    ranked = sorted(mismatches, key=mismatches.__getitem__)
    is_tied = len(ranked) > 1 and mismatches[ranked[0]] == mismatches[ranked[1]]
    if is_tied and mismatches[ranked[0]][0] == 0:
        raise UserError(
            f"{key}: both {ranked[0]} and {ranked[1]} have the bands of the model's source "
            f"'{name}'. Give that name to the one to use."
        )
    # A series must come from one source; static layers, as in a table, may come from several.
    matches = {
        band: (candidate, index)
        for candidate in reversed(ranked if expected.static else ranked[:1])
        for band, index in band_indices[candidate].items()
        if index is not None
    }
    if missing_bands := [band for band in expected.bands if band not in matches]:
        source_type = "static layer" if expected.static else "series"
        raise UserError(
            f"{key}: the model reads {', '.join(missing_bands)} from its source '{name}', and no "
            f"{source_type} here has that. Add it under sources."
        )
    for source_name in {source_name for source_name, _ in matches.values()}:
        _check_radiometry(name, expected, source_name, sources[source_name], key)
    bands = [matches[band] for band in expected.bands]
    if expected.static and "elevation" in expected.roles:
        # Observation readers append the terrain bands to an elevation source.
        source_name = matches[expected.roles["elevation"]][0]
        start = len(sources[source_name].bands)
        bands += [(source_name, start + offset) for offset in range(len(terrain.BANDS))]
    return bands


def _check_radiometry(
    expected_name: str, expected: SourceInfo, actual_name: str, actual: SourceInfo, key: str
) -> None:
    if "unknown" in (expected.radiometry, actual.radiometry):
        return
    # Spectral responses differ between sensors, but all elevation models are in metres.
    is_other_sensor = expected.product != actual.product and expected.kind != "terrain"
    if expected.radiometry != actual.radiometry or is_other_sensor:
        raise UserError(
            f"{key}: the model's source '{expected_name}' held {expected.product} "
            f"{expected.radiometry}, and sources.{actual_name} holds {actual.product} "
            f"{actual.radiometry}. Use the same kind of imagery, or train a model on this one."
        )
