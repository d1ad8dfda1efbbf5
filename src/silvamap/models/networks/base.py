"""The interface between networks and the code that trains and evaluates them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from silvamap.models.input_type import InputType


@dataclass(frozen=True)
class InputShape:
    """The dimensions that a network is built for.

    Attributes:
        class_count: The number of output classes.
        date_count: The length of a regular series, 1 for a composite, or the maximum length in
            training for an irregular series.
        channel_groups: For each channel: optical, phenology, radar, terrain or other.
        side_length: The side length of a patch, chip or window, in pixels.
        static_channel_count: The number of trailing channels that are constant over the dates.
    """

    class_count: int
    date_count: int
    channel_groups: tuple[str, ...]
    side_length: int = 1
    static_channel_count: int = 0

    @property
    def channel_count(self) -> int:
        return len(self.channel_groups)

    @property
    def stacked_channel_count(self) -> int:
        """The channel count of `Batch.to_images`."""
        return self.date_count * self.channel_count

    @property
    def input_type(self) -> InputType:
        """The input type of a classifier of this shape; not defined for segmentation."""
        return InputType.from_geometry(self.side_length)


class Batch(NamedTuple):
    """Standardised network input. A pixel that several patches cover is stored once.

    Attributes:
        values: (pixels, dates, channels), static channels last; 0 where missing.
        days: (pixels, dates), days since the season's start; -1 on an irregular series' padding.
        index: int64 (samples, size, size), row indices into `values` and `days`.
    """

    values: Tensor
    days: Tensor
    index: Tensor  # type: ignore[assignment]

    @property
    def centre_indices(self) -> Tensor:
        """The row index of each sample's centre pixel."""
        centre = self.index.shape[1] // 2
        return self.index[:, centre, centre]

    def to_images(self) -> Tensor:
        """Return (samples, dates × channels, size, size), with dates stacked as channels."""
        return self.values.flatten(1)[self.index].permute(0, 3, 1, 2)


class Network(nn.Module):
    """The base class of all networks.

    A subclass is constructed as `Subclass(options, input_shape)` and implements `forward`. The
    names of its submodules, parameters and buffers are the tensor names in stored bundles.

    Attributes:
        supports_cuda_graphs: Whether `compute_loss` launches the same kernels for all batches of
            one shape, never synchronises with the device, and ignores pixels outside the patches.
    """

    supports_cuda_graphs = False

    def __init__(self, input_shape: InputShape) -> None:
        super().__init__()
        self.input_shape = input_shape

    def forward(self, batch: Batch) -> Tensor:
        """Return logits (samples, classes), or (samples, size, size, classes) for segmentation."""
        raise NotImplementedError

    def prepare_training(
        self, centre_values: Tensor, labels: Tensor, generator: torch.Generator
    ) -> None:
        """Initialise data-dependent buffers and pretrained weights, once before training.

        Args:
            centre_values: Standardised labelled training pixels (pixels, dates, channels).
            labels: Their class indices (pixels,).
            generator: The source of any random numbers.
        """

    def compute_loss(self, batch: Batch, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the scalar training loss.

        Args:
            batch: The input.
            targets: Class fractions, with the shape of the logits.
            weights: Sample weights, without the class axis. Weight 0 marks an ignored target.
        """
        return compute_weighted_cross_entropy(self(batch), targets, weights)

    def estimate_sample_bytes(self) -> int:
        """Estimate the memory that `forward` needs per sample, to choose a batch size."""
        return 2048 * self.input_shape.side_length**2 * self.input_shape.date_count

    def estimate_dense_bytes(self) -> int:
        """Estimate the memory that `predict_dense_logits` needs per patch of a batch."""
        return self.estimate_sample_bytes()

    def predict_dense_logits(
        self, values: Tensor, days: Tensor, prediction_mask: Tensor, batch_size: int
    ) -> Tensor:
        """Classify the selected pixels of a tile with a sliding window.

        Args:
            values: The tile and its halo, (rows, columns, dates, channels).
            days: (rows, columns, dates).
            prediction_mask: Boolean; smaller than `values` by `side_length - 1` on both axes.
            batch_size: The number of patches per forward pass.

        Returns:
            Logits (selected pixels, classes), in row-major order.
        """
        height, width = values.shape[:2]
        rows, columns = prediction_mask.nonzero(as_tuple=True)
        steps = torch.arange(self.input_shape.side_length, device=values.device)
        patch_offsets = steps[:, None] * width + steps
        values = values.reshape(height * width, *values.shape[2:])
        days = days.reshape(height * width, -1)
        logits = [values.new_empty(0, self.input_shape.class_count)]
        for corner_indices in (rows * width + columns).split(batch_size) if len(rows) else ():
            patch_indices = corner_indices[:, None, None] + patch_offsets
            pixel_indices, index = patch_indices.unique(return_inverse=True)
            logits.append(self(Batch(values[pixel_indices], days[pixel_indices], index)))
        return torch.cat(logits)


def compute_weighted_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean cross-entropy, or 0 if all `weights` are 0."""
    losses = -(targets * functional.log_softmax(logits.float(), -1)).sum(-1)
    return (losses * weights).sum() / weights.sum().clamp_min(1e-12)
