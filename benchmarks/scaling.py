"""Every rule of a study with most features on, at one size and at ten times the area and labels."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import silvamap
from benchmarks import scenes
from benchmarks.harness import BenchmarkRow, time_call
from benchmarks.years import write_years_study

MAX_TIME_RATIO = 11
MAX_MEMORY_RATIO = 1.2
_HEIGHT, _WIDTH, _STAND_COUNT = 512, 1024, 100
_MODELS = {
    "gds-mamba": {"epochs": 1, "pretrain_epochs": 1},
    "mlp": {},
    "lda": {},
    "random-forest": {"trees": 50},
    "ensemble": {"members": ["mlp", "lda", "random-forest"], "min_weight": 0},
}
_INTERFACES: dict[str, Callable[[Path], object]] = {
    "the command": lambda config: scenes.run_command("run", config),
    "Python": lambda config: silvamap.run(config, log_callback=str),
}


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    for interface, run_study in _INTERFACES.items():
        small, large = (_measure_study(run_study, factor, quick) for factor in (1, 10))
        for name, (seconds, peak_mb) in large.items():
            small_seconds, small_peak_mb = small[name]
            note = f"peak {peak_mb} MB against {small_peak_mb} MB" if peak_mb else ""
            if name == "predict" and peak_mb > MAX_MEMORY_RATIO * small_peak_mb:
                note += f", **over {MAX_MEMORY_RATIO} times**"
            description = f"`{name}` at ten times the size, through {interface}"
            goal = round(1 / MAX_TIME_RATIO, 3)
            yield BenchmarkRow(description, seconds, small_seconds, "a tenth", goal, note)


def _measure_study(
    run_study: Callable[[Path], object], factor: int, quick: bool
) -> dict[str, tuple[float, int]]:
    """Return the seconds and the peak memory of each rule, and the seconds of the whole run."""
    grid = scenes.create_grid(_HEIGHT // (4 if quick else 1), _WIDTH * factor)
    with tempfile.TemporaryDirectory() as name:
        config = write_years_study(
            Path(name),
            grid,
            2,
            8,
            3,
            models=_MODELS,
            training_years=[scenes.YEAR - 1],
            map={"model": "ensemble"},
        )
        scenes.write_stands(Path(name) / "stands.gpkg", grid, _STAND_COUNT * factor, side=4)
        seconds = time_call(lambda: run_study(config), repeats=1, warm_up=0)
        return scenes.read_job_costs(config.with_suffix("")) | {"run": (seconds, 0)}
