"""Validating a study and running its workflow."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

lazy from filelock import FileLock, Timeout

from silvamap.config.loading import load_settings, parse_settings
from silvamap.config.settings import Settings
from silvamap.core.errors import CorruptIntermediateError, UserError
from silvamap.core.storage import PARTIAL_PREFIX
from silvamap.io import paths
from silvamap.sources.registry import resolve_sources
from silvamap.workflow.execution import slurm
from silvamap.workflow.execution.output_directory import check_output_directory
from silvamap.workflow.execution.profiles import load_profile
from silvamap.workflow.execution.resumption import run_until_stalled
from silvamap.workflow.execution.snakemake_process import print_dry_run, run_snakemake
from silvamap.workflow.gpus import require_gpu
from silvamap.workflow.plan import Plan
from silvamap.workflow.planning.cost import RunCost, estimate_run_cost, require_disk_space
from silvamap.workflow.planning.planner import build_plan
from silvamap.workflow.planning.validation import validate_study
from silvamap.workflow.pretrained_weights import download_study_weights
from silvamap.workflow.study import Study

DRY_RUN_ARGUMENTS = frozenset({"-n", "--dry-run", "--dryrun"})
LOCK_TIMEOUT_SECONDS = 2
MAPPING_CONFIG_NAME = "(settings from Python)"  # the name of their file, which does not exist
MAX_REPAIRS_PER_FILE = 2
MIN_ABANDONED_CUBE_AGE_SECONDS = 86_400


def load_study_settings(config_path: Path, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Read a settings file, and check its sources against the provider and product registries."""
    return resolve_sources(load_settings(config_path, overrides), config_path)


def plan_study(
    settings: Settings,
    config_path: Path,
    *,
    write: bool,
    only: Literal["download", "evaluate"] | None = None,
    is_local: bool = True,
) -> Plan:
    """Validate a study and its output directory, and return its jobs.

    Args:
        settings: The result of `load_study_settings`.
        config_path: The settings file.
        write: Whether validation may freeze scene lists and cache its results.
        only: As in `run`.
        is_local: Whether models are fitted on this machine, which must then have the `device`.
    """
    _, plan = _validate_and_plan(settings, config_path, write, only, is_local)
    return plan


def check_study(settings: Settings, config_path: Path) -> tuple[Plan, RunCost]:
    """Return a study's jobs and the cost of the pending ones, and write nothing."""
    # The run may be on a cluster, so this machine need not have its GPU.
    study, plan = _validate_and_plan(settings, config_path, False, None, is_local=False)
    return plan, estimate_run_cost(study, plan)


def _validate_and_plan(
    settings: Settings, config_path: Path, write: bool, only: str | None, is_local: bool
) -> tuple[Study, Plan]:
    config_path = config_path.resolve()
    is_download = only == "download"
    study = validate_study(
        settings, config_path.parent, write=write, is_evaluation=only == "evaluate"
    )
    has_network = any(spec.is_network for spec in study.model_specs.values())
    if has_network and settings.device.startswith("cuda") and is_local and not is_download:
        require_gpu(settings.device)
    plan = build_plan(study, config_path, is_download)
    if not is_download:
        check_output_directory(plan)
    require_disk_space(study, plan)
    return study, plan


def run(
    config: str | Path | Mapping[str, Any] = "config.yaml",
    output: str | Path | None = None,
    *,
    cores: int | None = None,
    profile: str | None = None,
    dry_run: bool = False,
    overrides: Mapping[str, Any] | None = None,
    snakemake_args: Sequence[str] = (),
    only: Literal["download", "evaluate"] | None = None,
    log_callback: Callable[[str], None] = print,
) -> Path:
    """Run the jobs of a study whose results are missing or outdated.

    Args:
        config: The settings file, or the settings themselves. Relative paths in a mapping start
            from the working directory.
        output: The output directory, in place of the setting `output`.
        cores: How many cores local jobs may use. By default all.
        profile: `slurm`, or the directory of a Snakemake profile for any executor.
        dry_run: Whether to list the pending jobs instead of running them.
        overrides: Settings by dotted key, as in `{"split.folds": 5}`.
        snakemake_args: Additional arguments of Snakemake, whose own output is then shown.
        only: `download` stops once the imagery and any pretrained weights are stored.
            `evaluate` scores `map.bundle` on the labels, without training or mapping.
        log_callback: Receives each line of progress.

    Returns:
        The output directory.

    Raises:
        UserError: If the settings or an input file are invalid, or another run uses the directory.
        WorkflowError: If a job fails for another reason.
    """
    output_override = {"output": output} if output else {}
    overrides = {**(overrides or {}), **output_override}
    if isinstance(config, Mapping):
        config_path = Path.cwd() / MAPPING_CONFIG_NAME
        settings = parse_settings(config, overrides, config_path.parent, "config")
        settings = resolve_sources(settings, Path("config"))
    else:
        config_path = Path(config)
        settings = load_study_settings(config_path, overrides)
    output_directory = settings.output
    snakemake_profile = load_profile(profile, snakemake_args)
    is_local = snakemake_profile.is_local
    arguments = [*snakemake_profile.arguments, *snakemake_args]
    if cores or (is_local and not snakemake_profile.sets_cores):
        arguments = ["--cores", str(cores or os.process_cpu_count() or 1), *arguments]
    if only == "download":
        arguments += ["--", "download"]
    _create_work_directory(output_directory)
    if dry_run or not DRY_RUN_ARGUMENTS.isdisjoint(snakemake_args):
        plan = plan_study(settings, config_path, write=False, only=only, is_local=is_local)
        print_dry_run(plan, arguments, log_callback, is_local=is_local)
        return output_directory

    def run_pending_jobs() -> None:
        study, plan = _validate_and_plan(settings, config_path, True, only, is_local)
        if not plan.pending and not snakemake_args:
            log_callback("Nothing to do: all results are up to date.")
        elif is_local:
            run_plan(plan)
        else:
            run_until_stalled(plan, run_plan, log_callback)
        if only == "download":
            download_study_weights(study, log_callback)

    def run_plan(plan: Plan) -> None:
        slurm.cancel_orphaned_jobs(output_directory, log_callback)
        with slurm.track_cluster_jobs(output_directory, snakemake_profile) as slurm_arguments:
            run_snakemake(
                plan,
                [*slurm_arguments, *arguments],
                log_callback,
                is_verbose=bool(snakemake_args),
                is_local=is_local,
            )

    with _acquire_output_lock(output_directory):
        slurm.cancel_orphaned_jobs(output_directory, log_callback)
        run_with_recovery(run_pending_jobs, log_callback)
    return output_directory


def run_with_recovery(
    run_pending_jobs: Callable[[], None], log_callback: Callable[[str], None]
) -> None:
    """Call `run_pending_jobs` again whenever a job finds a corrupt chunk or tile.

    That job has invalidated the jobs that write the file, so a new plan includes them. The error
    is raised if the same file stays corrupt.
    """
    repair_counts: Counter[str] = Counter()  # by message, which names the file
    while True:
        try:
            return run_pending_jobs()
        except CorruptIntermediateError as error:
            repair_counts[str(error)] += 1
            if repair_counts[str(error)] > MAX_REPAIRS_PER_FILE:
                raise
            log_callback(f"{error}\nRerunning {error.job_prefix}")


def _create_work_directory(output_directory: Path) -> None:
    try:
        (output_directory / paths.WORK_DIRECTORY).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"output: {output_directory} cannot be created ({error.strerror}). Name another."
        ) from None


@contextmanager
def _acquire_output_lock(output_directory: Path) -> Iterator[None]:
    """Hold an operating-system lock, which is released even if this process is killed."""
    try:
        lock = FileLock(output_directory / paths.OUTPUT_LOCK).acquire(timeout=LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise UserError(
            f"Another run is using {output_directory}. Wait for it to end, or give this one its "
            "own --output."
        ) from None
    with lock:
        running_flag = output_directory / paths.RUNNING_FLAG
        was_interrupted = running_flag.exists()
        running_flag.touch()
        yield
        if was_interrupted:
            _remove_temporary_directories(output_directory)
        running_flag.unlink()


def _remove_temporary_directories(output_directory: Path) -> None:
    """Remove the incomplete atomic outputs of killed jobs."""
    cutoff_time = time.time() - MIN_ABANDONED_CUBE_AGE_SECONDS
    for directory, subdirectory_names, _ in output_directory.walk():
        # Another study may be using this one's cubes as its cache, and writing to them now.
        is_shared = directory.is_relative_to(output_directory / paths.CUBE_DIRECTORY)
        for name in subdirectory_names:
            path = directory / name
            if name.startswith(PARTIAL_PREFIX) and not (
                is_shared and path.stat().st_mtime > cutoff_time
            ):
                shutil.rmtree(path, ignore_errors=True)
        subdirectory_names[:] = [name for name in subdirectory_names if not name.endswith(".zarr")]
