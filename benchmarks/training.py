"""GDS-Mamba `small` in the training loop, on random patches that share no pixels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.harness import BenchmarkRow, time_call
from benchmarks.scan import assert_relative_error, is_h100, measure_gpu_seconds
from silvamap.core.model_inputs import Channel, LabelledPatches, Patches, PixelFeatures, View
from silvamap.models.input_schema import InputSchema
from silvamap.models.networks.devices import create_autocast_context
from silvamap.models.networks.predictor import build_network
from silvamap.models.options.gds_mamba import GdsMambaOptions
from silvamap.training.dataset import TrainingBatch, TrainingDataset
from silvamap.training.trainer import _Trainer

CLASS_COUNT = 9
STEP_COUNT = 4  # of the shorter epoch
MIN_SPEED_UP = 5
MAX_H100_STEP_SECONDS = 0.004
MAX_EPOCH_TO_STEPS_RATIO = 1.25


class Workload(NamedTuple):
    batch_size: int
    patch_size: int
    date_count: int = 23
    band_count: int = 6


CPU_WORKLOADS = [Workload(64, 3), Workload(64, 1), Workload(256, 1, 52, 10), Workload(64, 5)]
GPU_WORKLOAD = Workload(64, 13)


def run_benchmarks(quick: bool) -> Iterator[BenchmarkRow]:
    for workload in CPU_WORKLOADS[:1] if quick else CPU_WORKLOADS:
        yield _measure_step_row(workload, torch.device("cpu"))
    yield from _measure_epoch_rows(Workload(64, 1), torch.device("cpu"))
    if torch.cuda.is_available():
        step_row = _measure_step_row(GPU_WORKLOAD, torch.device("cuda"))
        yield step_row
        if is_h100():
            yield BenchmarkRow(step_row.description, step_row.seconds, goal=MAX_H100_STEP_SECONDS)
        yield from _measure_epoch_rows(GPU_WORKLOAD, torch.device("cuda"))


def _create_dataset(workload: Workload, step_count: int, device: torch.device) -> TrainingDataset:
    batch_size, patch_size, date_count, band_count = workload
    rng = np.random.default_rng(0)
    sample_count = step_count * batch_size
    index = np.arange(sample_count * patch_size**2).reshape(-1, patch_size, patch_size)
    pixels = PixelFeatures(
        rng.standard_normal((index.size, date_count, band_count), np.float32),
        np.tile(7 * np.arange(date_count, dtype=np.float32), (index.size, 1)),
        np.zeros((index.size, 0), np.float32),
        tuple(Channel(f"s.band{band}", "optical") for band in range(band_count)),
        (),
    )
    patches = Patches({View("regular", ("s",)): pixels}, index)
    targets = np.eye(CLASS_COUNT, dtype=np.float32)[np.arange(sample_count) % CLASS_COUNT]
    coordinates = np.zeros((sample_count, 3), int)
    samples = LabelledPatches(patches, targets, targets.sum(1), coordinates[:, 0], coordinates)
    schema = InputSchema.fit(patches.inputs, index)
    options = GdsMambaOptions(batch_size=batch_size)
    return TrainingDataset(samples, schema, options, np.ones(CLASS_COUNT), device)


def _build_network(dataset: TrainingDataset, backend: Any) -> Any:
    generator = torch.manual_seed(0)
    options: Any = dataset.options
    network: Any = build_network(
        replace(options, backend=backend), dataset.schema, CLASS_COUNT, dataset.index.shape[1]
    )
    network.prepare_training(*dataset.sample_labelled_pixels(np.random.default_rng(0)), generator)
    if backend == "mamba-ssm":
        import mamba_ssm

        # The spatial branch calls its block's projections itself, so there only the scan changes.
        for branch in (network.pixels.spectral, network.pixels.temporal):
            block = mamba_ssm.Mamba(branch.mamba.d_model)
            block.load_state_dict(branch.mamba.state_dict())
            branch.mamba = block
    return network.to(dataset.device)


def _create_plain_step(network: Any, batch: TrainingBatch) -> Callable[[], None]:
    """Return the same step in plain PyTorch: AdamW, clipping and a moving average."""
    parameters = list(network.parameters())
    weights = [parameter.detach() for parameter in parameters]
    averages = [weight.clone() for weight in weights]
    optimizer = torch.optim.AdamW(parameters, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        with create_autocast_context(batch.targets.device):
            loss = network.compute_loss(*batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        torch._foreach_lerp_(averages, weights, 0.1)

    return run_step


def _describe(workload: Workload, device: torch.device) -> str:
    device_name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    return (
        f"{workload.batch_size} patches of {workload.patch_size}, "
        f"{workload.date_count} dates × {workload.band_count} bands, {device_name}"
    )


def _measure_step_row(workload: Workload, device: torch.device) -> BenchmarkRow:
    dataset = _create_dataset(workload, STEP_COUNT * 2, device)
    batch = next(dataset.iterate_epoch(np.random.default_rng(0)))
    is_gpu = device.type == "cuda"
    uses_mamba_ssm = is_gpu and find_spec("mamba_ssm") is not None
    network = _build_network(dataset, "auto")
    baseline = _build_network(dataset, "mamba-ssm" if uses_mamba_ssm else "reference")
    with torch.no_grad():
        losses = [model.eval().compute_loss(*batch) for model in (network, baseline)]
    assert_relative_error(*losses, 1e-2 if is_gpu else 1e-4)
    measure = measure_gpu_seconds if is_gpu else time_call
    trainer = _Trainer(network.train(), dataset.options, dataset)
    return BenchmarkRow(
        f"GDS-Mamba training step, {_describe(workload, device)}",
        measure(partial(trainer.run_step, batch, 100)),
        measure(_create_plain_step(baseline.train(), batch)),
        "the same model on mamba-ssm" if uses_mamba_ssm else "the same model in plain PyTorch",
        None if is_gpu and not uses_mamba_ssm else MIN_SPEED_UP,
    )


def _measure_epoch_rows(workload: Workload, device: torch.device) -> Iterator[BenchmarkRow]:
    """Compare epochs, with batching and augmentation, to their steps on prepared batches."""

    def run_steps(trainer: _Trainer, batches: list[TrainingBatch]) -> None:
        losses = [trainer.run_step(batch, 100) for batch in batches]
        losses[-1].item()  # waits for the device

    for step_count in (STEP_COUNT, 10 * STEP_COUNT):
        dataset = _create_dataset(workload, step_count, device)
        trainer = _Trainer(_build_network(dataset, "auto"), dataset.options, dataset)
        rng = np.random.default_rng(0)
        yield BenchmarkRow(
            f"GDS-Mamba epoch of {step_count} steps, {_describe(workload, device)}",
            time_call(partial(trainer.run_epoch, 2, rng), repeats=3),
            time_call(partial(run_steps, trainer, list(dataset.iterate_epoch(rng))), repeats=3),
            "its steps alone",
            1 / MAX_EPOCH_TO_STEPS_RATIO,
        )
