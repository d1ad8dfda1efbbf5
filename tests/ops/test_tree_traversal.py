import numpy as np
import pytest
from support.scans import start_python, wait_for_output

from silvamap.ops.cpu.tree_traversal import encode_sortable_floats, traverse_trees


@pytest.mark.parametrize("row_count", [0, 1, 64, 600])
def test_traverse_trees_sums_leaf_votes(row_count):
    """Each of 20 stumps votes 1 for class 0 on its left, and 2 for class 1 on its right."""
    rng = np.random.default_rng(0)
    features = rng.integers(-3, 4, (row_count, 5)).astype(np.float32)
    split_features = rng.integers(0, 5, 20)
    split_thresholds = rng.integers(-3, 4, 20)
    right_counts = (features[:, split_features] > split_thresholds).sum(1)

    roots = 3 * np.arange(20, dtype=np.uint32)
    feature = np.zeros(60, np.uint32)
    feature[roots] = split_features
    threshold = np.full(60, np.inf, np.float32)
    threshold[roots] = split_thresholds
    child = np.arange(60, dtype=np.uint32)
    child[roots] += 1
    vote_starts = np.cumsum([0, *[0, 1, 1] * 20], dtype=np.uint32)
    vote_arrays = vote_starts, np.uint32([0, 1] * 20), np.float32([1, 2] * 20)
    features = encode_sortable_floats(features)
    threshold = encode_sortable_floats(threshold)

    votes = traverse_trees(features, roots, feature, threshold, child, *vote_arrays, 2)
    np.testing.assert_array_equal(votes, np.stack([20 - right_counts, 2 * right_counts], 1))


@pytest.mark.integration
def test_tree_kernels_do_not_import_torch():
    script = "import sys, silvamap.models.tabular.tree_arrays; assert 'torch' not in sys.modules"
    wait_for_output(start_python("-c", script))
