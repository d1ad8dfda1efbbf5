"""Print every timing that this machine can make: `python -m benchmarks [TOPIC…] [--quick]`."""

import argparse
import os
import platform
from importlib import import_module

from benchmarks.harness import BenchmarkRow

TOPICS = (
    "scan",
    "gds_mamba",
    "training",
    "inference",
    "forest",
    "features",
    "loading",
    "downloads",
    "points",
    "report",
    "pipeline",
    "api",
)
# These run only when named.
LONG_TOPICS = ("gpu_mapping", "inventory", "models", "scale", "scaling", "studies", "years")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"of {', '.join(TOPICS + LONG_TOPICS)}")
    parser.add_argument("--quick", action="store_true", help="smaller inputs")
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - {*TOPICS, *LONG_TOPICS}:
        parser.error(f"unknown topic {', '.join(unknown)}")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("|Work|Ours|Baseline|Speed-up|Goal|Met|Note|\n|-|-|-|-|-|-|-|")
    for topic in arguments.topics or TOPICS:
        try:
            for row in import_module(f"benchmarks.{topic}").run_benchmarks(arguments.quick):
                print(_format_row(row), flush=True)
        except ModuleNotFoundError as error:
            print(f"|{topic}|||||not run|needs {error.name}|")


def _format_row(row: BenchmarkRow) -> str:
    compared = ["", ""]
    if row.baseline_seconds:
        compared = [
            f"{_format_seconds(row.baseline_seconds)} ({row.baseline_name})",
            f"{row.baseline_seconds / row.seconds:.2f}×",
        ]
    goal = (
        ""
        if row.goal is None
        else f"{row.goal:g}×"
        if row.baseline_seconds
        else _format_seconds(row.goal)
    )
    met = {None: "", True: "yes", False: "**no**"}[row.is_goal_met]
    return "|".join(
        ["", row.description, _format_seconds(row.seconds), *compared, goal, met, row.note, ""]
    )


def _format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


main()
