"""Inputs for the selective scan, and comparisons with its float64 reference."""

import copy
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from silvamap.ops import selective_scan

ARGUMENT_NAMES = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")
SERIES_NAMES = ("u", "delta", "B", "C", "z")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def create_scan_inputs(
    batch_size, length, channel_count, state_count, dtype=torch.float32, device="cpu", seed=0
):
    generator = torch.Generator().manual_seed(seed)
    channel_shape = (batch_size, length, channel_count)
    state_shape = (batch_size, length, state_count)
    vector_shape = (channel_count,)
    shapes = (
        channel_shape,
        channel_shape,
        (channel_count, state_count),
        state_shape,
        state_shape,
        vector_shape,
        channel_shape,
        vector_shape,
    )
    inputs = {
        name: torch.randn(shape, generator=generator)
        for name, shape in zip(ARGUMENT_NAMES, shapes, strict=True)
    }
    # Slow decays and small steps, so that distant time steps still affect the output.
    inputs["A"], inputs["delta"] = -(inputs["A"] - 1).exp(), inputs["delta"] - 1
    return {
        name: x.to(device, dtype if name in SERIES_NAMES else torch.float32)
        for name, x in inputs.items()
    }


def compute_output_and_gradients(function, leaves):
    out = function()
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(out, list(leaves.values()), weights.to(out))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def compute_scan_results(inputs, backend, delta_softplus=True):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    return compute_output_and_gradients(
        lambda: selective_scan(**leaves, delta_softplus=delta_softplus, backend=backend), leaves
    )


def assert_results_close(results, expected, tolerance):
    for name, expected_value in expected.items():
        assert results[name].shape == expected_value.shape, name
        error = (results[name].to(expected_value) - expected_value).abs().max()
        assert error <= tolerance * expected_value.abs().max() + 1e-6, f"{name} differs by {error}"


def assert_scan_matches(inputs, backend, delta_softplus=True):
    results = compute_scan_results(inputs, backend, delta_softplus)
    expected = compute_scan_results(
        {name: x.double() for name, x in inputs.items()}, "reference", delta_softplus
    )
    assert results["out"].dtype == inputs["u"].dtype
    assert_results_close(results, expected, TOLERANCES[inputs["u"].dtype])


def compute_block_results(block, tokens):
    tokens = tokens.detach().requires_grad_()
    leaves = {"tokens": tokens, **dict(block.named_parameters())}
    results = compute_output_and_gradients(lambda: block(tokens), leaves)
    with torch.no_grad():
        return {**results, "out without gradients": block(tokens)}


def assert_block_matches(block, tokens):
    reference = copy.deepcopy(block).double()
    reference.backend = "reference"
    expected = compute_block_results(reference, tokens.double())
    assert_results_close(compute_block_results(block, tokens), expected, 1e-4)


def start_python(*arguments, **environment):
    """Start a Python interpreter that can import the package and `support`."""
    paths = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": paths, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_output(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


def list_compiled_backends():
    """Return (backend, device) parameters, which are skipped where the backend is unavailable."""
    has_cuda = torch.cuda.is_available()
    is_unavailable = {
        "triton": not has_cuda,
        "mamba-ssm": not (has_cuda and find_spec("mamba_ssm")),
    }
    return [("numba", "cpu")] + [
        pytest.param(
            name, "cuda", marks=pytest.mark.skipif(is_skipped, reason=f"no CUDA with {name}")
        )
        for name, is_skipped in is_unavailable.items()
    ]


parametrize_compiled_backends = pytest.mark.parametrize(
    ("backend", "device"), list_compiled_backends()
)
# The kernels of this package: numba and Triton.
parametrize_native_backends = pytest.mark.parametrize(
    ("backend", "device"), list_compiled_backends()[:2]
)


@contextmanager
def set_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
