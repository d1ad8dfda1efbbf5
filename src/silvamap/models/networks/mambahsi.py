"""MambaHSI (Li, Luo, Zhang, Wang and Du, 2024), applied to patches and chips."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from silvamap.models.input_type import InputType
from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.layers import LinearHeadNetwork
from silvamap.models.options.mambahsi import MambaHsiOptions
from silvamap.ops import Mamba

BLOCK_COUNT = 3
GROUP_COUNT = 4
SPECTRAL_TOKEN_COUNT = 4
HEAD_WIDTH = 128


class SpatialSpectralBlock(nn.Module):
    """Blends a scan over the pixels with a scan over groups of each pixel's features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial_mixer = Mamba(width)
        self.spatial_activation = _build_activation(width)
        self.spectral_mixer = Mamba(width // SPECTRAL_TOKEN_COUNT)
        self.spectral_activation = _build_activation(width)
        self.branch_logits = nn.Parameter(torch.full((2,), 0.5))

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.movedim(1, -1)
        # The authors scan the whole batch as one sequence, which assumes a batch size of 1.
        spatial = self.spatial_mixer(pixels.flatten(1, 2))
        spectral_tokens = pixels.flatten(0, 2).unflatten(1, (SPECTRAL_TOKEN_COUNT, -1))
        spectral = self.spectral_mixer(spectral_tokens)
        spatial = self.spatial_activation(spatial.reshape(pixels.shape).movedim(-1, 1))
        spectral = self.spectral_activation(spectral.reshape(pixels.shape).movedim(-1, 1))
        weights = self.branch_logits.softmax(0)
        # Both the branches and the block have a residual connection.
        return 2 * images + weights[0] * spatial + weights[1] * spectral


class MambaHsi(LinearHeadNetwork):
    """Classifies a patch from the centre of the output grid, and a chip from its mean."""

    supports_cuda_graphs = True

    def __init__(self, options: MambaHsiOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.width = width = options.width
        self.embedding = nn.Sequential(
            nn.Conv2d(input_shape.stacked_channel_count, width, 1), _build_activation(width)
        )
        self.blocks = nn.ModuleList(SpatialSpectralBlock(width) for _ in range(BLOCK_COUNT))
        self.projection = nn.Sequential(
            nn.Conv2d(width, HEAD_WIDTH, 1), _build_activation(HEAD_WIDTH)
        )
        self.head = nn.Linear(HEAD_WIDTH, input_shape.class_count)

    def embed(self, batch: Batch) -> Tensor:
        images = self.embedding(batch.to_images())
        for block_index, block in enumerate(self.blocks):
            if block_index and images.shape[-1] > 1:
                images = functional.avg_pool2d(images, 2)
            images = block(images)
        images = self.projection(images)
        if self.input_shape.input_type is not InputType.CHIP:
            # Bilinear upsampling with aligned corners averages the central 1 or 2 × 2 cells.
            grid_size = images.shape[-1]
            centre = slice((grid_size - 1) // 2, grid_size // 2 + 1)
            images = images[..., centre, centre]
        return images.mean((2, 3))

    def estimate_sample_bytes(self) -> int:
        pixel_bytes = 96 * self.width + 12 * self.input_shape.stacked_channel_count
        return pixel_bytes * self.input_shape.side_length**2


def _build_activation(width: int) -> nn.Sequential:
    return nn.Sequential(nn.GroupNorm(GROUP_COUNT, width), nn.SiLU())
