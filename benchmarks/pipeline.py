"""From cloudy scenes to a finished map through the command, and the command's own overhead."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio
from sklearn.ensemble import RandomForestClassifier

from benchmarks import scenes
from benchmarks.forest_script import compute_features
from benchmarks.harness import BenchmarkRow, time_call
from silvamap.core.grid import Grid

_LABELLED_SIDE_LENGTH, _TRAINING_PIXELS = 256, 4000
_GOALS = {"random-forest": 4, "gds-mamba": 1, "ensemble": 2, "student": 2}


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    yield BenchmarkRow(
        "`silvamap --help`", time_call(lambda: scenes.run_command("--help")), goal=0.5
    )
    yield from compare_pipelines(
        *((512, 512) if quick else (2000, 2000)), date_count=23, band_count=6
    )


def compare_pipelines(
    height: int, width: int, date_count: int, band_count: int
) -> Iterator[BenchmarkRow]:
    grid = scenes.create_grid(height, width)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        prepare_models(directory, grid, date_count, band_count)
        yield from measure_pipelines(directory, grid, date_count, band_count)


def prepare_models(directory: Path, grid: Grid, date_count: int, band_count: int) -> None:
    """Train on one corner. Both forests have the same options and number of samples."""
    paths, corner = (
        scenes.write_scenes(directory / "scenes", grid, date_count, band_count),
        scenes.create_grid(_LABELLED_SIDE_LENGTH, _LABELLED_SIDE_LENGTH),
    )
    scenes.write_stands(directory / "stands.gpkg", corner, 200)
    models = {
        "random-forest": {"differences": False, "min_samples_leaf": 1, "explain": False},
        "gds-mamba": {"epochs": 1, "refit": False, "explain": False},
        "mlp": {"explain": False},
        "lda": {"explain": False},
        "ensemble": {"min_weight": 0, "explain": False},  # the slowest case: every member runs
        "student": {"architecture": "mlp", "teacher": "ensemble", "explain": False},
    }
    labels = {
        "path": "stands.gpkg",
        "class_field": "species",
        "year": scenes.YEAR,
        "max_per_class": _TRAINING_PIXELS // scenes.CLASSES,
    }
    settings = {
        "years": [],
        "labels": {**labels, "max_scored": 1000},
        "models": models,
        "split": {"block_size": 1280},
    }
    scenes.run_command(
        "run", scenes.write_study(directory, "trained", corner, band_count, **settings)
    )
    stack = []
    for path in paths:
        with rasterio.open(path) as file:
            stack.append(file.read(window=corner.window.to_rasterio()))
    row_indices, column_indices = np.random.default_rng(0).integers(
        _LABELLED_SIDE_LENGTH, size=(2, _TRAINING_PIXELS)
    )
    truth = scenes.draw_stand_classes(grid)[
        row_indices // scenes.STAND, column_indices // scenes.STAND
    ]
    forest = RandomForestClassifier(500, random_state=0, n_jobs=-1)
    forest.fit(
        compute_features(np.array(stack)[:, :, row_indices, column_indices]), truth
    ).n_jobs = 1  # dask has the cores
    (directory / "forest.pickle").write_bytes(pickle.dumps(forest))


def measure_pipelines(
    directory: Path, grid: Grid, date_count: int, band_count: int
) -> Iterator[BenchmarkRow]:
    script = [sys.executable, "-m", "benchmarks.forest_script"]
    script += [directory / name for name in ("scenes", "forest.pickle", "baseline")]
    baseline = time_call(lambda: subprocess.run(script, check=True), 1, 0)
    size = f"{grid.height * grid.width / 1e6:.1f} M pixels, {date_count} dates × {band_count} bands"
    for model, goal in _GOALS.items():
        mapping = {"bundle": f"trained/models/{model}/bundle"}
        config = scenes.write_study(directory, model, grid, band_count, map=mapping)
        seconds = scenes.run_command("run", config)
        if model == "random-forest":
            _require_equal_accuracy(directory, grid)
        costs = ", ".join(
            f"{rule} {cost[0]:.1f}"
            for rule, cost in scenes.read_job_costs(directory / model).items()
        )
        description = f"Scenes to map with {model}, {size}"
        yield BenchmarkRow(
            description,
            seconds,
            baseline,
            "rioxarray, dask and a forest",
            goal,
            f"job seconds: {costs}",
        )
    yield BenchmarkRow(
        "A run with nothing to do", time_call(lambda: scenes.run_command("run", config), 3), goal=5
    )


def _require_equal_accuracy(directory: Path, grid: Grid) -> None:
    """Compare the last tile's raw predictions, since the baseline does not smooth its map."""
    path = max((directory / "random-forest/.work/tiles").glob("*/*/0/*.npy"))
    classes = np.load(path)["probabilities"].argmax(-1)
    rows, columns = np.indices(classes.shape)
    columns += grid.width - classes.shape[1]
    truth = scenes.draw_stand_classes(grid)[rows // scenes.STAND, columns // scenes.STAND]
    with rasterio.open(directory / "baseline/species.tif") as file:
        baseline_classes = file.read(1)[rows, columns] - 1
    accuracies = [(predicted == truth).mean() for predicted in (classes, baseline_classes)]
    assert accuracies[0] > accuracies[1] - 0.02, accuracies
