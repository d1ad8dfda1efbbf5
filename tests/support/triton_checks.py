"""Comparisons of the Triton kernels with the reference, for the worker of `test_triton.py`.

Triton's interpreter is slow, so the sizes are the smallest that reach each code path.
"""

import os
import warnings
from contextlib import ExitStack
from unittest.mock import patch

import torch

from silvamap.models.networks.gds_mamba.gpu import tokens, windows
from silvamap.ops import Mamba, gpu_mixer
from silvamap.ops.backends import EXPERIMENTAL_GPU_VARIABLE
from silvamap.ops.gpu import scan
from silvamap.ops.gpu.launch import launch_kernel
from silvamap.ops.mamba import apply_causal_convolution
from support.gds_mamba import TINY_SIZES, build_network
from support.scans import (
    assert_block_matches,
    assert_results_close,
    assert_scan_matches,
    compute_output_and_gradients,
    compute_scan_results,
    create_scan_inputs,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_and_list_kernels(check, *arguments):
    """Run `check`, and return the names of the Triton kernels that it launched."""
    kernel_names = set()

    def record_launch(kernel, *launch_arguments, **options):
        kernel_names.add(kernel.fn.__name__)
        launch_kernel(kernel, *launch_arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, {EXPERIMENTAL_GPU_VARIABLE: "1"}))
        for module in (scan, gpu_mixer, tokens, windows):
            stack.enter_context(patch.object(module, "launch_kernel", record_launch))
        check(*arguments)
    return kernel_names


def create_inputs(*shape, dtype=torch.float32):
    return create_scan_inputs(*shape, dtype=dtype, device=DEVICE)


def check_shape(shape):
    assert_scan_matches(create_inputs(*shape), "triton")


def check_omitted_arguments():
    inputs = create_inputs(1, 3, 3, 4)
    required = {name: inputs[name] for name in ("u", "A", "B", "C")}
    assert_scan_matches(required | {"delta": inputs["delta"].abs()}, "triton", delta_softplus=False)


def check_segments():
    inputs = create_inputs(2, 7, 3, 4)
    with patch.multiple(scan, _MIN_SEGMENT_LENGTH=1, _MAX_SEGMENT_COUNT=4):
        assert scan._LaunchPlan(tuple(inputs.values()), True, 32).sizes == (7, 2, 4)
        assert_scan_matches(inputs, "triton")


def check_several_sequences_per_program():
    with patch.object(scan, "_MULTIPROCESSOR_COUNT", 1):
        assert_scan_matches(create_inputs(6, 2, 33, 4), "triton")


def check_half_precision(dtype):
    inputs = create_inputs(1, 3, 4, 4, dtype=dtype)
    inputs["u"] += 50
    inputs["delta"] += 10
    # The state exceeds the maximum of float16, but the output does not.
    inputs["B"] *= 200
    inputs["C"] /= 200
    inputs["z"] /= 10
    assert compute_scan_results(inputs, "triton")["out"].isfinite().all()
    assert_scan_matches(inputs, "triton")


def check_extreme_steps():
    inputs = create_inputs(1, 3, 4, 4)
    inputs["delta"] = 50 * inputs["delta"].sign()
    inputs["z"] *= 100
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "overflow encountered in exp2")
        assert_scan_matches(inputs, "triton")


def check_noncontiguous_inputs():
    inputs = create_inputs(2, 2, 3, 4)
    inputs["u"] = inputs["u"].transpose(1, 2).contiguous().transpose(1, 2)
    inputs["delta"], inputs["z"] = torch.cat([inputs["delta"], inputs["z"]], 2).chunk(2, 2)
    concatenated = torch.cat([inputs["u"], inputs["B"], inputs["C"]], 2)
    _, inputs["B"], inputs["C"] = concatenated.split([3, 4, 4], 2)
    assert_scan_matches(inputs, "triton")


def check_64_bit_offsets():
    inputs = create_inputs(3, 1, 4, 4, dtype=torch.float16)
    # Almost no page of this is accessed.
    memory = torch.empty(2**31 + 4, dtype=torch.float16, device=DEVICE)
    inputs["u"] = memory.as_strided((3, 1, 4), (2**30, 4, 1)).copy_(inputs["u"])
    assert_scan_matches(inputs, "triton")


def check_deterministic_gradients():
    inputs = create_inputs(*((500, 23, 100, 16) if DEVICE == "cuda" else (2, 1, 3, 4)))
    first, second = (compute_scan_results(inputs, "triton") for _ in range(2))
    for name in first:
        assert torch.equal(first[name], second[name]), f"{name} differs between runs"


def check_fused_block():
    torch.manual_seed(0)
    block = Mamba(3, d_state=4, dt_rank=2, backend="triton").to(DEVICE)
    with torch.no_grad():
        block.dt_proj.bias += 4
        block.x_proj.weight *= 5
    assert_block_matches(block, torch.randn(2, 5, 3, device=DEVICE))


def check_convolution():
    torch.manual_seed(0)
    shapes = {"x": (7, 11, 70), "taps": (70, 4), "bias": (70,)}
    leaves = {
        name: torch.randn(shape, device=DEVICE, requires_grad=True)
        for name, shape in shapes.items()
    }
    actual = compute_output_and_gradients(
        lambda: gpu_mixer._ConvolutionFunction.apply(*leaves.values()), leaves
    )
    expected = compute_output_and_gradients(lambda: apply_causal_convolution(**leaves), leaves)
    assert_results_close(actual, expected, 1e-5)


def check_token_update(branch_name, has_tied_scores):
    def compute_results(backend):
        branch = getattr(build_network(backend=backend).pixels, branch_name).to(DEVICE)
        branch.mamba = torch.nn.Tanh()  # the block has its own tests, and interprets slowly
        if has_tied_scores:
            branch.key.weight.data.zero_()
        stem_output = torch.randn(3, 7, 8).to(DEVICE).requires_grad_()
        inputs = stem_output.mT if branch_name == "spectral" else stem_output
        leaves = {"tokens": stem_output, "key": branch.key.weight}
        leaves |= dict(branch.norm.named_parameters())
        return compute_output_and_gradients(lambda: branch.update_tokens(inputs), leaves)

    assert_results_close(compute_results("triton"), compute_results("reference"), 1e-5)


def check_neighbour_search():
    sizes = TINY_SIZES | {"spatial_tokens": 8}
    spatial, reference = (
        build_network(patch_size=3, sizes=sizes, backend=backend).spatial
        for backend in ("triton", "reference")
    )
    unit_tokens = torch.randn(4 * 6, 5, device=DEVICE)
    unit_tokens[1] = unit_tokens[2]  # a tie
    unit_tokens[20] = torch.nan
    corner_indices = torch.tensor([0, 1, 3, 8], device=DEVICE)
    offsets = torch.tensor([0, 1, 2, 6, 7, 8, 12, 13, 14], device=DEVICE)
    cosines, expected = (
        branch.compute_tile_cosines(unit_tokens, corner_indices, offsets, 6)
        for branch in (spatial, reference)
    )
    torch.testing.assert_close(cosines, expected, equal_nan=True)
    indices = spatial.select_neighbours(cosines)
    assert torch.equal(indices[:3], reference.select_neighbours(cosines)[:3])
    assert indices[3, -2:].tolist() == [6, 4]  # the NaN is selected, so that it reaches the output
