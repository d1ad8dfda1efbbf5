"""Factories of networks and random batches for the architecture tests."""

import pytest
import torch

from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.registry import ARCHITECTURES, import_model_class

_SMALL_TRANSFORMER = {"arguments": {"depth": 1, "embed_dim": 24}}
# Options that make each network fast. GDS-Mamba and `custom` have their own tests.
SMALL_OPTIONS = {
    "m-moenet": {"width": 8, "blocks": 1, "pixel_steps": 100},
    "gru": {"bottleneck": 4},
    "lstm": {"bottleneck": 4},
    "rsmamba": {},
    "rnn": {"bottleneck": 16},
    "tempcnn": {"width": 8},
    "ltae": {"width": 16, "heads": 2},
    "convlstm": {"width": 8},
    "ssrn": {"width": 8},
    "mambahsi": {"width": 8},
    "ssefn": {"width": 8},
    "sit": {"width": 16, "blocks": 1},
    "vim": {"width": 16, "blocks": 2},
    "vmamba": {"width": 8, "depths": (1, 1, 1, 1)},
    "resnet": {"arguments": {"channels": [8, 8, 8, 8]}},
    "convnext": {"arguments": {"dims": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}},
    "vit": _SMALL_TRANSFORMER,
    "deit": _SMALL_TRANSFORMER,
    "swin": {"arguments": {"embed_dim": 6, "depths": [2, 1, 1, 1]}},
    "timm": {"name": "test_efficientnet"},
    "resunet": {"encoder": "tu-test_resnet", "pixel_steps": 100},
    "deeplabv3plus": {"encoder": "tu-test_resnet", "pixel_steps": 100},
    "segformer": {"pixel_steps": 100},
    "swin-unet": {"pixel_steps": 100},
    "swin-umamba": {"width": 16, "depths": (1, 1, 1, 1)},
}


def skip_without_dependencies(architecture):
    builder = ARCHITECTURES[architecture].builder
    if "timm_classifier" in builder:
        pytest.importorskip("timm")
    if "smp_segmenter" in builder:
        pytest.importorskip("segmentation_models_pytorch")


def make_input_shape(
    class_count=3, date_count=4, channel_count=3, side_length=1, static_channel_count=0
):
    channel_groups = ("optical",) * channel_count
    return InputShape(class_count, date_count, channel_groups, side_length, static_channel_count)


def build_test_network(architecture, input_shape, **overrides):
    options = ARCHITECTURES[architecture].options_class(**overrides)
    model_class = import_model_class(options)
    torch.manual_seed(0)
    return model_class(options, input_shape)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def count_architecture_parameters(architecture, input_shape, **overrides):
    with torch.device("meta"):
        return count_parameters(build_test_network(architecture, input_shape, **overrides))


def make_random_batch(input_shape, sample_count=2, seed=0):
    side_length = input_shape.side_length
    date_count = input_shape.date_count
    pixel_count = sample_count * side_length**2
    generator = torch.Generator().manual_seed(seed)
    return Batch(
        torch.randn(pixel_count, date_count, input_shape.channel_count, generator=generator),
        torch.linspace(10, 350, date_count).repeat(pixel_count, 1),
        torch.arange(pixel_count).view(sample_count, side_length, side_length),
    )


def make_random_targets(shape, class_count):
    """Return one-hot targets and unit weights."""
    labels = torch.randint(class_count, tuple(shape), generator=torch.Generator().manual_seed(0))
    return torch.eye(class_count)[labels], torch.ones(tuple(shape))


class UserModule(torch.nn.Sequential):
    """A module for the `custom` architecture."""

    def __init__(self, dates, channels, classes):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(dates * channels, classes))
