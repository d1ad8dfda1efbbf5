"""SiT, the scale-interaction transformer (Chen, Roy, Gao, Ding and Zhang, 2025).

The authors publish the layers without sizes or the loss, so both are ours.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from silvamap.models.networks.base import Batch, InputShape, compute_weighted_cross_entropy
from silvamap.models.networks.layers import LinearHeadNetwork, allow_single_sample_batches
from silvamap.models.networks.tokens import TokenProjection
from silvamap.models.options.sit import SitOptions

KernelSize = tuple[int, int]

# The depthwise kernel of each of a branch's two streams.
SPECTRAL_KERNEL_SIZES = ((3, 1), (1, 3))
SPATIAL_KERNEL_SIZES = ((1, 1), (3, 3))
STREAM_COUNT = 2


class StreamEmbedding(nn.Module):
    """A depthwise separable convolution, then a projection to tokens after a class token."""

    def __init__(
        self, options: SitOptions, input_shape: InputShape, kernel_size: KernelSize
    ) -> None:
        super().__init__()
        channel_count = input_shape.stacked_channel_count
        self.layers = nn.Sequential()
        for size, group_count in ((kernel_size, channel_count), ((1, 1), 1)):
            self.layers += nn.Sequential(
                nn.Conv2d(channel_count, channel_count, size, padding="same", groups=group_count),
                nn.BatchNorm2d(channel_count, eps=1e-3),
                nn.Mish(),
            )
        self.projection = TokenProjection(input_shape, options.width, options.token_size)
        self.cls_token = nn.Parameter(torch.randn(1, 1, options.width))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.projection(self.layers(images))
        return torch.cat([self.cls_token.expand(len(tokens), -1, -1), tokens], 1)


class ScaleInteractionBlock(nn.Module):
    """A transformer block of two streams, whose values are first mixed by a shared attention."""

    def __init__(self, options: SitOptions, token_count: int) -> None:
        super().__init__()
        width = options.width
        streams = range(STREAM_COUNT)
        self.head_count = options.heads
        self.attention_norm = nn.LayerNorm(width)
        self.input_projections = nn.ModuleList(
            nn.Linear(width, 4 * width, bias=False) for _ in streams
        )
        # The authors' code creates this layer anew in each forward pass. Here it is trained.
        self.gate = nn.Conv1d(token_count, token_count, 5, padding=2, groups=token_count)
        self.output_projections = nn.ModuleList(nn.Linear(width, width) for _ in streams)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.feed_forwards = nn.ModuleList(_build_perceptron(width, width) for _ in streams)

    def forward(self, streams: Sequence[Tensor]) -> list[Tensor]:
        """Update each stream's (samples, tokens, width)."""
        projections = [
            projection(self.attention_norm(tokens)).chunk(4, -1)
            for projection, tokens in zip(self.input_projections, streams, strict=True)
        ]
        shared = projections[0][3] + projections[1][3]
        shared = self._split_heads(shared * self.gate(shared).sigmoid())
        outputs = []
        for index, tokens in enumerate(streams):
            query, key, value = map(self._split_heads, projections[index][:3])
            value = value + scaled_dot_product_attention(shared, shared, value)
            attended = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            tokens = tokens + self.output_projections[index](attended)
            outputs.append(tokens + self.feed_forwards[index](self.feed_forward_norm(tokens)))
        return outputs

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.head_count, -1)).transpose(1, 2)


class TwoStreamBranch(nn.Module):
    """Returns the sum of its two streams' class tokens."""

    def __init__(
        self, options: SitOptions, input_shape: InputShape, kernel_sizes: Sequence[KernelSize]
    ) -> None:
        super().__init__()
        embeddings = [StreamEmbedding(options, input_shape, size) for size in kernel_sizes]
        self.embeddings = nn.ModuleList(embeddings)
        self.token_count = embeddings[0].projection.token_count + 1
        self.pos_embed = nn.Parameter(torch.randn(1, self.token_count, options.width))
        self.blocks = nn.ModuleList(
            ScaleInteractionBlock(options, self.token_count) for _ in range(options.blocks)
        )

    def forward(self, images: Tensor) -> Tensor:
        streams = [embedding(images) + self.pos_embed for embedding in self.embeddings]
        for block in self.blocks:
            streams = block(streams)
        return streams[0][:, 0] + streams[1][:, 0]


class Sit(LinearHeadNetwork):
    """Predicts from both branches. Training adds the cross-entropy of a head on each branch."""

    supports_cuda_graphs = True

    def __init__(self, options: SitOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.options = options
        width = options.width
        self.spectral = TwoStreamBranch(options, input_shape, SPECTRAL_KERNEL_SIZES)
        self.spatial = TwoStreamBranch(options, input_shape, SPATIAL_KERNEL_SIZES)
        self.branch_heads = nn.ModuleList(
            _build_perceptron(width, input_shape.class_count) for _ in range(2)
        )
        self.projection = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.GELU())
        self.head = nn.Linear(2 * width, input_shape.class_count)
        allow_single_sample_batches(self)

    def embed(self, batch: Batch) -> Tensor:
        return self.projection(torch.cat(self._embed_branches(batch), 1))

    def compute_loss(self, batch: Batch, targets: Tensor, weights: Tensor) -> Tensor:
        embeddings = self._embed_branches(batch)
        logits = self.head(self.projection(torch.cat(embeddings, 1)))
        loss = compute_weighted_cross_entropy(logits, targets, weights)
        for head, embedding in zip(self.branch_heads, embeddings, strict=True):
            loss = loss + compute_weighted_cross_entropy(head(embedding), targets, weights)
        return loss

    def estimate_sample_bytes(self) -> int:
        token_count = self.spatial.token_count
        token_bytes = 96 * self.options.width + 8 * self.options.heads * token_count
        image_bytes = 20 * self.input_shape.stacked_channel_count * self.input_shape.side_length**2
        return token_count * token_bytes + image_bytes

    def _embed_branches(self, batch: Batch) -> list[Tensor]:
        images = batch.to_images()
        return [self.spectral(images), self.spatial(images)]


def _build_perceptron(width: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, output_width))
