"""The in-memory dataset of a network: standardisation, shuffling, batching and augmentation."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvamap.core.model_inputs import LabelledPatches, count_stands
from silvamap.models.class_weights import apply_class_weights, compute_class_totals
from silvamap.models.input_schema import InputSchema
from silvamap.models.input_type import InputType
from silvamap.models.networks.base import Batch
from silvamap.models.networks.devices import copy_to_device, get_memory_budget
from silvamap.models.networks.predictor import standardize_pixels
from silvamap.models.options import NetworkOptions
from silvamap.models.tabular.within_class import select_residual_scale
from silvamap.training import augmentation

# Fewer locations per batch would bias the BatchNorm statistics and the gradient.
MIN_LOCATIONS_PER_BATCH = 16
MAX_PREPARATION_PIXEL_COUNT = 200_000
MAX_RESIDUAL_COUNT = 20_000
MIN_BATCH_SIZE = 32
AUGMENTED_PIXEL_COUNT = 1024  # single pixels that are augmented at once
FULLY_SAMPLED_STAND_SIZE = 32  # pixels
MIN_EPOCH_SIZE = 16_384  # samples


def compute_inclusion_probabilities(stand_ids: np.ndarray) -> np.ndarray:
    """Return each sample's probability of being in an epoch.

    A stand's pixels are nearly copies, so a large stand contributes only the geometric mean of its
    size and `FULLY_SAMPLED_STAND_SIZE`. That is relaxed until an epoch has `MIN_EPOCH_SIZE`
    samples: a small study would otherwise get too few steps, mostly on slivers.
    """
    _, inverse, sizes = np.unique(stand_ids, return_inverse=True, return_counts=True)
    probabilities = np.sqrt(FULLY_SAMPLED_STAND_SIZE / sizes[inverse]).clip(max=1)
    probabilities = np.where(stand_ids < 0, 1, probabilities)
    omitted_count = (1 - probabilities).sum()
    max_omitted_count = max(len(stand_ids) - MIN_EPOCH_SIZE, 0)
    if omitted_count <= max_omitted_count:
        return probabilities
    return 1 - (1 - probabilities) * max_omitted_count / omitted_count


def compute_epoch_class_totals(samples: LabelledPatches) -> np.ndarray:
    """Return the expected total weight of each class in one epoch."""
    probabilities = compute_inclusion_probabilities(samples.stand_ids)
    return compute_class_totals(samples.targets, (samples.weights.T * probabilities).T)


class TrainingBatch(NamedTuple):
    """The arguments of `Network.compute_loss`."""

    batch: Batch
    targets: Tensor
    weights: Tensor


class TrainingDataset:
    """Labelled samples, standardised once and stored on the device if they fit.

    Args:
        samples: The samples. Those without any positive weight are dropped.
        schema: The channels to select, and their standardisation statistics.
        options: The batch size and the augmentation options.
        class_weights: (classes,) multipliers of the sample weights.
        device: The device of the batches.
    """

    def __init__(
        self,
        samples: LabelledPatches,
        schema: InputSchema,
        options: NetworkOptions,
        class_weights: np.ndarray,
        device: torch.device,
    ) -> None:
        self.schema = schema
        self.options = options
        self.device = device
        is_labelled = (samples.weights > 0).any(tuple(range(1, samples.weights.ndim)))
        samples = samples.take(np.flatnonzero(is_labelled))
        pixels = schema.select_channels(samples.patches.inputs)
        is_used = np.zeros(len(pixels), bool)
        is_used[samples.patches.index] = True
        self.index = (np.cumsum(is_used, dtype=np.int32) - 1)[samples.patches.index]
        pixels = pixels if is_used.all() else pixels.take(is_used)
        byte_count = 4 * pixels.days.size * (len(schema.mean) + 1)
        fits_on_device = device.type == "cuda" and 2 * byte_count < get_memory_budget(device)
        self.values, self.days = standardize_pixels(
            pixels, schema, device if fits_on_device else torch.device("cpu")
        )
        self.targets, self.weights = apply_class_weights(
            samples.targets, samples.weights, class_weights
        )
        self.labels = samples.targets.argmax(-1)
        self.pixel_coordinates = samples.pixel_coordinates
        self.input_type = (
            InputType.WINDOW
            if options.reads == InputType.WINDOW
            else InputType.from_geometry(self.index.shape[1])
        )
        self._has_overlapping_patches = (
            options.reads == InputType.PATCH and len(pixels) < 0.7 * self.index.size
        )
        self._unweighted_targets = samples.targets
        self._stand_count = count_stands(samples.stand_ids)
        self._inclusion_probabilities = compute_inclusion_probabilities(samples.stand_ids)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def epoch_count(self) -> int:
        return self.options.count_epochs(self._epoch_size, self._stand_count)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self._epoch_size / self._batch_size)

    @property
    def _epoch_size(self) -> int:
        return math.ceil(self._inclusion_probabilities.sum())

    @property
    def _batch_size(self) -> int:
        """Few stands get smaller batches, and so more steps."""
        return min(self.options.batch_size, max(self._stand_count // 4, MIN_BATCH_SIZE))

    def sample_labelled_pixels(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return shuffled values and labels for `Network.prepare_training`, on the CPU."""
        if self.input_type is InputType.WINDOW:
            rows, first_indices = np.unique(self.index[self.weights > 0], return_index=True)
            labels = self.labels[self.weights > 0][first_indices]
        else:
            centre = self.index.shape[1] // 2
            rows = self.index[:, centre, centre]
            labels = self.labels
        selected = rng.permutation(len(rows))[:MAX_PREPARATION_PIXEL_COUNT]
        values = self.values[torch.from_numpy(rows[selected])].cpu()
        return values, torch.from_numpy(labels[selected])

    def iterate_batches(self, batch_size: int) -> Iterator[Batch]:
        """Yield the samples in order, without augmentation."""
        for start in range(0, len(self), batch_size):
            yield self._gather_batch(self.index[start : start + batch_size])[0]

    def iterate_epoch(self, rng: np.random.Generator) -> Iterator[TrainingBatch]:
        """Yield a random draw of the samples, stand by stand, shuffled and augmented.

        Batch sizes differ by at most 1, so that the last batch is not a single sample.
        """
        run_length = 1
        if self._has_overlapping_patches:
            run_length = max(self._batch_size // MIN_LOCATIONS_PER_BATCH, 1)
        batch_rows = np.array_split(self._shuffle_samples(run_length, rng), self.steps_per_epoch)
        if self.index.shape[1] > 1 or self._has_overlapping_patches or self.options.mixup:
            for rows in batch_rows:
                yield self._build_training_batch(rows, rng)
            return
        # A batch of pixels is so small that the overhead of each operation would dominate.
        for group in batched(batch_rows, math.ceil(AUGMENTED_PIXEL_COUNT / self._batch_size)):
            batch, targets, weights = self._build_training_batch(np.concatenate(group), rng)
            sizes = [len(rows) for rows in group]
            parts = (tensor.split(sizes) for tensor in (batch.values, batch.days, targets, weights))
            for values, days, *labels in zip(*parts, strict=True):
                yield TrainingBatch(Batch(values, days, batch.index[: len(values)]), *labels)

    def _shuffle_samples(self, run_length: int, rng: np.random.Generator) -> np.ndarray:
        """Shuffle runs of `run_length` neighbouring samples, whose patches share most pixels."""
        order = rng.permutation(len(self))
        if self._epoch_size < len(self):
            priorities = rng.random(len(self)) / self._inclusion_probabilities[order]
            priorities[self._inclusion_probabilities[order] == 1] = 0
            order = order[np.sort(np.argsort(priorities)[: self._epoch_size])]
        if run_length == 1:
            return order
        seasons = self.pixel_coordinates[order, 0]
        coordinates = self.pixel_coordinates[order, 1:] + rng.integers(64, size=2)
        # Z-order keeps neighbours adjacent at any density. The offset changes in each epoch.
        cells = [coordinates[:, axis] >> level for level in range(1, 6) for axis in (0, 1)]
        order = order[np.lexsort([*cells, seasons])]
        run_count = math.ceil(len(order) / run_length)
        run_ranks = rng.permutation(run_count).repeat(run_length)[: len(order)]
        return order[np.argsort(run_ranks, kind="stable")]

    def _build_training_batch(self, rows: np.ndarray, rng: np.random.Generator) -> TrainingBatch:
        options = self.options
        index = self.index[rows]
        if options.augment and self.input_type is not InputType.PIXEL:
            transforms = augmentation.sample_dihedral_transforms(
                len(rows), index.shape[1], rng, translate=self.input_type is InputType.CHIP
            )
            index = augmentation.apply_transforms(index, transforms)
        batch, sample_indices = self._gather_batch(index)
        if options.augment and self.schema.date_count > 1:
            batch = self._augment_values(batch, index, sample_indices)
        return self._attach_targets(batch, self.targets[rows], self.weights[rows], rng)

    def _attach_targets(
        self, batch: Batch, targets: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> TrainingBatch:
        """Apply label smoothing and mixup."""
        options = self.options
        smoothing = options.label_smoothing
        targets = targets * (1 - smoothing) + smoothing / targets.shape[-1]
        training_batch = TrainingBatch(batch, self._to_device(targets), self._to_device(weights))
        if options.mixup:
            return TrainingBatch(*augmentation.apply_mixup(*training_batch, options.mixup, rng))
        return training_batch

    def _augment_values(self, batch: Batch, index: np.ndarray, sample_indices: np.ndarray) -> Batch:
        device_sample_indices = self._to_device(sample_indices)
        batch = augmentation.augment_series(batch, device_sample_indices, self.schema)
        batch = augmentation.add_static_noise(batch, device_sample_indices, self.schema)
        scale = self.options.residual_scale
        scale = select_residual_scale(self._stand_count) if scale is None else scale
        if scale and self.schema.days:
            group_indices = self._to_device(self._group_pixels(index, sample_indices))
            batch = augmentation.add_residuals(batch, group_indices, self._residuals, scale)
        return batch

    @cached_property
    def _residuals(self) -> Tensor:
        rows = slice(None, None, math.ceil(len(self) / MAX_RESIDUAL_COUNT))
        centre = self.index.shape[1] // 2
        device = self.values.device
        centre_indices = torch.tensor(self.index[rows, centre, centre], device=device)
        targets = torch.tensor(self._unweighted_targets[rows], dtype=torch.float32, device=device)
        return augmentation.compute_class_residuals(
            self.values[centre_indices], targets, len(self.schema.channels)
        )

    def _group_pixels(self, index: np.ndarray, sample_indices: np.ndarray) -> np.ndarray:
        """Return one sample index per pixel of a batch, equal throughout overlapping patches."""
        if not self._has_overlapping_patches:
            return sample_indices
        patch_pixels = np.unique(index, return_inverse=True)[1].reshape(len(index), -1)
        # Link each patch to the first patch that overlaps it, then compress the paths.
        parents = sample_indices[patch_pixels].min(1)
        while (parents != parents[parents]).any():
            parents = parents[parents]
        return parents[sample_indices]

    def _gather_batch(self, index: np.ndarray) -> tuple[Batch, np.ndarray]:
        """Return a batch, and for each of its pixels the first sample that contains it."""
        if self._has_overlapping_patches:
            rows, first_indices, inverse = np.unique(index, return_index=True, return_inverse=True)
        else:
            rows = index.ravel()
            first_indices = inverse = np.arange(index.size)
        batch = Batch(*self._gather_pixels(rows), self._to_device(inverse.reshape(index.shape)))
        return batch, first_indices // index[0].size

    def _gather_pixels(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the values and days of the pixels at `rows`, on the device."""
        row_indices = copy_to_device(rows, self.values.device)
        values, days = (tensor.index_select(0, row_indices) for tensor in (self.values, self.days))
        return self._to_device(values), self._to_device(days)

    def _to_device(self, array: np.ndarray | Tensor) -> Tensor:
        return copy_to_device(array, self.device)
