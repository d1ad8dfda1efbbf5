"""Summaries of a mapping model's training data, by which unlike input is recognised later."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from silvamap.core.model_inputs import LabelledPatches, PixelFeatures, View
from silvamap.core.storage import compute_cache_key, read_json, write_json
from silvamap.core.training_signature import TrainingSignature
from silvamap.core.version import __version__
from silvamap.evaluation.fold import Fold
from silvamap.features.coverage import CoverageProfile
from silvamap.features.reader import InputReader
from silvamap.io.value_levels import measure_magnitudes
from silvamap.mapping.tile_store import select_applicability_view
from silvamap.models.applicability import Applicability, flatten_features
from silvamap.models.model import Model
from silvamap.sampling.datasets import read_patch_dataset

MAX_APPLICABILITY_SAMPLES = 50_000
MAX_COVERAGE_SAMPLES = 3_000
NON_LEAP_YEAR = 2001


def add_training_summary(
    model: Model,
    fold: Fold,
    sample_keys: Sequence[np.ndarray],
    cache_directory: Path | None = None,
) -> Model:
    """Return `model` with the summaries that a bundle needs for mapping and evaluation.

    Those are the training signature and, except for chips, the area of applicability, the channel
    magnitudes and the coverage profile.

    Args:
        model: The final fit on `fold`.
        fold: Its samples.
        sample_keys: The result of `compute_sample_keys` for all samples.
        cache_directory: Where a study's models share coverage profiles of the same input.
    """
    extras = TrainingSignature.from_keys(np.concatenate(sample_keys)).to_arrays()
    if fold.samples.chip_size:
        return replace(model, extras=extras)
    view = select_applicability_view(model.predictor.views)
    reader = fold.create_reader([view])
    examples, pixels, _ = _read_training_pixels(fold, reader, MAX_APPLICABILITY_SAMPLES)
    magnitudes = measure_magnitudes(
        {channel.name: pixels.values[..., index] for index, channel in enumerate(pixels.channels)}
    )
    applicability = Applicability.fit(
        flatten_features(pixels),
        examples.targets.argmax(1),
        examples.blocks,
        fold.seed,
        series_shape=(pixels.values.shape[1], len(pixels.channels)),
    )
    gap_costs = _fit_coverage_profile(fold, view, cache_directory).to_json()
    return replace(
        model,
        metadata=replace(model.metadata, magnitudes=magnitudes, gap_costs=gap_costs),
        extras=extras | applicability.to_arrays(),
    )


def _fit_coverage_profile(
    fold: Fold, model_view: View, cache_directory: Path | None
) -> CoverageProfile:
    spec = fold.reader.pipeline_spec.to_coverage_spec()
    series_names = tuple(name for name, info in spec.sources.items() if not info.static)
    if not series_names:
        return CoverageProfile({})
    reader = replace(fold.reader, pipeline_spec=spec, views=[View("regular", series_names)])
    examples, pixels, period_masks = _read_training_pixels(fold, reader, MAX_COVERAGE_SAMPLES)
    is_period_read = np.ones(len(spec.step_centres), bool)
    if model_view.kind in ("seasonal", "composite") and spec.composite:
        months = spec.compute_calendar_months(NON_LEAP_YEAR)[spec.step_centres.astype(int)]
        is_period_read = np.isin(months, spec.composite)
    arrays = examples.targets.argmax(1), examples.blocks, fold.class_prior, is_period_read
    if not cache_directory:
        return CoverageProfile.fit(pixels, period_masks, *arrays)
    digests = [
        hashlib.sha256(array.tobytes()).hexdigest()
        for array in (pixels.values, *period_masks.values(), *arrays)
    ]
    key = compute_cache_key([__version__, pixels.channels, list(period_masks), digests])
    path = cache_directory / f"{key}.json"
    if not path.exists():
        write_json(path, CoverageProfile.fit(pixels, period_masks, *arrays).to_json())
    return CoverageProfile.from_json(read_json(path))


def _read_training_pixels(
    fold: Fold, reader: InputReader, max_count: int
) -> tuple[LabelledPatches, PixelFeatures, dict[str, np.ndarray]]:
    """Return single-pixel examples, their features in the reader's one view, and period masks."""
    (view,) = reader.views
    sample_indices = fold.subsample_indices(fold.final_training_indices, max_count)
    examples, period_masks = read_patch_dataset(
        reader, fold.samples, sample_indices, fold.split.blocks, 1
    )
    pixels = examples.patches.inputs[view].take(examples.patches.centre_indices)
    return examples, pixels, period_masks
