"""Recurrent networks on a pixel's irregular series, after Kirsch and Preisach (2026)."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from silvamap.models.networks.base import Batch, InputShape, compute_weighted_cross_entropy
from silvamap.models.networks.cpu_inference import is_cpu_inference
from silvamap.models.networks.layers import (
    LinearHeadNetwork,
    extract_centre_series,
    select_steps,
)
from silvamap.models.networks.losses import compute_soft_f1_loss
from silvamap.models.options.rnn import GruOptions

CELL_CLASSES = {"gru": nn.GRU, "lstm": nn.LSTM, "rnn": nn.RNN}
DAYS_PER_YEAR = 366


class AttentionPooling(nn.Module):
    """Pools over the dates with one learned query per head."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(head_count, width // head_count) * 0.02)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)

    def compute_weights(self, states: Tensor, is_valid: Tensor) -> Tensor:
        """Return (samples, dates, heads). The queries are folded into the key projection."""
        queries = torch.block_diag(*self.query) / self.query.shape[1] ** 0.5
        scores = functional.linear(states, queries @ self.key.weight, queries @ self.key.bias)
        return scores.masked_fill(~is_valid[..., None], -torch.inf).softmax(1)

    def forward(self, states: Tensor, is_valid: Tensor) -> Tensor:
        # Each head's weights sum to 1, so the value projection can follow the pooling.
        pooled = self.compute_weights(states, is_valid).mT @ states
        head_weights = self.value.weight.unflatten(0, self.query.shape)
        return torch.einsum("shw,hvw->shv", pooled, head_weights).flatten(1) + self.value.bias


class SeriesRnn(LinearHeadNetwork):
    """A stack of recurrent layers on the centre pixel's series.

    Each direction is a separate module, and both read the padding last. The result equals that of
    packed sequences, whose backward pass is slow on a CPU.
    """

    supports_cuda_graphs = True

    def __init__(self, options: GruOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.options = options
        direction_count = 1 + options.bidirectional
        width = input_shape.channel_count + 1 + 2 * options.harmonics
        self.layers = nn.ModuleList()
        width_ratio = 2 if options.funnel else 1
        hidden_sizes = [options.bottleneck * width_ratio**depth for depth in range(options.layers)]
        self.max_hidden_size = hidden_sizes[-1]
        cell_class = CELL_CLASSES[options.cell]
        for hidden_size in reversed(hidden_sizes):
            self.layers.append(
                nn.ModuleList(
                    cell_class(width, hidden_size, batch_first=True) for _ in range(direction_count)
                )
            )
            width = hidden_size * direction_count
        self.pooling = AttentionPooling(width, options.heads) if options.attention else None
        self.dropout = nn.Dropout(options.dropout)
        self.head = nn.Linear(width, input_shape.class_count)

    def embed(self, batch: Batch) -> Tensor:
        states, is_valid, _ = self._compute_states(batch)
        if self.pooling is not None:
            return self.dropout(self.pooling(states, is_valid))
        # The final state of the backward direction is at the first observation.
        last_states = states[torch.arange(len(states), device=states.device), is_valid.sum(1) - 1]
        width = self.options.bottleneck
        return self.dropout(torch.cat([last_states[:, :width], states[:, 0, width:]], -1))

    def compute_attention_weights(self, batch: Batch) -> Tensor | None:
        """Return weights (samples, heads, dates) on the date axis of `batch`, if any."""
        if self.pooling is None:
            return None
        states, is_valid, date_indices = self._compute_states(batch)
        weights = self.pooling.compute_weights(states, is_valid).transpose(1, 2)
        padded_weights = weights.new_zeros(*weights.shape[:2], batch.days.shape[1])
        return padded_weights.scatter(2, date_indices[:, None].expand_as(weights), weights)

    def compute_loss(self, batch: Batch, targets: Tensor, weights: Tensor) -> Tensor:
        logits = self(batch)
        f1_weight = self.options.f1_weight
        cross_entropy = compute_weighted_cross_entropy(logits, targets, weights)
        f1_loss = compute_soft_f1_loss(logits, targets, weights)
        return (1 - f1_weight) * cross_entropy + f1_weight * f1_loss

    def estimate_sample_bytes(self) -> int:
        return 64 * self.max_hidden_size * self.input_shape.date_count

    def _compute_states(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last layer's states (valid dates first), their mask and their date indices."""
        values, days, is_valid = extract_centre_series(batch)
        lengths = is_valid.sum(1, keepdim=True)
        date_indices = (~is_valid).byte().argsort(dim=1, stable=True)
        if values.is_cpu or not self.training:  # training on a GPU needs static shapes
            date_indices = date_indices[:, : int(lengths.max())]
        steps = torch.arange(date_indices.shape[1], device=date_indices.device)
        features = torch.cat([values, self._encode_day_of_year(days)], -1)
        states = self._run_layers(select_steps(features, date_indices), lengths)
        return states, steps < lengths, date_indices

    def _run_layers(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Map (samples, dates, width) with the padding last. `lengths` is (samples, 1)."""
        if is_cpu_inference(self, states):
            from silvamap.ops.cpu.recurrent import run_recurrent_layers

            layers = [cast(list[nn.RNNBase], list(layer.children())) for layer in self.layers]
            return run_recurrent_layers(layers, states, lengths[:, 0])
        steps = torch.arange(states.shape[1], device=states.device)
        reversed_steps = torch.where(steps < lengths, lengths - 1 - steps, steps)
        for depth, layer in enumerate(self.layers):
            forward_cell, *backward_cells = layer.children()
            inputs = self.dropout(states) if depth else states
            backward_states = [
                select_steps(cell(select_steps(inputs, reversed_steps))[0], reversed_steps)
                for cell in backward_cells
            ]
            states = torch.cat([forward_cell(inputs)[0], *backward_states], -1)
        return states

    def _encode_day_of_year(self, days: Tensor) -> Tensor:
        year_fractions = days[..., None] / DAYS_PER_YEAR
        harmonics = torch.arange(1, self.options.harmonics + 1, device=days.device)
        angles = 2 * torch.pi * year_fractions * harmonics
        return torch.cat([year_fractions, angles.sin(), angles.cos()], -1)
