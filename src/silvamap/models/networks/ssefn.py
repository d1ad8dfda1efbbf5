"""The spatial-spectral enhancement and fusion network (SSEFN)."""

import torch
from torch import Tensor, nn

from silvamap.models.networks.base import Batch, InputShape, Network, compute_weighted_cross_entropy
from silvamap.models.networks.layers import allow_single_sample_batches
from silvamap.models.options.ssefn import SsefnOptions

CHANNEL_LAGS = (0, 1, 2, 4, 8)
CROP_SIZES = (1, 3, 9, 27)


class LagCropBranch(nn.Module):
    """Encodes the differences between channels `lag` apart, in a central crop of the input."""

    def __init__(
        self, options: SsefnOptions, input_shape: InputShape, lag: int, crop_size: int
    ) -> None:
        super().__init__()
        self.lag = lag
        start = input_shape.side_length // 2 - crop_size // 2
        self.crop = slice(start, start + crop_size)
        kernel_size = min(crop_size, 3)
        width = options.width
        self.layers = nn.Sequential()
        for input_width in (input_shape.stacked_channel_count - lag, width):
            self.layers += nn.Sequential(
                nn.Conv2d(input_width, width, kernel_size, padding=kernel_size // 2),
                nn.Dropout(options.dropout),
                nn.BatchNorm2d(width),
                nn.ReLU(),
            )
        self.head = nn.Linear(width, input_shape.class_count)
        self.gate = nn.Sequential(nn.Linear(width, 1), nn.Sigmoid())

    def embed(self, images: Tensor) -> Tensor:
        crops = images[..., self.crop, self.crop]
        if self.lag:
            crops = crops[:, self.lag :] - crops[:, : -self.lag]
        return self.layers(crops).mean((2, 3))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits (samples, classes) and their weight (samples, 1)."""
        features = self.embed(images)
        return self.head(features), self.gate(features)


class Ssefn(Network):
    """Averages the weighted logits of one branch per lag and crop size that fit the input."""

    supports_cuda_graphs = True

    def __init__(self, options: SsefnOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.width = options.width
        self.branches = nn.ModuleList(
            LagCropBranch(options, input_shape, lag, crop_size)
            for lag in CHANNEL_LAGS
            if lag < input_shape.stacked_channel_count
            for crop_size in CROP_SIZES
            if crop_size <= input_shape.side_length
        )
        allow_single_sample_batches(self)

    def forward(self, batch: Batch) -> Tensor:
        return self._compute_logits(batch)[0]

    def embed(self, batch: Batch) -> Tensor:
        images = batch.to_images()
        branches = (module for module in self.branches if isinstance(module, LagCropBranch))
        return torch.cat([branch.embed(images) for branch in branches], 1)

    def compute_loss(self, batch: Batch, targets: Tensor, weights: Tensor) -> Tensor:
        logits, branch_logits = self._compute_logits(batch)
        branch_weights = weights.expand(len(branch_logits), -1)
        branch_loss = compute_weighted_cross_entropy(branch_logits, targets, branch_weights)
        return compute_weighted_cross_entropy(logits, targets, weights) + branch_loss

    def estimate_sample_bytes(self) -> int:
        pixel_bytes = 16 * (self.width + self.input_shape.stacked_channel_count)
        return pixel_bytes * self.input_shape.side_length**2

    def _compute_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the fused logits, and the unweighted ones (branches, samples, classes)."""
        images = batch.to_images()
        branch_logits, gates = zip(*(branch(images) for branch in self.branches), strict=True)
        stacked_logits = torch.stack(branch_logits)
        return (stacked_logits * torch.stack(gates)).mean(0), stacked_logits
