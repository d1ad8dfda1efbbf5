"""The training dataset of a segmentation network: random crops, augmented in small squares."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from silvamap.models.networks.base import Batch
from silvamap.models.options.base import SegmentationOptions
from silvamap.training import augmentation
from silvamap.training.dataset import MAX_RESIDUAL_COUNT, TrainingBatch, TrainingDataset

# Pixels in a square of this side length share one perturbation, as those of a small stand would.
# A network could average out noise per pixel, and subtract noise per window.
PERTURBATION_SIZE = 8
DEFAULT_RESIDUAL_SCALE = 0.7  # windows have no stand count to derive it from
QUADRANT_OFFSETS = np.array([(0, 0), (0, 1), (1, 0), (1, 1)])


class _Windows(NamedTuple):
    """Arrays that start with the axes (windows, size, size)."""

    pixel_indices: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class WindowDataset(TrainingDataset):
    """Half-overlapping windows on a lattice, from which it cuts windows at any offset.

    A cell is one quadrant of a window, and its id is 4 × the window's index + the quadrant's. A
    crop contains a whole labelled cell, so it lies within that cell's 3 × 3 neighbourhood.
    """

    options: SegmentationOptions

    @property
    def steps_per_epoch(self) -> int:
        """Enough steps to cover the labelled cells once, and at least `min_steps_per_epoch`."""
        window_count = len(self._neighbourhoods) / 4 if self.options.random_crops else len(self)
        step_count = math.ceil(window_count / self.options.batch_size)
        return max(step_count, self.options.min_steps_per_epoch)

    def iterate_epoch(self, rng: np.random.Generator) -> Iterator[TrainingBatch]:
        """Yield `steps_per_epoch` batches of random windows."""
        population = len(self._neighbourhoods) if self.options.random_crops else len(self)
        batch_size = self.options.batch_size
        if not self.options.random_crops:
            batch_size = min(batch_size, population)
        draw_count = self.steps_per_epoch * batch_size
        permutations = [rng.permutation(population) for _ in range(0, draw_count, population)]
        for rows in np.concatenate(permutations)[:draw_count].reshape(-1, batch_size):
            if self.options.random_crops:
                windows = self._cut_random_crops(rows, rng)
            else:
                windows = _Windows(self.index[rows], self.targets[rows], self.weights[rows])
            yield self._build_window_batch(windows, rng)

    @cached_property
    def _neighbourhoods(self) -> np.ndarray:
        """Cell ids (labelled cells, 3, 3) around each distinct labelled cell; -1 where absent."""
        cell_size = self.index.shape[1] // 2
        quadrant_weights = self.weights.reshape(len(self), 2, cell_size, 2, cell_size)
        label_counts = np.count_nonzero(quadrant_weights, axis=(2, 4)).ravel()
        coordinates = self.pixel_coordinates.repeat(4, 0)
        coordinates[:, 1:] += np.tile(QUADRANT_OFFSETS, (len(self), 1)) * cell_size
        # Training and validation windows of a refit have different labels at the same location.
        cell_ids = {
            tuple(coordinates[cell_id].tolist()): cell_id
            for cell_id in np.argsort(label_counts, kind="stable").tolist()
        }
        labelled_ids = np.flatnonzero(label_counts)
        corner_pixels = self.index[:, ::cell_size, ::cell_size].ravel()
        centre_ids = labelled_ids[np.unique(corner_pixels[labelled_ids], return_index=True)[1]]
        offsets = list(product((-cell_size, 0, cell_size), repeat=2))
        neighbourhoods = np.array(
            [
                [cell_ids.get((season, row + down, column + right), -1) for down, right in offsets]
                for season, row, column in coordinates[centre_ids].tolist()
            ]
        ).reshape(-1, 3, 3)
        neighbourhoods[:, 1, 1] = centre_ids
        return neighbourhoods

    def _cut_random_crops(self, rows: np.ndarray, rng: np.random.Generator) -> _Windows:
        """Return one crop of each of `_neighbourhoods[rows]`."""
        size = self.index.shape[1]
        cell_size = size // 2
        coordinates = rng.integers(cell_size + 1, size=(2, len(rows), 1)) + np.arange(size)
        cell_rows, local_rows = np.divmod(coordinates[0, :, :, None], cell_size)
        cell_columns, local_columns = np.divmod(coordinates[1, :, None, :], cell_size)
        cell_ids = self._neighbourhoods[rows[:, None, None], cell_rows, cell_columns]
        # An absent cell shows the central one again, without its labels.
        is_present = cell_ids >= 0
        cell_ids = np.where(is_present, cell_ids, self._neighbourhoods[rows, 1:2, 1:2])
        window_indices, quadrants = np.divmod(cell_ids, 4)
        source = (
            window_indices,
            quadrants // 2 * cell_size + local_rows,
            quadrants % 2 * cell_size + local_columns,
        )
        return _Windows(self.index[source], self.targets[source], self.weights[source] * is_present)

    def _build_window_batch(self, windows: _Windows, rng: np.random.Generator) -> TrainingBatch:
        options = self.options
        window_count, size, _ = shape = windows.pixel_indices.shape
        if options.augment and not augmentation.has_aspect_channel(self.schema):
            transforms = augmentation.sample_dihedral_transforms(
                window_count, size, rng, translate=False
            )
            windows = _Windows(*(augmentation.apply_transforms(x, transforms) for x in windows))
        rows = windows.pixel_indices.ravel()
        index = torch.arange(len(rows), device=self.device).view(shape)
        batch = Batch(*self._gather_pixels(rows), index)
        if options.augment and self.schema.date_count > 1:
            batch = self._perturb_squares(batch, rng)
        return self._attach_targets(batch, windows.targets, windows.weights, rng)

    def _perturb_squares(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """Augment each square of a randomly offset grid as if it were a sample of its own."""
        window_count, size, _ = batch.index.shape
        offsets = rng.integers(PERTURBATION_SIZE, size=(2, window_count, 1))
        rows, columns = (offsets + np.arange(size)) // PERTURBATION_SIZE
        grid_size = math.ceil(size / PERTURBATION_SIZE) + 1
        rows += grid_size * np.arange(window_count)[:, None]
        square_indices = self._to_device((grid_size * rows[:, :, None] + columns[:, None]).ravel())
        # The augmentations read only the length of the index.
        squares = batch._replace(index=batch.index.new_empty(window_count * grid_size**2, 0, 0))
        squares = augmentation.augment_series(squares, square_indices, self.schema)
        squares = augmentation.add_static_noise(squares, square_indices, self.schema)
        scale = self.options.residual_scale
        if scale := DEFAULT_RESIDUAL_SCALE if scale is None else scale:
            squares = augmentation.add_residuals(squares, square_indices, self._residuals, scale)
        return squares._replace(index=batch.index)

    @cached_property
    def _residuals(self) -> Tensor:
        values, labels = self.sample_labelled_pixels(np.random.default_rng(0))
        values = values[:MAX_RESIDUAL_COUNT].to(self.device)
        targets = torch.eye(self.targets.shape[-1])[labels[:MAX_RESIDUAL_COUNT]].to(self.device)
        return augmentation.compute_class_residuals(values, targets, len(self.schema.channels))
