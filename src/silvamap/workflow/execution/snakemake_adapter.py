"""The interface between the Snakefile and a plan."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

lazy import psutil
lazy from snakemake.iocontainers import ResourceList

from silvamap.core.errors import UserError
from silvamap.core.progress import print_progress
from silvamap.io import paths
from silvamap.workflow.execution.events import EventWriter
from silvamap.workflow.execution.output_directory import prepare_output_directory
from silvamap.workflow.execution.slurm_jobs import (
    TimeLimits,
    preserve_slurm_config,
    select_gpu_request,
)
from silvamap.workflow.execution.watchdog import start_watchdog
from silvamap.workflow.gpus import list_local_gpus
from silvamap.workflow.plan import RULES, Plan, format_job_name, is_ingest_job
lazy from silvamap.workflow.execution.launcher import load_study_settings, plan_study

MAX_CONCURRENT_REQUESTS = 32  # over all jobs; Earth Engine allows a project 40

type Wildcards = Iterable[str]  # Snakemake's, in the order of the rule's output


class SnakemakeAdapter:
    """Provides the values of the rules' directives.

    A job's only Snakemake output is an empty marker file, because Snakemake deletes outputs before
    a rerun. The plan decides which jobs are pending, and the others' markers are created here.

    Args:
        workflow: The Snakefile's `workflow` object.
        config: The Snakefile's `config`. The launcher sets `plan`, `launcher` and `dry_run`.
            Without `plan`, this is plain Snakemake, and the study is planned here.
    """

    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        self._workflow = workflow
        if "plan" in config:
            plan_path = Path(config["plan"]).resolve()
            self.plan = Plan.load(plan_path)
            self._event_directory: Path | None = self.plan.output_directory / paths.EVENT_DIRECTORY
        else:
            self.plan = _plan_from_command_line(workflow)
            plan_path = self.plan.store()
            self._event_directory = None
        self._pending = set(self.plan.pending)
        # A dry run holds no lock, so it must not change the markers of a run in progress.
        self._marker_directory = (
            paths.DRY_RUN_MARKER_DIRECTORY if "dry_run" in config else paths.MARKER_DIRECTORY
        )
        event_arguments = ["--events", str(self._event_directory)] if self._event_directory else []
        self.job_command = shlex.join(
            [sys.executable, "-m", "silvamap.workflow", *event_arguments, str(plan_path)]
        )
        if workflow.is_main_process:
            start_watchdog(config.get("launcher"))
            self._set_default_limit("downloads", MAX_CONCURRENT_REQUESTS)
            self._reset_markers()
        else:
            preserve_slurm_config(self.plan.output_directory / paths.SCRIPT_DIRECTORY)
        if _is_local(workflow):
            self._set_local_limits()

    def adapt_resources(self) -> None:
        """Fit the resources of every rule to the site, after those of the profile are applied."""
        for rule in self._workflow.rules:
            rule.expand_resources = partial(self._expand_resources, rule.expand_resources)

    def start_run(self) -> None:
        if "download" not in self._workflow.dag_settings.targets:
            print_progress()
            EventWriter(self._event_directory, job_name="").forward_progress()
            prepare_output_directory(self.plan)

    def list_targets(self, *, imagery: bool) -> list[str]:
        """Return the markers of the ingest jobs, or of all other jobs."""
        names = (name for name in self.plan.jobs if is_ingest_job(name) == imagery)
        return list(map(self._format_marker_path, names))

    def get_output(self, rule: str) -> str:
        wildcard_fields = (f"{{{name}}}" for name in RULES[rule].wildcard_names)
        return self._format_marker_path(format_job_name(rule, *wildcard_fields))

    def get_message(self, rule: str) -> str:
        return RULES[rule].description.replace("{", "{wildcards.")

    def get_inputs(self, rule: str) -> Callable[[Wildcards], list[str]]:
        def list_inputs(wildcards: Wildcards) -> list[str]:
            # The plan decides what runs. These settings exist only once the Snakefile is read.
            self._workflow.dag_settings.rerun_triggers = frozenset()
            name = format_job_name(rule, *wildcards)
            job = self.plan.jobs[name]
            # Imagery that is ingested again for another job leaves this job's result current.
            ingest_jobs = job.ingest_jobs if name in self._pending else ()
            return list(map(self._format_marker_path, [*job.dependencies, *ingest_jobs]))

        return list_inputs

    def get_priority(self, rule: str) -> Callable[[Wildcards], int]:
        """Jobs on the critical path start first, so that no core is idle while they finish."""
        return lambda wildcards: int(self.plan.remaining_seconds[format_job_name(rule, *wildcards)])

    def get_threads(self, rule: str) -> Callable[[Wildcards], int]:
        def compute_thread_count(wildcards: Wildcards) -> int:
            core_count = self._workflow.cores if _is_local(self._workflow) else None
            return self.plan.compute_thread_count(rule, wildcards, core_count)

        return compute_thread_count

    def get_resources(self, rule: str) -> dict[str, Callable[[Wildcards, int], int]]:
        """Return Snakemake's resources. Memory and runtime double with each retry."""

        def create_getter(field: str, retry_factor: int = 1) -> Callable[[Wildcards, int], int]:
            def get_amount(wildcards: Wildcards, attempt: int) -> int:
                resources = self.plan.get_job(rule, wildcards).resources
                return getattr(resources, field) * retry_factor ** (attempt - 1)

            return get_amount

        return {
            "mem_mb": create_getter("memory_mb", retry_factor=2),
            "runtime": create_getter("runtime_minutes", retry_factor=2),
            "gpu": create_getter("gpu_count"),
            "downloads": create_getter("concurrent_requests"),
        }

    def _expand_resources(self, expand: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        resources = dict(expand(*args, **kwargs).items())
        executor = getattr(self._workflow.executor_plugin, "name", "")
        if executor in ("slurm", "slurm-jobstep"):
            resources = select_gpu_request(resources)
        if executor == "slurm" and isinstance(resources.get("runtime"), int):
            resources = self._time_limits.limit_runtime(resources)
        return ResourceList(fromdict=resources)

    @cached_property
    def _time_limits(self) -> TimeLimits:
        settings = self._workflow.executor_settings
        partition_file = settings.partition_config or os.environ.get("SNAKEMAKE_SLURM_PARTITIONS")
        return TimeLimits(Path(partition_file) if partition_file else None)

    def _format_marker_path(self, job_name: str) -> str:
        return f"{self._marker_directory}/{job_name}"

    def _reset_markers(self) -> None:
        """Create a marker for exactly the jobs that are not pending."""
        shutil.rmtree(self.plan.output_directory / self._marker_directory, ignore_errors=True)
        now = time.time()
        for name in self.plan.jobs.keys() - self._pending:
            marker_path = self.plan.output_directory / self._format_marker_path(name)
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()
            os.utime(marker_path, (now, now))

    def _set_local_limits(self) -> None:
        self._set_default_limit("mem_mb", psutil.virtual_memory().total // 2**20)
        if gpus := list_local_gpus():
            self._set_default_limit("gpu", 1 if self.plan.has_fixed_gpu else len(gpus))

    def _set_default_limit(self, resource: str, limit: int) -> None:
        if resource not in self._workflow.global_resources:
            self._workflow.register_resource(resource, limit)


def _is_local(workflow: Any) -> bool:
    """The executor is unknown while the Snakefile is read, but only a cluster counts nodes."""
    return workflow.is_main_process and workflow.resource_settings.nodes is None


def _plan_from_command_line(workflow: Any) -> Plan:
    """Plan the study that `--configfile` names, with the keys that `--config` overrides."""
    config_path = Path(next(iter(workflow.overwrite_configfiles or ()), "config.yaml"))
    try:
        return plan_study(
            load_study_settings(config_path, workflow.config_settings.config),
            config_path,
            write=True,
            # Snakemake parses its targets only after the Snakefile.
            only="download" if "download" in sys.argv else None,
            is_local=_is_local(workflow),
        )
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
