"""Simulated cloudy scenes and stands as ordinary files, quick to make at any size."""

import re
import subprocess
import sys
import time
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import geopandas
import numpy as np
import rasterio
import shapely
import yaml
from affine import Affine

from silvamap.core.grid import Grid
from silvamap.core.hashing import splitmix64

YEAR, CLASSES, STAND, PIXEL = 2021, 9, 16, 20.0
BANDS = ("blue", "green", "red", "nir", "swir1", "swir2")
_CLOUD_SIZE = 64  # pixels across


def create_grid(height: int, width: int) -> Grid:
    return Grid("EPSG:32633", Affine(PIXEL, 0, 400_000, 0, -PIXEL, 5_600_000), height, width)


def draw_stand_classes(grid: Grid) -> np.ndarray:
    """A stand's class depends only on its position, so a corner of a grid has the same ones."""
    rows, columns = np.indices((-(-grid.height // STAND), -(-grid.width // STAND)), np.uint64)
    return (splitmix64(rows << 32 | columns) % CLASSES).astype(int)


def write_scenes(directory: Path, grid: Grid, date_count: int, band_count: int) -> list[Path]:
    """One tiled, compressed GeoTIFF a date, whose last band marks cloud."""
    rng, stands = np.random.default_rng(1), draw_stand_classes(grid)
    curves = 2000 + rng.normal(
        0, 450 / (date_count * band_count) ** 0.5, (date_count, band_count, CLASSES)
    )
    noise = rng.normal(0, 150, 2**23).astype(np.int16)
    profile = {
        "height": grid.height,
        "width": grid.width,
        "crs": grid.crs,
        "transform": grid.transform,
    }
    profile |= {
        "count": band_count + 1,
        "dtype": "int16",
        "tiled": True,
        "compress": "deflate",
        "zlevel": 1,
    }
    directory.mkdir(parents=True)
    paths = [
        directory / f"{date(YEAR, 1, 1) + timedelta(352 * t // (date_count - 1))}.tif"
        for t in range(date_count)
    ]
    for path, curve in zip(paths, curves.astype(np.int16), strict=True):
        clouds = rng.random((grid.height // _CLOUD_SIZE + 1, grid.width // _CLOUD_SIZE + 1)) < 0.3
        with rasterio.open(path, "w", **profile, interleave="band", num_threads="all_cpus") as file:
            file.descriptions = (*BANDS[:band_count], "cloud")
            for tile in grid.iter_tiles(1024):
                rows, columns = np.ogrid[tile.get_relative_slices(grid.window)]
                values = curve[:, stands[rows // STAND, columns // STAND]]
                start = rng.integers(len(noise) - values.size)
                values += noise[start : start + values.size].reshape(values.shape)
                cloudy = clouds[rows // _CLOUD_SIZE, columns // _CLOUD_SIZE]
                file.write(
                    np.concatenate([values + 5000 * cloudy, [cloudy]]), window=tile.to_rasterio()
                )
    return paths


def write_stands(path: Path, grid: Grid, count: int, side: int = STAND) -> None:
    """Squares of `side` pixels in randomly chosen stands."""
    classes = draw_stand_classes(grid)[: grid.height // STAND, : grid.width // STAND]
    selected_indices = np.random.default_rng(2).choice(classes.size, count, replace=False)
    rows, columns = np.divmod(selected_indices, classes.shape[1])
    left, top = grid.transform * (columns * STAND, rows * STAND)
    squares = shapely.box(left, top - side * PIXEL, left + side * PIXEL, top)
    names = [f"species {number}" for number in classes[rows, columns]]
    geopandas.GeoDataFrame({"species": names}, geometry=squares, crs=grid.crs).to_file(path)


def write_study(directory: Path, name: str, grid: Grid, band_count: int, **settings: Any) -> Path:
    source = {
        "provider": "files",
        "pattern": "scenes/{date}.tif",
        "bands": list(BANDS[:band_count]),
    }
    study = {
        "output": name,
        "device": "cpu",
        "region": {"bounds": list(grid.bounds), "crs": grid.crs, "resolution": PIXEL},
        "years": [YEAR],
        "sources": {"s": {**source, "scale": 1e-4, "mask": {"band": "cloud", "keep": [0]}}},
        **settings,
    }
    (directory / f"{name}.yaml").write_text(yaml.safe_dump(study))
    return directory / f"{name}.yaml"


def run_command(*arguments: Any) -> float:
    """Run `silvamap` with `arguments`, and return the elapsed seconds."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "silvamap", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def read_job_cost(log: Path) -> tuple[float, int]:
    """Return a job's seconds and its peak memory in MB."""
    seconds, peak = re.findall(r"done in ([\d.]+) s, with at most (\d+) MB", log.read_text())[-1]
    return float(seconds), int(peak)


def read_job_costs(output: Path) -> dict[str, tuple[float, int]]:
    """Return the summed seconds and the maximum peak memory of each rule's jobs."""
    costs: dict[str, tuple[float, int]] = {}
    for log in sorted((output / "logs").rglob("*.log")):
        rule = log.relative_to(output / "logs").parts[0].removesuffix(".log")
        (seconds, peak), (job_seconds, job_peak) = costs.get(rule, (0.0, 0)), read_job_cost(log)
        costs[rule] = round(seconds + job_seconds, 1), max(peak, job_peak)
    return costs
