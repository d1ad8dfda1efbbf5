"""A sparse branch's token selection and update, with their gradients. A program is one pixel.

`slots` holds each token's index among the selected tokens, or -1.
"""

# Triton reads annotations as the types of a launch, and compiles only a subset of Python.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked,assignment"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from silvamap.ops.gpu.launch import launch_kernel
from silvamap.ops.gpu.primitives import sigmoid

_VALUES_PER_WARP = 1024


@triton.jit
def _locate_tokens(
    tokens, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
):  # fmt: skip
    """Return the pointers to this pixel's (length, width) values, and their mask."""
    position, column = tl.arange(0, BLOCK[0])[:, None], tl.arange(0, BLOCK[1])[None, :]
    offsets = position + column * LENGTH if TRANSPOSED else position * WIDTH + column
    pointers = tokens + tl.program_id(0).to(tl.int64) * (LENGTH * WIDTH) + offsets
    return pointers, (position < LENGTH) & (column < WIDTH)


@triton.jit
def _locate_selected(
    selected, slot, SELECTED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Return the pointers to each token's row in `selected`, and their mask."""
    slot, column = slot.to(tl.int32)[:, None], tl.arange(0, BLOCK[1])[None, :]
    pointers = (
        selected + tl.program_id(0).to(tl.int64) * (SELECTED * WIDTH) + (slot * WIDTH + column)
    )
    return pointers, (slot >= 0) & (slot < SELECTED) & (column < WIDTH)


@triton.jit
def _locate_row(table, COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Return the pointers to this pixel's `COUNT` values, and their mask."""
    index = tl.arange(0, BLOCK_SIZE)
    return table + tl.program_id(0).to(tl.int64) * COUNT + index, index < COUNT


@triton.jit
def _select_tokens(
    tokens, weight, bias, affinity, selected, gates, slots, grad_tokens, grad_terms,
    EPSILON: tl.constexpr, SELECTED: tl.constexpr, LENGTH: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Write the `SELECTED` best tokens, normalised, and each token's gate and slot.

    With `grad_tokens`, read the gradients of `selected` and `gates` from those arguments instead.
    `grad_terms` (4, pixels, width) then receives the terms of the gradients of `weight` and `bias`,
    and the two factors of the gradient of `affinity`.
    """
    pointers, mask = _locate_tokens(tokens, LENGTH, WIDTH, BLOCK, TRANSPOSED)
    values, column = tl.load(pointers, mask, 0.0).to(tl.float32), tl.arange(0, BLOCK[1])
    is_column = column < WIDTH
    gain = tl.load(weight + column, is_column, 0.0)[None, :]
    centred = tl.where(mask, values - tl.sum(values, 1)[:, None] * (1 / WIDTH), 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) * (1 / WIDTH) + EPSILON)[:, None]
    standardized = centred * scale
    normed = tl.where(
        mask, standardized * gain + tl.load(bias + column, is_column, 0.0)[None, :], 0.0
    )
    entries = affinity + column[:, None] * WIDTH + column[None, :]
    matrix = tl.load(entries, is_column[:, None] & is_column[None, :], 0.0)
    mean = tl.sum(normed, 0) * (1 / LENGTH)
    query = tl.sum(mean[:, None] * matrix, 0)[None, :]
    scores = tl.sum(normed * query, 1)
    gate = sigmoid(scores)
    gates, is_token = _locate_row(gates, LENGTH, BLOCK[0])
    slots, _ = _locate_row(slots, LENGTH, BLOCK[0])

    if grad_tokens is None:
        # As in a stable descending sort: NaN ranks first, and ties go to the lower index.
        keys = tl.where(is_token, tl.where(scores == scores, scores, float("inf")), -float("inf"))
        position, own, other = tl.arange(0, BLOCK[0]), keys[:, None], keys[None, :]
        precedes = tl.where(position[None, :] < position[:, None], other >= own, other > own)
        is_chosen = tl.sum(precedes.to(tl.int32), 1) < SELECTED
        slot = tl.where(is_chosen, tl.cumsum(is_chosen.to(tl.int32), 0) - 1, -1)
        tl.store(gates, gate, is_token)
        tl.store(slots, slot, is_token)
        rows, is_selected = _locate_selected(selected, slot, SELECTED, WIDTH, BLOCK)
        tl.store(rows, normed, is_selected)
    else:
        slot = tl.load(slots, is_token, -1)
        rows, is_selected = _locate_selected(selected, slot, SELECTED, WIDTH, BLOCK)
        grad_scores = (tl.load(gates, is_token, 0.0) * gate * (1.0 - gate))[:, None]
        grad_query = tl.sum(grad_scores * normed, 0)
        grad_mean = tl.sum(matrix * grad_query[None, :], 1)[None, :]
        grad_normed = tl.load(rows, is_selected, 0.0).to(tl.float32) + grad_scores * query
        grad_normed = tl.where(mask, grad_normed + grad_mean * (1 / LENGTH), 0.0)
        grad = grad_normed * gain
        grad -= (
            tl.sum(grad, 1)[:, None] + standardized * tl.sum(grad * standardized, 1)[:, None]
        ) / WIDTH
        tl.store(_locate_tokens(grad_tokens, LENGTH, WIDTH, BLOCK)[0], grad * scale, mask)
        terms = tl.sum(grad_normed * standardized, 0), tl.sum(grad_normed, 0), mean, grad_query
        first, _ = _locate_row(grad_terms, WIDTH, BLOCK[1])
        for index in tl.static_range(4):
            tl.store(
                first + tl.num_programs(0).to(tl.int64) * index * WIDTH, terms[index], is_column
            )


@triton.jit
def _add_updates(
    tokens, updates, gates, slots, out, grad_updates, grad_gates, SELECTED: tl.constexpr,
    LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Write `tokens` plus their gated `updates`. Without `out`, `tokens` is the sum's gradient."""
    pointers, mask = _locate_tokens(tokens, LENGTH, WIDTH, BLOCK, TRANSPOSED)
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    gates, is_token = _locate_row(gates, LENGTH, BLOCK[0])
    gate = tl.load(gates, is_token, 0.0)[:, None]
    slot = tl.load(_locate_row(slots, LENGTH, BLOCK[0])[0], is_token, -1)
    rows, is_selected = _locate_selected(updates, slot, SELECTED, WIDTH, BLOCK)
    update = tl.load(rows, is_selected, 0.0).to(tl.float32)
    if out is not None:
        tl.store(_locate_tokens(out, LENGTH, WIDTH, BLOCK)[0], values + update * gate, mask)
    else:
        rows, _ = _locate_selected(grad_updates, slot, SELECTED, WIDTH, BLOCK)
        tl.store(rows, values * gate, is_selected)
        tl.store(_locate_row(grad_gates, LENGTH, BLOCK[0])[0], tl.sum(values * update, 1), is_token)


def _launch_per_pixel(
    kernel: Any, selected_count: int, tokens: Tensor, *others: Any, **options: Any
) -> None:
    """Read `tokens` in place if it is contiguous, or is the transpose of a contiguous tensor."""
    pixel_count, length, width = tokens.shape
    is_transposed = not tokens.is_contiguous() and tokens.mT.is_contiguous()
    block = triton.next_power_of_2(length), triton.next_power_of_2(width)
    options |= {"SELECTED": selected_count, "LENGTH": length, "WIDTH": width, "BLOCK": block}
    options["num_warps"] = max(max(block) ** 2 // _VALUES_PER_WARP, 1)
    tokens = tokens if is_transposed else tokens.contiguous()
    launch_kernel(kernel, (pixel_count,), tokens, *others, TRANSPOSED=is_transposed, **options)


class _SelectionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, selected_count: int, epsilon: float, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """`inputs` are the tokens, the norm's weight and bias, and the affinity."""
        tokens = inputs[0]
        selected = tokens.new_empty(len(tokens), selected_count, tokens.shape[2])
        gates = tokens.new_empty(tokens.shape[:2], dtype=torch.float32)
        slots = tokens.new_empty(tokens.shape[:2], dtype=torch.int8)
        arguments = *inputs[1:], selected, gates, slots, None, None
        _launch_per_pixel(_select_tokens, selected_count, tokens, *arguments, EPSILON=epsilon)
        ctx.save_for_backward(*inputs, slots)
        ctx.epsilon = epsilon
        return selected, gates, slots

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_selected: Tensor, grad_gates: Tensor, _: Any) -> tuple[Any, ...]:
        *inputs, slots = ctx.saved_tensors
        tokens, selected_count = inputs[0], grad_selected.shape[1]
        grad_tokens = tokens.new_empty(tokens.shape)
        terms = tokens.new_empty(4, len(tokens), tokens.shape[2], dtype=torch.float32)
        arguments = grad_selected.contiguous(), grad_gates.contiguous(), slots, grad_tokens, terms
        _launch_per_pixel(_select_tokens, selected_count, *inputs, *arguments, EPSILON=ctx.epsilon)
        return None, None, grad_tokens, *terms[:2].sum(1), terms[2].T @ terms[3]


class _AdditionFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, updates: Tensor, gates: Tensor, slots: Tensor) -> Tensor:
        updates, out = updates.contiguous(), tokens.new_empty(tokens.shape)
        _launch_per_pixel(
            _add_updates, updates.shape[1], tokens, updates, gates, slots, out, None, None
        )
        ctx.save_for_backward(updates, gates, slots)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        updates, gates, slots = ctx.saved_tensors
        grads = torch.empty_like(updates), torch.empty_like(gates)
        _launch_per_pixel(_add_updates, updates.shape[1], grad, updates, gates, slots, None, *grads)
        return grad, *grads, None


def select_tokens(
    tokens: Tensor, norm: nn.LayerNorm, affinity: Tensor, selected_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best-scoring tokens after `norm`, in order, and every token's gate and slot."""
    return _SelectionFunction.apply(
        selected_count, norm.eps, tokens, norm.weight, norm.bias, affinity
    )


def add_updates(tokens: Tensor, updates: Tensor, gates: Tensor, slots: Tensor) -> Tensor:
    """Return `tokens` plus the gated `updates` of those that `select_tokens` selected."""
    return _AdditionFunction.apply(tokens, updates, gates, slots)
