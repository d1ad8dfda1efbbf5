"""The Triton kernels match the reference, on the GPU or else in Triton's interpreter.

Triton chooses between the two when it is imported, so the checks run in a worker process, whose
exceptions are raised here. Each test also asserts which kernels ran, to exclude a fallback.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

from support import triton_checks

SCAN_KERNELS = {"scan_forward", "scan_backward"}
CONVOLUTION_KERNELS = {"convolve_tile", "backpropagate_tile"}
SHAPES = {  # batch, length, channels, states
    "one time step": (2, 1, 3, 4),
    "two checkpoint intervals": (1, 10, 5, 3),
    "three channel blocks": (1, 2, 70, 4),
    "sixteen states": (2, 9, 46, 16),
    "seven states": (1, 2, 3, 7),
    "one state": (1, 2, 3, 1),
    "groups of states": (1, 2, 3, 64),
}


@pytest.fixture(scope="module")
def run_check():
    """A function that runs a check in the worker, and returns the kernels that it launched."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
            executor.submit(int).result()  # starts the worker, with this environment
        yield lambda *call: executor.submit(triton_checks.run_and_list_kernels, *call).result()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_scan_matches_reference(shape, run_check):
    assert run_check(triton_checks.check_shape, shape) == SCAN_KERNELS


@pytest.mark.parametrize(
    "check",
    [
        triton_checks.check_omitted_arguments,
        triton_checks.check_several_sequences_per_program,
        triton_checks.check_extreme_steps,
        triton_checks.check_noncontiguous_inputs,
        triton_checks.check_64_bit_offsets,
    ],
)
def test_scan_matches_reference_in_edge_cases(check, run_check):
    assert run_check(check) == SCAN_KERNELS


def test_scan_propagates_state_between_segments(run_check):
    assert run_check(triton_checks.check_segments) == SCAN_KERNELS | {"summarise_segments"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_scan_keeps_float32_state_for_half_inputs(dtype, run_check):
    assert run_check(triton_checks.check_half_precision, dtype) == SCAN_KERNELS


def test_scan_gradients_are_deterministic(run_check):
    assert run_check(triton_checks.check_deterministic_gradients) == SCAN_KERNELS


def test_fused_block_matches_reference(run_check):
    assert run_check(triton_checks.check_fused_block) == SCAN_KERNELS | CONVOLUTION_KERNELS


def test_convolution_separates_sequences_across_tiles(run_check):
    assert run_check(triton_checks.check_convolution) == CONVOLUTION_KERNELS


@pytest.mark.parametrize(("branch", "has_tied_scores"), [("spectral", False), ("temporal", True)])
def test_token_update_matches_reference(branch, has_tied_scores, run_check):
    kernel_names = run_check(triton_checks.check_token_update, branch, has_tied_scores)
    assert kernel_names == {"_select_tokens", "_add_updates"}


def test_neighbour_search_matches_reference(run_check):
    kernel_names = run_check(triton_checks.check_neighbour_search)
    assert kernel_names == {"_compute_cosines", "_select_neighbours"}
