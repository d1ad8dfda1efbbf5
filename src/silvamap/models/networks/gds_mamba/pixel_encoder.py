"""The per-pixel layers: the stem, the spectral and temporal branches, and the spatial token."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from silvamap.models.networks.base import InputShape
from silvamap.models.networks.gds_mamba.weights import BranchWeights, EncoderWeights
from silvamap.models.options.gds_mamba import GdsMambaOptions
from silvamap.ops import Mamba
from silvamap.ops.backends import resolve_fused_backend, uses_experimental_kernels

_HEAD_COUNT = 4
_KEY_WIDTH = 8
_MAX_KERNEL_SIDE = 128  # the Triton kernel holds a pixel's tokens and the affinity in registers


class ShortRowLayerNorm(nn.LayerNorm):
    """LayerNorm for short rows, on which PyTorch's CUDA kernel wastes a thread block per row."""

    def forward(self, tokens: Tensor) -> Tensor:
        if not tokens.is_cuda:
            return super().forward(tokens)
        return self.normalize_elementwise(tokens)

    def normalize_elementwise(self, tokens: Tensor) -> Tensor:
        deviations = tokens - tokens.mean(-1, keepdim=True, dtype=self.weight.dtype)
        scale = (deviations.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return torch.addcmul(self.bias, deviations * scale, self.weight)


class DateStem(nn.Module):
    """A 1 × 1 convolution with one group per date, so that dates never mix."""

    def __init__(self, date_count: int, channel_count: int, width: int) -> None:
        super().__init__()
        bound = channel_count**-0.5
        self.weight = nn.Parameter(
            torch.empty(date_count, channel_count, width).uniform_(-bound, bound)
        )
        self.bias = nn.Parameter(torch.empty(date_count, width).uniform_(-bound, bound))

    def forward(self, values: Tensor) -> Tensor:
        by_date = torch.baddbmm(self.bias[:, None], values.transpose(0, 1), self.weight)
        return functional.gelu(by_date.transpose(0, 1).contiguous())


class MixedStem(nn.Linear):
    """The ungrouped stem of the ablation without disentanglement."""

    def __init__(self, date_count: int, channel_count: int, width: int) -> None:
        super().__init__(date_count * channel_count, date_count * width)

    def forward(self, values: Tensor) -> Tensor:
        tokens = functional.gelu(super().forward(values.flatten(1)))
        return tokens.unflatten(1, (values.shape[1], -1))


class SparseBranch(nn.Module):
    """Updates the best-scoring tokens with Mamba, and projects all tokens to one vector."""

    def __init__(
        self, length: int, width: int, max_selected_count: int, options: GdsMambaOptions
    ) -> None:
        super().__init__()
        self.selected_count = min(max_selected_count, length) if options.sparse else length
        self.backend = options.backend
        self.norm = ShortRowLayerNorm(width)
        self.query = nn.Linear(width, _HEAD_COUNT * _KEY_WIDTH, bias=False)
        self.key = nn.Linear(width, _HEAD_COUNT * _KEY_WIDTH, bias=False)
        self.mamba = Mamba(width, options.sizes.state_size, backend=options.backend)
        self.project = nn.Linear(length * width, options.sizes.width)

    def compute_affinity(self) -> Tensor:
        """Return M such that the mean of q·k over heads and keys is `mean token @ M @ token`."""
        # Not a matrix product, whose last bits would depend on the number of threads.
        products = self.key.weight[:, :, None] * self.query.weight[:, None]
        return products.sum(0) / (_HEAD_COUNT * math.sqrt(_KEY_WIDTH))

    def get_weights(self) -> list[Tensor]:
        mamba = self.mamba
        scoring = self.norm.weight, self.norm.bias, self.compute_affinity()
        linear = mamba.in_proj.weight, mamba.out_proj.weight, self.project.weight, self.project.bias
        return [*scoring, *linear, *mamba.get_mixer_weights()]

    def update_tokens(self, tokens: Tensor) -> Tensor:
        fits_kernel = max(tokens.shape[1:]) <= _MAX_KERNEL_SIDE
        if fits_kernel and uses_experimental_kernels(self.backend, tokens):
            from silvamap.models.networks.gds_mamba.gpu.tokens import add_updates, select_tokens

            selected, gates, slots = select_tokens(
                tokens, self.norm, self.compute_affinity(), self.selected_count
            )
            return add_updates(tokens, self.mamba(selected), gates, slots)
        tokens = tokens.contiguous()
        normed = self.norm(tokens)
        scores = (normed * (normed.mean(1) @ self.compute_affinity())[:, None]).sum(-1)
        token_indices = (
            scores.argsort(dim=1, descending=True, stable=True)[:, : self.selected_count]
            .sort()
            .values
        )
        gather_index = token_indices[..., None].expand(-1, -1, tokens.shape[2])
        updates = (
            self.mamba(normed.gather(1, gather_index))
            * scores.gather(1, token_indices).sigmoid()[..., None]
        )
        return tokens.scatter_add(1, gather_index, updates.to(tokens.dtype))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.project(self.update_tokens(tokens).flatten(1))


class PixelEncoder(nn.Module):
    """Maps (pixels, dates, channels) to the concatenated spectral, temporal and spatial vectors."""

    def __init__(self, options: GdsMambaOptions, input_shape: InputShape) -> None:
        super().__init__()
        sizes = options.sizes
        date_count = input_shape.date_count
        stem_channels = sizes.stem_channels
        self.backend = options.backend
        stem_class = DateStem if options.disentangle else MixedStem
        self.stem: DateStem | MixedStem = stem_class(
            date_count, input_shape.channel_count, stem_channels
        )
        self.spectral = self.temporal = self.spatial = None
        if options.spectral and options.disentangle:
            self.spectral = SparseBranch(stem_channels, date_count, sizes.spectral_tokens, options)
        if options.temporal and options.disentangle:
            self.temporal = SparseBranch(date_count, stem_channels, sizes.temporal_tokens, options)
        if options.spatial:
            self.spatial = nn.Linear(date_count * stem_channels, sizes.width)
        streams = (self.spectral, self.temporal, self.spatial)
        self.width = sizes.width * sum(stream is not None for stream in streams)

    def get_weights(self) -> EncoderWeights:
        """Return the weights in the form that the CPU kernels read."""
        branches = [
            BranchWeights(
                branch.get_weights(), branch.selected_count, is_transposed=branch is self.spectral
            )
            for branch in (self.spectral, self.temporal)
            if branch is not None
        ]
        spatial = [self.spatial.weight, self.spatial.bias] if self.spatial else []
        return EncoderWeights([self.stem.weight, self.stem.bias], branches, spatial, self.width)

    def uses_cpu_kernels(self, values: Tensor) -> bool:
        return (
            isinstance(self.stem, DateStem)
            and resolve_fused_backend(self.backend, values) == "numba"
        )

    def forward(self, values: Tensor) -> Tensor:
        if self.uses_cpu_kernels(values):
            from silvamap.models.networks.gds_mamba.cpu.pixel_encoder import encode_pixels

            with torch.autocast("cpu", enabled=False):
                weights = self.get_weights()
            return encode_pixels(weights, values)
        tokens = self.stem(values)
        streams = []
        if self.spectral is not None:
            streams.append(self.spectral(tokens.transpose(1, 2)))
        if self.temporal is not None:
            streams.append(self.temporal(tokens))
        if self.spatial is not None:
            streams.append(self.spatial(tokens.flatten(1)))
        return torch.cat(streams, 1)
