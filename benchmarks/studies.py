"""Whole five-fold studies of a sample table against a script, and the demo."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks import scenes
from benchmarks.harness import BenchmarkRow
from silvamap.io.paths import get_bundled_directory

DATE_COUNT, CLASS_COUNT, FOLD_COUNT = 54, 3, 5
FOREST_ONLY = "[random-forest]"
DEFAULT_MODELS = "[gds-mamba, mlp, lda, random-forest, ensemble]"


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    for sample_count in (1_000,) if quick else (1_000, 10_000):
        with tempfile.TemporaryDirectory() as name:
            yield from compare_studies(write_table_study(Path(name), sample_count), Path(name))
    if not quick:
        with tempfile.TemporaryDirectory() as name:
            yield from measure_demo(Path(name))


def compare_studies(config: Path, output_directory: Path) -> Iterator[BenchmarkRow]:
    """Time a study whose table `benchmarks.table_script` can read."""
    start_time = time.perf_counter()
    script = [sys.executable, "-m", "benchmarks.table_script", config]
    baseline_score = float(subprocess.run(script, check=True, capture_output=True).stdout)
    baseline = time.perf_counter() - start_time
    for models, name, goal in (
        (FOREST_ONLY, "random-forest", 2),
        (DEFAULT_MODELS, "ensemble", 0.333),
    ):
        output = output_directory / name
        seconds = scenes.run_command("run", config, "--output", output, "--set", f"models={models}")
        score = pd.read_csv(output / "comparison.csv", index_col="model")["macro_f1"][name]
        note = f"macro-F1 {score:.3f} against {baseline_score:.3f}"
        description = f"Five folds of {config.stem} with {models}"
        yield BenchmarkRow(description, seconds, baseline, "pandas and scikit-learn", goal, note)


def measure_demo(output_directory: Path) -> Iterator[BenchmarkRow]:
    arguments = "run", get_bundled_directory() / "config.yaml", "--output"
    yield BenchmarkRow("The demo", scenes.run_command(*arguments, output_directory / "a"), goal=180)
    start_time = time.time()
    scenes.run_command(*arguments, output_directory / "b", "--set", f"models={FOREST_ONLY}")
    first_time = min(path.stat().st_mtime for path in output_directory.glob("b/maps/*/species.tif"))
    yield BenchmarkRow(
        "The demo's first map with `random-forest`", first_time - start_time, goal=60
    )


def write_table_study(directory: Path, sample_count: int) -> Path:
    """Simulate one noisy index of classes that differ by smooth curves."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASS_COUNT, size=sample_count)
    traits = 0.4 * rng.normal(size=(CLASS_COUNT, 12))[labels] + rng.normal(size=(sample_count, 12))
    values = traits @ rng.normal(size=(12, DATE_COUNT)).cumsum(1)
    values = 0.4 + 0.005 * (values + 2 * rng.normal(size=values.shape))
    x, y = rng.uniform(0, 10_000, (2, sample_count))
    samples = {"species": np.char.add("species ", labels.astype(str)), "x": 4e5 + x, "y": 5e6 + y}
    samples |= {"sample": np.arange(sample_count), "fold": (x // 500).astype(int) % FOLD_COUNT}
    dates = pd.DataFrame({"date": pd.date_range("2021-01-01", "2021-12-31", DATE_COUNT).date})
    table = pd.DataFrame(samples).merge(dates, how="cross").assign(EVI=values.ravel())
    table.to_parquet(directory / "samples.parquet")
    columns = {"id": "sample", "date": "date", "bands": ["EVI"], "class_field": "species"}
    settings = {
        "samples": {"path": "samples.parquet", **columns, "x": "x", "y": "y", "crs": "EPSG:32633"},
        "split": {"fold_field": "fold"},
    }
    config = directory / f"{sample_count}-samples.yaml"
    config.write_text(yaml.safe_dump(settings))
    return config
