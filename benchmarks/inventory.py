"""Reading an inventory, permutation importance, QGIS styles and releases, on simulated data."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import geopandas as gpd
import numpy as np
import shapely
import yaml
from affine import Affine

import silvamap
from benchmarks.harness import BenchmarkRow, time_call
from silvamap.config.labels import LabelSettings
from silvamap.core.grid import Grid
from silvamap.core.season import Season
from silvamap.io.qgis_styles import write_raster_style
from silvamap.sampling.labels.reader import read_labels
from silvamap.sources.simulated import Landscape
from silvamap.sources.simulated.inventory import write_stands
from silvamap.workflow.execution.launcher import load_study_settings, plan_study
from silvamap.workflow.execution.runner import execute_job
from silvamap.workflow.export import export_release

CRS = "EPSG:32633"
STAND_PIXELS = 8  # per side
SELECTION = {"where": "age >= 40 AND share1 > 5", "inner_buffer": 10}
PAIRS = {"species1": "share1", "species2": "share2"}


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    for stands_per_side in (50,) if quick else (50, 160):
        with tempfile.TemporaryDirectory() as directory:
            yield _measure_labels(Path(directory), stands_per_side)
    for side_length in (80,) if quick else (80, 256):
        with tempfile.TemporaryDirectory() as directory:
            yield from _measure_study(Path(directory), side_length)


def _create_grid(side_length: int, resolution: float) -> Grid:
    transform = Affine(resolution, 0, 500_000, 0, -resolution, 5_600_000)
    return Grid(CRS, transform, side_length, side_length)


def _measure_labels(directory: Path, stands_per_side: int) -> BenchmarkRow:
    rng = np.random.default_rng(0)
    grid = _create_grid(stands_per_side * STAND_PIXELS, 10)
    offsets = np.indices((stands_per_side,) * 2).reshape(2, -1) * STAND_PIXELS * 10
    left, bottom = offsets + np.array(grid.bounds[:2])[:, None]
    polygons = shapely.box(left, bottom, left + STAND_PIXELS * 10, bottom + STAND_PIXELS * 10)
    shares = rng.integers(5, 11, len(polygons))
    columns = {name: rng.choice(["oak", "ash", "fir", "elm"], len(polygons)) for name in PAIRS}
    columns |= {"share1": shares, "share2": 10 - shares, "age": rng.integers(0, 150, len(shares))}
    path = directory / "inventory.gpkg"
    gpd.GeoDataFrame(columns, geometry=polygons, crs=CRS).to_file(path)

    def read_inventory(path: Path, **options: object) -> int:
        labels = LabelSettings(path=path, share_pairs=PAIRS, merge_below=10, **options)
        return len(read_labels([labels], grid, Season(), [2022], 0))

    def run_baseline() -> int:
        stands = gpd.read_file(path, where=SELECTION["where"])
        stands.set_geometry(stands.buffer(-10)).to_file(directory / "selected.gpkg")
        return read_inventory(directory / "selected.gpkg")

    assert read_inventory(path, **SELECTION) == run_baseline()
    return BenchmarkRow(
        f"Filtering, buffering and rasterising {len(polygons):,} stands with share pairs",
        time_call(partial(read_inventory, path, **SELECTION), 3, 0),
        time_call(run_baseline, 3, 0),
        "prepared with geopandas",
    )


def _measure_study(directory: Path, side_length: int) -> Iterator[BenchmarkRow]:
    grid = _create_grid(side_length, 30)
    write_stands(directory / "stands.gpkg", Landscape(), grid, 2022)
    content = {
        "region": {"bounds": list(grid.bounds), "crs": CRS, "resolution": 30},
        "years": [2022],
        "sources": {"s2": {"provider": "simulated", "product": "sentinel-2"}},
        "labels": {"path": "stands.gpkg", "class_field": "species", "max_per_class": 300},
        "split": {"block_size": 480, "folds": 3},
        "models": {
            "lda": {},
            "random-forest": {},
            "ensemble": {"members": ["lda", "random-forest"]},
        },
    }
    config_path = directory / "config.yaml"
    config_path.write_text(yaml.safe_dump(content))
    output_directory = silvamap.run(config_path, log_callback=str)
    settings = load_study_settings(config_path)
    plan = plan_study(settings, config_path, write=False)
    release_paths = (directory / f"release-{index}" for index in count())

    def export_from_python() -> None:
        export_release(settings, 2022, next(release_paths), None, "EPSG:3035", includes_bundle=True)

    def export_from_command() -> None:
        arguments = [config_path, "--year", "2022", "--crs", "EPSG:3035", "--bundle", "--output"]
        command = [sys.executable, "-m", "silvamap", "export", *arguments, next(release_paths)]
        subprocess.run(command, check=True, capture_output=True)

    rasters = list(output_directory.glob("maps/*/*.tif"))
    for description, function in {
        "Permutation importance of 3 models": partial(execute_job, plan, "importance", 1),
        "Scoring 3 models, pooled and by fold": partial(execute_job, plan, "score", 1),
        f"QGIS styles of {len(rasters)} rasters": lambda: list(map(write_raster_style, rasters)),
        "A reprojected release with its bundle, from Python": export_from_python,
        "A reprojected release with its bundle, by the command": export_from_command,
    }.items():
        yield BenchmarkRow(f"{description}, {side_length}² pixels", time_call(function, 1))
