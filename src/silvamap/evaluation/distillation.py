"""Distillation: unlabelled pixels as training examples, with a teacher's probabilities."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from silvamap.core.grid import Chunk
from silvamap.core.model_inputs import LabelledPatches
from silvamap.evaluation.fold import Fold
from silvamap.evaluation.unlabelled_pixels import CELL_SIZE, draw_unlabelled_pixels
from silvamap.features.reader import InputReader
from silvamap.mapping.inference import predict_pixels
from silvamap.models.calibration import Calibration
from silvamap.models.predictor import Predictor
from silvamap.sampling.splits.split import TRAIN, VALIDATION

UNLABELLED_PIXEL_COUNT = 40_000


@dataclass(frozen=True)
class Teacher:
    """Another model's fit on the student's fold.

    Attributes:
        tested_predictor: Fitted without the test samples. It teaches the fits that are scored.
        final_predictor: Fitted to all labels, in the final fold. It teaches the fit that maps.
        calibration: Of both predictors.
        reader: The teacher's own reader of the label grid.
        chunks_by_year: The stored chunks, from which pixels are drawn.
        fold: The student's fold.
    """

    tested_predictor: Predictor
    final_predictor: Predictor
    calibration: Calibration
    reader: InputReader
    chunks_by_year: Mapping[int, Set[Chunk]]
    fold: Fold

    def extend_examples(self, examples: LabelledPatches, role: int | None) -> LabelledPatches:
        """Return `examples`, followed by pixels in the blocks of `role`; with None, in any."""
        if role is None:
            taught = self._label_pixels(self.final_predictor, self._pixels)
        else:
            taught = self._scored_examples[role]
        return LabelledPatches.concatenate([examples, *taught])

    @cached_property
    def _pixels(self) -> np.ndarray:
        rng = np.random.default_rng(self.fold.seed)
        pixels = draw_unlabelled_pixels(self.fold, self.chunks_by_year, UNLABELLED_PIXEL_COUNT, rng)
        return np.unique(pixels, axis=0)

    @cached_property
    def _scored_examples(self) -> dict[int, list[LabelledPatches]]:
        roles = self.fold.split.get_pixel_roles(self.fold.name, *self._pixels[:, 1:].T)
        return {
            role: self._label_pixels(self.tested_predictor, self._pixels[roles == role])
            for role in (TRAIN, VALIDATION)
        }

    def _label_pixels(self, predictor: Predictor, pixels: np.ndarray) -> list[LabelledPatches]:
        """Return, for each year, those of `pixels` that both models observe."""
        reader = replace(self.reader, views=predictor.views)
        parts = []
        for year in np.unique(pixels[:, 0]).tolist():
            coordinates = pixels[pixels[:, 0] == year]
            rows, columns = coordinates[:, 1:].T
            raw, _ = predict_pixels(
                reader, predictor, year, rows, columns, len(self.calibration.bias)
            )
            patches, features = self.fold.reader.read_patches(year, rows, columns, 1)
            # A square's pixels are nearly copies, like those of a stand.
            cells = np.unique(coordinates // CELL_SIZE, axis=0, return_inverse=True)[1]
            examples = LabelledPatches(
                patches,
                self.calibration.apply(raw),
                np.ones(len(rows), np.float32),
                cells,
                coordinates,
                len(self.fold.samples) + cells,
            )
            is_observed = (features.observation_counts > 0) & ~np.isnan(raw[:, 0])
            parts.append(examples.take(np.flatnonzero(is_observed)))
        return parts
