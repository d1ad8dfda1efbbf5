"""Replay of a training step's kernels as a CUDA graph: launching them one by one takes longer."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from silvamap.models.networks.base import Batch
from silvamap.training.dataset import TrainingBatch

# Overlapping patches share a varying number of pixels. It is rounded up to one of this many sizes.
_BUCKET_COUNT = 8

GradientFunction = Callable[[TrainingBatch], Tensor]


class _CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: TrainingBatch
    loss: Tensor


def count_padded_pixels(batch: Batch) -> int:
    """Return the static number of pixels that holds those of `batch`."""
    max_count = batch.index.numel()
    bucket_size = math.ceil(max_count / _BUCKET_COUNT)
    return min(math.ceil(len(batch.values) / bucket_size) * bucket_size, max_count)


def allocate_static_batch(training_batch: TrainingBatch) -> TrainingBatch:
    """Return zeros with the shapes of `training_batch`, but for its padded number of pixels."""
    batch, targets, weights = training_batch
    pixel_count = count_padded_pixels(batch)
    values, days = (tensor.new_zeros(pixel_count, *tensor.shape[1:]) for tensor in batch[:2])
    static_batch = Batch(values, days, torch.zeros_like(batch.index))
    return TrainingBatch(static_batch, torch.zeros_like(targets), torch.zeros_like(weights))


def copy_batch(source: TrainingBatch, static: TrainingBatch) -> TrainingBatch:
    """Copy `source` into `static`, and return that. No patch refers to the remaining pixels."""
    tensors, buffers = ((*batch, targets, weights) for batch, targets, weights in (source, static))
    for tensor, buffer in zip(tensors, buffers, strict=True):
        buffer[: len(tensor)].copy_(tensor)
    return static


class GraphedStep:
    """The CUDA graphs of one function of a batch, one for each shape of batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # The graphs can share memory, since each result is copied before the next replay.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._steps: dict[tuple[int, int], _CapturedStep | None] = {}

    def run(self, compute_gradients: GradientFunction, training_batch: TrainingBatch) -> Tensor:
        """Return `compute_gradients(training_batch)`.

        `compute_gradients` must be the same function in every call, and must write its other
        results to tensors that already exist.
        """
        shape = (len(training_batch.targets), count_padded_pixels(training_batch.batch))
        with torch.cuda.device(self._device):
            if shape not in self._steps:
                inputs = copy_batch(training_batch, allocate_static_batch(training_batch))
                loss = self._warm_up(compute_gradients, inputs)
                self._steps[shape] = self._capture(compute_gradients, inputs)
                return loss
            step = self._steps[shape]
            if step is None:
                return compute_gradients(training_batch)
            copy_batch(training_batch, step.inputs)
            step.graph.replay()
            return step.loss.clone()

    def _warm_up(self, compute_gradients: GradientFunction, inputs: TrainingBatch) -> Tensor:
        """Run the step on the capturing stream, which compiles and loads its kernels."""
        torch.cuda.empty_cache()  # so that the reserved memory is that of this step
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = compute_gradients(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture(
        self, compute_gradients: GradientFunction, inputs: TrainingBatch
    ) -> _CapturedStep | None:
        """Record the step without executing it, if its memory fits on the device twice.

        A graph keeps its memory, and the warm-up of another shape needs as much again.
        """
        free_bytes, _ = torch.cuda.mem_get_info()
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > free_bytes:
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory_pool, self._stream):
            return _CapturedStep(graph, inputs, compute_gradients(inputs))
