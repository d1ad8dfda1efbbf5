"""Decoded time series of pixels, and the description of their source."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class SourceInfo:
    """The properties of a source that features depend on, known before any pixel is read.

    The field names are the keys of the JSON that bundles store.
    """

    bands: tuple[str, ...]
    kind: Literal["optical", "radar", "terrain", "embedding", "landcover", "other"] = "other"
    static: bool = False
    product: str | None = None
    # Equal for two sources only if one model can read both, e.g. "surface reflectance",
    # "gamma0 dB", "sigma0 dB". "unknown" for files without a product.
    radiometry: str = "unknown"
    cadence: int | None = None  # days between composites, for products made on a fixed calendar
    # Band names by role: blue, green, red, rededge1..3, nir, nir08, swir1, swir2, ndvi, evi, vv,
    # vh or elevation.
    roles: dict[str, str] = field(default_factory=dict)
    simulated: bool = False
    annual: bool = False  # a static layer that is replaced each year, such as an embedding
    # Days of the season on which a table's samples share irregular observations.
    observation_days: tuple[int, ...] = ()

    @property
    def varies_by_year(self) -> bool:
        return self.annual or not self.static

    def to_json(self) -> dict[str, Any]:
        content = {**asdict(self), "bands": list(self.bands)}
        content["observation_days"] = list(self.observation_days)
        for key in ("annual", "observation_days"):  # bundles of released formats lack them
            if not content[key]:
                del content[key]
        return content

    @staticmethod
    def from_json(content: dict[str, Any]) -> SourceInfo:
        tuples: dict[str, Any] = {
            key: tuple(content.get(key, ())) for key in ("bands", "observation_days")
        }
        return SourceInfo(**(content | tuples))


@dataclass(frozen=True)
class PixelTimeSeries:
    """One source over a flat list of pixels, in physical units (radar in dB). NaN is missing."""

    values: np.ndarray  # float32 (dates, bands, pixels); a static layer has one date
    # float32 days from 0 at the season's start: (dates, 1), or (dates, pixels) where
    # acquisition dates differ by pixel. Usually ascending along the dates; never NaN.
    days: np.ndarray

    def __len__(self) -> int:
        return self.shape[2]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def take(self, pixels: np.ndarray | slice) -> PixelTimeSeries:
        days = self.days if self.days.shape[1] == 1 else self.days[:, pixels]
        return PixelTimeSeries(self.values[:, :, pixels], days)

    @staticmethod
    def concatenate(parts: Sequence[PixelTimeSeries]) -> PixelTimeSeries:
        """Concatenate along the pixel axis, padding with NaN where `parts` differ in dates."""
        first = parts[0]
        if all(p.days.shape[1] == 1 and np.array_equal(p.days, first.days) for p in parts):
            return PixelTimeSeries(
                np.concatenate([part.values for part in parts], axis=2), first.days
            )
        date_count = max(len(part.days) for part in parts)
        pixel_count = sum(map(len, parts))
        values = np.full((date_count, first.values.shape[1], pixel_count), np.nan, np.float32)
        days = np.zeros((date_count, pixel_count), np.float32)
        start = 0
        for part in parts:
            stop = start + len(part)
            values[: len(part.days), :, start:stop] = part.values
            days[: len(part.days), start:stop] = part.days
            start = stop
        return PixelTimeSeries(values, days)


Observations = dict[str, PixelTimeSeries]
