"""Kernels along the time axis, on values (dates, bands, pixels) and days (dates, 1 or pixels).

The medians are hand-written because they are over ten times faster than xarray's. Mapping
registers the single-dispatch functions for series that are on a GPU.
"""

from functools import singledispatch

import numpy as np
from numba import njit

from silvamap.core.observations import PixelTimeSeries

_BLOCK_SIZE = 128  # pixels per block; every inner loop runs over them, and is vectorised
_jit = njit(cache=True, nogil=True, error_model="numpy")


@singledispatch
def compute_binned_medians(
    series: PixelTimeSeries, step_of_day: np.ndarray, step_centres: np.ndarray
) -> np.ndarray:
    """Return the median of each step, as (pixels, steps, bands).

    Empty steps are interpolated linearly, and take the nearest median at the ends of the season.

    Args:
        series: The observations.
        step_of_day: The step of each day of the season, or -1 to exclude the day.
        step_centres: The day at the centre of each step.
    """
    values, days = _get_contiguous_arrays(series)
    out = np.empty((len(series), len(step_centres), values.shape[1]), np.float32)
    _compute_binned_medians(
        values, lookup_days(days, step_of_day), step_centres.astype(np.float32), out
    )
    return out


def pack_clear_observations(
    series: PixelTimeSeries, season_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's clear values (pixels, dates, bands) and days, sorted and NaN-padded."""
    return _pack_observations(*_get_contiguous_arrays(series), season_length)


@singledispatch
def compute_coverage(
    series: PixelTimeSeries, period_of_day: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's clear observation count, and a bit mask of its periods (at most 31)."""
    values, days = _get_contiguous_arrays(series)
    return _compute_coverage(values, lookup_days(days, period_of_day))


def fuse_series(fine: PixelTimeSeries, coarse: PixelTimeSeries) -> PixelTimeSeries:
    """Return the `fine` series, extended by the bias-corrected observations of `coarse`.

    The residual, fine minus coarse on the fine source's clear dates, is interpolated in time and
    added to the coarse values. Both series have the same bands.
    """
    pixel_days = [
        np.broadcast_to(series.days, (len(series.days), len(series))) for series in (fine, coarse)
    ]
    corrected = _correct_coarse_values(
        fine.values, pixel_days[0].copy(), coarse.values, pixel_days[1].copy()
    )
    has_shared_days = fine.days.shape[1] == coarse.days.shape[1] == 1
    days = np.concatenate([fine.days, coarse.days] if has_shared_days else pixel_days)
    return PixelTimeSeries(np.concatenate([fine.values, corrected]), days)


def _get_contiguous_arrays(series: PixelTimeSeries) -> tuple[np.ndarray, np.ndarray]:
    values = np.ascontiguousarray(series.values, np.float32)
    return values, np.ascontiguousarray(series.days, np.float32)


def lookup_days(days: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return the entry of `table` for each of `days`, or -1 outside the season."""
    padded = np.pad(table.astype(np.int32), 1, constant_values=-1)
    return padded.take(np.floor(days).astype(np.intp) + 1, mode="clip")


@_jit
def _broadcast_block(table: np.ndarray, start: int, count: int, block: np.ndarray) -> None:
    for date in range(table.shape[0]):
        if table.shape[1] == 1:
            block[date, :count] = table[date, 0]
        else:
            block[date, :count] = table[date, start : start + count]


@_jit
def _compute_binned_medians(
    values: np.ndarray, steps: np.ndarray, step_centres: np.ndarray, out: np.ndarray
) -> None:
    date_count, band_count, pixel_count = values.shape
    pixel_steps = np.empty((date_count, _BLOCK_SIZE), np.int32)
    min_steps = np.empty(date_count, np.int32)
    max_steps = np.empty(date_count, np.int32)
    sorted_values = np.empty((date_count + 1, _BLOCK_SIZE), np.float32)
    medians = np.empty((len(step_centres), _BLOCK_SIZE), np.float32)
    clear_counts = np.empty(_BLOCK_SIZE, np.int32)
    scratch = np.empty((2, len(step_centres) + 2, _BLOCK_SIZE), np.float32)
    for start in range(0, pixel_count, _BLOCK_SIZE):
        count = min(_BLOCK_SIZE, pixel_count - start)
        _broadcast_block(steps, start, count, pixel_steps)
        for date in range(date_count):
            min_steps[date] = pixel_steps[date, :count].min()
            max_steps[date] = pixel_steps[date, :count].max()
        for band in range(band_count):
            for step in range(len(step_centres)):
                clear_counts[:] = 0
                depth = 0
                for date in range(date_count):
                    if min_steps[date] <= step <= max_steps[date]:
                        row = values[date, band, start : start + count]
                        _insert_sorted(
                            row, pixel_steps[date], step, sorted_values, depth, clear_counts
                        )
                        depth += 1
                _select_medians(sorted_values, depth, clear_counts, medians[step], count)
            _fill_gaps(medians, step_centres, count, scratch[0], scratch[1])
            for pixel in range(count):
                for step in range(len(step_centres)):
                    out[start + pixel, step, band] = medians[step, pixel]


@_jit
def _insert_sorted(
    row: np.ndarray,
    pixel_steps: np.ndarray,
    step: int,
    sorted_values: np.ndarray,
    depth: int,
    clear_counts: np.ndarray,
) -> None:
    """Insert `row` by branch-free compare and swap. Missing values sort last, as infinity."""
    inserted = sorted_values[depth]
    for pixel in range(len(row)):
        is_valid = (pixel_steps[pixel] == step) & (abs(row[pixel]) < np.inf)
        inserted[pixel] = row[pixel] if is_valid else np.float32(np.inf)
        clear_counts[pixel] += np.int32(is_valid)
    for level in range(depth):
        level_values = sorted_values[level]
        for pixel in range(len(row)):
            a, b = level_values[pixel], inserted[pixel]
            level_values[pixel] = a if a < b else b
            inserted[pixel] = b if a < b else a


@_jit
def _select_medians(
    sorted_values: np.ndarray, depth: int, clear_counts: np.ndarray, out: np.ndarray, count: int
) -> None:
    out[:] = np.nan
    for level in range(min(depth, depth // 2 + 1)):
        level_values = sorted_values[level]
        for pixel in range(count):
            mean = np.float32(0.5) * (out[pixel] + level_values[pixel])
            value = mean if clear_counts[pixel] == 2 * level else out[pixel]
            out[pixel] = level_values[pixel] if (clear_counts[pixel] - 1) >> 1 == level else value


@_jit
def _fill_gaps(
    series: np.ndarray,
    step_centres: np.ndarray,
    count: int,
    last_values: np.ndarray,
    last_days: np.ndarray,
) -> None:
    """Interpolate the NaN steps of `series` (steps, pixels) in place. `x == x` tests for NaN."""
    step_count = len(step_centres)
    last_values[0] = np.nan
    last_days[0] = 0
    for step in range(step_count):
        current = series[step]
        day = step_centres[step]
        previous = last_values[step]
        previous_days = last_days[step]
        updated = last_values[step + 1]
        updated_days = last_days[step + 1]
        for pixel in range(count):
            is_observed = current[pixel] == current[pixel]
            updated[pixel] = current[pixel] if is_observed else previous[pixel]
            updated_days[pixel] = day if is_observed else previous_days[pixel]
    next_values = last_values[step_count + 1]
    next_days = last_days[step_count + 1]
    next_values[:] = np.nan
    next_days[:] = 0
    for step in range(step_count - 1, -1, -1):
        current = series[step]
        day = step_centres[step]
        previous = last_values[step]
        previous_days = last_days[step]
        for pixel in range(count):
            value = current[pixel]
            left = previous[pixel]
            right = next_values[pixel]
            interval = next_days[pixel] - previous_days[pixel]
            interpolated = left + (right - left) * (day - previous_days[pixel]) / interval
            nearest = left if left == left else right
            is_observed = value == value
            current[pixel] = (
                value
                if is_observed
                else (interpolated if interpolated == interpolated else nearest)
            )
            next_values[pixel] = value if is_observed else right
            next_days[pixel] = day if is_observed else next_days[pixel]


@_jit
def _compute_coverage(values: np.ndarray, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    date_count, band_count, pixel_count = values.shape
    counts = np.zeros(pixel_count, np.int32)
    period_masks = np.zeros(pixel_count, np.int32)
    period = np.empty((1, pixel_count), np.int32)
    is_clear = np.empty(pixel_count, np.int32)
    for date in range(date_count):
        _broadcast_block(periods[date : date + 1], 0, pixel_count, period)
        is_clear[:] = 0
        for band in range(band_count):
            row = values[date, band]
            for pixel in range(pixel_count):
                is_clear[pixel] |= np.int32(abs(row[pixel]) < np.inf)
        for pixel in range(pixel_count):
            is_valid = is_clear[pixel] & np.int32(period[0, pixel] >= 0)
            counts[pixel] += is_valid
            period_masks[pixel] |= is_valid << (period[0, pixel] & 31)
    return counts, period_masks


@_jit
def _pack_observations(
    values: np.ndarray, days: np.ndarray, season_length: int
) -> tuple[np.ndarray, np.ndarray]:
    date_count, band_count, pixel_count = values.shape
    order = np.empty((pixel_count, date_count), np.int32)
    counts = np.zeros(pixel_count, np.int32)
    has_pixel_days = days.shape[1] > 1
    for date in range(date_count):
        for pixel in range(pixel_count):
            day = days[date, pixel * has_pixel_days]
            is_clear = False
            for band in range(band_count):
                is_clear |= abs(values[date, band, pixel]) < np.inf
            if is_clear and 0 <= day < season_length:
                index = counts[pixel]
                while index and days[order[pixel, index - 1], pixel * has_pixel_days] > day:
                    order[pixel, index] = order[pixel, index - 1]
                    index -= 1
                order[pixel, index] = date
                counts[pixel] += 1
    max_count = max(int(counts.max()), 1) if pixel_count else 1
    packed = np.full((pixel_count, max_count, band_count), np.nan, np.float32)
    packed_days = np.full((pixel_count, max_count), np.nan, np.float32)
    for pixel in range(pixel_count):
        for index in range(counts[pixel]):
            packed_days[pixel, index] = days[order[pixel, index], pixel * has_pixel_days]
            for band in range(band_count):
                packed[pixel, index, band] = values[order[pixel, index], band, pixel]
    return packed, packed_days


@_jit
def _sort_clear_observations(values: np.ndarray, days: np.ndarray, pairs: np.ndarray) -> int:
    """Write the clear (day, value) pairs to `pairs`, sorted by day, and return their count."""
    count = 0
    for date in range(len(values)):
        if abs(values[date]) < np.inf:
            index = count
            while index and pairs[0, index - 1] > days[date]:
                pairs[0, index], pairs[1, index] = pairs[0, index - 1], pairs[1, index - 1]
                index -= 1
            pairs[0, index] = days[date]
            pairs[1, index] = values[date]
            count += 1
    return count


@_jit
def _interpolate_linear(pairs: np.ndarray, count: int, day: float) -> float:
    after = 0
    while after < count and pairs[0, after] < day:
        after += 1
    if after == 0 or after == count:
        return pairs[1, min(after, count - 1)]
    fraction = (day - pairs[0, after - 1]) / (pairs[0, after] - pairs[0, after - 1])
    return pairs[1, after - 1] + fraction * (pairs[1, after] - pairs[1, after - 1])


@_jit
def _correct_coarse_values(
    fine: np.ndarray, fine_days: np.ndarray, coarse: np.ndarray, coarse_days: np.ndarray
) -> np.ndarray:
    out = coarse.copy()
    coarse_pairs = np.empty((2, len(coarse)), np.float32)
    residuals = np.empty((2, len(fine)), np.float32)
    for band in range(fine.shape[1]):
        for pixel in range(fine.shape[2]):
            coarse_count = _sort_clear_observations(
                coarse[:, band, pixel], coarse_days[:, pixel], coarse_pairs
            )
            fine_count = _sort_clear_observations(
                fine[:, band, pixel], fine_days[:, pixel], residuals
            )
            if coarse_count and fine_count:
                for index in range(fine_count):
                    residuals[1, index] -= _interpolate_linear(
                        coarse_pairs, coarse_count, residuals[0, index]
                    )
                for date in range(len(coarse)):
                    out[date, band, pixel] += _interpolate_linear(
                        residuals, fine_count, coarse_days[date, pixel]
                    )
    return out
