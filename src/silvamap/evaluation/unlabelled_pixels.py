"""Random pixels of a study, for training without labels."""

from collections.abc import Mapping, Set

import numpy as np

from silvamap.core.grid import CHUNK_SIZE, Chunk
from silvamap.evaluation.fold import Fold

CELL_SIZE = 4  # pixels are drawn in squares of this size, so that their patches overlap


def draw_unlabelled_pixels(
    fold: Fold, chunks_by_year: Mapping[int, Set[Chunk]], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the season, row and column of up to `count` pixels of the stored chunks."""
    grid = fold.reader.grid
    windows = np.array(
        [
            (year, *grid.get_tile_window(chunk, CHUNK_SIZE))
            for year, chunks in sorted(chunks_by_year.items())
            for chunk in sorted(chunks)
        ]
        if grid
        else []
    )
    if not len(windows):
        return np.empty((0, 3), np.int64)
    areas = windows[:, 3] * windows[:, 4]
    cells = rng.choice(windows, count // CELL_SIZE**2, p=areas / areas.sum())[:, None]
    origins, shapes = cells[..., 1:3], cells[..., 3:]
    offsets = np.indices((CELL_SIZE, CELL_SIZE)).reshape(2, -1).T
    pixels = origins + np.minimum(rng.integers(shapes) + offsets, shapes - 1)
    rows, columns = pixels.reshape(-1, 2).T
    years = cells[:, 0, 0].repeat(CELL_SIZE**2)
    return np.column_stack([years, rows, columns])
