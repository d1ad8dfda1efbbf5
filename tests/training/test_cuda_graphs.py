import os
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support.examples import CLASS_COUNT, make_labelled_patches
from support.networks import (
    SMALL_OPTIONS,
    build_test_network,
    make_input_shape,
    make_random_targets,
)
from support.scans import requires_gpu
from torch.utils._pytree import tree_map

from silvamap.models.input_schema import InputSchema
from silvamap.models.input_type import InputType
from silvamap.models.networks.base import Batch
from silvamap.models.networks.predictor import build_network
from silvamap.models.registry import ARCHITECTURES
from silvamap.ops.backends import EXPERIMENTAL_GPU_VARIABLE
from silvamap.training import cuda_graphs
from silvamap.training.dataset import TrainingBatch, TrainingDataset
from silvamap.training.trainer import _Trainer

CAPTURED_ARCHITECTURES = [
    *("gds-mamba", "gru", "lstm", "rnn", "tempcnn", "ltae", "rsmamba"),
    *("convlstm", "mambahsi", "ssefn", "sit", "vim", "vmamba"),
]


def make_overlapping_batch(pixel_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(pixel_count, 4, 3, generator=generator)
    index = torch.randint(pixel_count, (5, 3, 3), generator=generator)
    return TrainingBatch(Batch(values, values[..., 0], index), *make_random_targets([5], 3))


def create_gpu_trainer(architecture, patch_size=5, **overrides):
    options = ARCHITECTURES[architecture].options_class(
        **SMALL_OPTIONS.get(architecture, {}), epochs=2, **overrides
    )
    patch_size = 1 if options.reads == InputType.PIXEL else patch_size
    samples = make_labelled_patches(patch_size, kind=options.view, noise=2)
    schema = InputSchema.fit(samples.patches.inputs, samples.patches.index)
    dataset = TrainingDataset(samples, schema, options, np.ones(CLASS_COUNT), torch.device("cuda"))
    generator = torch.manual_seed(0)
    network = build_network(options, schema, CLASS_COUNT, patch_size)
    network.prepare_training(*dataset.sample_labelled_pixels(np.random.default_rng(0)), generator)
    with patch.dict(os.environ, {EXPERIMENTAL_GPU_VARIABLE: "1"}):
        return _Trainer(network.cuda(), options, dataset)


def test_count_padded_pixels_rounds_up_to_eight_sizes():
    batches = [make_overlapping_batch(count).batch for count in range(1, 46)]
    expected = np.repeat([6, 12, 18, 24, 30, 36, 42, 45], [6] * 7 + [3])
    assert [cuda_graphs.count_padded_pixels(batch) for batch in batches] == expected.tolist()


@pytest.mark.parametrize("architecture", CAPTURED_ARCHITECTURES)
def test_static_batch_gives_the_same_gradients_despite_stale_pixels(architecture):
    input_shape = make_input_shape(side_length=3)
    network = build_test_network(architecture, input_shape, **SMALL_OPTIONS.get(architecture, {}))
    assert network.supports_cuda_graphs
    network.prepare_training(torch.randn(20, 4, 3), torch.arange(20) % 3, torch.Generator())
    previous, current = make_overlapping_batch(23, seed=1), make_overlapping_batch(19, seed=2)
    static = cuda_graphs.copy_batch(previous, cuda_graphs.allocate_static_batch(previous))

    def compute_gradients(batch):
        torch.manual_seed(0)
        loss = network.compute_loss(*batch)
        return torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)

    actual = compute_gradients(cuda_graphs.copy_batch(current, static))
    torch.testing.assert_close(actual, compute_gradients(current))


@pytest.mark.parametrize("architecture", CAPTURED_ARCHITECTURES)
def test_step_reads_no_values_on_the_host(architecture):
    """The meta device has no values, so `item` and data-dependent shapes raise an error."""
    input_shape = make_input_shape(side_length=3)
    network = build_test_network(architecture, input_shape, **SMALL_OPTIONS.get(architecture, {}))
    network.prepare_training(torch.randn(20, 4, 3), torch.arange(20) % 3, torch.Generator())
    batch = tree_map(lambda tensor: tensor.to("meta"), make_overlapping_batch(23))
    with patch("torch.autocast"):  # which does not support the meta device
        network.to("meta").compute_loss(*batch).backward()
    assert any(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize("overrides", [{"cutmix": 1.0}, {"cutmix": 0.0, "pooling": "start"}])
def test_rsmamba_is_not_captured_if_its_step_needs_the_host(overrides):
    network = build_test_network("rsmamba", make_input_shape(side_length=16), **overrides)
    assert not network.supports_cuda_graphs


@requires_gpu
@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        *((architecture, {}) for architecture in CAPTURED_ARCHITECTURES),
        ("gds-mamba", {"patch_size": 1}),
        ("gds-mamba", {"mixup": 0.4, "batch_graph": True}),
        ("gds-mamba", {"disentangle": False, "backend": "reference"}),
        ("rsmamba", {"patch_size": 16, "cutmix": 0.0}),
    ],
)
def test_captured_steps_match_eager_steps_without_synchronising(architecture, overrides):
    captured, eager = (create_gpu_trainer(architecture, **overrides) for _ in range(2))
    eager.graphed_step = None
    losses = []
    for trainer in (captured, eager):
        torch.manual_seed(0)
        losses.append([trainer.run_epoch(epoch, np.random.default_rng(epoch)) for epoch in (1, 2)])
    np.testing.assert_allclose(*losses, rtol=0.03)
    assert all(captured.graphed_step._steps.values())
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in captured.train.iterate_epoch(np.random.default_rng(1)):
            captured.run_step(batch, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@requires_gpu
def test_step_is_not_captured_without_free_memory(monkeypatch):
    trainer = create_gpu_trainer("tempcnn")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, 0))
    first, second = (trainer.run_epoch(epoch, np.random.default_rng(epoch)) for epoch in (1, 2))
    assert not any(trainer.graphed_step._steps.values())
    assert second < first
