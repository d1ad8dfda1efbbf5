"""The lightweight temporal attention encoder of Sainte Fare Garnot and Landrieu (2020)."""

import torch
from torch import Tensor, nn

from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.layers import (
    LinearHeadNetwork,
    allow_single_sample_batches,
    append_norm_relu,
    compute_query_attention,
    encode_sinusoidal_positions,
    extract_centre_series,
    pool_by_attention,
)
from silvamap.models.options.ltae import LtaeOptions


class Ltae(LinearHeadNetwork):
    """Each attention head pools its own slice of the features over a pixel's irregular series."""

    supports_cuda_graphs = True

    def __init__(self, options: LtaeOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        width = options.width
        key_width = options.key_width
        self.encoder = nn.Sequential(
            nn.Linear(input_shape.channel_count, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
        )
        self.query = nn.Parameter(torch.randn(options.heads, key_width) / key_width**0.5)
        self.key = nn.Linear(width, options.heads * key_width)
        self.decoder = nn.Sequential(
            append_norm_relu(nn.Linear(width, width, bias=False)),
            nn.Dropout(options.dropout),
            append_norm_relu(nn.Linear(width, width // 2, bias=False)),
        )
        self.head = nn.Linear(width // 2, input_shape.class_count)
        allow_single_sample_batches(self)

    def embed(self, batch: Batch) -> Tensor:
        return self.decoder(pool_by_attention(*self._encode_series(batch)))

    def compute_attention_weights(self, batch: Batch) -> Tensor:
        """Return weights (samples, heads, dates)."""
        _, weights = self._encode_series(batch)
        return weights.transpose(1, 2)

    def _encode_series(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return features (samples, dates, width) and attention weights (samples, dates, heads)."""
        values, days, is_valid = extract_centre_series(batch)
        features = self.encoder(values)
        head_count = len(self.query)
        pair_count = features.shape[-1] // head_count // 2
        position_encoding = encode_sinusoidal_positions(days, pair_count, base=1000)
        features = features + position_encoding.repeat(1, 1, head_count)
        return features, compute_query_attention(self.key(features), self.query, is_valid)
