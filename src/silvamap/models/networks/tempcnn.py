"""The temporal convolutional network of Pelletier, Webb and Petitjean (2019)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights

from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.cpu_inference import apply_in_cache_blocks, is_cpu_inference
from silvamap.models.networks.layers import (
    LinearHeadNetwork,
    allow_single_sample_batches,
    append_norm_relu,
)
from silvamap.models.options.tempcnn import TempCnnOptions


class TempCnn(LinearHeadNetwork):
    """1-D convolutions along a pixel's regular series, then a dense layer."""

    supports_cuda_graphs = True

    def __init__(self, options: TempCnnOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        width = options.width
        layers: list[nn.Module] = []
        for input_width in [input_shape.channel_count] + [width] * (options.layers - 1):
            convolution = nn.Conv1d(
                input_width, width, options.kernel, padding=options.kernel // 2, bias=False
            )
            layers += [append_norm_relu(convolution), nn.Dropout(options.dropout)]
        dense = append_norm_relu(nn.Linear(width * input_shape.date_count, 4 * width, bias=False))
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, nn.Dropout(options.dropout))
        self.head = nn.Linear(4 * width, input_shape.class_count)
        allow_single_sample_batches(self)

    def embed(self, batch: Batch) -> Tensor:
        series = batch.values[batch.centre_indices].transpose(1, 2)
        if is_cpu_inference(self, series):
            return self._embed_folded(series)
        return self.layers(series)

    def _embed_folded(self, series: Tensor) -> Tensor:
        """Fold the batch norms into the weights, and convolve with the channels last.

        Only 2-D convolutions have that layout, in which oneDNN does not reorder its input.
        """
        blocks = [layer for layer in self.layers if isinstance(layer, nn.Sequential)]
        *convolutions, (dense_weight, dense_bias) = (_fold_norm(*block[:2]) for block in blocks)
        filters = [
            (weight[:, :, None].contiguous(memory_format=torch.channels_last), bias)
            for weight, bias in convolutions
        ]
        date_count = series.shape[2]
        dense_weight = dense_weight.unflatten(1, (-1, date_count)).transpose(1, 2).flatten(1)

        def embed_block(features: Tensor) -> Tensor:
            for weight, bias in filters:
                padding = (0, weight.shape[3] // 2)
                features = functional.conv2d(features, weight, bias, padding=padding).relu_()
            by_date = features.permute(0, 2, 3, 1).flatten(1)
            return functional.linear(by_date, dense_weight, dense_bias).relu_()

        return apply_in_cache_blocks(embed_block, series[:, :, None], dense_weight.shape[1])


def _fold_norm(layer: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of `layer` followed by the batch norm `norm`."""
    statistics = norm.running_mean, norm.running_var, norm.eps
    return fuse_conv_bn_weights(layer.weight, None, *statistics, norm.weight, norm.bias)
