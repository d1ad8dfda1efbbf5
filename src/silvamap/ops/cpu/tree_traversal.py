"""Decision tree traversal without branches that depend on a comparison.

Hand-written because it is faster than the prediction code of scikit-learn and XGBoost.

The kernel takes the arrays of `models.tabular.tree_arrays`, checks no bounds, and sums votes in
float32 into (rows, classes). A row's result does not depend on the other rows. This module does not
import torch.
"""

from typing import Any

import numba
import numpy as np

uint64: Any = numba.uint64  # compiled code calls it as a cast, which its type stub does not allow

_ROW_BATCH_SIZE = 512  # enough to keep the processor busy, and few enough to stay in the cache


@numba.njit(nogil=True, cache=True)
def encode_sortable_floats(values: np.ndarray) -> np.ndarray:
    """Return uint32 codes that sort as the float32 `values` do.

    Comparing integers saves a fifth of the traversal time.
    """
    codes = (values + np.float32(0)).view(np.uint32)  # the sum turns -0 into 0
    flat_codes = codes.ravel()
    for index in range(len(flat_codes)):
        flat_codes[index] ^= 0xFFFFFFFF if flat_codes[index] >> 31 else 0x80000000
    return codes


@numba.njit(nogil=True, cache=True)
def traverse_trees(
    features: np.ndarray,
    roots: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    child: np.ndarray,
    vote_starts: np.ndarray,
    vote_classes: np.ndarray,
    vote_values: np.ndarray,
    class_count: int,
) -> np.ndarray:
    """Return the votes (rows, classes) of trees of any size.

    The rows of a batch descend in turn, so that their memory loads overlap. `features` and
    `threshold` are encoded by `encode_sortable_floats`.
    """

    def descend_tree(values: np.ndarray, row_offset: int, node: int, level_count: int) -> int:
        for _ in range(level_count):
            is_right = values[row_offset + uint64(feature[node])] > threshold[node]
            node = uint64(child[node]) + uint64(is_right)
        return node

    votes = np.zeros((len(features), class_count), np.float32)
    current_nodes = np.empty(_ROW_BATCH_SIZE, np.uint32)
    active_rows = np.empty(_ROW_BATCH_SIZE, np.uint32)
    feature_count = uint64(features.shape[1])
    for start in range(0, len(features), _ROW_BATCH_SIZE):
        values = features[start : start + _ROW_BATCH_SIZE].ravel()
        batch_votes = votes[start : start + _ROW_BATCH_SIZE]
        for root in roots:
            active_count = uint64(len(batch_votes))
            for row in range(active_count):
                current_nodes[row] = descend_tree(values, row * feature_count, uint64(root), 4)
                active_rows[row] = row
            while active_count:
                next_count = uint64(0)
                for slot in range(active_count):
                    active_row = uint64(active_rows[slot])
                    node = uint64(current_nodes[active_row])
                    next_node = descend_tree(values, active_row * feature_count, node, 2)
                    current_nodes[active_row] = next_node
                    active_rows[next_count] = active_row
                    next_count += uint64(uint64(child[next_node]) != next_node)
                active_count = next_count
            for row in range(uint64(len(batch_votes))):
                leaf = uint64(current_nodes[row])
                vote, stop = uint64(vote_starts[leaf]), uint64(vote_starts[leaf + uint64(1)])
                while vote < stop:
                    batch_votes[row, vote_classes[vote]] += vote_values[vote]
                    vote += uint64(1)
    return votes
