"""Pretraining within a fold, on pixels that are never tested in it."""

from collections.abc import Mapping, Set
from pathlib import Path

import numpy as np

from silvamap.core.errors import UserError
from silvamap.core.grid import Chunk
from silvamap.core.model_inputs import Patches
from silvamap.core.storage import load_arrays, save_arrays
from silvamap.evaluation.fold import Fold
from silvamap.evaluation.unlabelled_pixels import CELL_SIZE, draw_unlabelled_pixels
from silvamap.models.input_schema import InputSchema
from silvamap.models.options import NetworkOptions
from silvamap.models.predictor import Predictor
from silvamap.sampling.splits.split import TRAIN, VALIDATION
from silvamap.training.context import FitContext
lazy from silvamap.models.networks.predictor import NetworkPredictor
lazy from silvamap.training.pretraining import count_outputs, pretrain_network

FORMAT_VERSION = 1
MAX_SAMPLE_COUNT = 20_000
MAX_PIXEL_COUNT = 300_000  # in all patches


def pretrain_fold(
    fold: Fold, chunks_by_year: Mapping[int, Set[Chunk]], context: FitContext
) -> Predictor:
    """Pretrain a fold's network on its samples and on random pixels of the stored chunks.

    Test blocks and their buffers are excluded. A sample table has no chunks.
    """
    assert isinstance(fold.options, NetworkOptions)
    rng = np.random.default_rng(fold.seed)
    pixels_per_sample = ((fold.input_size + CELL_SIZE - 1) / CELL_SIZE) ** 2
    max_count = min(MAX_SAMPLE_COUNT, int(MAX_PIXEL_COUNT / pixels_per_sample))
    sample_indices = fold.get_sample_indices(TRAIN, VALIDATION)
    sample_indices = fold.subsample_indices(
        sample_indices, max_count // (4 if chunks_by_year else 1)
    )
    labelled = fold.samples.pixel_coordinates[sample_indices]
    unlabelled = draw_unlabelled_pixels(fold, chunks_by_year, max_count - len(labelled), rng)
    unlabelled = unlabelled[fold.create_role_filter(TRAIN, VALIDATION)(*unlabelled[:, 1:].T)]
    coordinates = np.unique(np.concatenate([labelled, unlabelled]), axis=0)
    parts = []
    observed_coordinates = []
    for year in np.unique(coordinates[:, 0]).tolist():
        selected = coordinates[coordinates[:, 0] == year]
        patches, features = fold.reader.read_patches(
            year, selected[:, 1], selected[:, 2], fold.input_size
        )
        is_observed = features.observation_counts[patches.centre_indices] > 0
        parts.append(Patches(patches.inputs, patches.index[is_observed]))
        observed_coordinates.append(selected[is_observed])
    if not sum(map(len, parts)):
        raise UserError(
            f"models.{fold.model_name}.pretrain_epochs: no pixel outside the test blocks has a "
            "clear observation. Check that the sources cover the labels."
        )
    patches = Patches.concatenate(parts)
    return pretrain_network(fold.options, patches, np.concatenate(observed_coordinates), context)


def save_pretrained(predictor: Predictor, path: Path) -> None:
    save_arrays(path, FORMAT_VERSION, *predictor.get_state())


def load_pretrained(path: Path, options: NetworkOptions, context: FitContext) -> Predictor:
    state = load_arrays(path, "a pretrained network", FORMAT_VERSION)
    output_count = count_outputs(InputSchema.from_json(state[0]["schema"]))
    return NetworkPredictor.restore(
        options.to_pretraining_options(), state, output_count, context.device, context.thread_count
    )
