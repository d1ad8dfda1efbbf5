import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silvamap.models.tabular.tree_arrays import Tree, _validate_tree_arrays, pack_trees
from silvamap.ops.cpu.tree_masks import build_mask_program, sum_mask_votes

FEATURE_COUNT = 3


def grow_random_tree(rng, split_count, thresholds, class_count, is_chain=False):
    node_count = 2 * split_count + 1
    left = np.full(node_count, -1)
    leaves = [0]
    for child in range(1, node_count, 2):
        left[leaves.pop(-1 if is_chain else rng.integers(len(leaves)))] = child
        leaves += [child, child + 1]
    votes = rng.integers(-1, 3, (node_count, class_count)) * (rng.random((node_count, 1)) < 0.5)
    votes[:, 0] += ~votes.any(1) & (rng.random(node_count) < 0.9)
    features = rng.integers(FEATURE_COUNT, size=node_count)
    return Tree(left, left + 1, features, rng.choice(thresholds, node_count), votes)


def descend_tree(tree, rows):
    nodes = np.zeros(len(rows), int)
    while (is_split := tree.left[nodes] >= 0).any():
        is_right = rows[np.arange(len(rows)), tree.feature[nodes]] > tree.threshold[nodes]
        nodes = np.where(is_split, tree.left[nodes] + is_right, nodes)
    return tree.votes[nodes]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    split_counts=st.lists(st.sampled_from([0, 1, 2, 15, 16, 300, 3_000]), min_size=1, max_size=3),
    threshold_count=st.sampled_from([1, 15, 16, 17, 255]),
    class_count=st.sampled_from([1, 9, 16, 17, 40]),
    row_count=st.sampled_from([0, 1, 33, 512, 700]),
    is_chain=st.booleans(),
)
def test_sum_mask_votes_equals_descending_each_tree(
    seed, split_counts, threshold_count, class_count, row_count, is_chain
):
    rng = np.random.default_rng(seed)
    thresholds = np.arange(threshold_count) - 7.0
    trees = [grow_random_tree(rng, n, thresholds, class_count, is_chain) for n in split_counts]
    rows = rng.integers(-20, 2 * threshold_count, (row_count, FEATURE_COUNT)).astype("f4") / 2
    program = build_mask_program(pack_trees(trees), FEATURE_COUNT, class_count)
    expected = sum(descend_tree(tree, rows) for tree in trees)
    np.testing.assert_array_equal(sum_mask_votes(program, rows), expected)


@pytest.mark.parametrize(("split_count", "threshold_count"), [(3_000, 400), (4_000, 10)])
def test_build_mask_program_declines_many_thresholds_and_large_trees(split_count, threshold_count):
    tree = grow_random_tree(np.random.default_rng(0), split_count, np.arange(threshold_count), 2)
    assert build_mask_program(pack_trees([tree]), FEATURE_COUNT, 2) is None


def test_validate_tree_arrays_rejects_a_shared_child():
    tree = grow_random_tree(np.random.default_rng(0), 3, np.zeros(1), 2, is_chain=True)
    arrays = pack_trees([tree])
    _validate_tree_arrays(arrays, FEATURE_COUNT, 2)
    arrays["child"][2] = arrays["child"][4]
    with pytest.raises(ValueError, match="invalid for 3 features"):
        _validate_tree_arrays(arrays, FEATURE_COUNT, 2)
