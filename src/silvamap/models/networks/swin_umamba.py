"""Swin-UMamba (Liu et al., 2024), without ImageNet pretraining or deep supervision."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.cross_scan import (
    CrossScan,
    PreNormResidual,
    build_linear,
    compute_skip_rates,
)
from silvamap.models.networks.layers import LinearHeadNetwork, TokenEmbedding
from silvamap.models.networks.pixel_path import PixelPath
from silvamap.models.options.swin_umamba import SwinUMambaOptions

STATE_COUNT = 16


class InstanceNormBlock(nn.Module):
    """MONAI's residual block: two 3 × 3 convolutions with instance normalisation."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _build_convolution(input_width, width, 3),
            nn.LeakyReLU(),
            _build_convolution(width, width, 3),
        )
        self.shortcut = (
            nn.Identity() if input_width == width else _build_convolution(input_width, width, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        return functional.leaky_relu(self.layers(images) + self.shortcut(images))


class PatchMerging(nn.Module):
    """Halves the resolution and doubles the width; channels last."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.projection = build_linear(4 * width, 2 * width, bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        cells = [grid[:, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        return self.projection(self.norm(torch.cat(cells, -1)))


class DecoderStep(nn.Module):
    """Doubles the resolution, and merges the encoder's output at that resolution."""

    def __init__(self, input_width: int, skip_width: int, width: int) -> None:
        super().__init__()
        self.upsampling = nn.ConvTranspose2d(input_width, width, 2, 2, bias=False)
        self.skip = InstanceNormBlock(skip_width, width)
        self.fusion = InstanceNormBlock(2 * width, width)

    def forward(self, images: Tensor, skip_images: Tensor) -> Tensor:
        return self.fusion(torch.cat([self.upsampling(images), self.skip(skip_images)], 1))


class SwinUMamba(LinearHeadNetwork):
    """Classifies every pixel of a window whose side length is a multiple of 32."""

    def __init__(self, options: SwinUMambaOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.width = options.width
        channel_count = input_shape.stacked_channel_count
        stem_width = options.width // 2
        stage_widths = [options.width << index for index in range(len(options.depths))]
        self.stem = nn.Sequential(
            nn.Conv2d(channel_count, stem_width, 7, 2, 3),
            nn.InstanceNorm2d(stem_width, affine=True),
        )
        self.stages = nn.ModuleList()
        stage_skip_rates = compute_skip_rates(options.depths, options.stochastic_depth)
        for width, skip_rates in zip(stage_widths, stage_skip_rates, strict=True):
            downsampling = (
                PatchMerging(width // 2)
                if self.stages
                else TokenEmbedding(stem_width, width, 2, 2, 0)
            )
            blocks = (
                PreNormResidual(width, CrossScan(width, STATE_COUNT, is_gated=True), skip_rate)
                for skip_rate in skip_rates
            )
            self.stages.append(nn.Sequential(downsampling, *blocks))
        # From the finest step to the coarsest.
        widths = [stem_width, *stage_widths]
        input_widths = [*stage_widths, stage_widths[-1]]
        skip_widths = [channel_count, *widths[:-1]]
        self.decoder = nn.ModuleList(map(DecoderStep, input_widths, skip_widths, widths))
        self.output_block = InstanceNormBlock(stem_width, stem_width)
        self.head = nn.Linear(stem_width, input_shape.class_count)
        self.pixel_path = None
        if options.full_resolution:
            self.pixel_path = PixelPath(channel_count, input_shape.class_count, options.pixel_steps)

    def prepare_training(
        self, centre_values: Tensor, labels: Tensor, generator: torch.Generator
    ) -> None:
        if self.pixel_path is not None:
            self.pixel_path.initialize_logits(
                centre_values.flatten(1), labels, self.head, generator
            )

    def forward(self, batch: Batch) -> Tensor:
        logits = super().forward(batch)
        if self.pixel_path is None:
            return logits
        return logits + self.pixel_path(batch.values.flatten(1))[batch.index]

    def embed(self, batch: Batch) -> Tensor:
        feature_maps = [batch.to_images()]
        feature_maps.append(self.stem(feature_maps[0]))
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1].movedim(1, -1)).movedim(-1, 1))
        images = feature_maps.pop()
        for step in reversed(self.decoder):
            images = step(images, feature_maps.pop())
        return self.output_block(images).movedim(1, -1)

    def estimate_sample_bytes(self) -> int:
        pixel_bytes = 32 * self.width + 12 * self.input_shape.stacked_channel_count
        return pixel_bytes * self.input_shape.side_length**2


def _build_convolution(input_width: int, width: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(input_width, width, kernel_size, padding=kernel_size // 2, bias=False),
        nn.InstanceNorm2d(width),
    )
