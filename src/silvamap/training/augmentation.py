"""Label-preserving augmentation of training batches.

`sample_indices` (pixels,) maps each pixel of a batch to one sample that contains it. Pixels with
the same sample index receive the same random perturbation.
"""

import numpy as np
import torch
from torch import Tensor

from silvamap.models.input_schema import InputSchema
from silvamap.models.networks.base import Batch
from silvamap.models.networks.devices import copy_to_device

MAX_DATE_DROPOUT = 0.3  # each sample's dropout rate is uniform up to this, to simulate cloud
MAX_SHIFT_DAYS = 8.0  # simulates an early or late season
AUGMENTED_FRACTION = 0.5
GAP_FRACTION = 0.15  # of all samples; each loses one to two times MIN_GAP_DAYS
MIN_GAP_DAYS = 30.0
STATIC_NOISE_STD = 1.0  # in standard deviations of the channel


def has_aspect_channel(schema: InputSchema) -> bool:
    """Return whether a flip or rotation would make aspect inconsistent with elevation."""
    return any("aspect" in channel.name.lower() for channel in schema.all_channels)


def sample_dihedral_transforms(
    count: int, side_length: int, rng: np.random.Generator, translate: bool
) -> np.ndarray:
    """Draw a random flip and 90° rotation for each of `count` squares.

    Args:
        count: The number of transforms.
        side_length: The side length of a square, in pixels.
        rng: The random number generator.
        translate: Also shift by up to `side_length` / 8, with reflection at the edges. This is
            valid for chips, whose label does not belong to the centre pixel.

    Returns:
        (count, side_length, side_length) flat source indices, for `apply_transforms`.
    """
    max_shift = side_length // 8 if translate else 0
    reflected = np.pad(np.arange(side_length), max_shift, "reflect")
    shifts = rng.integers(2 * max_shift + 1, size=(2, count, 1))
    coordinates = reflected[np.arange(side_length) + shifts]
    rows, columns = np.where(rng.random((2, count, 1)) < 0.5, coordinates, coordinates[..., ::-1])
    indices = rows[:, :, None] * side_length + columns[:, None, :]
    return np.where(rng.random((count, 1, 1)) < 0.5, indices, indices.swapaxes(1, 2))


def apply_transforms(squares: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Resample `squares` (count, size, size, ...) at the flat indices `transforms`."""
    flattened = squares.reshape(len(squares), -1, *squares.shape[3:])
    return flattened[np.arange(len(squares))[:, None, None], transforms]


def augment_series(batch: Batch, sample_indices: Tensor, schema: InputSchema) -> Batch:
    """Drop random dates and whole months, and shift the season, in half of the samples."""
    values, days, index = batch
    uniform = torch.rand(len(index), values.shape[1] + 5, device=values.device)
    # The others stay as they are: interpolation smooths a series, and mapped ones are not smoothed.
    is_augmented = uniform[:, 2:3] < AUGMENTED_FRACTION
    shift_days = (2 * uniform[:, :1] - 1) * MAX_SHIFT_DAYS * is_augmented
    is_dropped = uniform[:, 5:] < MAX_DATE_DROPOUT * uniform[:, 1:2] * is_augmented
    gap_start = uniform[:, 3:4] * days.max()
    gap_days = MIN_GAP_DAYS * (1 + uniform[:, 4:5]) * (uniform[:, 2:3] < GAP_FRACTION)
    days_into_gap = days - gap_start[sample_indices]
    is_in_gap = (days_into_gap >= 0) & (days_into_gap < gap_days[sample_indices])
    if not schema.days:
        return _augment_irregular_series(
            batch,
            shift_days[sample_indices],
            is_dropped[sample_indices] | is_in_gap,
            len(schema.channels),
        )
    # In a regular series a dropped date is interpolated, as a real gap would be.
    shift_steps = (shift_days / max(float(np.median(np.diff(schema.days))), 1)).clamp(-1, 1)
    previous_weights = torch.where(is_dropped, 0.5, shift_steps.clamp_min(0))
    next_weights = torch.where(is_dropped, 0.5, (-shift_steps).clamp_min(0))
    differences = values.diff(dim=1)
    augmented = values.clone()
    augmented[:, 1:].addcmul_(previous_weights[sample_indices, 1:, None], differences, value=-1)
    augmented[:, :-1].addcmul_(next_weights[sample_indices, :-1, None], differences)
    return Batch(interpolate_gaps(augmented, is_in_gap), days, index)


def interpolate_gaps(values: Tensor, is_in_gap: Tensor) -> Tensor:
    """Replace each pixel's one run of dates in `is_in_gap` as gap filling would: linearly."""
    date_count = values.shape[1]
    length = is_in_gap.sum(1)
    before = is_in_gap.to(torch.uint8).argmax(1) - 1
    after = before + length + 1
    # At an end of the season, the other border's value is held.
    borders = torch.where(before < 0, after, before), torch.where(after < date_count, after, before)
    pixels = torch.arange(len(values), device=values.device)
    first, last = (values[pixels, border.clamp(0, date_count - 1), None] for border in borders)
    dates = torch.arange(date_count, device=values.device)
    fractions = (dates - before[:, None]) / (length[:, None] + 1)
    return torch.where(is_in_gap[..., None], first.lerp(last, fractions[..., None]), values)


def add_static_noise(batch: Batch, sample_indices: Tensor, schema: InputSchema) -> Batch:
    """Add Gaussian noise to static channels other than phenology.

    Exact elevation and slope identify a stand, so a network would otherwise memorise stands.
    """
    values, days, index = batch
    noise_std = STATIC_NOISE_STD * schema.static_scale
    channel_stds = [0.0] * len(schema.channels)
    channel_stds += [
        noise_std * (channel.group != "phenology") for channel in schema.static_channels
    ]
    if not any(channel_stds):
        return batch
    noise = torch.randn(len(index), len(channel_stds), device=values.device)
    noise = noise * copy_to_device(torch.tensor(channel_stds), values.device)
    return Batch(values + noise[sample_indices, None], days, index)


def compute_class_residuals(values: Tensor, targets: Tensor, channel_count: int) -> Tensor:
    """Return `values` (samples, dates, channels) minus their class means; 0 for static channels."""
    flattened = values.flatten(1)
    class_means = targets.T @ flattened / targets.sum(0).clamp_min(1e-6)[:, None]
    residuals = (flattened - targets @ class_means).view_as(values)
    residuals[..., channel_count:] = 0
    return residuals


def add_residuals(batch: Batch, sample_indices: Tensor, residuals: Tensor, scale: float) -> Batch:
    """Add a random multiple of a random residual to each sample.

    Site, haze and illumination then no longer identify a stand.
    """
    values, days, index = batch
    residual_indices = torch.randint(len(residuals), (len(index),), device=residuals.device)
    multipliers = torch.randn(len(index), 1, 1, device=values.device)
    noise = copy_to_device(residuals[residual_indices], values.device) * multipliers * scale
    return Batch(values + noise[sample_indices], days, index)


def apply_mixup(
    batch: Batch, targets: Tensor, weights: Tensor, alpha: float, rng: np.random.Generator
) -> tuple[Batch, Tensor, Tensor]:
    """Blend each sample with another (Zhang et al. 2018). Unlabelled targets contribute nothing."""
    coefficient = float(rng.beta(alpha, alpha))
    permutation = copy_to_device(rng.permutation(len(targets)), targets.device)
    rows = batch.index.flatten()
    permuted_rows = batch.index[permutation].flatten()
    values = torch.lerp(batch.values[permuted_rows], batch.values[rows], coefficient)
    index = torch.arange(len(rows), device=rows.device).view_as(batch.index)
    weighted_targets = targets * weights[..., None]
    weighted_targets = torch.lerp(weighted_targets[permutation], weighted_targets, coefficient)
    weights = weighted_targets.sum(-1)
    targets = weighted_targets / weights[..., None].clamp_min(1e-30)
    return Batch(values, batch.days[rows], index), targets, weights


def _augment_irregular_series(
    batch: Batch, shift_days: Tensor, is_dropped: Tensor, channel_count: int
) -> Batch:
    """Move the retained dates first. A pixel that would lose all its dates loses none."""
    values, days, index = batch
    is_retained = (days >= 0) & ~is_dropped
    is_retained = torch.where(is_retained.any(1, keepdim=True), is_retained, days >= 0)
    order = (~is_retained).to(torch.uint8).argsort(dim=1, stable=True)
    days = torch.where(is_retained, (days + shift_days).clamp_min(0), -1).gather(1, order)
    values = values.gather(1, order[..., None].expand_as(values))
    values[..., :channel_count] *= (days >= 0)[..., None]
    return Batch(values, days, index)
