"""The spatial branch's neighbour search: cosines within each window, and their ranking."""

# Triton reads annotations as the types of a launch, and compiles only a subset of Python.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked,assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from silvamap.ops.gpu.launch import launch_kernel

_VALUES_PER_PROGRAM = 4096  # adjacent windows in one program share their pixels in the L1 cache
_MAX_KEY = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["window_count", "column_count"])
def _compute_cosines(
    unit_tokens, corner_indices, out, window_count, column_count,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    window = tl.program_id(0).to(tl.int64) * BLOCK[0] + tl.arange(0, BLOCK[0])[:, None, None]
    x, channel = tl.arange(0, BLOCK[1])[None, :, None], tl.arange(0, BLOCK[2])[None, None, :]
    is_pixel = (window < window_count) & (x < SIZE)
    corner = tl.load(corner_indices + window, window < window_count, 0)
    centre_index = corner + SIZE // 2 * (column_count + 1)
    centre = tl.load(unit_tokens + centre_index * WIDTH + channel, channel < WIDTH, 0.0)
    for y in range(SIZE):
        pointer = unit_tokens + (corner + y * column_count + x) * WIDTH + channel
        neighbours = tl.load(pointer, is_pixel & (channel < WIDTH), 0.0)
        cosines = tl.sum(neighbours * centre, 2, keep_dims=True)
        tl.store(out + (window * SIZE + y) * SIZE + x, cosines, is_pixel)


def compute_cosines(
    unit_tokens: Tensor, corner_indices: Tensor, column_count: int, patch_size: int
) -> Tensor:
    """Return the cosines (windows, size²) between each window's pixels and its centre.

    `unit_tokens` is (pixels, width), for a tile of `column_count` columns, and `corner_indices`
    holds the index of each window's first pixel.
    """
    width, out = unit_tokens.shape[1], unit_tokens.new_empty(len(corner_indices), patch_size**2)
    row_block = triton.next_power_of_2(patch_size), triton.next_power_of_2(width)
    block = max(_VALUES_PER_PROGRAM // (row_block[0] * row_block[1]), 1), *row_block
    arguments = unit_tokens.contiguous(), corner_indices, out, len(corner_indices), column_count
    grid = (triton.cdiv(len(corner_indices), block[0]),)
    launch_kernel(_compute_cosines, grid, *arguments, SIZE=patch_size, WIDTH=width, BLOCK=block)
    return out


@triton.jit
def _select_neighbours(
    cosines, out, COUNT: tl.constexpr, SELECTED: tl.constexpr, BLOCK: tl.constexpr
):
    window, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(cosines + window * COUNT + index, index < COUNT, 0.0).to(tl.float32)
    # Integers in the order of the values: a warp reduces integers in one instruction.
    bits = tl.abs(values).to(tl.int32, bitcast=True)
    keys = tl.where(index == COUNT // 2, _MAX_KEY, tl.where(values < 0, -bits, bits))
    keys = tl.where(index < COUNT, keys, -_MAX_KEY)
    for rank in range(SELECTED):
        best = tl.min(tl.where(keys == tl.max(keys, 0), index, BLOCK), 0)
        tl.store(out + window * SELECTED + (SELECTED - 1 - rank), best)
        keys = tl.where(index == best, -_MAX_KEY, keys)


def select_neighbours(cosines: Tensor, selected_count: int) -> Tensor:
    """Compute `SpatialBranch.select_neighbours`."""
    window_count, count = cosines.shape
    out = cosines.new_empty(window_count, selected_count, dtype=torch.int64)
    block = triton.next_power_of_2(count)
    options = {"COUNT": count, "SELECTED": selected_count, "BLOCK": block, "num_warps": 1}
    launch_kernel(_select_neighbours, (window_count,), cosines.contiguous(), out, **options)
    return out
