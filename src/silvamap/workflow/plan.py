"""The jobs of a study.

Snakemake imports this module, and so does each job before it sets its thread limits. It must not
import NumPy, so the study's settings and metadata are parsed only on demand.
"""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from silvamap.core.storage import compute_cache_key
from silvamap.io import paths
from silvamap.workflow.serialization import JsonModel
lazy from silvamap.workflow.metadata import StudyMetadata


class Rule(NamedTuple):
    wildcard_names: tuple[str, ...]
    description: str  # a format string with a field per wildcard


RULES = {
    "ingest": Rule(("source", "season", "group"), "Reading {source}, {season} ({group})"),
    "samples": Rule((), "Making samples and splitting them"),
    "pretrain": Rule(("model", "fold"), "Pretraining {model}, fold {fold}"),
    "fit": Rule(("model", "fold"), "Fitting {model}, fold {fold}"),
    "explain": Rule(("model",), "Explaining {model}"),
    "importance": Rule((), "Measuring the importance of bands and dates"),
    "score": Rule((), "Scoring and comparing the models"),
    "evaluate": Rule((), "Scoring the stored model"),
    "predict": Rule(("year", "group"), "Mapping {year}, tile group {group}"),
    "backtest": Rule(("year",), "Predicting the test samples in {year}"),
    "smooth": Rule(("group",), "Smoothing over the years, tile group {group}"),
    "mosaic": Rule(("year",), "Writing the maps of {year}"),
    "areas": Rule((), "Measuring areas"),
    "provenance": Rule((), "Recording provenance"),
    "report": Rule((), "Writing the report"),
}


class JobResources(JsonModel):
    max_threads: int = 1
    memory_mb: int = 2000
    runtime_minutes: int = 30
    gpu_count: int = 0
    concurrent_requests: int = 0  # to remote providers
    expected_seconds: float = 4  # on one core or GPU, without downloads; no upper bound


class TileSet(JsonModel):
    """Tiles of one year's predictions."""

    store_key: str  # of all that determines the tiles, except the model's weights
    tile_size: int
    indices: tuple[tuple[int, int], ...]


class Job(JsonModel):
    """One execution of a rule. Paths are relative to the output directory.

    Attributes:
        parameter_key: The key of all that determines its result, except `dependencies`.
        dependencies: The names of the jobs whose results it reads.
        ingest_jobs: The names of the jobs whose cubes it reads. `parameter_key` covers those cubes.
        results: The paths that it may publish.
        work_files: The paths of its intermediate files that other jobs read.
        chunks: The chunks that an ingest job stores.
        batch_indices: The batches that an ingest job stores, in `PointImagery.list_batches`.
        tiles: The tiles that a predict or smooth job writes, or that a mosaic job reads.
        series: For a smooth job, the store of each mapped year, without `indices`.
        smoothed_tiles: The smoothed tiles that a mosaic job reads.
    """

    parameter_key: str
    dependencies: tuple[str, ...] = ()
    ingest_jobs: tuple[str, ...] = ()
    results: tuple[str, ...] = ()
    work_files: tuple[str, ...] = ()
    chunks: tuple[tuple[int, int], ...] = ()
    batch_indices: tuple[int, ...] = ()
    tiles: TileSet | None = None
    series: tuple[TileSet, ...] = ()
    smoothed_tiles: TileSet | None = None
    resources: JobResources = JobResources()


class Plan(JsonModel):
    """All jobs of a study, and which of them must run.

    Attributes:
        config_path: The settings file.
        settings_json: The settings that differ from the defaults.
        metadata_json: The study's `StudyMetadata`.
        device: The setting `device`.
        jobs: By name, such as `fit/svm/0`. A job comes after its `dependencies`.
        protected_inputs: The user's input files under `output_directory`, relative to it.
        pending: The names of the jobs without a current result.
    """

    output_directory: Path
    config_path: Path
    settings_json: str
    metadata_json: str
    device: str
    jobs: dict[str, Job]
    protected_inputs: tuple[str, ...]
    pending: tuple[str, ...]

    @cached_property
    def metadata(self) -> StudyMetadata:
        return StudyMetadata.model_validate_json(self.metadata_json)

    @cached_property
    def jobs_by_rule(self) -> dict[str, list[Job]]:
        groups: dict[str, list[Job]] = {}
        for name, job in self.jobs.items():
            groups.setdefault(parse_job_name(name)[0], []).append(job)
        return groups

    @property
    def has_fixed_gpu(self) -> bool:
        """Whether `device` names one GPU, as in `cuda:1`."""
        return ":" in self.device

    def parse_settings(self) -> dict[str, Any]:
        return json.loads(self.settings_json)

    def get_job(self, rule: str, wildcards: Iterable[str] = ()) -> Job:
        return self.jobs[format_job_name(rule, *wildcards)]

    def compute_thread_count(
        self, rule: str, wildcards: Iterable[str], core_count: int | None
    ) -> int:
        """Return a job's share of `core_count`, which is None on a cluster.

        Many single-threaded jobs finish sooner than a few multi-threaded ones, so the jobs of a
        rule divide the cores between them, in proportion to their expected work. Finished jobs
        count too: a network's weights depend on its threads, and must not change on resuming.
        """
        resources = self.get_job(rule, wildcards).resources
        if core_count is None:
            return resources.max_threads
        share = resources.expected_seconds / self._seconds_by_rule[rule]
        return max(min(resources.max_threads, int(core_count * share + 0.25)), 1)

    @cached_property
    def remaining_seconds(self) -> dict[str, float]:
        """By job, the expected seconds of the longest chain of jobs that starts with it."""
        seconds = {name: job.resources.expected_seconds for name, job in self.jobs.items()}
        for name, job in reversed(self.jobs.items()):
            for required in (*job.dependencies, *job.ingest_jobs):
                own_seconds = self.jobs[required].resources.expected_seconds
                seconds[required] = max(seconds[required], own_seconds + seconds[name])
        return seconds

    @cached_property
    def _seconds_by_rule(self) -> dict[str, float]:
        return {
            rule: sum(job.resources.expected_seconds for job in jobs)
            for rule, jobs in self.jobs_by_rule.items()
        }

    def store(self) -> Path:
        """Save the plan under its content hash, so that a job never reads another run's plan."""
        key = compute_cache_key(self.model_dump_json())
        path = self.output_directory / paths.PLAN_DIRECTORY / f"{key}.json"
        if not path.exists():
            self.save(path)
        return path


def format_job_name(rule: str, *wildcards: object) -> str:
    return "/".join([rule, *map(str, wildcards)])


def parse_job_name(job_name: str) -> tuple[str, list[str]]:
    """Return the rule and the wildcards of a job."""
    rule, *wildcards = job_name.split("/")
    return rule, wildcards


def is_ingest_job(job_name: str) -> bool:
    return job_name.startswith("ingest/")


def describe_job(job_name: str) -> str:
    rule, wildcards = parse_job_name(job_name)
    wildcard_names, description = RULES[rule]
    return description.format(**dict(zip(wildcard_names, wildcards, strict=True)))
