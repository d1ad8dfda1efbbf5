import pytest
import torch
from support.scans import (
    assert_block_matches,
    assert_results_close,
    compute_block_results,
    parametrize_compiled_backends,
    parametrize_native_backends,
    requires_gpu,
    set_thread_count,
)
from torch.nn import functional

from silvamap.ops import Mamba


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def amplify_scan(block):
    """At its initial values the scan contributes too little for a comparison to detect an error."""
    with torch.no_grad():
        block.dt_proj.bias += 3
        block.x_proj.weight *= 5
    return block


@pytest.mark.parametrize(
    ("width", "count"),
    [(16, 3360), (23, 5888), (32, 9920), (64, 32640), (192, 251520), (256, 437760), (320, 675200)],
)
def test_mamba_has_published_parameter_count(width, count):
    assert sum(parameter.numel() for parameter in Mamba(width).parameters()) == count


def test_mamba_loads_mamba_ssm_state_dict():
    shapes = {
        "A_log": (46, 16),
        "D": (46,),
        "in_proj.weight": (92, 23),
        "conv1d.weight": (46, 1, 4),
        "conv1d.bias": (46,),
        "x_proj.weight": (34, 46),
        "dt_proj.weight": (46, 2),
        "dt_proj.bias": (46,),
        "out_proj.weight": (23, 46),
    }
    Mamba(23).load_state_dict({name: torch.ones(shape) for name, shape in shapes.items()})
    added = set(Mamba(23, bias=True).state_dict()) - set(shapes)
    assert added == {"in_proj.bias", "out_proj.bias"}


def test_mamba_initializes_as_published():
    block = Mamba(64)
    steps = functional.softplus(block.dt_proj.bias)
    assert 0.001 <= steps.min() < 0.002
    assert 0.05 < steps.max() <= 0.1
    torch.testing.assert_close(block.compute_decay_rates(), -torch.arange(1.0, 17).expand(128, 16))
    assert 0.45 < block.dt_proj.weight.abs().max() <= 0.5
    assert block.A_log._no_weight_decay and block.D._no_weight_decay
    assert Mamba(32).count_multiply_accumulates(1) == 11_776


@parametrize_compiled_backends
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 1, 8), {}),
        ((3, 2, 23), {}),
        ((40, 23, 32), {}),
        ((2, 150, 70), {"d_state": 5, "d_conv": 3, "bias": True}),
    ],
)
def test_mamba_matches_reference(shape, options, backend, device):
    block = amplify_scan(Mamba(shape[2], backend=backend, **options)).to(device)
    assert_block_matches(block, torch.randn(shape, device=device))


@requires_gpu
@pytest.mark.parametrize(("width", "state_count"), [(100, 16), (300, 16), (24, 20), (24, 40)])
def test_triton_block_matches_reference_at_large_rank_and_state(width, state_count):
    block = amplify_scan(Mamba(width, state_count)).cuda()
    assert_block_matches(block, torch.randn(9, 11, width, device="cuda"))


def test_mamba_exchanges_weights_with_mambapy():
    mambapy = pytest.importorskip("mambapy.mamba")
    external_block = mambapy.MambaBlock(mambapy.MambaConfig(d_model=23, n_layers=1))
    block = amplify_scan(Mamba(23))
    tokens = torch.randn(3, 10, 23)
    external_block.load_state_dict(block.state_dict())
    assert_results_close(
        compute_block_results(block, tokens), compute_block_results(external_block, tokens), 1e-4
    )
    block.load_state_dict(external_block.state_dict())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")
def test_mamba_exchanges_weights_with_mamba_ssm():
    external_block = amplify_scan(pytest.importorskip("mamba_ssm").Mamba(32)).cuda()
    block = Mamba(32).cuda()
    tokens = torch.randn(3, 10, 32, device="cuda")
    block.load_state_dict(external_block.state_dict())
    assert_results_close(
        compute_block_results(block, tokens), compute_block_results(external_block, tokens), 1e-3
    )
    external_block.load_state_dict(block.state_dict())


def test_mix_tokens_gradients_are_independent_of_thread_count():
    block = amplify_scan(Mamba(32))
    tokens = torch.randn(300, 16, 128, requires_grad=True)
    results = []
    for count in (1, 3):
        with set_thread_count(count):
            leaves = [tokens, block.A_log, block.conv1d.weight, block.x_proj.weight]
            results.append(torch.autograd.grad(block.mix_tokens(tokens), leaves, tokens[..., :64]))
    assert all(map(torch.equal, *results))


@parametrize_native_backends
def test_mamba_under_autocast_approximates_float32(backend, device):
    block = amplify_scan(Mamba(16, backend=backend)).to(device)
    tokens = torch.randn(8, 12, 16, device=device)
    expected = compute_block_results(block, tokens)
    with torch.autocast(device, torch.bfloat16):
        results = compute_block_results(block, tokens)
    assert results["out"].dtype == torch.bfloat16
    assert results["A_log"].dtype == torch.float32
    assert_results_close(results, expected, 5e-2)


@pytest.mark.system
@parametrize_native_backends
def test_mamba_compiles_without_graph_breaks(backend, device):
    block = amplify_scan(Mamba(8, backend=backend)).to(device)
    tokens = torch.randn(3, 5, 8, device=device)
    expected = compute_block_results(block, tokens)
    block.compile(backend="aot_eager", fullgraph=True)
    assert_results_close(compute_block_results(block, tokens), expected, 1e-4)


def test_mamba_rejects_tokens_without_batch_axis():
    with pytest.raises(ValueError, match=r"\(batch, length, d_model\), not \(5, 8\)"):
        Mamba(8)(torch.zeros(5, 8))
