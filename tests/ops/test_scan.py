import math

import pytest
import torch
from support.scans import (
    SERIES_NAMES,
    assert_results_close,
    assert_scan_matches,
    compute_scan_results,
    create_scan_inputs,
    list_compiled_backends,
    parametrize_compiled_backends,
    parametrize_native_backends,
    requires_gpu,
    set_thread_count,
)
from torch.nn import functional

from silvamap.ops import selective_scan

parametrize_all_backends = pytest.mark.parametrize(
    ("backend", "device"), [("reference", "cpu"), *list_compiled_backends()]
)


@parametrize_all_backends
def test_selective_scan_uses_first_order_input_discretization(backend, device):
    ones = torch.ones(1, 3, 1, device=device)
    A = torch.full((1, 1), -math.log(2), device=device)
    y = selective_scan(ones, ones, A, ones, ones, backend=backend)
    assert y.flatten().tolist() == pytest.approx([1, 1.5, 1.75])


def test_reference_scan_passes_gradcheck():
    inputs = [x.double().requires_grad_() for x in create_scan_inputs(2, 3, 2, 2).values()]
    assert torch.autograd.gradcheck(lambda *x: selective_scan(*x, True), inputs)


@parametrize_compiled_backends
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1),
        (3, 2, 46, 16),
        (5, 23, 64, 16),
        (2, 9, 130, 4),
        (2, 17, 33, 64),
        (1, 784, 8, 16),
    ],
)
def test_selective_scan_matches_reference(shape, backend, device):
    assert_scan_matches(create_scan_inputs(*shape, device=device), backend)


def test_selective_scan_matches_reference_on_random_shapes():
    hypothesis = pytest.importorskip("hypothesis")
    sizes = [hypothesis.strategies.integers(1, max_size) for max_size in (4, 20, 140, 40)]

    @hypothesis.settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @hypothesis.given(hypothesis.strategies.tuples(*sizes))
    def check_shape(shape):
        assert_scan_matches(create_scan_inputs(*shape), "numba")

    check_shape()


@parametrize_compiled_backends
@pytest.mark.parametrize("omitted", ["D", "z", "delta_bias", "softplus"])
def test_selective_scan_allows_omitted_arguments(omitted, backend, device):
    inputs = create_scan_inputs(2, 5, 7, 4, device=device)
    inputs.pop(omitted, None)
    if omitted == "softplus":
        inputs["delta"], inputs["delta_bias"] = inputs["delta"].abs(), inputs["delta_bias"].abs()
    assert_scan_matches(inputs, backend, delta_softplus=omitted != "softplus")


@parametrize_compiled_backends
def test_selective_scan_accepts_noncontiguous_inputs(backend, device):
    inputs = {
        name: x.repeat_interleave(2, -1)[..., ::2]
        for name, x in create_scan_inputs(3, 5, 6, 4, device=device).items()
    }
    inputs["u"] = inputs["u"].transpose(0, 1).contiguous().transpose(0, 1)
    inputs["B"] = inputs["B"][:1].contiguous().expand(3, -1, -1)
    assert_scan_matches(inputs, backend)


@parametrize_all_backends
def test_selective_scan_is_causal_within_each_sequence(backend, device):
    inputs = create_scan_inputs(3, 9, 5, 4, device=device)
    before = selective_scan(**inputs, delta_softplus=True, backend=backend)
    for name in SERIES_NAMES:
        inputs[name][1, 4] += 1
    changed = (selective_scan(**inputs, delta_softplus=True, backend=backend) != before).any(2)
    assert changed.nonzero().tolist() == [[1, t] for t in range(4, 9)]


@parametrize_all_backends
def test_selective_scan_is_linear_in_u_with_skip_connection(backend, device):
    inputs = create_scan_inputs(2, 6, 5, 4, device=device)

    def run_scan(**changes):
        return selective_scan(**inputs | changes, delta_softplus=True, backend=backend)

    u, other = inputs["u"], inputs["u"].flip(1)
    torch.testing.assert_close(run_scan(u=2 * u - other), 2 * run_scan() - run_scan(u=other))
    skip_output = inputs["D"] * u * functional.silu(inputs["z"])
    torch.testing.assert_close(run_scan(B=0 * inputs["B"]), skip_output)


@parametrize_compiled_backends
def test_selective_scan_handles_extreme_steps_and_gates(backend, device):
    inputs = create_scan_inputs(2, 6, 20, 4, device=device)
    inputs["delta"], inputs["z"] = 50 * inputs["delta"].sign(), 100 * inputs["z"]
    assert_scan_matches(inputs, backend)


@parametrize_native_backends
@pytest.mark.parametrize("name", SERIES_NAMES)
def test_selective_scan_propagates_nan(name, backend, device):
    inputs = create_scan_inputs(1, 3, 2, 4, device=device)
    inputs[name][0, 1] = torch.nan
    y = selective_scan(**inputs, delta_softplus=True, backend=backend)
    assert y[0, 0].isfinite().all()
    assert y[0, 1].isnan().all()


@parametrize_native_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_selective_scan_keeps_float32_state_for_half_inputs(dtype, backend, device):
    inputs = create_scan_inputs(2, 23, 16, 16, dtype, device)
    assert_scan_matches(inputs, backend)
    inputs["u"] += 50
    inputs["delta"] += 10
    # The state exceeds the maximum of float16, but the output does not.
    inputs["B"] *= 200
    inputs["C"] /= 200
    inputs["z"] /= 100
    assert_scan_matches(inputs, backend)


@parametrize_native_backends
def test_selective_scan_supports_64_bit_offsets(backend, device):
    inputs = create_scan_inputs(3, 2, 4, 4, device=device)
    try:
        memory = torch.empty(2**31 + 8, device=device)  # almost no page is accessed
    except RuntimeError:
        pytest.skip("8 GB of address space cannot be reserved")
    inputs["u"] = memory.as_strided((3, 2, 4), (2**30, 4, 1)).copy_(inputs["u"])
    assert_scan_matches(inputs, backend)


@parametrize_native_backends
def test_selective_scan_supports_over_65535_sequences(backend, device):
    inputs = create_scan_inputs(65_536, 2, 4, 4, device=device)
    full_output = selective_scan(**inputs, delta_softplus=True, backend=backend)
    for half in (slice(32_768), slice(32_768, None)):
        half_inputs = {name: x[half] if name in SERIES_NAMES else x for name, x in inputs.items()}
        assert torch.equal(
            selective_scan(**half_inputs, delta_softplus=True, backend=backend), full_output[half]
        )


@parametrize_native_backends
def test_selective_scan_gradients_are_independent_of_thread_count(backend, device):
    inputs = create_scan_inputs(700, 23, 64, 4, device=device)
    results = []
    for count in (1, 3):
        with set_thread_count(count):
            results.append(compute_scan_results(inputs, backend))
    assert all(torch.equal(results[0][name], results[1][name]) for name in results[0])
    assert_results_close(results[1], compute_scan_results(inputs, "reference"), 1e-4)


def test_selective_scan_accepts_empty_batch():
    assert selective_scan(**create_scan_inputs(0, 3, 5, 4)).shape == (0, 3, 5)


@pytest.mark.parametrize(
    ("name", "invalid_value", "message"),
    [
        ("B", torch.zeros(2, 4, 3), r"B must have shape \(2, 3, 4\), not \(2, 4, 3\)"),
        ("D", torch.zeros(4), r"D must have shape \(5,\)"),
        ("u", torch.zeros(3, 5), r"u must be \(batch, length, channels\)"),
        ("z", torch.zeros(2, 3, 5, dtype=torch.int64), "z must be floating point"),
    ],
)
def test_selective_scan_names_invalid_argument(name, invalid_value, message):
    with pytest.raises(ValueError, match=message):
        selective_scan(**create_scan_inputs(2, 3, 5, 4) | {name: invalid_value})


@pytest.mark.system
@parametrize_native_backends
@pytest.mark.parametrize("optional", [True, False])
def test_selective_scan_operator_passes_opcheck(optional, backend, device):
    inputs = [x.requires_grad_() for x in create_scan_inputs(2, 3, 5, 4, device=device).values()]
    arguments = (*inputs[:5], *(inputs[5:] if optional else [None] * 3), True, backend)
    outcomes = torch.library.opcheck(torch.ops.silvamap.selective_scan.default, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


@requires_gpu
@pytest.mark.parametrize(
    "shape",
    [(2, 300, 46, 16), (1, 1100, 130, 7), (300, 130, 97, 16), (1500, 17, 200, 16)],
    ids=["segments", "segments and blocks", "odd channel count", "several items per program"],
)
def test_large_triton_scan_matches_reference(shape):
    assert_scan_matches(create_scan_inputs(*shape, device="cuda"), "triton")


@parametrize_native_backends
def test_scan_accepts_different_dtypes_for_B_and_C(backend, device):
    inputs = create_scan_inputs(2, 9, 7, 4, torch.bfloat16, device)
    assert_scan_matches(inputs | {"C": inputs["C"].float()}, backend)
