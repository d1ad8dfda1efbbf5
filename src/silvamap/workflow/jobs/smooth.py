"""The job that smooths a group of chunks over all mapped years. It runs no model."""

import numpy as np

from silvamap.core.grid import CHUNK_SIZE
from silvamap.io import paths
from silvamap.mapping.postprocessing import Postprocessor
from silvamap.mapping.smoothed_store import RawSeries, select_sampled_chunks, smooth_tiles
from silvamap.mapping.temporal_smoothing import (
    TemporalSmoother,
    build_transition_matrix,
    compute_year_weights,
    find_frequent_transitions,
)
from silvamap.models.bundle import read_manifest
from silvamap.workflow import maps
from silvamap.workflow.metadata import TransitionRecord
from silvamap.workflow.plan import Job
from silvamap.workflow.study import Study


def run_job(study: Study, job: Job, thread_count: int, group: str) -> None:
    assert job.tiles and job.series
    settings = study.settings.map
    years = tuple(study.settings.years)
    manifest = read_manifest(study.get_mapping_bundle_path())
    postprocessor = Postprocessor.from_settings(manifest.postprocessing, settings, study.grid)
    stores = {
        year: maps.open_tile_store(study, year, tiles, manifest)
        for year, tiles in zip(years, job.series, strict=True)
    }
    tile_size = job.series[0].tile_size
    region_tiles = set(study.imagery.region.list_tile_indices(tile_size))
    sampled_chunks = select_sampled_chunks(study.imagery.region_chunks)
    sampled_windows = [study.grid.get_tile_window(chunk) for chunk in sampled_chunks]
    windows = [study.grid.get_tile_window(chunk, CHUNK_SIZE) for chunk in job.tiles.indices]
    required_tiles = region_tiles.intersection(
        tile
        for window in (*sampled_windows, *windows)
        for tile in window.pad(postprocessor.halo).list_tile_indices(tile_size)
    )
    for year, store in stores.items():
        maps.require_complete_tiles(store, sorted(required_tiles), year)
    series = RawSeries(stores, region_tiles, settings.allow_incomplete)
    levels, dissimilarities = series.sample_predictions(
        sampled_windows, manifest.postprocessing.get_calibration()
    )

    def create_smoother(year_count: int) -> TemporalSmoother:
        is_frequent: np.ndarray | None = None
        if settings.temporal_smoothing.detect_dynamic_classes:
            is_frequent = find_frequent_transitions(years[:year_count], levels[:year_count])
        return TemporalSmoother(
            years[:year_count],
            build_transition_matrix(settings.temporal_smoothing, manifest.legend, is_frequent),
            manifest.legend.forest_flags,
            postprocessor.calibration.decision_offsets,
            manifest.metadata.has_shares,
            compute_year_weights(dissimilarities[:year_count]),
        )

    smoother = create_smoother(len(years))
    destinations = [maps.open_smoothed_store(study, year, job.tiles, manifest) for year in years]
    missing_chunks = {
        c for store in destinations for c in store.find_missing_tiles(job.tiles.indices)
    }
    smooth_tiles(
        series,
        postprocessor,
        smoother,
        create_smoother(len(years) - 1),
        destinations,
        sorted(missing_chunks),
        thread_count,
    )
    if paths.TRANSITION_RECORD in job.work_files:
        record = TransitionRecord(
            probabilities=smoother.transitions.tolist(), year_weights=smoother.year_weights
        )
        record.save(study.get_path(paths.TRANSITION_RECORD))
