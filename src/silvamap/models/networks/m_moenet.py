"""M-MoENet: one encoder per modality, then a SegFormer with mixture-of-experts layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from silvamap.core.errors import UserError
from silvamap.models.networks.base import Batch, InputShape, Network, compute_weighted_cross_entropy
from silvamap.models.networks.layers import (
    ResidualBlock,
    TokenEmbedding,
    allow_single_sample_batches,
    append_norm_relu,
)
from silvamap.models.networks.losses import (
    compute_focal_loss,
    compute_inverse_frequency_weights,
    compute_load_balancing_loss,
)
from silvamap.models.networks.mixture_of_experts import (
    MixtureOfExperts,
    Routing,
    build_feed_forward,
)
from silvamap.models.networks.pixel_path import PixelPath
from silvamap.models.options.m_moenet import MMoENetOptions

# The channel groups of each modality.
MODALITIES = (
    ("optical", "phenology"),
    ("radar",),
    ("terrain",),
    ("other", "landcover"),
    ("embedding",),
)
# Per stage: the embedding's kernel size and stride, the head count (each head has `width`
# features), and the spatial reduction ratio of the keys.
STAGES = ((7, 4, 1, 8), (3, 2, 2, 4), (3, 2, 5, 2), (3, 2, 8, 1))


class ModalityFusion(nn.Module):
    """Encodes each modality that is present in the input, and fuses the encodings."""

    channel_indices: Tensor

    def __init__(self, options: MMoENetOptions, input_shape: InputShape) -> None:
        super().__init__()
        stacked_groups = input_shape.channel_groups * input_shape.date_count
        modality_indices = [
            [
                index
                for index, group in enumerate(stacked_groups)
                if group in modality and group not in options.without
            ]
            for modality in MODALITIES
        ]
        self.channel_counts = [len(indices) for indices in modality_indices if indices]
        if not self.channel_counts:
            raise UserError(
                f"without: dropping {', '.join(options.without)} leaves M-MoENet no channel. "
                f"Keep one of {', '.join(sorted(set(input_shape.channel_groups)))}."
            )
        channel_indices = [index for indices in modality_indices for index in indices]
        self.register_buffer("channel_indices", torch.tensor(channel_indices), persistent=False)
        width = options.width
        self.encoders = nn.ModuleList(
            nn.Sequential(_build_convolution(count, width, 1), ResidualBlock(nn.Conv2d, width, 3))
            if options.modality_encoders
            else nn.Identity()
            for count in self.channel_counts
        )
        encoded_width = (
            width * len(self.channel_counts) if options.modality_encoders else len(channel_indices)
        )
        self.fusion = _build_convolution(encoded_width, width, 3)

    def select_channels(self, values: Tensor) -> Tensor:
        """Map (pixels, dates, channels) to (pixels, used channels), ordered by modality."""
        return values.flatten(1).index_select(1, self.channel_indices)

    def forward(self, selected_values: Tensor, index: Tensor) -> Tensor:
        """Encode the windows that `index` takes from the output of `select_channels`."""
        modality_values = selected_values.split(self.channel_counts, -1)
        encodings = [
            encoder(functional.embedding(index, values).movedim(-1, 1))
            for encoder, values in zip(self.encoders, modality_values, strict=True)
        ]
        return self.fusion(torch.cat(encodings, 1))


class SpatialReductionAttention(nn.Module):
    """Self-attention whose keys and values come from a downsampled grid; channels last."""

    def __init__(self, width: int, head_count: int, reduction: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.shrink = (
            TokenEmbedding(width, width, reduction, reduction, 0) if reduction > 1 else None
        )

    def forward(self, tokens: Tensor) -> Tensor:
        context = tokens if self.shrink is None else self.shrink(tokens)
        query, key, value = (
            projection.flatten(1, 2).unflatten(-1, (self.head_count, -1)).transpose(1, 2)
            for projection in (self.query(tokens), *self.key_value(context).chunk(2, -1))
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.output(attended.transpose(1, 2).reshape(tokens.shape))


class TransformerBlock(nn.Module):
    """Attention, then a mixture of experts or a feed-forward layer, each with a residual."""

    def __init__(
        self, head_count: int, reduction: int, class_count: int, options: MMoENetOptions
    ) -> None:
        super().__init__()
        width = head_count * options.width
        self.attention = nn.Sequential(
            nn.LayerNorm(width), SpatialReductionAttention(width, head_count, reduction)
        )
        self.norm = nn.LayerNorm(width)
        self.mixer = (
            MixtureOfExperts(width, class_count, options)
            if options.mixture
            else build_feed_forward(width, options.dropout)
        )

    def forward(self, tokens: Tensor) -> tuple[Tensor, list[Routing]]:
        tokens = tokens + self.attention(tokens)
        if isinstance(self.mixer, MixtureOfExperts):
            update, routing = self.mixer(self.norm(tokens))
            return tokens + update, [routing]
        return tokens + self.mixer(self.norm(tokens)), []


class HierarchicalEncoder(nn.Module):
    """Four transformer stages at decreasing resolution."""

    def __init__(self, options: MMoENetOptions, class_count: int) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList()
        self.stages = nn.ModuleList()
        self.norms = nn.ModuleList()
        input_width = options.width
        for kernel_size, stride, head_count, reduction in STAGES:
            width = head_count * options.width
            self.embeddings.append(
                TokenEmbedding(input_width, width, kernel_size, stride, kernel_size // 2)
            )
            self.stages.append(
                nn.ModuleList(
                    TransformerBlock(head_count, reduction, class_count, options)
                    for _ in range(options.blocks)
                )
            )
            self.norms.append(nn.LayerNorm(width))
            input_width = width

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[Routing]]:
        """Return the feature map of each stage and the routing of each block."""
        tokens = images.movedim(1, -1)
        feature_maps = []
        routings = []
        for embedding, stage, norm in zip(self.embeddings, self.stages, self.norms, strict=True):
            tokens = embedding(tokens)
            for block in stage.children():
                tokens, block_routings = block(tokens)
                routings += block_routings
            tokens = norm(tokens)
            feature_maps.append(tokens.movedim(-1, 1))
        return feature_maps, routings


class MultiScaleDecoder(nn.Module):
    """Fuses the stages' feature maps at the first stage's resolution and classifies them."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            _build_convolution(head_count * width, 4 * width, 1) for _, _, head_count, _ in STAGES
        )
        self.fusion = _build_convolution(len(STAGES) * 4 * width, 4 * width, 3)
        self.head = nn.Conv2d(4 * width, class_count, 1)

    def fuse_features(self, feature_maps: list[Tensor]) -> Tensor:
        output_shape = feature_maps[0].shape[2:]
        projected = [
            functional.interpolate(projection(feature_map), output_shape, mode="bilinear")
            for projection, feature_map in zip(self.projections, feature_maps, strict=True)
        ]
        return self.fusion(torch.cat(projected, 1))

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        return _upsample_to_pixels(self.head(self.fuse_features(feature_maps)))


class MMoENet(Network):
    """Classifies every pixel of a window of a multi-sensor composite."""

    class_weights: Tensor

    def __init__(self, options: MMoENetOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.options = options
        self.front_end = ModalityFusion(options, input_shape)
        self.encoder = HierarchicalEncoder(options, input_shape.class_count)
        self.decoder = MultiScaleDecoder(options.width, input_shape.class_count)
        self.pixel_path = None
        if options.full_resolution:
            self.pixel_path = PixelPath(
                len(self.front_end.channel_indices), input_shape.class_count, options.pixel_steps
            )
        self.register_buffer("class_weights", torch.ones(input_shape.class_count))
        allow_single_sample_batches(self)

    def prepare_training(
        self, centre_values: Tensor, labels: Tensor, generator: torch.Generator
    ) -> None:
        class_counts = labels.bincount(minlength=self.input_shape.class_count)
        self.class_weights.copy_(compute_inverse_frequency_weights(class_counts))
        if self.pixel_path is not None:
            selected_values = self.front_end.select_channels(centre_values)
            self.pixel_path.initialize_logits(selected_values, labels, self.decoder.head, generator)

    def forward(self, batch: Batch) -> Tensor:
        return self._compute_logits(batch)[0]

    def embed(self, batch: Batch) -> Tensor:
        feature_maps, _ = self._encode_batch(batch)
        return _upsample_to_pixels(self.decoder.fuse_features(feature_maps))

    def compute_expert_weights(self, batch: Batch) -> Tensor | None:
        """Return routing weights (samples, size, size, experts) of the first stage's last block.

        That stage has the smallest tokens, 4 × 4 pixels, so most of them contain one class.
        """
        if not self.options.mixture:
            return None
        _, routings = self._encode_batch(batch)
        routing = routings[self.options.blocks - 1]
        weights = torch.zeros_like(routing.gates)
        weights = weights.scatter(-1, routing.expert_indices, routing.weights)
        return _upsample_to_pixels(weights.movedim(-1, 1), mode="nearest")

    def compute_loss(self, batch: Batch, targets: Tensor, weights: Tensor) -> Tensor:
        options = self.options
        logits, routings = self._compute_logits(batch)
        focal_loss = compute_focal_loss(logits, targets, weights, self.class_weights, options.focus)
        cross_entropy = compute_weighted_cross_entropy(logits, targets, weights)
        loss = cross_entropy + options.minority_weight * focal_loss
        for routing in routings:
            load_loss = compute_load_balancing_loss(routing.gates)
            loss = loss + options.load_weight * load_loss / len(routings)
            if routing.class_logits is not None:
                gate_loss = compute_gate_loss(routing.class_logits, targets, weights)
                loss = loss + options.gate_weight * gate_loss / len(routings)
        return loss

    def _encode_batch(self, batch: Batch) -> tuple[list[Tensor], list[Routing]]:
        selected_values = self.front_end.select_channels(batch.values)
        return self.encoder(self.front_end(selected_values, batch.index))

    def _compute_logits(self, batch: Batch) -> tuple[Tensor, list[Routing]]:
        selected_values = self.front_end.select_channels(batch.values)
        feature_maps, routings = self.encoder(self.front_end(selected_values, batch.index))
        logits = self.decoder(feature_maps)
        if self.pixel_path is not None:
            logits = logits + self.pixel_path(selected_values)[batch.index]
        return logits, routings


def compute_gate_loss(class_logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the cross-entropy of each token against the class fractions of its labelled pixels."""
    token_size = targets.shape[1] // class_logits.shape[1]
    weighted_targets = (targets * weights[..., None]).movedim(-1, 1)
    pooled_targets = functional.avg_pool2d(weighted_targets, token_size).movedim(1, -1)
    token_weights = pooled_targets.sum(-1)
    class_fractions = pooled_targets / token_weights[..., None].clamp_min(1e-12)
    is_labelled = token_weights > 0
    return compute_weighted_cross_entropy(class_logits, class_fractions, is_labelled.float())


def _build_convolution(input_width: int, output_width: int, kernel_size: int) -> nn.Sequential:
    return append_norm_relu(
        nn.Conv2d(input_width, output_width, kernel_size, padding=kernel_size // 2, bias=False)
    )


def _upsample_to_pixels(images: Tensor, mode: str = "bilinear") -> Tensor:
    """Resize from the first stage's grid to the window's, and move the channel axis last."""
    return functional.interpolate(images, scale_factor=STAGES[0][1], mode=mode).movedim(1, -1)
