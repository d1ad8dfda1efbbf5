"""The array format of decision trees, used by random forests and gradient boosting.

The nodes of all trees are concatenated, each tree in breadth-first order. A row moves from a node
to `child`, or to `child + 1` if its feature exceeds `threshold`. A leaf is its own child and has
an infinite threshold. It adds `vote_values` to `vote_classes`, over the range from
`vote_starts[node]` to `vote_starts[node + 1]`.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from silvamap.models.input_schema import InputSchema
from silvamap.models.options.tabular import TabularOptions
from silvamap.models.predictor import NamedArrays
from silvamap.models.tabular.base import TabularPredictor, count_features
from silvamap.ops.cpu.tree_masks import MaskProgram, build_mask_program, sum_mask_votes
from silvamap.ops.cpu.tree_traversal import encode_sortable_floats, traverse_trees

_INDEX_ARRAY_NAMES = ("roots", "feature", "child", "vote_starts", "vote_classes")
# In the order of the parameters of `traverse_trees`.
_ARRAY_NAMES = (
    "roots",
    "feature",
    "threshold",
    "child",
    "vote_starts",
    "vote_classes",
    "vote_values",
)


class Tree(NamedTuple):
    """One tree in the layout of scikit-learn and XGBoost. Node 0 is the root."""

    left: np.ndarray  # child node indices; -1 at a leaf
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray  # a row goes left if feature <= threshold
    votes: np.ndarray  # (nodes, classes); read only at leaves


def pack_trees(trees: Iterable[Tree]) -> NamedArrays:
    """Convert `trees` to the array format of this module."""
    packed_trees = []
    root_index = 0
    for tree in trees:
        packed_trees.append(_pack_tree(tree, root_index))
        root_index += len(packed_trees[-1]["child"])
    arrays = {name: np.concatenate([tree[name] for tree in packed_trees]) for name in _ARRAY_NAMES}
    arrays["vote_starts"] = np.append(0, arrays["vote_starts"].cumsum())
    return {
        name: array.astype(np.uint32 if name in _INDEX_ARRAY_NAMES else np.float32)
        for name, array in arrays.items()
    }


def _pack_tree(tree: Tree, root_index: int) -> NamedArrays:
    """Return the arrays of one tree, with per-node vote counts in `vote_starts`."""
    levels = [np.zeros(1, np.intp)]
    while len(splits := levels[-1][tree.left[levels[-1]] >= 0]):
        levels.append(np.stack([tree.left[splits], tree.right[splits]], axis=1).ravel())
    order = np.concatenate(levels)
    is_leaf = tree.left[order] < 0
    child = np.where(is_leaf, np.arange(len(order)), 2 * np.cumsum(~is_leaf) - 1)
    # Round down, so that float32 features compare as they do with the exact threshold.
    exact = tree.threshold[order]
    rounded = exact.astype(np.float32)
    rounded = np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    votes = tree.votes[order] * is_leaf[:, None]
    return {
        "roots": np.array([root_index]),
        "feature": np.where(is_leaf, 0, tree.feature[order]),
        "threshold": np.where(is_leaf, np.inf, rounded),
        "child": child + root_index,
        "vote_starts": np.count_nonzero(votes, axis=1),
        "vote_classes": votes.nonzero()[1],
        "vote_values": votes[votes != 0],
    }


class TreePredictor(TabularPredictor):
    """The base class of tree ensembles. It evaluates them on bit masks where it can."""

    def __init__(
        self,
        options: TabularOptions,
        schema: InputSchema,
        arrays: NamedArrays,
        class_count: int,
        thread_count: int,
    ) -> None:
        super().__init__(options, schema, arrays, class_count, thread_count)
        self._feature_count = count_features(schema, options)
        _validate_tree_arrays(arrays, self._feature_count, class_count)
        self.parameter_count = len(arrays["child"])

    def sum_votes(self, features: np.ndarray) -> np.ndarray:
        """Return (rows, classes): the sum over the trees of the leaf that each row reaches."""
        features = np.ascontiguousarray(features, np.float32)
        features = features.reshape(len(features), self._feature_count)
        if self._mask_program:
            return sum_mask_votes(self._mask_program, features)
        arguments: list[Any] = [
            encode_sortable_floats(features),
            *self._traversal_arrays,
            self.class_count,
        ]
        return traverse_trees(*arguments)

    @cached_property
    def _mask_program(self) -> MaskProgram | None:
        return build_mask_program(self.arrays, self._feature_count, self.class_count)

    @cached_property
    def _traversal_arrays(self) -> list[Any]:
        arrays = {**self.arrays, "threshold": encode_sortable_floats(self.arrays["threshold"])}
        return [arrays[name] for name in _ARRAY_NAMES]


def _validate_tree_arrays(arrays: NamedArrays, feature_count: int, class_count: int) -> None:
    """Check that every traversal terminates in bounds. The kernels do no bounds checking."""
    index_arrays = [arrays[name] for name in _INDEX_ARRAY_NAMES]
    roots, feature, child, vote_starts, vote_classes = index_arrays
    node_indices = np.arange(len(child))
    is_leaf = (child == node_indices) & (arrays["threshold"] == np.inf)
    if not (
        all(array.dtype == np.uint32 and array.ndim == 1 for array in index_arrays)
        and arrays["threshold"].shape == child.shape == feature.shape
        and (is_leaf | ((child > node_indices) & (child < len(child) - 1))).all()
        and roots.max() < len(child) == len(vote_starts) - 1
        and _has_disjoint_trees(roots, child, is_leaf)
        and feature.max() < feature_count
        and not np.isnan(arrays["threshold"]).any()
        and vote_starts[0] == 0
        and (vote_starts[1:] >= vote_starts[:-1]).all()
        and vote_starts[-1] == len(vote_classes) == len(arrays["vote_values"])
        and vote_classes.max(initial=0) < class_count
    ):
        raise ValueError(
            f"the tree arrays are invalid for {feature_count} features and {class_count} classes"
        )


def _has_disjoint_trees(roots: np.ndarray, child: np.ndarray, is_leaf: np.ndarray) -> bool:
    """Return whether each node is a root, or the child of exactly one node of its own tree."""
    splits = np.flatnonzero(~is_leaf)
    references = np.concatenate([roots, child[splits], child[splits] + 1])
    tree_indices = np.bincount(roots, minlength=len(child)).cumsum()
    return bool(
        (np.bincount(references, minlength=len(child)) == 1).all()
        and (np.diff(roots.astype(int)) > 0).all()
        and (tree_indices[splits] == tree_indices[child[splits] + 1]).all()
    )
