"""Samples that include their predictors: long tables, wide tables and chips."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from silvamap.config.labels import SampleSettings
from silvamap.core.errors import UserError
from silvamap.core.names import format_cell_location
from silvamap.core.observations import Observations, PixelTimeSeries, SourceInfo
from silvamap.core.season import Season
from silvamap.features.pipeline_spec import DEFAULT_STEP_DAYS
from silvamap.io.dates import NO_YEAR, parse_dates
from silvamap.io.parsing import format_as_text, parse_numeric_column
from silvamap.io.tables import MAX_ROWS, read_table_batches
from silvamap.io.vectors import validate_geographic_coordinates
from silvamap.sampling.labels.base import InputWarnings, build_sample_set
from silvamap.sampling.labels.chips import MAX_VALUES, read_chips
from silvamap.sampling.labels.encoder import ClassEncoder
from silvamap.sampling.labels.predictors import mask_undeclared_fill, validate_scale
from silvamap.sampling.labels.targets import Targets, encode_groups, read_targets
from silvamap.sampling.sample_set import UNASSIGNED, SampleSet, extract_fold_fields

SOURCE_NAME = "table"
DENSE_GAP_DAYS = 12  # series with a shorter mean gap lose dates in the default 16-day steps
MIN_INFERRED_STEP_DAYS = 5
MAX_OWN_STEP_COUNT = 100
MAX_LONG_TABLE_ROWS = 100_000_000
MIN_RELATIVE_DURATION = 0.5  # of a series, to the longest series of its location
_SETTING_KEY = "samples.path"
_SERIES_KEY_COLUMN = ""  # no user's column has this name
_SERIES_KEY_BASE = 10_000  # a series key is location_id × _SERIES_KEY_BASE + season


class LongRows(NamedTuple):
    """The rows of a long table."""

    series_keys: np.ndarray
    days: np.ndarray  # since 1970-01-01
    values: np.ndarray  # float32 (bands, rows)


def read_sample_table(
    settings: SampleSettings, season: Season
) -> tuple[SampleSet, dict[str, SourceInfo], Observations]:
    """Read samples and their predictors from a table or from chips.

    Args:
        settings: The file, its columns, and the scale and offset of its values.
        season: Divides the dates of a long table into one sample per location and season.

    Returns:
        The samples, and the description and the observations of one source, `SOURCE_NAME`. Sample i
        is pixel i of that source. Chip i is the `chip_size`² pixels from i × `chip_size`².

    Raises:
        UserError: If the file is invalid or too large, or has fewer than two classes.
    """
    if settings.path is None:
        samples, bands, values = read_chips(settings)
        info = SourceInfo(bands, static=True)
        series = _to_static_series(values)
    elif settings.date:
        samples, info, series = _read_long_table(settings, settings.path, season)
    else:
        samples, values = _read_wide_table(settings, settings.path)
        info = SourceInfo(settings.bands, static=True)
        series = _to_static_series(values)
    np.multiply(series.values, settings.scale, out=series.values)
    np.add(series.values, settings.offset, out=series.values)
    return samples, {SOURCE_NAME: info}, {SOURCE_NAME: series}


def _read_wide_table(settings: SampleSettings, path: Path) -> tuple[SampleSet, np.ndarray]:
    encoder = ClassEncoder(settings, path)
    warnings = InputWarnings(path)
    attribute_batches = []
    value_batches = []
    for batch in _read_batches(settings, MAX_ROWS, warnings):
        value_batches.append(_parse_band_values(batch, settings, path))
        attribute_batches.append(batch.drop(columns=_list_band_only_columns(settings)))
    table = pd.concat(attribute_batches)
    values = np.concatenate(value_batches, axis=1)
    sample_ids = pd.Series(np.arange(1, len(table) + 1))
    if settings.id:
        codes, names = _factorize_ids(table[settings.id], path)
        sample_ids = pd.Series(np.array(names, object)[codes])
        if (is_duplicate := sample_ids.duplicated()).any():
            index = int(is_duplicate.argmax())
            raise UserError(
                f"{format_cell_location(table[settings.id], index, path)}: '{sample_ids[index]}' "
                "occurs twice. Give each row its own id, or set samples.date if the table has a "
                "row per date."
            )
    mask_undeclared_fill(values, settings.bands, warnings)
    frame = pd.DataFrame({"sample": sample_ids, "location_id": np.arange(len(sample_ids))})
    is_observed = _find_observed_rows(values, settings, path)
    warnings.add_count("samples without any value", (~is_observed).sum())
    targets = read_targets(table, encoder, warnings)
    indices = np.flatnonzero(is_observed & (targets.labels != UNASSIGNED))
    samples = _select_samples(frame, table, targets, indices, settings, encoder, warnings)
    return samples, values[:, indices]


def _read_long_table(
    settings: SampleSettings, path: Path, season: Season
) -> tuple[SampleSet, SourceInfo, PixelTimeSeries]:
    encoder = ClassEncoder(settings, path)
    warnings = InputWarnings(path)
    rows, table, location_names = _parse_long_rows(settings, season, warnings)
    is_in_season = rows.series_keys % _SERIES_KEY_BASE != NO_YEAR
    description = f"rows outside the season ({season.start} to {season.end})"
    warnings.add_count(description, (~is_in_season).sum())
    mask_undeclared_fill(rows.values, settings.bands, warnings)
    is_observed = _find_observed_rows(rows.values, settings, path)
    warnings.add_count("rows without any value", (is_in_season & ~is_observed).sum())
    rows = sort_rows(rows, is_in_season & is_observed)
    rows = _average_duplicate_dates(rows, warnings)
    validate_scale(rows.values, rows.days, settings.bands, path)

    starts = np.flatnonzero(np.diff(rows.series_keys, prepend=-1))
    lengths = np.diff(starts, append=len(rows.days))
    location_ids, years = np.divmod(rows.series_keys[starts], _SERIES_KEY_BASE)
    durations = pd.Series(rows.days[starts + lengths - 1] - rows.days[starts])
    max_durations = durations.groupby(location_ids).transform("max")
    is_complete = (durations >= MIN_RELATIVE_DURATION * max_durations).to_numpy()
    description = "ends of series that reach into another season, left out"
    warnings.add_count(description, (~is_complete).sum())
    sample_ids = pd.Series(np.array(location_names, object)[location_ids])
    if sample_ids[is_complete].duplicated().any():
        sample_ids = sample_ids + "_" + years.astype(str).astype(object)
    frame = pd.DataFrame({"sample": sample_ids, "year": years, "location_id": location_ids})
    table, targets = _read_series_targets(
        table, rows.series_keys[starts], sample_ids, encoder, warnings
    )
    indices = np.flatnonzero(is_complete & (targets.labels != UNASSIGNED))
    samples = _select_samples(frame, table, targets, indices, settings, encoder, warnings)
    first_days = {
        year: np.datetime64(season.get_first_day(year)).astype(int) for year in samples.years
    }
    season_starts = samples.frame["year"].map(first_days).to_numpy()
    series = pad_series(rows, starts[indices], lengths[indices], season_starts, path)
    return samples, add_table_calendar(SourceInfo(settings.bands), rows, series), series


def _parse_long_rows(
    settings: SampleSettings, season: Season, warnings: InputWarnings
) -> tuple[LongRows, pd.DataFrame, list[str]]:
    """Return the rows, the distinct attributes of each series, and the name of each location."""
    path = warnings.path
    location_ids: dict[str, int] = {}
    row_batches = []
    attribute_batches = []
    per_date_columns = [*_list_band_only_columns(settings), settings.date]
    for batch in _read_batches(settings, MAX_LONG_TABLE_ROWS, warnings):
        codes, names = _factorize_ids(batch[settings.id], path)
        batch_ids = np.array([location_ids.setdefault(name, len(location_ids)) for name in names])
        dates = parse_dates(batch[settings.date], path)
        _reject_blank_cells(batch[settings.date], np.isnat(dates), path)
        days = dates.astype(np.int32)
        inverse, distinct_days = pd.factorize(days)
        years = [season.find_year(day) or NO_YEAR for day in distinct_days.astype("M8[D]").tolist()]
        keys = batch_ids[codes] * _SERIES_KEY_BASE + np.array(years)[inverse]
        row_batches.append(LongRows(keys, days, _parse_band_values(batch, settings, path)))
        # The attributes of a series are repeated on each of its rows.
        labels = pd.DataFrame({_SERIES_KEY_COLUMN: keys}, batch.index).join(batch[settings.fields])
        attributes = batch.drop(columns=per_date_columns).assign(**{_SERIES_KEY_COLUMN: keys})
        attribute_batches.append(attributes[~labels.duplicated()])
    rows = LongRows(*map(np.hstack, zip(*row_batches, strict=True)))
    return rows, pd.concat(attribute_batches), list(location_ids)


def sort_rows(rows: LongRows, is_valid: np.ndarray) -> LongRows:
    """Return the valid `rows`, sorted by series and day."""
    order = np.lexsort((rows.days, rows.series_keys))
    order = order[is_valid[order]]
    return LongRows(rows.series_keys[order], rows.days[order], rows.values[:, order])


def _average_duplicate_dates(rows: LongRows, warnings: InputWarnings) -> LongRows:
    keys, days, values = rows
    starts = np.flatnonzero((np.diff(keys, prepend=-1) != 0) | (np.diff(days, prepend=-1) != 0))
    if len(starts) == len(keys):
        return rows
    warnings.add_count("rows that repeat a sample's date, averaged", len(keys) - len(starts))
    counts = np.add.reduceat(~np.isnan(values), starts, axis=1, dtype=np.float32)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts, axis=1) / counts
    return LongRows(keys[starts], days[starts], means)


def _read_series_targets(
    table: pd.DataFrame,
    series_keys: np.ndarray,
    sample_ids: pd.Series,
    encoder: ClassEncoder,
    warnings: InputWarnings,
) -> tuple[pd.DataFrame, Targets]:
    """Return one row of `table` and one target per series. Any of its rows may hold the label."""
    table = table[table[_SERIES_KEY_COLUMN].isin(series_keys)]
    row_series = np.searchsorted(series_keys, table.pop(_SERIES_KEY_COLUMN))
    targets = read_targets(table, encoder, warnings)
    is_labelled = targets.labels != UNASSIGNED
    order = np.lexsort((~is_labelled, row_series))
    first_rows = order[np.diff(row_series[order], prepend=-1) > 0]
    series_labels = targets.labels[first_rows][row_series]
    if (is_conflict := is_labelled & (targets.labels != series_labels)).any():
        index = int(is_conflict.argmax())
        raise UserError(
            f"{encoder.path}, {table.index.name} {table.index[index]}: sample "
            f"'{sample_ids[row_series[index]]}' has two classes in one season, "
            f"'{encoder.names[series_labels[index]]}' and "
            f"'{encoder.names[targets.labels[index]]}'. Check samples.id and the season's start."
        )
    return table.iloc[first_rows], targets.take(first_rows)


def pad_series(
    rows: LongRows, starts: np.ndarray, lengths: np.ndarray, season_starts: np.ndarray, path: Path
) -> PixelTimeSeries:
    """Stack the series. Shorter ones are padded with NaN values that repeat their last day."""
    date_count = int(lengths.max())
    band_count = len(rows.values)
    if date_count * band_count * len(starts) > MAX_VALUES:
        raise UserError(
            f"{path} has {len(starts):,} series of up to {date_count} dates and {band_count} "
            f"bands, and the limit is {MAX_VALUES:,} values. Use fewer samples or bands."
        )
    values = np.empty((date_count, band_count, len(starts)), np.float32)
    days = np.empty((date_count, len(starts)), np.float32)
    for step in range(date_count):
        indices = starts + np.minimum(step, lengths - 1)
        values[step] = np.where(step < lengths, rows.values[:, indices], np.nan)
        days[step] = rows.days[indices] - season_starts
    return PixelTimeSeries(values, days)


def add_table_calendar(info: SourceInfo, rows: LongRows, series: PixelTimeSeries) -> SourceInfo:
    """Return `info` with its cadence and, if equal steps would merge them, the shared days."""
    cadence = _infer_cadence(rows)
    is_observed = np.isfinite(series.values).any(1)
    days = np.unique(np.broadcast_to(series.days, is_observed.shape)[is_observed]).astype(int)
    is_shared = len(days) <= min(MAX_OWN_STEP_COUNT, 1.5 * np.median(is_observed.sum(0)))
    is_merged = len(np.unique(days // (cadence or DEFAULT_STEP_DAYS))) < 0.9 * len(days)
    observation_days = tuple(days.tolist()) if is_shared and is_merged else ()
    return replace(info, cadence=cadence, observation_days=observation_days)


def _infer_cadence(rows: LongRows) -> int | None:
    """Return the step in days that retains the dates of the series, or None for the default.

    That is the step of a regular calendar, which may restart each year, or else the typical gap
    between irregular dates, if it is short.
    """
    gaps = np.diff(rows.days)[np.diff(rows.series_keys) == 0]
    step = int(np.bincount(gaps).argmax()) if len(gaps) else 0
    dates = pd.unique(rows.days).astype("M8[D]")
    calendars = (dates.astype(int), (dates - dates.astype("M8[Y]")).astype(int))
    if step > 1 and any(np.ptp(days % step) == 0 for days in calendars):
        return step
    mean_gap = gaps[gaps > 0].mean() if gaps.any() else np.inf
    return max(round(mean_gap), MIN_INFERRED_STEP_DAYS) if mean_gap < DENSE_GAP_DAYS else None


def _select_samples(
    frame: pd.DataFrame,
    table: pd.DataFrame,
    targets: Targets,
    indices: np.ndarray,
    settings: SampleSettings,
    encoder: ClassEncoder,
    warnings: InputWarnings,
) -> SampleSet:
    """Return the samples at `indices`. `frame`, `table` and `targets` have corresponding rows."""
    path = encoder.path
    table = table.iloc[indices]
    targets = targets.take(indices)
    frame = frame.iloc[indices].assign(label=targets.labels, group=encode_groups(table, settings))
    if settings.x and settings.y:
        for axis, column in (("x", settings.x), ("y", settings.y)):
            frame[axis] = parse_numeric_column(table, column, path)
            _reject_blank_cells(table[column], frame[axis].isna().to_numpy(), path)
        x, y = frame["x"].to_numpy(), frame["y"].to_numpy()
        validate_geographic_coordinates(x, y, settings.crs, path, _SETTING_KEY)
    return replace(
        build_sample_set(frame, targets.shares, encoder, warnings),
        crs=settings.crs,
        fold_fields=extract_fold_fields(table, np.arange(len(table))),
    )


def _to_static_series(values: np.ndarray) -> PixelTimeSeries:
    return PixelTimeSeries(np.ascontiguousarray(values)[None], np.zeros((1, 1), np.float32))


def _list_columns(settings: SampleSettings) -> list[str]:
    optional_columns = (settings.id, settings.date, settings.x, settings.y)
    return [*settings.bands, *settings.fields, *filter(None, optional_columns)]


def _list_band_only_columns(settings: SampleSettings) -> list[str]:
    """Return the bands that have no other use; a coordinate may also be a predictor."""
    return [band for band in settings.bands if _list_columns(settings).count(band) == 1]


def _read_batches(
    settings: SampleSettings, max_rows: int, warnings: InputWarnings
) -> Iterator[pd.DataFrame]:
    max_rows = min(max_rows, MAX_VALUES // len(settings.bands))
    columns = _list_columns(settings)
    return read_table_batches(warnings.path, _SETTING_KEY, columns, max_rows, warnings.messages)


def _parse_band_values(batch: pd.DataFrame, settings: SampleSettings, path: Path) -> np.ndarray:
    """Return float32 (bands, rows) values, with NaN for `settings.nodata`."""
    values = np.array([parse_numeric_column(batch, band, path) for band in settings.bands])
    if settings.nodata is not None:
        values[values == settings.nodata] = np.nan
    limits = np.finfo(np.float32)  # GIS exports write the largest float64 for nodata
    return values.clip(limits.min, limits.max).astype(np.float32)


def _factorize_ids(cells: pd.Series, path: Path) -> tuple[np.ndarray, list[str]]:
    codes, distinct_ids = cells.factorize()
    names = [format_as_text(name) for name in distinct_ids]
    # A missing cell has the code -1, which selects the appended element.
    _reject_blank_cells(cells, np.array([not name for name in names] + [True])[codes], path)
    return codes, names


def _reject_blank_cells(cells: pd.Series, is_blank: np.ndarray, path: Path) -> None:
    if is_blank.any():
        location = format_cell_location(cells, int(is_blank.argmax()), path)
        raise UserError(f"{location} is blank. Fill it in, or remove the row.")


def _find_observed_rows(values: np.ndarray, settings: SampleSettings, path: Path) -> np.ndarray:
    """Return a mask of the rows with a value in any band. A band without values is an error."""
    is_observed = ~np.isnan(values)
    if not (has_values := is_observed.any(axis=1)).all():
        band = settings.bands[has_values.argmin()]
        raise UserError(f"{path}: column '{band}' is empty. Remove it from samples.bands.")
    return np.logical_or.reduce(is_observed)
