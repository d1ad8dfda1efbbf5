"""Building the jobs of a validated study."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import batched, product
from pathlib import Path
from typing import Any

from silvamap.core.grid import CHUNK_SIZE, Chunk, divide_rounding_up
from silvamap.core.storage import compute_cache_key
from silvamap.io import paths
from silvamap.io.ownership import list_inputs_inside
from silvamap.models.options import NetworkOptions
from silvamap.workflow.imagery import parse_season_name
from silvamap.workflow.input_files import list_input_files
from silvamap.workflow.keys import describe_forest_mask, describe_inputs, list_module_files
from silvamap.workflow.model_specs import ModelSpec, list_explained_models, list_permuted_models
from silvamap.workflow.plan import (
    Job,
    JobResources,
    Plan,
    TileSet,
    format_job_name,
    is_ingest_job,
    parse_job_name,
)
from silvamap.workflow.planning import resources
from silvamap.workflow.planning.records import find_outdated_jobs
from silvamap.workflow.season_coverage import list_label_years
from silvamap.workflow.study import RANDOM_FOLD_PREFIX, Study

# Increment a rule's version when the same inputs would give a different result.
RULE_VERSIONS = {
    "samples": 2,
    "ingest": 1,
    "pretrain": 1,
    "fit": 6,
    "explain": 1,
    "importance": 1,
    "score": 4,
    "evaluate": 2,
    "predict": 2,
    "backtest": 1,
    "smooth": 2,
    "mosaic": 4,
    "areas": 5,
    "provenance": 2,
    "report": 3,
}
CHUNKS_PER_INGEST_JOB = 64
BATCHES_PER_INGEST_JOB = 8
MAX_INGEST_JOBS_PER_SEASON = 32  # for each source
PIXELS_PER_PREDICT_JOB = 2**21
MAX_PREDICT_JOBS_PER_YEAR = 100
PIXEL_YEARS_PER_SMOOTH_JOB = 2**27
MAX_SMOOTH_JOBS = 32
# Keys of the settings section `map`.
POSTPROCESSING_KEYS = {"smoothing", "minimum_ha", "decision_offsets"}
SMOOTH_KEYS = POSTPROCESSING_KEYS | {"temporal_smoothing", "allow_incomplete"}
MOSAIC_KEYS = POSTPROCESSING_KEYS | {"fallback", "groups", "allow_incomplete", "min_coverage"}


def build_plan(study: Study, config_path: Path, is_download: bool = False) -> Plan:
    """Return the jobs of `study`. With `is_download`, only ingest jobs can be pending."""
    settings = study.settings
    jobs = _Planner(study).build_jobs()
    return Plan(
        output_directory=settings.output,
        config_path=config_path,
        settings_json=json.dumps(settings.model_dump(mode="json", exclude_unset=True)),
        metadata_json=study.metadata.model_dump_json(),
        device=settings.device,
        jobs=jobs,
        protected_inputs=tuple(list_inputs_inside(settings.output, list_input_files(study))),
        pending=tuple(_find_pending_jobs(study, jobs, is_download)),
    )


def _find_pending_jobs(study: Study, jobs: Mapping[str, Job], is_download: bool) -> list[str]:
    """Imagery is ingested only for a job that will read it, so cubes can be deleted after a run."""
    outdated_names = find_outdated_jobs(study.settings.output, jobs)
    pending = [name for name in outdated_names if not (is_download or is_ingest_job(name))]
    required_names = {ingest_job for name in pending for ingest_job in jobs[name].ingest_jobs}
    outdated_ingest_names = set(filter(is_ingest_job, outdated_names))
    for name in filter(is_ingest_job, jobs):
        if is_download or name in required_names:
            _, (source_name, season_name, _) = parse_job_name(name)
            if name in outdated_ingest_names or any(
                study.find_missing_imagery(source_name, season_name, [jobs[name]])
            ):
                pending.append(name)
    return pending


def _group_tiles(
    tiles: Iterable[Chunk], group_size: int, max_group_count: int
) -> list[tuple[Chunk, ...]]:
    """Split `tiles` into spatially compact groups, of a multiple of `group_size` each."""
    ordered_tiles = sorted(tiles, key=lambda tile: (tile[0] // 4, tile[1] // 4, tile))
    multiple = max(divide_rounding_up(len(ordered_tiles), max_group_count * group_size), 1)
    return list(batched(ordered_tiles, multiple * group_size, strict=False))


def _compute_parameter_key(rule: str, parameters: Mapping[str, object]) -> str:
    return compute_cache_key({"version": RULE_VERSIONS[rule], **parameters})


class _Planner:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._settings = study.settings
        self._jobs: dict[str, Job] = {}
        # By source and season, the name of the job that ingests each chunk.
        self._ingest_job_names: dict[tuple[str, str], dict[Chunk, str]] = defaultdict(dict)
        self._point_job_names: dict[str, list[str]] = defaultdict(list)  # by source

    def build_jobs(self) -> dict[str, Job]:
        """Return the jobs by name, in dependency order."""
        if self._study.metadata.samples:
            self._add_samples_job()
        self._add_ingest_jobs()
        self._add_point_jobs()
        if self._study.metadata.is_evaluation:
            self._add_evaluate_job()
            return self._jobs
        if self._study.model_specs:
            self._add_fit_jobs()
            self._add_explain_jobs()
            self._add_importance_job()
            self._add_score_job()
        if self._settings.years:
            self._add_map_jobs()
            self._add_backtest_jobs()
            self._add_areas_job()
        self._add_provenance_job()
        self._add_report_job()
        return self._jobs

    def _add_job(self, name: str, parameters: Mapping[str, object], **fields: Any) -> None:
        """Add a job. `parameters` is JSON data, and `fields` are those of `Job`."""
        rule, _ = parse_job_name(name)
        self._jobs[name] = Job(parameter_key=_compute_parameter_key(rule, parameters), **fields)

    def _list_jobs(self, *rules: str) -> list[str]:
        return [name for name in self._jobs if parse_job_name(name)[0] in rules]

    # Imagery

    def _add_ingest_jobs(self) -> None:
        """Chunks near labels have separate jobs, so that training does not wait for the others."""
        imagery = self._study.imagery
        for source_name, cube_paths in self._study.metadata.cube_paths.items():
            # The chunks of a cell are read together, which takes fewer requests.
            provider = imagery.get_source(source_name).provider
            side = provider.max_chunks_per_side if provider.is_remote else 1
            for season_name in cube_paths:
                chunks = imagery.list_planned_chunks(source_name, parse_season_name(season_name))
                label_chunks = imagery.label_chunks.get(season_name, set())
                cells = {(row // side, column // side) for row, column in label_chunks}
                near_chunks = {c for c in chunks if (c[0] // side, c[1] // side) in cells}
                self._add_ingest_groups(source_name, season_name, "labels", near_chunks)
                self._add_ingest_groups(source_name, season_name, "map", chunks - near_chunks)

    def _add_ingest_groups(
        self, source_name: str, season_name: str, purpose: str, chunks: Iterable[Chunk]
    ) -> None:
        cube_path = self._study.metadata.cube_paths[source_name][season_name]
        groups = _group_tiles(chunks, CHUNKS_PER_INGEST_JOB, MAX_INGEST_JOBS_PER_SEASON)
        for index, group in enumerate(groups):
            name = format_job_name("ingest", source_name, season_name, f"{purpose}-{index}")
            self._add_job(
                name,
                {"cube": cube_path, "chunks": group},
                chunks=group,
                resources=resources.estimate_ingest_resources(
                    self._study, source_name, season_name, len(group)
                ),
            )
            self._ingest_job_names[source_name, season_name] |= dict.fromkeys(group, name)

    def _add_point_jobs(self) -> None:
        points = self._study.points
        for source_name, cube_paths in self._study.metadata.label_cube_paths.items():
            for season_name, cube_path in cube_paths.items():
                batches = points.list_batches(source_name, season_name)
                group_size = max(
                    BATCHES_PER_INGEST_JOB,
                    divide_rounding_up(len(batches), MAX_INGEST_JOBS_PER_SEASON),
                )
                for index, group in enumerate(
                    batched(range(len(batches)), group_size, strict=False)
                ):
                    name = format_job_name("ingest", source_name, season_name, f"points-{index}")
                    group_batches = [batches[batch_index] for batch_index in group]
                    self._add_job(
                        name,
                        {"cube": cube_path, "batches": [batch.key for batch in group_batches]},
                        batch_indices=group,
                        resources=resources.estimate_point_resources(
                            self._study, source_name, season_name, group_batches
                        ),
                    )
                    self._point_job_names[source_name].append(name)

    def _find_ingest_jobs(
        self, source_names: Iterable[str], year: int, chunks: set[Chunk]
    ) -> set[str]:
        job_names: set[str] = set()
        for source_name in source_names:
            season_name = self._study.imagery.get_season_name(source_name, year)
            names_by_chunk = self._ingest_job_names[source_name, season_name]
            job_names.update(names_by_chunk[chunk] for chunk in chunks if chunk in names_by_chunk)
        return job_names

    def _find_label_ingest_jobs(self, source_names: Sequence[str]) -> list[str]:
        label_chunks = self._study.imagery.label_chunks
        job_names = {name for source in source_names for name in self._point_job_names[source]}
        for year in list_label_years(self._study):
            job_names |= self._find_ingest_jobs(source_names, year, label_chunks[str(year)])
        return sorted(job_names)

    def _find_mapped_label_ingest_jobs(
        self, source_names: Sequence[str], years: Iterable[int]
    ) -> set[str]:
        """Return the jobs that store the chunks around all labels in the mapped `years`."""
        label_chunks = set().union(*self._study.sample_summary.chunks_by_year.values())
        # A window that contains a label may reach into the next chunk.
        chunks = {
            (row + row_step, column + column_step)
            for row, column in label_chunks
            for row_step, column_step in product((-1, 0, 1), repeat=2)
        }
        return {job for year in years for job in self._find_ingest_jobs(source_names, year, chunks)}

    def _list_cube_paths(self, source_names: Sequence[str], years: Iterable[int]) -> list[str]:
        imagery = self._study.imagery
        return [imagery.get_cube_path(name, year) for year in years for name in source_names]

    def _list_sample_cube_paths(self, source_names: Sequence[str]) -> list[str]:
        """Return the cubes that samples are read from, on the region's and on the label grid."""
        years = list_label_years(self._study)
        label_imagery = self._study.points.imagery
        label_paths = (label_imagery.get_cube_path(n, year) for year in years for n in source_names)
        region_paths = self._list_cube_paths(source_names, years)
        return region_paths + [path for path in label_paths if path not in region_paths]

    # Models

    def _add_samples_job(self) -> None:
        summary = self._study.sample_summary
        work_files = [paths.SAMPLES]
        if self._settings.samples:
            work_files.append(paths.SAMPLE_TABLE)
        if summary.split:
            methods = ["main", "random"] if summary.split.random_folds else ["main"]
            work_files += [paths.SPLIT.format(method=method) for method in methods]
        self._add_job(
            "samples",
            {"samples": summary.cache_key},
            work_files=work_files,
            resources=resources.estimate_sample_resources(self._study),
        )

    def _add_fit_jobs(self) -> None:
        split = self._study.split_summary
        random_folds = [RANDOM_FOLD_PREFIX + fold for fold in split.random_folds]
        # An ensemble may be listed before its members, and a student before its teacher.
        specs = self._study.model_specs.values()
        for spec in sorted(specs, key=lambda spec: (bool(spec.teacher), len(spec.members))):
            folds = split.test_folds if spec.parent else [*split.folds, *random_folds]
            self._add_model_fit_jobs(spec, folds)

    def _add_model_fit_jobs(self, spec: ModelSpec, folds: Iterable[str]) -> None:
        study = self._study
        pretrained = study.metadata.pretrained_bundles.get(spec.name)
        source_names = pretrained.required_sources if pretrained else spec.sources
        parameters = {
            "architecture": spec.architecture,
            "options": asdict(spec.options),
            "pipeline_spec": study.get_pipeline_spec(spec.name).to_json(),
            "input_size": study.get_input_size(spec),
            "seed": self._settings.seed,
            "cubes": self._list_sample_cube_paths(source_names),
            "pretrained": pretrained.hash if pretrained else None,
            "code": describe_inputs(list_module_files(getattr(spec.options, "module", None))),
        }
        if spec.teacher:
            source_names = (*source_names, *study.model_specs[spec.teacher].sources)
        ingest_jobs = self._find_label_ingest_jobs(source_names)
        if years := self._settings.training_years:
            parameters["training_years"] = [years, self._list_cube_paths(source_names, years)]
            ingest_jobs = sorted(
                {*ingest_jobs, *self._find_mapped_label_ingest_jobs(source_names, years)}
            )
        required_models = [spec.teacher] if spec.teacher else spec.members
        # An ablation variant is scored, but not stored.
        work_files = [paths.FIT_RECORD] if spec.parent else [paths.FIT_RECORD, paths.FIT_BUNDLE]
        for fold in folds:
            required_jobs = [format_job_name("fit", model, fold) for model in required_models]
            if isinstance(spec.options, NetworkOptions) and spec.options.pretrain_epochs:
                required_jobs.append(format_job_name("pretrain", spec.name, fold))
                self._add_job(
                    required_jobs[-1],
                    {**parameters, "options": asdict(spec.options.to_pretraining_options())},
                    dependencies=["samples"],
                    ingest_jobs=ingest_jobs,
                    work_files=[paths.PRETRAINED.format(model=spec.name, fold=fold)],
                    resources=resources.estimate_fit_resources(study, spec),
                )
            self._add_job(
                format_job_name("fit", spec.name, fold),
                parameters,
                dependencies=["samples", *required_jobs],
                ingest_jobs=ingest_jobs,
                work_files=[path.format(model=spec.name, fold=fold) for path in work_files],
                resources=resources.estimate_fit_resources(study, spec),
            )

    def _format_final_fit_name(self, model: str) -> str:
        return format_job_name("fit", model, self._study.split_summary.final_fold)

    def _add_explain_jobs(self) -> None:
        specs = self._study.model_specs
        for model in list_explained_models(self._settings, specs):
            final_fit = self._format_final_fit_name(model)
            directory = paths.EXPLANATION_DIRECTORY.format(model=model)
            self._add_job(
                format_job_name("explain", model),
                {},
                dependencies=[final_fit],
                ingest_jobs=self._jobs[final_fit].ingest_jobs,
                results=paths.join_names(directory, paths.EXPLANATION_FILES),
                resources=resources.estimate_explain_resources(self._study, specs[model]),
            )

    def _add_importance_job(self) -> None:
        """One job serves all models, since each takes less time than a job's imports."""
        specs = self._study.model_specs
        if not (models := list_permuted_models(self._settings, specs)):
            return
        final_fits = list(map(self._format_final_fit_name, models))
        directories = (paths.EXPLANATION_DIRECTORY.format(model=model) for model in models)
        # An ensemble loads all of its members.
        loaded_names = [name for model in models for name in (model, *specs[model].members)]
        self._add_job(
            "importance",
            {"models": models},
            dependencies=final_fits,
            ingest_jobs=sorted({job for fit in final_fits for job in self._jobs[fit].ingest_jobs}),
            results=[f"{directory}/{paths.IMPORTANCE_FILE}" for directory in directories],
            resources=max(
                (resources.estimate_explain_resources(self._study, specs[n]) for n in loaded_names),
                key=lambda job_resources: job_resources.memory_mb,
            ),
        )

    def _add_score_job(self) -> None:
        models = self._settings.models
        parameters = {
            **self._settings.map.model_dump(mode="json", include=POSTPROCESSING_KEYS),
            "models": list(models),  # their order is that of the rows, and breaks ties
            "mapping_models": self._study.mapping_model_names,
            "ablated": [name for name, model in models.items() if model.ablate],
        }
        model_files = (file for name in models for file in paths.list_model_files(name))
        self._add_job(
            "score",
            parameters,
            dependencies=self._list_jobs("samples", "fit"),
            results=[*paths.COMPARISON_FILES, *model_files],
            work_files=[paths.SCORE_SUMMARY, paths.OUT_OF_FOLD],
            resources=resources.estimate_sample_resources(self._study),
        )

    def _describe_mapping_bundle(self) -> dict[str, object]:
        bundle = self._study.metadata.mapping_bundle
        modules = self._settings.map.trusted_modules if bundle else ()
        return {
            "bundle": bundle.hash if bundle else None,
            "code": describe_inputs([list_module_files(module) for module in modules]),
        }

    def _add_evaluate_job(self) -> None:
        study = self._study
        bundle = study.metadata.mapping_bundle
        assert bundle, "an evaluation requires map.bundle"
        parameters = {
            **self._settings.map.model_dump(mode="json", include=POSTPROCESSING_KEYS),
            **self._describe_mapping_bundle(),
            "cubes": self._list_sample_cube_paths(bundle.required_sources),
        }
        self._add_job(
            "evaluate",
            parameters,
            dependencies=["samples"],
            ingest_jobs=self._find_label_ingest_jobs(bundle.required_sources),
            results=paths.EVALUATION_FILES,
            resources=resources.estimate_predict_resources(
                study, PIXELS_PER_PREDICT_JOB, CHUNK_SIZE
            ),
        )

    # Maps

    def _add_map_jobs(self) -> None:
        study = self._study
        tile_size = resources.select_tile_size(study)
        all_tiles = study.imagery.region.list_tile_indices(tile_size)
        tiles_per_job = max(PIXELS_PER_PREDICT_JOB // tile_size**2, 1)
        groups = _group_tiles(all_tiles, tiles_per_job, MAX_PREDICT_JOBS_PER_YEAR)
        chunks_by_group = [self._find_chunks(group, tile_size) for group in groups]
        final_fits = list(map(self._format_final_fit_name, study.mapping_model_names))
        tile_sets = {}
        for year in self._settings.years:
            parameters = self._describe_prediction(year, tile_size)
            store_key = _compute_parameter_key("predict", parameters)
            predict_jobs = [format_job_name("predict", year, index) for index in range(len(groups))]
            for name, group, chunks in zip(predict_jobs, groups, chunks_by_group, strict=True):
                self._add_job(
                    name,
                    parameters,
                    dependencies=final_fits,
                    ingest_jobs=sorted(self._find_ingest_jobs(study.source_infos, year, chunks)),
                    tiles=TileSet(store_key=store_key, tile_size=tile_size, indices=group),
                    resources=resources.estimate_predict_resources(
                        study, len(group) * tile_size**2, tile_size
                    ),
                )
            tile_sets[year] = TileSet(store_key=store_key, tile_size=tile_size, indices=())
        smoothed_tiles = None
        if study.has_temporal_smoothing:
            smoothed_tiles = self._add_smooth_jobs(tuple(tile_sets.values()))
        smooth_jobs = self._list_jobs("smooth")
        for year, tile_set in tile_sets.items():
            predict_jobs = [format_job_name("predict", year, index) for index in range(len(groups))]
            map_settings = self._settings.map.model_dump(mode="json", include=MOSAIC_KEYS)
            self._add_job(
                format_job_name("mosaic", year),
                {"map": describe_inputs(map_settings)},
                dependencies=[*predict_jobs, *smooth_jobs],
                results=paths.join_names(paths.MAP_DIRECTORY.format(year=year), paths.MAP_FILES),
                work_files=[paths.MAP_SUMMARY.format(year=year)],
                tiles=tile_set.model_copy(update={"indices": tuple(all_tiles)}),
                smoothed_tiles=smoothed_tiles,
                resources=resources.estimate_map_resources(study, max_threads=4),
            )

    def _add_smooth_jobs(self, series: tuple[TileSet, ...]) -> TileSet:
        """Add the jobs that read the tiles of `series`, and return all that they write."""
        parameters = {
            **self._settings.map.model_dump(mode="json", include=SMOOTH_KEYS),
            "years": self._settings.years,
            "stores": [tiles.store_key for tiles in series],
        }
        chunks = sorted(self._study.imagery.region.list_tile_indices(CHUNK_SIZE))
        store_key = _compute_parameter_key("smooth", parameters)
        chunks_per_job = max(PIXEL_YEARS_PER_SMOOTH_JOB // (len(series) * CHUNK_SIZE**2), 1)
        predict_jobs = self._list_jobs("predict")
        for index, group in enumerate(_group_tiles(chunks, chunks_per_job, MAX_SMOOTH_JOBS)):
            self._add_job(
                format_job_name("smooth", index),
                parameters,
                dependencies=predict_jobs,
                work_files=[] if index else [paths.TRANSITION_RECORD],
                tiles=TileSet(store_key=store_key, tile_size=CHUNK_SIZE, indices=group),
                series=series,
                resources=resources.estimate_smooth_resources(self._study, len(group)),
            )
        return TileSet(store_key=store_key, tile_size=CHUNK_SIZE, indices=tuple(chunks))

    def _add_backtest_jobs(self) -> None:
        study = self._study
        source_names = list(study.source_infos)
        for year in study.backtest_years:
            split = study.split_summary
            fold_names = dict.fromkeys([*split.test_folds, split.final_fold])
            self._add_job(
                format_job_name("backtest", year),
                {"cubes": self._list_cube_paths(source_names, [year])},
                dependencies=[
                    format_job_name("fit", model, fold)
                    for model in study.mapping_model_names
                    for fold in fold_names
                ],
                ingest_jobs=sorted(self._find_mapped_label_ingest_jobs(source_names, [year])),
                work_files=[paths.BACKTEST.format(year=year, fold=f) for f in split.test_folds],
                resources=resources.estimate_predict_resources(
                    study, study.sample_summary.sample_count, CHUNK_SIZE
                ),
            )

    def _describe_prediction(self, year: int, tile_size: int) -> dict[str, object]:
        """Return all that determines a year's tiles, except the weights of a model fitted here."""
        region = self._study.metadata.region
        assert region
        mask = self._settings.map.mask
        return {
            **self._describe_mapping_bundle(),
            "cubes": self._list_cube_paths(list(self._study.source_infos), [year]),
            "outline": compute_cache_key(region.outline_wkb),
            "tile_size": tile_size,
            "mask": describe_forest_mask(mask, year) if mask else None,
            "min_observations": self._settings.map.min_observations,
        }

    def _find_chunks(self, tiles: Iterable[Chunk], tile_size: int) -> set[Chunk]:
        """Return the chunks that `tiles` and their halos intersect."""
        grid = self._study.grid
        halo = resources.get_tile_halo(self._study)
        windows = (
            grid.get_tile_window(tile, tile_size).pad(halo).intersect(grid.window) for tile in tiles
        )
        return {chunk for window in windows for chunk in window.list_tile_indices(CHUNK_SIZE)}

    def _add_areas_job(self) -> None:
        settings = self._settings
        results = [*paths.AREA_FILES, paths.REVISIONS_FILE, paths.YEAR_SCORES_FILE]
        results += paths.join_names(paths.CHANGE_ROOT, paths.CHANGE_YEAR_RASTERS)
        if settings.areas.zones:
            results.append(paths.ZONES_FILE)
        results += paths.join_names(paths.MOST_CONFIDENT_DIRECTORY, paths.MOST_CONFIDENT_FILES)
        for first_year, last_year in settings.areas.change.list_pairs(settings.years):
            directory = paths.format_change_directory(first_year, last_year)
            results += paths.join_names(directory, paths.CHANGE_FILES)
        parameters = {
            "areas": describe_inputs([settings.areas, settings.areas.list_files()]),
            "most_confident_year": settings.map.most_confident_year,
            "stand_labels": describe_inputs(settings.stand_labels),
        }
        dependencies = self._list_jobs("backtest", "mosaic")
        if self._study.mapping_model_names:
            dependencies.append("score")
        self._add_job(
            "areas",
            parameters,
            dependencies=dependencies,
            results=results,
            work_files=[paths.AREA_SUMMARY],
            resources=resources.estimate_map_resources(self._study, max_threads=4),
        )

    # Report

    def _add_provenance_job(self) -> None:
        # The cube keys replace the locations of the imagery.
        source_locations = {"__all__": {"pattern", "catalog", "credentials"}}
        excluded_keys: Any = {"output": True, "cache": True, "sources": source_locations}
        parameters = {
            "settings": describe_inputs(self._settings.model_dump(exclude=excluded_keys)),
            "cubes": self._study.metadata.cube_paths,
        }
        # It depends only on models and maps, so that it computes checksums beside other jobs.
        final_fits = [
            self._format_final_fit_name(name)
            for name, spec in self._study.model_specs.items()
            if not spec.parent
        ]
        self._add_job(
            "provenance",
            parameters,
            dependencies=[*final_fits, *self._list_jobs("mosaic")],
            results=[paths.PROVENANCE_FILE],
        )

    def _add_report_job(self) -> None:
        self._add_job(
            "report",
            {},
            dependencies=self._list_jobs("explain", "importance", "score", "areas", "provenance"),
            results=paths.REPORT_FILES,
            resources=JobResources(memory_mb=3000),
        )
