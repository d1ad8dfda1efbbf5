"""RSMamba (Chen et al., 2024), with additions for training on few chips.

Parameters have the same names as in the authors' backbone.
"""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributions import Beta
from torch.nn import functional

from silvamap.models.input_type import InputType
from silvamap.models.networks.base import Batch, InputShape, compute_weighted_cross_entropy
from silvamap.models.networks.cpu_inference import apply_in_cache_blocks, is_cpu_inference
from silvamap.models.networks.layers import (
    LinearHeadNetwork,
    allow_single_sample_batches,
    append_norm_relu,
    encode_sinusoidal_positions,
    select_steps,
)
from silvamap.models.options.rsmamba import SIZE_PRESETS, RSMambaOptions
from silvamap.ops import Mamba


class FilterWhitening(nn.Module):
    """A fixed, invertible change of basis for the filters of a convolution.

    Bands are strongly correlated, and the amplitude spectrum of images falls as 1 / frequency.
    Brightness therefore dominates the gradient, and hue and texture are learned late or never.
    This preconditioning equalises them without changing the set of representable filters.
    """

    # These three names are stored in bundles.
    waves: Tensor  # the spatial basis, (kernel_size², kernel_size²)
    colours: Tensor  # the channel basis, (channels, channels)
    learned: Tensor  # whether the channel basis has been fitted

    def __init__(self, channel_count: int, kernel_size: int) -> None:
        super().__init__()
        steps = torch.arange(float(kernel_size))
        cosines = torch.cos(torch.pi * steps[:, None] * (steps + 0.5) / kernel_size)
        cosines = functional.normalize(cosines)
        dct_basis = torch.kron(cosines, cosines)
        gains = (torch.hypot(steps[:, None], steps).flatten() + 1) * 4 / kernel_size
        self.register_buffer("waves", dct_basis.T @ (gains[:, None] * dct_basis))
        self.register_buffer("colours", torch.eye(channel_count))
        self.register_buffer("learned", torch.tensor(False))

    def fit_channel_basis(self, pixels: Tensor) -> None:
        """Fit to standardised (pixels, channels), only once: trained filters depend on it."""
        if not self.learned:
            covariance = pixels.T.float() @ pixels.float() / len(pixels)
            eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
            scales = (eigenvalues.clamp_min(0) + 0.01).rsqrt()
            self.colours.copy_(eigenvectors * scales @ eigenvectors.T)
            self.learned.fill_(True)

    def forward(self, filters: Tensor) -> Tensor:
        return (self.colours @ filters.flatten(2) @ self.waves).view_as(filters)


class TextureEncoder(nn.Sequential):
    """Two small convolutions, average-pooled to the token grid.

    The token projection is linear and not translation-invariant within a token, so it learns
    texture poorly from few chips.
    """

    def __init__(self, channel_count: int, width: int, grid_size: int) -> None:
        super().__init__(
            append_norm_relu(
                nn.Conv2d(channel_count, width // 2, 3, stride=2, padding=1, bias=False)
            ),
            append_norm_relu(nn.Conv2d(width // 2, width, 3, stride=2, padding=1, bias=False)),
            nn.AdaptiveAvgPool2d(grid_size),
        )
        allow_single_sample_batches(self)

    def forward(self, images: Tensor) -> Tensor:
        # High-pass filter: the local mean would dominate the texture.
        local_mean = functional.avg_pool2d(images, 5, stride=1, padding=2, count_include_pad=False)
        return super().forward(images - local_mean)


class PatchEmbedding(nn.Module):
    """Projects an image, padded at the bottom and right, to overlapping tokens."""

    def __init__(self, options: RSMambaOptions, input_shape: InputShape, width: int) -> None:
        super().__init__()
        default_kernel_size = 16 if input_shape.side_length >= 64 else 3
        kernel_size = options.kernel or max(default_kernel_size, options.stride or 0)
        self.stride = (options.stride or (kernel_size + 1) // 2) if options.overlap else kernel_size
        self.image_size = max(round(input_shape.side_length * options.enlarge), 1)
        self.grid_size = math.ceil(self.image_size / self.stride)
        self.padding = max((self.grid_size - 1) * self.stride + kernel_size - self.image_size, 0)
        channel_count = input_shape.date_count * input_shape.channel_count
        self.projection = nn.Conv2d(channel_count, width, kernel_size, self.stride, bias=False)
        nn.init.kaiming_normal_(self.projection.weight, nonlinearity="linear")
        self.whitening = self.texture = None
        if input_shape.input_type is InputType.CHIP:
            if options.whiten:
                self.whitening = FilterWhitening(channel_count, kernel_size)
            if options.texture or (options.texture is None and options.size == "tiny"):
                self.texture = TextureEncoder(channel_count, width, self.grid_size)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.image_size:
            images = functional.interpolate(images, self.image_size, mode="bilinear")
        filters: Tensor = self.projection.weight
        if self.whitening is not None:
            filters = self.whitening(filters)
        padded = functional.pad(images, (0, self.padding, 0, self.padding))
        tokens = functional.conv2d(padded, filters, stride=self.stride)
        if self.texture is not None:
            tokens = tokens + self.texture(images)
        return tokens.flatten(2).transpose(1, 2)


class RSMamba(LinearHeadNetwork):
    """Classifies a patch or chip with Mamba blocks over forward, reverse and shuffled tokens."""

    shuffles: Tensor
    pos_embed: Tensor | None

    def __init__(self, options: RSMambaOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.options = options
        block_count, width = SIZE_PRESETS[options.size]
        self.patch_embed = PatchEmbedding(options, input_shape, width)
        token_count = self.patch_embed.grid_size**2
        self.class_token_indices = {
            "mean": [],
            "start": [0],
            "end": [token_count],
            "both": [0, token_count + 1],
            "middle": [token_count // 2],
        }[options.pooling]
        token_count += len(self.class_token_indices)
        self.uses_cutmix = input_shape.input_type is InputType.CHIP and bool(options.cutmix)
        # CutMix draws its box on the host, and a list of indices is copied from there.
        self.supports_cuda_graphs = not (self.uses_cutmix or self.class_token_indices)
        if self.class_token_indices:
            self.cls_token = nn.Parameter(torch.zeros(1, len(self.class_token_indices), width))
        if options.positions == "learned":
            embedding = nn.init.trunc_normal_(torch.empty(1, token_count, width), std=0.02)
            self.pos_embed = nn.Parameter(embedding)
        else:
            is_fourier = options.positions == "fourier"
            fixed_embedding = self._build_fourier_embedding(width) if is_fourier else None
            self.register_buffer("pos_embed", fixed_embedding, persistent=False)
        self.layers = nn.ModuleList(Mamba(width) for _ in range(block_count))
        self.gate_layers = nn.ModuleList(
            nn.Sequential(
                nn.Linear(options.paths * width, options.paths, bias=False), nn.Softmax(1)
            )
            for _ in range(block_count if options.gate and options.paths > 1 else 0)
        )
        self.pre_norm = nn.LayerNorm(width, eps=1e-6)
        self.ln1 = nn.LayerNorm(width, eps=1e-6)
        self.ln2 = nn.LayerNorm(width, eps=1e-6)
        self.head = nn.Linear(width, input_shape.class_count)
        # Evaluation uses fixed permutations, so that maps are reproducible.
        generator = torch.Generator().manual_seed(0)
        permutations = [
            torch.randperm(token_count, generator=generator, device="cpu")
            for _ in range(block_count)
        ]
        self.register_buffer("shuffles", torch.stack(permutations))

    def prepare_training(
        self, centre_values: Tensor, labels: Tensor, generator: torch.Generator
    ) -> None:
        if self.patch_embed.whitening is not None:
            self.patch_embed.whitening.fit_channel_basis(centre_values.flatten(1))

    def embed(self, batch: Batch) -> Tensor:
        return self._embed_images(batch.to_images())

    def compute_loss(self, batch: Batch, targets: Tensor, weights: Tensor) -> Tensor:
        images = batch.to_images()
        if self.training and self.uses_cutmix:
            images, targets, weights = apply_cutmix(images, targets, weights, self.options.cutmix)
        logits = self.head(self._embed_images(images))
        return compute_weighted_cross_entropy(logits, targets, weights)

    def estimate_sample_bytes(self) -> int:
        _, width = SIZE_PRESETS[self.options.size]
        activation_count = self.options.paths * self.shuffles.shape[1] * width
        channel_count = self.input_shape.date_count * self.input_shape.channel_count
        return 64 * activation_count + 32 * self.patch_embed.image_size**2 * channel_count

    def compute_paths(self, block_index: int, tokens: Tensor) -> Tensor:
        """Return the mixer's output (samples, paths, tokens, inner width), in the input order.

        The mixer's input and output projections are per-token, so the paths share them.
        """
        mixer = cast(Mamba, self.layers[block_index])
        sample_count, token_count, _ = tokens.shape
        path_count = self.options.paths
        device = tokens.device
        forward_order = torch.arange(token_count, device=device)
        if self.training:
            shuffled_order = torch.randperm(token_count, device=device)
        else:
            shuffled_order = self.shuffles[block_index]
        orders = torch.stack([forward_order, forward_order.flip(0), shuffled_order][:path_count])
        reordered = select_steps(mixer.in_proj(self.pre_norm(tokens)), orders.flatten())
        mixed = mixer.mix_tokens(reordered.view(sample_count * path_count, token_count, -1))
        mixed = mixed.reshape(sample_count, path_count * token_count, -1)
        path_offsets = token_count * torch.arange(path_count, device=device)[:, None]
        inverse_orders = orders.argsort(1) + path_offsets
        return select_steps(mixed, inverse_orders.flatten()).unflatten(1, orders.shape)

    def apply_block(self, block_index: int, tokens: Tensor) -> Tensor:
        """Return `tokens` plus the gated or averaged paths of one block."""
        paths = self.compute_paths(block_index, tokens)
        output_projection = cast(Mamba, self.layers[block_index]).out_proj
        if not self.gate_layers:
            return tokens + output_projection(paths.mean(1))
        gates = self.gate_layers[block_index](output_projection(paths.mean(2)).flatten(1))
        blended = gates[:, None].to(paths.dtype) @ paths.flatten(2)
        return tokens + output_projection(blended.view_as(paths[:, 0]))

    def _embed_images(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.input_shape.side_length:
            raise ValueError(
                f"This RSMamba was built for a side length of {self.input_shape.side_length}, "
                f"not {images.shape[-1]}"
            )
        tokens = self.patch_embed(images)
        if self.class_token_indices:
            tokens = self._insert_class_tokens(tokens, self.cls_token.to(tokens.dtype))
        if self.pos_embed is not None:
            tokens = tokens + self.pos_embed
        if is_cpu_inference(self, tokens):
            values_per_sample = self.options.paths * tokens[0].numel()
            return apply_in_cache_blocks(self._encode_tokens, tokens, values_per_sample)
        return self._encode_tokens(tokens)

    def _encode_tokens(self, tokens: Tensor) -> Tensor:
        for block_index in range(len(self.layers)):
            tokens = self.apply_block(block_index, tokens)
        if self.class_token_indices:
            tokens = tokens[:, self.class_token_indices]
        return self.ln2(self.ln1(tokens).mean(1))

    def _insert_class_tokens(self, tokens: Tensor, class_tokens: Tensor) -> Tensor:
        """Insert `class_tokens` (1, class tokens, width) at `class_token_indices`."""
        for index, token in zip(self.class_token_indices, class_tokens.unbind(1), strict=True):
            token = token.expand(len(tokens), 1, -1)
            tokens = torch.cat([tokens[:, :index], token, tokens[:, index:]], 1)
        return tokens

    def _build_fourier_embedding(self, width: int) -> Tensor:
        steps = torch.arange(float(self.patch_embed.grid_size))
        coordinates = torch.cartesian_prod(steps, steps)
        embedding = encode_sinusoidal_positions(coordinates, width // 4, base=10_000).flatten(1)
        class_tokens = torch.zeros(1, len(self.class_token_indices), width)
        return self._insert_class_tokens(embedding[None], class_tokens)


def apply_cutmix(
    images: Tensor, targets: Tensor, weights: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Copy a random square from the previous image of the batch, and blend targets by area."""
    image_size = images.shape[-1]
    box_size = round(image_size * float(Beta(float(alpha), float(alpha)).sample()) ** 0.5)
    top, left = torch.randint(image_size - box_size + 1, (2,)).tolist()
    box = (..., slice(top, top + box_size), slice(left, left + box_size))
    mixed_images = images.clone()
    mixed_images[box] = images[box].roll(1, 0)
    area_fraction = (box_size / image_size) ** 2
    weighted_targets = targets * weights[:, None]
    weighted_targets = weighted_targets.lerp(weighted_targets.roll(1, 0), area_fraction)
    weights = weights.lerp(weights.roll(1, 0), area_fraction)
    return mixed_images, weighted_targets / weights[:, None].clamp_min(1e-12), weights
