"""What temporal smoothing adds to mapping twenty years: `python -m benchmarks years`.

Every year has the same scenes, so one year is predicted and written, and counts twenty times.
Smoothing runs over all twenty. Each job is a process of one thread.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import scenes
from benchmarks.harness import BenchmarkRow
from silvamap.core.grid import Grid
from silvamap.models.bundle import read_manifest
from silvamap.workflow.execution.launcher import load_study_settings, plan_study
from silvamap.workflow.execution.output_directory import prepare_output_directory
from silvamap.workflow.maps import open_tile_store
from silvamap.workflow.plan import Plan
from silvamap.workflow.study import Study

YEAR_COUNT = 20
MAX_ADDED_SHARE = 0.2
_DATE_COUNT, _BAND_COUNT = 23, 6


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    for side in (256,) if quick else (632, 2000):
        with tempfile.TemporaryDirectory() as directory:
            grid = scenes.create_grid(side, side)
            models = {"random-forest": {"explain": False}}
            config = write_years_study(
                Path(directory), grid, YEAR_COUNT, _DATE_COUNT, _BAND_COUNT, models=models
            )
            scenes.write_stands(
                config.with_name("stands.gpkg"), scenes.create_grid(256, 256), 200, 4
            )
            yield measure_smoothing(config, side**2)


def write_years_study(
    directory: Path, grid: Grid, year_count: int, date_count: int, band_count: int, **settings: Any
) -> Path:
    """Write a study whose years all link to one year's scenes. It still needs `stands.gpkg`."""
    years = list(range(scenes.YEAR - year_count + 1, scenes.YEAR + 1))
    for path in scenes.write_scenes(directory / "scenes", grid, date_count, band_count):
        for year in years[:-1]:
            path.with_name(path.name.replace(str(scenes.YEAR), str(year))).hardlink_to(path)
    return scenes.write_study(
        directory,
        "years",
        grid,
        band_count,
        years=years,
        labels={"path": "stands.gpkg", "class_field": "species", "year": scenes.YEAR},
        split={"block_size": 640},
        patch_size=1,
        **settings,
    )


def measure_smoothing(config: Path, pixel_count: int) -> BenchmarkRow:
    plain, smoothed = (
        plan_study(
            load_study_settings(config, {"map.temporal_smoothing": flag}), config, write=True
        )
        for flag in (False, True)
    )
    prepare_output_directory(smoothed)
    for prefix in ("samples", f"ingest/s/{scenes.YEAR}", "fit"):
        _run_jobs(smoothed, prefix)
    predict_seconds, _ = _run_jobs(smoothed, f"predict/{scenes.YEAR}")
    _link_tiles(smoothed)
    smooth_seconds, peak_mb = _run_jobs(smoothed, "smooth")
    _run_jobs(plain, f"mosaic/{scenes.YEAR}")  # compiles the kernels, which must not count 20 times
    # A year before the last has one more layer.
    unsmoothed_seconds, smoothed_seconds = (
        YEAR_COUNT * (predict_seconds + _run_jobs(plan, f"mosaic/{scenes.YEAR - 1}")[0])
        for plan in (plain, smoothed)
    )
    return BenchmarkRow(
        f"Mapping {YEAR_COUNT} years of {pixel_count / 1e6:.1f} M pixels, smoothed over the years",
        smoothed_seconds + smooth_seconds,
        unsmoothed_seconds,
        "each year alone",
        goal=round(1 / (1 + MAX_ADDED_SHARE), 2),
        note=f"smoothing peaks at {peak_mb} MB",
    )


def _run_jobs(plan: Plan, prefix: str) -> tuple[float, int]:
    """Return the summed seconds and the peak memory of the jobs whose name starts with `prefix`."""
    log = plan.output_directory / "job.log"
    costs = []
    for name in plan.jobs:
        if name.startswith(prefix):
            command = [sys.executable, "-m", "silvamap.workflow", plan.store(), *name.split("/")]
            subprocess.run(
                [*command, "--threads", "1", "--log", log], check=True, capture_output=True
            )
            costs.append(scenes.read_job_cost(log))
    return sum(seconds for seconds, _ in costs), max(peak_mb for _, peak_mb in costs)


def _link_tiles(plan: Plan) -> None:
    study = Study.from_plan(plan)
    manifest = read_manifest(study.get_mapping_bundle_path())
    *directories, last_directory = (
        open_tile_store(study, year, tiles, manifest).directory
        for year, tiles in zip(study.settings.years, plan.jobs["smooth/0"].series, strict=True)
    )
    for directory in directories:
        shutil.copytree(last_directory, directory, copy_function=os.link)
