"""Decision tree evaluation on bit masks: each split is applied to 512 rows at once.

Hand-written because it is several times faster than descending row by row, for trees of up to
thousands of nodes. The method has three steps:

1. Each value is replaced by its rank among its feature's thresholds. A rank has two digits, and a
   table holds the mask of the rows whose digit reaches each value. Any comparison with a threshold
   then takes three masks.
2. Leaves are numbered from left to right, so that a split is the boundary `j` between two of them.
   The split yields the mask of the rows whose leaf number is at least `j`.
3. Bit `b` of the Gray code of a row's leaf number is the parity of the boundaries that it has
   passed and that have `b` trailing zeros. That code indexes the votes.

Masks are stored as float32 vectors, of which only the bits matter. This module does not import
torch.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir

from silvamap.ops.cpu.runtime import (
    add_inlined_source_hash,
    allocate_aligned,
    allocate_zeros,
    count_blocks,
)
from silvamap.ops.cpu.simd import (
    VectorValue,
    broadcast_scalar,
    create_vector_loader,
    intrinsic,
    store,
    vectorize_inline,
)

MAX_TREE_NODE_COUNT = 7_000  # at this size `tree_traversal` is about equally fast
_LANE_COUNT = 16  # also the radix of a rank, and the bits of a leaf code
_ROW_COUNT = 32 * _LANE_COUNT
_MAX_THRESHOLD_COUNT = _LANE_COUNT**2 - 1
_MASKS_PER_FEATURE = 2 * _LANE_COUNT + 1  # the high digit's, an empty one, and the low digit's
_FULL_SLOT, _EMPTY_SLOT = 0, 1  # the other slots hold one mask for each depth

uint64: Any = numba.uint64  # compiled code calls it as a cast, which its type stub does not allow
_load = create_vector_loader(_LANE_COUNT)


class MaskProgram(NamedTuple):
    """Trees in the form that `sum_mask_votes` reads.

    Attributes:
        thresholds: (features, 17, 16): each feature's, ascending and padded with infinity, and
            then every sixteenth of them.
        splits: uint32 (splits, 6), depth first, as offsets of masks: the high and the low digit of
            the threshold; the boundaries before, after and at the split; its bit of the leaf code.
        extents: (trees + 1, 2): each tree's first split and first entry of `vote_indices`.
        vote_indices: uint32, by leaf code: where its votes start in `votes`.
        votes: `class_count` values for each leaf. Leaves with one whole vote share theirs.
        class_count: The number of classes.
    """

    thresholds: np.ndarray
    splits: np.ndarray
    extents: np.ndarray
    vote_indices: np.ndarray
    votes: np.ndarray
    class_count: int


def build_mask_program(
    arrays: dict[str, np.ndarray], feature_count: int, class_count: int
) -> MaskProgram | None:
    """Convert the arrays of `models.tabular.tree_arrays`, in which no nodes share a child.

    Returns:
        None if a tree exceeds `MAX_TREE_NODE_COUNT`, or a feature has over 255 thresholds. Trees
        that were grown on binned features have fewer.
    """
    roots, child = arrays["roots"], arrays["child"]
    if np.diff(roots, append=len(child)).max() > MAX_TREE_NODE_COUNT:
        return None
    split_nodes, slots, extents, leaf_nodes = _order_depth_first(roots, child)
    features = arrays["feature"][split_nodes]
    order = np.argsort(features.astype(np.min_scalar_type(feature_count)), stable=True)
    ends = np.bincount(features, minlength=feature_count).cumsum()
    thresholds = np.full((feature_count, _LANE_COUNT + 1, _LANE_COUNT), np.inf, np.float32)
    ranks = np.zeros(len(features), np.uint32)  # the least that goes right
    for table, indices in zip(thresholds, np.split(order, ends[:-1]), strict=True):
        values = arrays["threshold"][split_nodes[indices]]
        distinct_values = np.unique(values)
        if len(distinct_values) > _MAX_THRESHOLD_COUNT:
            return None
        table.flat[: len(distinct_values)] = distinct_values
        table[-1] = table[:-1, -1]
        ranks[indices] = np.searchsorted(distinct_values, values, "right")
    high_masks = features * _MASKS_PER_FEATURE + ranks // _LANE_COUNT
    low_masks = features * _MASKS_PER_FEATURE + _LANE_COUNT + 1 + ranks % _LANE_COUNT
    splits = np.column_stack([high_masks, low_masks, slots]) * _LANE_COUNT
    vote_indices, votes = _build_vote_table(arrays, class_count)
    return MaskProgram(thresholds, splits, extents, vote_indices[leaf_nodes], votes, class_count)


def sum_mask_votes(program: MaskProgram, features: np.ndarray) -> np.ndarray:
    """Return the votes (rows, classes) for float32 `features` (rows, features).

    Votes are summed in the order of the trees, and a row's do not depend on the other rows.
    """
    masks = allocate_aligned(features.shape[1] * _MASKS_PER_FEATURE * _LANE_COUNT)
    boundaries = allocate_aligned((MAX_TREE_NODE_COUNT // 2 + 2) * _LANE_COUNT)
    boundaries.view(np.int32).reshape(-1, _LANE_COUNT)[[_FULL_SLOT, _EMPTY_SLOT]] = [[-1], [0]]
    code_bits = allocate_aligned(_LANE_COUNT**2)
    group_count = count_blocks(len(features), _ROW_COUNT)
    vector_count = count_blocks(program.class_count, _LANE_COUNT)
    sums = allocate_zeros(group_count, vector_count, _ROW_COUNT * _LANE_COUNT)
    trees = program.splits, program.extents, program.vote_indices, program.votes
    for group in range(group_count):
        rows = features[group * _ROW_COUNT : (group + 1) * _ROW_COUNT]
        _fill_digit_masks(rows, program.thresholds, masks.view(np.uint32))
        _add_tree_votes(*trees, masks, boundaries, code_bits, sums[group])
    votes = sums.reshape(group_count, vector_count, _ROW_COUNT, _LANE_COUNT).swapaxes(1, 2)
    return votes.reshape(-1, vector_count * _LANE_COUNT)[: len(features), : program.class_count]


def _build_vote_table(
    arrays: dict[str, np.ndarray], class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's index into `MaskProgram.votes`, and those votes."""
    vote_counts = np.diff(arrays["vote_starts"])
    nodes = np.repeat(np.arange(len(vote_counts)), vote_counts)
    classes, values = arrays["vote_classes"], arrays["vote_values"]
    # The first rows are one-hot, and the next is zero.
    rows = np.full(len(vote_counts), class_count)
    is_shared = (vote_counts[nodes] == 1) & (values == 1)
    rows[nodes[is_shared]] = classes[is_shared]
    has_own_row = (vote_counts > 0) & (rows == class_count)
    rows[has_own_row] += 1 + np.arange(has_own_row.sum())
    # Vector loads read past the last row.
    votes = np.zeros((rows.max(initial=class_count) + 1) * class_count + _LANE_COUNT, np.float32)
    votes[rows[nodes] * class_count + classes] = values
    return (rows * class_count).astype(np.uint32), votes


@numba.njit(nogil=True, cache=True, boundscheck=True)
def _order_depth_first(
    roots: np.ndarray, child: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the splits' nodes, their last four columns, the `extents` and the leaves by code."""
    leaf_counts = np.ones(len(child), np.int64)
    for index in range(len(child) - 1, -1, -1):
        if child[index] != index:
            leaf_counts[index] = leaf_counts[child[index]] + leaf_counts[child[index] + 1]
    split_nodes = np.zeros(len(child) // 2, np.int64)
    slots = np.zeros((len(child) // 2, 4), np.uint32)
    extents = np.zeros((len(roots) + 1, 2), np.int64)
    leaf_nodes = np.zeros(len(child), np.int64)
    split_count = code_count = 0
    for tree, root in enumerate(roots):
        # A node, its first leaf, the slots of its two boundaries, and the first free slot.
        stack = [(np.int64(root), 0, _FULL_SLOT, _EMPTY_SLOT, _EMPTY_SLOT + 1)]
        while stack:
            node, first_leaf, before, after, slot = stack.pop()
            left = np.int64(child[node])
            if left == node:
                leaf_nodes[code_count + (first_leaf ^ first_leaf >> 1)] = node
                continue
            boundary = first_leaf + leaf_counts[left]
            bit = 0
            while not boundary >> bit & 1:
                bit += 1
            split_nodes[split_count] = node
            for column, value in enumerate((before, after, slot, bit)):
                slots[split_count, column] = value
            split_count += 1
            stack.append((left + 1, boundary, slot, after, slot + 1))
            stack.append((left, first_leaf, before, slot, slot + 1))
        tree_code_count = 1
        while tree_code_count < leaf_counts[root]:
            tree_code_count *= 2
        code_count += tree_code_count
        extents[tree + 1, 0], extents[tree + 1, 1] = split_count, code_count
    return split_nodes[:split_count], slots[:split_count], extents, leaf_nodes[:code_count]


@numba.njit(nogil=True, cache=True)
@add_inlined_source_hash
def _fill_digit_masks(rows: np.ndarray, thresholds: np.ndarray, masks: np.ndarray) -> None:
    """Row `r` is bit `r // 32` of half word `r % 32`, so that consecutive rows share no word."""
    table_size = _MASKS_PER_FEATURE * _LANE_COUNT
    for feature in range(rows.shape[1]):
        table = masks[feature * table_size : (feature + 1) * table_size]
        table.fill(0)
        half_words = table.view(np.uint16).reshape(_MASKS_PER_FEATURE, 2 * _LANE_COUNT)
        column = thresholds[feature]
        coarse_thresholds = _load(column, (_LANE_COUNT, 0))
        for row in range(uint64(len(rows))):
            value = rows[row, uint64(feature)]
            high = _count_below(coarse_thresholds, value)
            low = _count_below(_load(column, (np.int64(high), 0)), value)
            word, bit = row & uint64(31), np.uint16(uint64(1) << (row >> uint64(5)))
            half_words[high, word] |= bit
            half_words[low + uint64(_LANE_COUNT + 1), word] |= bit
        vectors = table.view(np.float32)
        for first_mask in (0, _LANE_COUNT + 1):
            reached = _load(vectors, (_LANE_COUNT * _LANE_COUNT,))  # the empty mask
            for digit in range(_LANE_COUNT - 1, -1, -1):
                index = ((first_mask + digit) * _LANE_COUNT,)
                reached = _toggle_bits(reached, _load(vectors, index))
                store(vectors, index, reached)


@numba.njit(nogil=True, cache=True)
@add_inlined_source_hash
def _add_tree_votes(
    splits: np.ndarray,
    extents: np.ndarray,
    vote_indices: np.ndarray,
    votes: np.ndarray,
    masks: np.ndarray,
    boundaries: np.ndarray,
    code_bits: np.ndarray,
    sums: np.ndarray,
) -> None:
    row_codes = code_bits.view(np.uint16)
    offsets = splits.ravel()
    for tree in range(len(extents) - 1):
        code_bits.fill(0)
        for split in range(6 * extents[tree, 0], 6 * extents[tree + 1, 0], 6):
            high = np.int64(offsets[uint64(split)])
            is_right = _merge_masks(
                _load(masks, (high + _LANE_COUNT,)),
                _load(masks, (high,)),
                _load(masks, (np.int64(offsets[uint64(split + 1)]),)),
            )
            before = _load(boundaries, (np.int64(offsets[uint64(split + 2)]),))
            after = _load(boundaries, (np.int64(offsets[uint64(split + 3)]),))
            passed = _merge_masks(after, before, is_right)
            store(boundaries, (np.int64(offsets[uint64(split + 4)]),), passed)
            bit_index = (np.int64(offsets[uint64(split + 5)]),)
            store(code_bits, bit_index, _toggle_bits(_load(code_bits, bit_index), passed))
        tree_votes = vote_indices[extents[tree, 1] : extents[tree + 1, 1]]
        _transpose_bits(code_bits)
        for vector in range(len(sums)):
            vector_sums, vector_votes = sums[vector], votes[vector * _LANE_COUNT :]
            for row in range(_ROW_COUNT):
                leaf_votes = _load(vector_votes, (np.int64(tree_votes[row_codes[uint64(row)]]),))
                index = (row * _LANE_COUNT,)
                store(vector_sums, index, _load(vector_sums, index) + leaf_votes)


@intrinsic
def _transpose_bits(typing_context: Any, array: Any) -> Any:
    """Transpose in place the 16 × 16 bits that each half word forms across 16 vectors."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector_type = ir.VectorType(ir.IntType(32), _LANE_COUNT)
        data = context.make_array(array)(context, builder, values[0]).data
        start = builder.bitcast(data, vector_type.as_pointer())
        pointers = [builder.gep(start, [ir.IntType(32)(index)]) for index in range(_LANE_COUNT)]
        vectors = [builder.load(pointer, align=4) for pointer in pointers]
        for distance, mask in ((8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
            for first in (index for index in range(_LANE_COUNT) if not index & distance):
                second = first + distance
                shifted = builder.lshr(vectors[first], vector_type(distance))
                swapped = builder.and_(builder.xor(shifted, vectors[second]), vector_type(mask))
                vectors[second] = builder.xor(vectors[second], swapped)
                vectors[first] = builder.xor(
                    vectors[first], builder.shl(swapped, vector_type(distance))
                )
        for vector, pointer in zip(vectors, pointers, strict=True):
            builder.store(vector, pointer, align=4)

    return numba.void(array), lower


@intrinsic
def _count_below(typing_context: Any, thresholds: Any, value: Any) -> Any:
    """Return how many lanes of `thresholds` are below the scalar `value`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        limit = broadcast_scalar(builder, values[1], _LANE_COUNT)
        bits = builder.bitcast(builder.fcmp_ordered("<", values[0], limit), ir.IntType(_LANE_COUNT))
        return builder.ctpop(builder.zext(bits, ir.IntType(64)))

    return numba.uint64(thresholds, numba.float32), lower


def _get_bits(vector: VectorValue) -> Any:
    return vector.builder.bitcast(vector.value, ir.VectorType(ir.IntType(32), vector.lane_count))


@vectorize_inline
def _merge_masks(either: VectorValue, first: VectorValue, second: VectorValue) -> VectorValue:
    """Return `either | first & second`."""
    builder = either.builder
    bits = builder.or_(_get_bits(either), builder.and_(_get_bits(first), _get_bits(second)))
    return VectorValue(builder, builder.bitcast(bits, either.value.type))


@vectorize_inline
def _toggle_bits(mask: VectorValue, toggled: VectorValue) -> VectorValue:
    builder = mask.builder
    bits = builder.xor(_get_bits(mask), _get_bits(toggled))
    return VectorValue(builder, builder.bitcast(bits, mask.value.type))
