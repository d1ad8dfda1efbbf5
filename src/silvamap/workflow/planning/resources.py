"""Memory, runtime and threads for each job, estimated from the size of its input.

The estimates are conservative, and a cluster doubles them on a retry.
"""

from collections.abc import Sequence
from functools import cache

from silvamap.core.grid import CHUNK_SIZE, divide_rounding_up
from silvamap.io.point_store import PointBatch
from silvamap.models.input_type import InputType
from silvamap.models.options import NetworkOptions
from silvamap.workflow.gpus import list_local_gpus
from silvamap.workflow.model_specs import ModelSpec
from silvamap.workflow.plan import JobResources
from silvamap.workflow.study import Study

# The memory of a job that has only imported its libraries.
BASE_MEMORY_MB = 800
TORCH_BASE_MEMORY_MB = 2500
BYTES_PER_MB = 2**20
MAX_PIXEL_BYTES_FOR_LARGE_TILES = 1000
DECODED_MB_PER_SECOND = 100


def estimate_sample_resources(study: Study) -> JobResources:
    """Estimate for a job that holds all samples, but no imagery."""
    sample_count = study.sample_summary.sample_count
    return JobResources(
        memory_mb=1500 + sample_count // 500,
        runtime_minutes=20 + sample_count // 50_000,
        expected_seconds=4 + sample_count / 50_000,
    )


def estimate_ingest_resources(
    study: Study, source_name: str, season_name: str, chunk_count: int
) -> JobResources:
    summary = study.metadata.seasons[source_name][season_name]
    concurrent_requests = study.settings.sources[source_name].concurrent_requests or 0
    chunk_mb = summary.stored_bytes / max(summary.chunk_count, 1) / BYTES_PER_MB
    thread_count = 1 if concurrent_requests else min(divide_rounding_up(chunk_count, 4), 4)
    mb_per_minute = 20 if concurrent_requests else 200
    return JobResources(
        max_threads=thread_count,
        memory_mb=int(1500 + chunk_mb * (min(chunk_count, 16) + 2) * thread_count),
        runtime_minutes=int(20 + chunk_count * chunk_mb / mb_per_minute),
        concurrent_requests=concurrent_requests,
        expected_seconds=4 + chunk_count * chunk_mb / DECODED_MB_PER_SECOND,
    )


def estimate_point_resources(
    study: Study, source_name: str, season_name: str, batches: Sequence[PointBatch]
) -> JobResources:
    """A patch costs little memory, but about as much reading as a chunk: blocks are read whole."""
    pixel_bytes = study.metadata.seasons[source_name][season_name].point_pixel_bytes
    settings = study.settings.sources[source_name]
    concurrent_requests = settings.concurrent_requests or 0
    batch_mb = max(len(batch.pixels) for batch in batches) * pixel_bytes / BYTES_PER_MB
    pixel_count = sum(len(batch.pixels) for batch in batches)
    if settings.provider in ("files", "stac"):
        pixel_count = sum(len(batch.pixels.chunk_groups) for batch in batches) * CHUNK_SIZE**2
    read_mb = pixel_count * pixel_bytes / BYTES_PER_MB
    thread_count = 1 if concurrent_requests else min(len(batches), 4)
    return JobResources(
        max_threads=thread_count,
        memory_mb=int(1500 + 3 * batch_mb * thread_count),
        runtime_minutes=int(20 + read_mb / (20 if concurrent_requests else 200)),
        concurrent_requests=concurrent_requests,
        expected_seconds=4 + read_mb / DECODED_MB_PER_SECOND,
    )


def estimate_fit_resources(study: Study, spec: ModelSpec) -> JobResources:
    sample_count = study.split_summary.max_training_count
    side_length = study.get_input_size(spec)
    pixel_count = sample_count * side_length**2
    if study.settings.labels:
        chunk_count = sum(map(len, study.sample_summary.chunks_by_year.values()))
        overlap_factor = 4 if spec.options.reads == InputType.WINDOW else 1
        if not (study.points.layout and study.points.layout.outside_batches):
            pixel_count = min(pixel_count, chunk_count * CHUNK_SIZE**2 * overlap_factor)
    pixel_bytes = study.get_pipeline_spec(spec.name).estimate_pixel_bytes(spec.options.view)
    data_mb = 3 * pixel_count * pixel_bytes / BYTES_PER_MB
    # A batch of windows holds the activations of many layers.
    batch_mb = getattr(spec.options, "batch_size", 0) * side_length**2 // 200
    model_mb = sample_count * getattr(spec.options, "trees", 5) // 10_000
    base_mb = _get_base_memory_mb(spec.is_network or bool(spec.members or spec.teacher))
    if spec.teacher:  # it predicts whole chunks
        teacher_bytes = study.get_pipeline_spec(spec.teacher).estimate_pixel_bytes("regular")
        data_mb += 8 * CHUNK_SIZE**2 * teacher_bytes / BYTES_PER_MB
    gpu_count = _count_gpus(study, spec.is_network or _has_network_teacher(study, spec))
    epoch_count = 5
    if isinstance(spec.options, NetworkOptions):
        epoch_count = spec.options.count_epochs(sample_count, stand_count=sample_count)
    training_cost = sample_count * epoch_count * min(side_length, 13)
    return JobResources(
        max_threads=8 if spec.is_network else 1 if spec.members else 4,
        memory_mb=int(base_mb + data_mb + batch_mb + model_mb),
        runtime_minutes=int(30 + training_cost / (2_000_000 if gpu_count else 200_000)),
        gpu_count=gpu_count,
        expected_seconds=8 + training_cost / (300_000 if _expects_gpu(study, gpu_count) else 3_000),
    )


def estimate_explain_resources(study: Study, spec: ModelSpec) -> JobResources:
    """Explanations read a bounded number of samples, and run beside the mapping jobs."""
    memory_mb = estimate_fit_resources(study, spec).memory_mb
    return JobResources(memory_mb=memory_mb, expected_seconds=20 if spec.is_network else 5)


def estimate_predict_resources(study: Study, pixel_count: int, tile_size: int) -> JobResources:
    if bundle := study.metadata.mapping_bundle:
        has_network = bundle.is_network
    else:
        has_network = any(spec.is_network for spec in _list_mapping_specs(study))
    gpu_count = _count_gpus(study, has_network)
    side_length = tile_size + 2 * get_tile_halo(study)
    tile_mb = side_length**2 * _estimate_map_pixel_bytes(study) / BYTES_PER_MB
    return JobResources(
        max_threads=8,
        memory_mb=int(_get_base_memory_mb(has_network) + (12 if gpu_count else 5) * tile_mb),
        runtime_minutes=int(20 + pixel_count / (5_000_000 if gpu_count else 500_000)),
        gpu_count=gpu_count,
        expected_seconds=6 + pixel_count / (500_000 if _expects_gpu(study, gpu_count) else 50_000),
    )


def estimate_map_resources(study: Study, max_threads: int) -> JobResources:
    """Estimate for a job that reads whole maps, tile by tile."""
    pixel_count = len(study.imagery.region_chunks) * CHUNK_SIZE**2
    return JobResources(
        max_threads=max_threads if pixel_count > 2**20 else 1,
        memory_mb=3000,
        runtime_minutes=int(20 + pixel_count * len(study.settings.years) / 10_000_000),
        expected_seconds=4 + pixel_count / 1_000_000,
    )


def estimate_smooth_resources(study: Study, chunk_count: int) -> JobResources:
    """Estimate for a job that holds a chunk of all years in each thread."""
    bundle = study.metadata.mapping_bundle
    class_count = len(bundle.legend if bundle else study.legend)
    year_count = len(study.settings.years)
    pixel_years = chunk_count * CHUNK_SIZE**2 * year_count
    max_threads = min(chunk_count, 4)
    chunk_bytes = CHUNK_SIZE**2 * year_count * (6 * class_count + 30)
    return JobResources(
        max_threads=max_threads,
        memory_mb=2000 + max_threads * chunk_bytes // 2**20,
        runtime_minutes=int(20 + pixel_years * class_count / 50_000_000),
        expected_seconds=4 + pixel_years / 1_000_000,
    )


def select_tile_size(study: Study) -> int:
    if study.settings.map.tile_size:
        return study.settings.map.tile_size
    has_small_pixels = _estimate_map_pixel_bytes(study) <= MAX_PIXEL_BYTES_FOR_LARGE_TILES
    return 2 * CHUNK_SIZE if has_small_pixels else CHUNK_SIZE


def get_tile_halo(study: Study) -> int:
    """Return how many pixels beyond a tile are read. Slope needs one more than the model."""
    if bundle := study.metadata.mapping_bundle:
        return bundle.halo + bundle.alignment
    return max(map(study.get_input_size, _list_mapping_specs(study))) + 1


def _list_mapping_specs(study: Study) -> list[ModelSpec]:
    """Return the models that may map, and their ensemble members."""
    specs = [study.model_specs[name] for name in study.mapping_model_names]
    return specs + [study.model_specs[member] for spec in specs for member in spec.members]


def _estimate_map_pixel_bytes(study: Study) -> int:
    if bundle := study.metadata.mapping_bundle:
        return bundle.pipeline_spec.estimate_pixel_bytes("regular")
    return max(
        study.get_pipeline_spec(name).estimate_pixel_bytes(study.model_specs[name].options.view)
        for name in study.mapping_model_names
    )


def _has_network_teacher(study: Study, spec: ModelSpec) -> bool:
    specs = study.model_specs
    names = (spec.teacher, *specs[spec.teacher].members) if spec.teacher else ()
    return any(specs[name].is_network for name in names)


def _count_gpus(study: Study, has_network: bool) -> int:
    return int(has_network and study.settings.device != "cpu")


def _expects_gpu(study: Study, gpu_count: int) -> bool:
    """With `device: auto`, a job requests a GPU that the machine may not have."""
    return bool(gpu_count and (study.settings.device != "auto" or _has_local_gpu()))


@cache
def _has_local_gpu() -> bool:
    return bool(list_local_gpus())


def _get_base_memory_mb(imports_torch: bool) -> int:
    return TORCH_BASE_MEMORY_MB if imports_torch else BASE_MEMORY_MB
