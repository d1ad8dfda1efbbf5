from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from support.examples import make_labelled_patches
from support.networks import build_test_network, make_input_shape
from support.twins import create_twin_class_examples, fit_test_model

from silvamap.evaluation import profiling
from silvamap.evaluation.flops import MacCounter
from silvamap.evaluation.profiling import count_model_macs, measure_throughput
from silvamap.models.networks.base import Network
from silvamap.models.networks.predictor import NetworkPredictor
from silvamap.ops import Mamba


@pytest.fixture(scope="module")
def model():
    return fit_test_model(
        "tempcnn", create_twin_class_examples("regular", 6), epochs=1, width=2, layers=1, kernel=3
    )


def count_network_macs(model, *networks, reads="patch"):
    options = type("Options", (), {"reads": reads})
    predictor = NetworkPredictor(options, model.predictor.schema, networks, torch.device("cpu"))
    return count_model_macs(replace(model, predictor=predictor))


def test_count_model_macs_covers_convolutions_and_dense_layers(model):
    assert count_model_macs(model) == 10 * 4 * 3 * 2 + 20 * 8 + 8 * 3


def test_mac_counter_covers_the_selective_scan():
    class Scan(Network):
        def forward(self, batch):
            return self.mamba(batch.values)

    network = Scan(make_input_shape(date_count=8, channel_count=32))
    network.mamba = Mamba(32)
    assert MacCounter(network).count_macs(torch.zeros(1, 1, 1, dtype=int)) == 8 * 11_776


@pytest.mark.parametrize(("cell", "gate_count"), [("rnn", 1), ("gru", 3), ("lstm", 4)])
def test_count_model_macs_covers_recurrent_cells_of_every_seed(model, cell, gate_count):
    network = build_test_network(
        "rnn", make_input_shape(date_count=7), cell=cell, layers=1, bottleneck=5
    )
    assert count_network_macs(model, network, network) == 2 * (7 * gate_count * 5 * (4 + 5) + 5 * 3)


def test_count_model_macs_counts_shared_pixel_work_once(model):
    counts = []
    for patch_size in (5, 13):
        network = build_test_network(
            "gds-mamba",
            make_input_shape(class_count=9, date_count=23, channel_count=6, side_length=patch_size),
        )
        network.prepare_training(torch.randn(200, 23, 6), torch.arange(200) % 9, torch.Generator())
        counts.append(count_network_macs(model, network))
    assert counts[1] == pytest.approx(counts[0], rel=0.02)
    assert 0.4e6 < counts[1] < 0.62e6  # 0.60 M before any projections are folded together


def test_count_model_macs_covers_a_whole_chip_with_three_scans_per_block(model):
    options = {"gate": False, "whiten": False, "texture": False}
    network = build_test_network(
        "rsmamba", make_input_shape(date_count=1, side_length=8, static_channel_count=3), **options
    )
    scan_macs = 128 * (2 * 4 + 2 * 16 + 4 + 3 * 16)
    token_macs = 27 * 64 + 4 * (3 * 128 * 64 + 3 * scan_macs)
    assert count_network_macs(model, network) == 16 * token_macs + 64 * 3


def test_count_model_macs_counts_four_windows_per_pixel(model):
    class Linear(Network):
        def forward(self, batch):
            return batch.values[batch.index].flatten(3) @ torch.ones(12, 3)

    assert (
        count_network_macs(model, Linear(make_input_shape(side_length=32)), reads="window")
        == 4 * 12 * 3
    )


def test_count_model_macs_is_none_except_for_a_network():
    svm = fit_test_model("svm", create_twin_class_examples("regular", 30))
    assert count_model_macs(svm) is None


def test_combine_member_costs_adds_the_time_and_the_macs_of_members():
    network = SimpleNamespace(pixels_per_second=100, macs=424)
    svm = SimpleNamespace(pixels_per_second=300, macs=None)
    assert profiling.combine_member_costs([network, network]) == (50, 848)
    assert profiling.combine_member_costs([network, svm]) == (pytest.approx(75), None)


def test_measure_throughput_uses_the_largest_tile_within_max_seconds(model, monkeypatch):
    monkeypatch.setattr(profiling, "time", type("Clock", (), {"perf_counter": count().__next__}))
    patches = create_twin_class_examples("regular", 6).patches
    # Every tile takes one tick: after sizes 2, 4 and 8, a fourth would exceed the limit.
    assert measure_throughput(model, patches, max_seconds=6) == 64
    chips = create_twin_class_examples("regular", 3, patch_size=4, static_only=True)
    assert (
        measure_throughput(fit_test_model("rsmamba", chips, epochs=1), chips.patches, max_seconds=5)
        == 16
    )
    windows = make_labelled_patches(32, scene_size=32, is_segmentation=True, kind="composite")
    segmenter = fit_test_model(
        "m-moenet", windows, width=4, blocks=1, epochs=1, min_steps_per_epoch=1
    )
    assert measure_throughput(segmenter, windows.patches, max_seconds=1) == 4 * 16**2
