"""The Triton kernels compile for the A100 and the H100 without spills. This needs no GPU."""

import re
import subprocess

import pytest
import torch
from support.scans import create_scan_inputs

from silvamap.ops import Mamba

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

from silvamap.models.networks.gds_mamba.gpu import tokens, windows  # noqa: E402
from silvamap.ops import gpu_mixer  # noqa: E402
from silvamap.ops.gpu import scan  # noqa: E402
from silvamap.ops.gpu.launch import COMPILER_OPTIONS  # noqa: E402


@pytest.fixture
def launches(monkeypatch):
    """The launches that are requested, recorded instead of run."""
    recorded = []

    def record_launch(kernel, grid, *arguments, **options):
        recorded.append((kernel, grid, arguments, COMPILER_OPTIONS | options))

    for module in (scan, gpu_mixer, tokens, windows):
        monkeypatch.setattr(module, "launch_kernel", record_launch)
    return recorded


def specialize_kernel(launch, capability):
    """Return the source, target and options that Triton's launcher would compile."""
    kernel, _, arguments, launch_options = launch
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialization = kernel._pack_args(
        backend, launch_options, *bind(*arguments, **launch_options)
    )
    return ASTSource(kernel, *specialization), target, vars(options)


def compile_and_inspect(launch, capability, directory):
    source, target, options = specialize_kernel(launch, capability)
    compiled = triton.compile(source, target=target, options=options)
    (directory / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", directory / "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return compiled, {name: int(count) for name, count in re.findall(r"(\w+):(\d+)", report)}


def run_scan_passes(*shape, dtype=torch.bfloat16, omitted=()):
    named_inputs = create_scan_inputs(*shape, dtype)
    inputs = tuple(None if name in omitted else x for name, x in named_inputs.items())
    scan.backward(inputs, not omitted, scan.forward(inputs, not omitted))


def run_block_passes(width, batch=2):
    block = Mamba(width)
    projected = torch.zeros(batch, 8, 4 * width, dtype=torch.bfloat16, requires_grad=True)
    weights = block.get_mixer_weights()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        gpu_mixer.mix_tokens(projected, *weights)
    gpu_mixer._ConvolutionFunction.apply(projected[..., : 2 * width], *weights[:2]).sum().backward()


def run_gds_mamba_passes():
    stem_output = torch.zeros(2, 23, 32, dtype=torch.bfloat16, requires_grad=True)
    for inputs in (stem_output, stem_output.mT):
        width = inputs.shape[2]
        selection = tokens.select_tokens(inputs, torch.nn.LayerNorm(width), torch.eye(width), 8)
        tokens.add_updates(inputs, *selection).sum().backward()
    cosines = windows.compute_cosines(torch.zeros(169, 32), torch.tensor([0]), 13, 13)
    windows.select_neighbours(cosines, 16)


WORKLOADS = {
    "short, bfloat16": lambda: run_scan_passes(2, 23, 64, 16),
    "segments, float32": lambda: run_scan_passes(1, 784, 46, 16, dtype=torch.float32),
    "bare, float16": lambda: run_scan_passes(
        2, 6, 5, 4, dtype=torch.float16, omitted=("D", "z", "delta_bias")
    ),
    "fused block": lambda: run_block_passes(23),
    "GDS-Mamba": run_gds_mamba_passes,
}


@pytest.mark.system
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_kernels_compile_without_spills(workload, capability, launches, tmp_path):
    WORKLOADS[workload]()
    assert len(launches) >= 2
    for launch in launches:
        compiled, usage = compile_and_inspect(launch, capability, tmp_path)
        assert usage["STACK"] == usage["LOCAL"] == 0, compiled.name
        assert not re.search(r"\b(atom|red)\.", compiled.asm["ptx"])
        if compiled.name.startswith(("scan", "summarise")):
            assert compiled.metadata.shared == 0, "the scan uses shared memory"


def test_kernels_are_not_specialized_on_batch_size_or_length(launches):
    for batch, length in [(1, 2), (2, 16), (16, 23), (33, 100)]:
        run_scan_passes(batch, length, 64, 16)
        run_block_passes(32, batch)
    assert len(launches) == 4 * 7
    assert len({specialize_kernel(launch, 90)[0].hash() for launch in launches}) == 6


def test_launch_grid_has_sequences_on_first_axis(launches):
    run_scan_passes(70_000, 2, 4, 4)
    run_block_passes(2, 300_000)
    assert launches[0][1] == (70_000,)
    assert all(max(grid[1:], default=1) <= 65_535 for _, grid, _, _ in launches)
