"""Dense prediction in PyTorch, for a GPU: each pixel is encoded once, and windows share it."""

import torch
from torch import Tensor
from torch.nn import functional

from silvamap.models.networks.gds_mamba.patchwise import PatchwiseGdsMamba
from silvamap.models.networks.gds_mamba.spatial import normalize_tokens

# Limits on a block's largest tensor. A GPU needs large blocks to amortise its kernel launches.
_MAX_CPU_BLOCK_VALUES = 1 << 21
_MAX_GPU_BLOCK_VALUES = 1 << 29
_BYTES_PER_VALUE = 64  # including all other live tensors, and a safety margin


def compute_required_mask(prediction_mask: Tensor, patch_size: int) -> Tensor:
    """Return the mask of the pixels of a tile and its halo that lie in a predicted patch."""
    mask = prediction_mask
    for _ in range(2):
        padded = functional.pad(mask.T, (patch_size - 1, patch_size - 1))
        mask = padded.unfold(1, patch_size, 1).any(2)
    return mask.contiguous()


def _count_largest_activation(network: PatchwiseGdsMamba) -> int:
    """Return the values per predicted pixel of the largest tensor of `compute_dense_logits`."""
    sizes = network.options.sizes
    shape = network.input_shape
    counts = [shape.date_count * sizes.stem_channels, shape.side_length**2 * sizes.width]
    for branch in (network.pixels.spectral, network.pixels.temporal, network.spatial):
        if branch is not None:
            counts.append(2 * branch.selected_count * branch.mamba.d_inner)
    return max(counts)


def _compute_block_size(network: PatchwiseGdsMamba, device: torch.device) -> int:
    max_values = _MAX_CPU_BLOCK_VALUES
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        max_values = min(_MAX_GPU_BLOCK_VALUES, memory // _BYTES_PER_VALUE)
    return max(max_values // _count_largest_activation(network), 1)


def compute_dense_logits(
    network: PatchwiseGdsMamba, values: Tensor, prediction_mask: Tensor, required_mask: Tensor
) -> Tensor:
    """Return the logits of a tile. The host synchronises only at the start, to count the pixels."""
    patch_size = network.input_shape.side_length
    spatial = network.spatial
    height, width = values.shape[:2]
    block_size = _compute_block_size(network, values.device)
    pixels = values.flatten(0, 1)
    required_indices = required_mask.flatten().nonzero()[:, 0]
    rows, columns = prediction_mask.nonzero(as_tuple=True)

    encoded = torch.cat(
        [
            network.pixels(pixels[block_indices])
            for block_indices in required_indices.split(block_size)
        ]
    )
    features = encoded.new_zeros(len(pixels), encoded.shape[1]).index_copy_(
        0, required_indices, encoded
    )
    del encoded
    means = features.view(1, height, width, -1).permute(0, 3, 1, 2)
    for kernel_size in ((patch_size, 1), (1, patch_size)):
        means = functional.avg_pool2d(means, kernel_size, stride=1)
    means = means[0].permute(1, 2, 0)
    if spatial is not None:
        tokens = features[:, -spatial.mamba.d_model :]
        unit_tokens = normalize_tokens(tokens)
        projected = spatial.mamba.in_proj(spatial.norm(tokens))
    steps = torch.arange(patch_size, device=values.device)
    offsets = (steps[:, None] * width + steps).flatten()

    logits = []
    for y, x in zip(rows.split(block_size), columns.split(block_size), strict=True):
        corner_indices = y * width + x
        centre_indices = corner_indices + patch_size // 2 * (width + 1)
        streams = [features[centre_indices], means[y, x]]
        if spatial is not None:
            cosines = spatial.compute_tile_cosines(unit_tokens, corner_indices, offsets, width)
            token_indices = spatial.select_neighbours(cosines)
            mixed = spatial.mamba.mix_tokens(
                functional.embedding(corner_indices[:, None] + offsets[token_indices], projected)
            )
            streams.append(spatial.pool_updates(mixed, cosines.gather(1, token_indices)))
        if network.graph is not None:
            streams.append(network.graph(pixels[centre_indices].flatten(1)))
        logits.append(network.classify(network.fuse_streams(streams)))
    return torch.cat(logits)
