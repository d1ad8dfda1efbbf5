"""Decoding, medians and gap filling in PyTorch, so that a GPU does not wait for the CPU's.

Values are (dates, bands, pixels). The results equal those of the CPU's feature pipeline.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MAX_BLOCK_VALUES = 1 << 23  # each takes about 60 bytes of temporary tensors


def decode_values(
    stored: Tensor, scale: Sequence[float], offset: Sequence[float], nodata: int | None
) -> Tensor:
    """Return float32 `stored * scale + offset`, with NaN for `nodata`, which float32 must hold."""
    stored = stored.float()
    scales, offsets = stored.new_tensor([scale, offset])[:, :, None]
    values = (stored * scales).add_(offsets)
    return values if nodata is None else values.masked_fill_(stored == nodata, torch.nan)


def compute_binned_medians(values: Tensor, steps: np.ndarray, step_centres: np.ndarray) -> Tensor:
    """Return each step's median of the finite `values`, gap-filled, as (pixels, steps, bands).

    Args:
        values: At least one date and one pixel.
        steps: Each observation's step, (dates, 1 or pixels), or -1 to exclude it.
        step_centres: The day at the centre of each step.
    """
    step_indices = np.arange(len(step_centres))[:, None]
    is_candidate = (steps.min(1) <= step_indices) & (step_indices <= steps.max(1))
    depth = max(is_candidate.sum(1).max(), 1)
    # Each step lists its own dates, and then as padding dates that `is_in_step` rejects.
    date_indices = np.argsort(~is_candidate, axis=1, kind="stable")[:, :depth]
    is_in_step, dates, days = (
        torch.from_numpy(array).to(values.device)
        for array in (
            steps[date_indices][:, :, None] == step_indices[..., None, None],
            date_indices,
            step_centres.astype(np.float32),
        )
    )
    _, band_count, pixel_count = values.shape
    is_in_step = is_in_step.expand(-1, -1, -1, pixel_count)
    out = values.new_empty(pixel_count, len(days), band_count)
    block_size = max(_MAX_BLOCK_VALUES // (date_indices.size * band_count), 1)
    for start in range(0, pixel_count, block_size):
        block = slice(start, start + block_size)
        medians = _compute_medians(values[dates, :, block], is_in_step[..., block])
        out[block] = _fill_gaps(medians, days).permute(2, 0, 1)
    return out


def compute_coverage(values: Tensor, periods: np.ndarray) -> Tensor:
    """Return int32 (2, pixels): the clear observation counts, and bit masks of their periods.

    `periods` is (dates, 1 or pixels), from 0 to 30, or -1 to exclude an observation.
    """
    period_indices = torch.from_numpy(periods).to(values.device).long().expand(-1, values.shape[2])
    is_clear = (values.isfinite().any(1) & (period_indices >= 0)).int()
    period_counts = is_clear.new_zeros(31, values.shape[2])
    period_counts.scatter_add_(0, period_indices.clamp_min(0), is_clear)
    bits = period_counts.sign() << torch.arange(31, device=values.device)[:, None]
    return torch.stack([is_clear.sum(0), bits.sum(0)]).int()


def _compute_medians(binned: Tensor, is_in_step: Tensor) -> Tensor:
    """Reduce axis 1 to the median of its finite values in the step, or to NaN without any."""
    is_valid = binned.isfinite() & is_in_step
    binned = binned.where(is_valid, torch.nan)
    if binned.shape[1] == 1:
        return binned[:, 0]
    counts = is_valid.sum(1, keepdim=True)
    middle_indices = torch.cat([(counts - 1).clamp_min(0), counts], 1) // 2
    return binned.sort(1).values.gather(1, middle_indices).mean(1)  # NaN sorts last


def _fill_gaps(series: Tensor, days: Tensor) -> Tensor:
    """Interpolate NaN linearly along axis 0, and hold the nearest value at the ends."""
    is_observed = series == series
    last_step = len(series) - 1
    steps = torch.arange(len(series), dtype=torch.int16, device=series.device)[:, None, None]
    before = steps.where(is_observed, 0).cummax(0).values.long()
    after = steps.where(is_observed, last_step).flip(0).cummin(0).values.flip(0).long()
    left, right = series.gather(0, before), series.gather(0, after)
    left_days = days[before]
    # Observed steps divide 0 by 0, and so take their own value from `nearest`.
    values = left + (right - left) * (days[:, None, None] - left_days) / (days[after] - left_days)
    nearest = left.where(left == left, right)
    return values.where(values == values, nearest)
