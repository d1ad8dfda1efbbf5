"""Names of the files under a study's output directory.

`*_FILE` and `*_RASTER` constants are bare file names. The others are paths relative to the output
directory, and their fields are filled in with `str.format`.
"""

from pathlib import Path

STATIC_SEASON = "static"  # the season name of a source without dates

# Result directories
MODEL_DIRECTORY = "models/{model}"
BUNDLE_DIRECTORY = f"{MODEL_DIRECTORY}/bundle"
EXPLANATION_DIRECTORY = f"{MODEL_DIRECTORY}/explanations"
MAP_DIRECTORY = "maps/{year}"
MOST_CONFIDENT_DIRECTORY = "maps/most-confident"
CHANGE_ROOT = "change"
CHANGE_DIRECTORY = f"{CHANGE_ROOT}/{{years}}"  # `years` is "FIRST-LAST"

# Results in the output directory itself
AREAS_FILE = "areas.csv"
ACCURACY_FILE = "accuracy.csv"
ERROR_MATRIX_FILE = "error_matrix.csv"
ZONES_FILE = "zones.gpkg"
REVISIONS_FILE = "revisions.csv"
COMPARISON_FILE = "comparison.csv"
ABLATIONS_FILE = "ablations.csv"
YEAR_SCORES_FILE = "year_scores.csv"
SPLIT_FILE = "split.gpkg"
EVALUATION_FILE = "evaluation.json"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
PROVENANCE_FILE = "provenance.json"
CONTRADICTED_LABELS = "review/contradicted.gpkg"
SUGGESTED_PLOTS = "review/new_plots.gpkg"
CHANGE_YEAR_RASTER = "change/year.tif"

# Results in MAP_DIRECTORY, MOST_CONFIDENT_DIRECTORY and CHANGE_DIRECTORY
SPECIES_RASTER = "species.tif"
PROBABILITIES_RASTER = "probabilities.tif"
CONFIDENCE_RASTER = "confidence.tif"
DISSIMILARITY_RASTER = "dissimilarity.tif"
OBSERVATIONS_RASTER = "observations.tif"
STATUS_RASTER = "status.tif"
TAXON_RASTER = "taxon.tif"
SHARES_RASTER = "shares.tif"
SINGLE_YEAR_SPECIES_RASTER = "single_year_species.tif"
SINGLE_YEAR_CONFIDENCE_RASTER = "single_year_confidence.tif"
PREVIOUS_SPECIES_RASTER = "previous_species.tif"
YEAR_RASTER = "year.tif"
LOSS_YEAR_RASTER = "loss_year.tif"
GAIN_YEAR_RASTER = "gain_year.tif"
FOREST_CHANGE_RASTER = "forest.tif"
CHANGE_RASTER = "change.tif"
LEGEND_FILE = "legend.csv"
STAC_ITEM_FILE = "item.json"
STANDS_FILE = "stands.gpkg"
TRANSITIONS_FILE = "transitions.csv"
FOREST_CHANGE_FILE = "forest.csv"

# Results in MODEL_DIRECTORY
CLASSES_FILE = "classes.csv"
CONFUSION_FILE = "confusion.csv"
RELIABILITY_FILE = "reliability.csv"
PREDICTIONS_FILE = "predictions.csv"
HISTORY_FILE = "history.csv"
SHARES_FILE = "shares.csv"
FOLDS_FILE = "folds.csv"
PREVIEW_FILE = "preview.npy"

# Results in EXPLANATION_DIRECTORY
ATTENTION_FILE = "attention.csv"
ATTRIBUTIONS_FILE = "attributions.csv"
CURVES_FILE = "curves.csv"
EMBEDDING_FILE = "embedding.csv"
EXPERTS_FILE = "experts.csv"
IMPORTANCE_FILE = "importance.csv"

# Every result that a job may publish, by directory
MAP_RASTERS = (
    SPECIES_RASTER,
    PROBABILITIES_RASTER,
    CONFIDENCE_RASTER,
    DISSIMILARITY_RASTER,
    OBSERVATIONS_RASTER,
    STATUS_RASTER,
    TAXON_RASTER,
    SHARES_RASTER,
    SINGLE_YEAR_SPECIES_RASTER,
    SINGLE_YEAR_CONFIDENCE_RASTER,
    PREVIOUS_SPECIES_RASTER,
)
MAP_FILES = (*MAP_RASTERS, LEGEND_FILE, STAC_ITEM_FILE)
MOST_CONFIDENT_FILES = (SPECIES_RASTER, CONFIDENCE_RASTER, YEAR_RASTER)
CHANGE_YEAR_RASTERS = (YEAR_RASTER, LOSS_YEAR_RASTER, GAIN_YEAR_RASTER)  # in CHANGE_ROOT
CHANGE_RASTERS = (CHANGE_RASTER, FOREST_CHANGE_RASTER)
SCORE_FILES = (CLASSES_FILE, CONFUSION_FILE, RELIABILITY_FILE, PREDICTIONS_FILE)
MODEL_FILES = (*SCORE_FILES, HISTORY_FILE, SHARES_FILE, FOLDS_FILE, PREVIEW_FILE)
# `models.bundle` defines the bundle format, and is in a lower layer than this module.
BUNDLE_FILES = ("model.json", "weights.safetensors", "extras.safetensors")
EXPLANATION_FILES = (ATTENTION_FILE, ATTRIBUTIONS_FILE, CURVES_FILE, EMBEDDING_FILE, EXPERTS_FILE)
AREA_FILES = (AREAS_FILE, ACCURACY_FILE, ERROR_MATRIX_FILE)
CHANGE_TABLES = (TRANSITIONS_FILE, FOREST_CHANGE_FILE, *AREA_FILES)
CHANGE_FILES = (*CHANGE_RASTERS, *CHANGE_TABLES)
COMPARISON_FILES = (COMPARISON_FILE, ABLATIONS_FILE, SPLIT_FILE)
EVALUATION_FILES = (*SCORE_FILES, COMPARISON_FILE, EVALUATION_FILE)
REPORT_FILES = (SUMMARY_FILE, REPORT_FILE)

# Imagery, logs and file ownership
CUBE_DIRECTORY = "cubes"  # unless the setting `cache` names another
SCENE_LIST_FILE = "scenes.json"  # in the directory of a remote source's cube
LOG_DIRECTORY = "logs"
ARCHIVE_DIRECTORY = "superseded"
STATE_DIRECTORY = ".silvamap"
LEDGER_DIRECTORY = f"{STATE_DIRECTORY}/ledgers"
LATEST_PLAN = f"{STATE_DIRECTORY}/plan.json"  # locates the cubes and samples for the Python API
STUDY_OWNER = f"{STATE_DIRECTORY}/study.json"

# Intermediate data that passes between jobs
WORK_DIRECTORY = ".work"
SAMPLE_DIRECTORY = f"{WORK_DIRECTORY}/samples"
SAMPLES = f"{SAMPLE_DIRECTORY}/samples.npz"
SAMPLE_TABLE = f"{SAMPLE_DIRECTORY}/table.npz"
SPLIT = f"{SAMPLE_DIRECTORY}/{{method}}-split.npz"
FIT_RECORD = f"{WORK_DIRECTORY}/fits/{{model}}/{{fold}}/fit.json"
FIT_BUNDLE = f"{WORK_DIRECTORY}/fits/{{model}}/{{fold}}/bundle"
TESTED_BUNDLE = f"{WORK_DIRECTORY}/fits/{{model}}/{{fold}}/tested-bundle"  # before the last refit
FIT_CHECKPOINTS = f"{WORK_DIRECTORY}/fits/{{model}}/{{fold}}/checkpoints"
PRETRAINED = f"{WORK_DIRECTORY}/fits/{{model}}/{{fold}}/pretrained.npz"
FIT_PREVIEW = f"{WORK_DIRECTORY}/fits/{{model}}/preview.npz"
HELD_OUT = f"{WORK_DIRECTORY}/fits/{{model}}/{{fold}}/{{role}}.npz"
TILE_DIRECTORY = f"{WORK_DIRECTORY}/tiles/{{year}}/{{key}}"
DEVICE_FILE = "device.json"  # in TILE_DIRECTORY
SMOOTHED_TILE_DIRECTORY = f"{WORK_DIRECTORY}/smoothed/{{year}}/{{key}}"
TRANSITION_RECORD = f"{WORK_DIRECTORY}/transitions.json"
BACKTEST = f"{WORK_DIRECTORY}/backtests/{{year}}/{{fold}}.npz"
MAP_SUMMARY = f"{WORK_DIRECTORY}/mapped/{{year}}.json"
SCORE_SUMMARY = f"{WORK_DIRECTORY}/scored.json"
OUT_OF_FOLD = f"{WORK_DIRECTORY}/out-of-fold.npz"  # predictions of the model that maps
AREA_SUMMARY = f"{WORK_DIRECTORY}/summarised.json"

# Caches
VALIDATION_CACHE = f"{WORK_DIRECTORY}/checks"
SAMPLE_CACHE = f"{WORK_DIRECTORY}/sample-cache/{{key}}"
COVERAGE_CACHE = f"{WORK_DIRECTORY}/coverage-cache"
CHECKSUM_CACHE = f"{WORK_DIRECTORY}/checksums.json"

# State of a run
PLAN_DIRECTORY = f"{WORK_DIRECTORY}/plans"
RECORD_DIRECTORY = f"{WORK_DIRECTORY}/records"
STAGING_DIRECTORY = f"{WORK_DIRECTORY}/staging/{{job}}"
MARKER_DIRECTORY = f"{WORK_DIRECTORY}/markers"
DRY_RUN_MARKER_DIRECTORY = f"{WORK_DIRECTORY}/dry-run-markers"
EVENT_DIRECTORY = f"{WORK_DIRECTORY}/events"
GPU_LOCK_DIRECTORY = f"{WORK_DIRECTORY}/gpus"
SCRIPT_DIRECTORY = f"{WORK_DIRECTORY}/bin"
OUTPUT_LOCK = f"{WORK_DIRECTORY}/lock"
RUNNING_FLAG = f"{WORK_DIRECTORY}/running"  # exists from the start of a run until it succeeds
UNFINISHED_FLAG = f"{WORK_DIRECTORY}/unfinished"  # exists while results may be from different runs
SLURM_FLAG = f"{WORK_DIRECTORY}/on-slurm"  # exists while SLURM jobs may be queued


def format_record_path(job_name: str) -> str:
    return f"{RECORD_DIRECTORY}/{job_name}.json"


def format_change_directory(first_year: int | str, last_year: int | str) -> str:
    return CHANGE_DIRECTORY.format(years=f"{first_year}-{last_year}")


def list_model_files(model: str) -> list[str]:
    """Return the paths of the score tables and the bundle files of `model`."""
    return [
        *join_names(MODEL_DIRECTORY.format(model=model), MODEL_FILES),
        *join_names(BUNDLE_DIRECTORY.format(model=model), BUNDLE_FILES),
    ]


def join_names(directory: str, names: tuple[str, ...]) -> list[str]:
    return [f"{directory}/{name}" for name in names]


def get_bundled_directory() -> Path:
    """Return the directory with the Snakefile, `workflow/`, the demo and the templates."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1]
