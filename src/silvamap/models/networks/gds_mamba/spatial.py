"""The spatial branch: Mamba over the pixels of a window that are most similar to its centre."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from silvamap.models.networks.gds_mamba.pixel_encoder import ShortRowLayerNorm
from silvamap.models.options.gds_mamba import GdsMambaOptions
from silvamap.ops import Mamba
from silvamap.ops.backends import uses_experimental_kernels


def normalize_tokens(tokens: Tensor) -> Tensor:
    """Return unit vectors, in at least single precision: neighbours' cosines are all close to 1."""
    promoted = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    return functional.normalize(promoted, dim=-1, eps=1e-6)


class SpatialBranch(nn.Module):
    def __init__(self, options: GdsMambaOptions, patch_size: int) -> None:
        super().__init__()
        sizes = options.sizes
        self.selected_count = (
            min(sizes.spatial_tokens, patch_size**2) if options.sparse else patch_size**2
        )
        self.norm = ShortRowLayerNorm(sizes.width)
        self.mamba = Mamba(sizes.width, sizes.state_size, backend=options.backend)

    def compute_cosines(self, unit_tokens: Tensor) -> Tensor:
        """Return the cosine similarity of each pixel of a window to the window's centre."""
        return (unit_tokens * unit_tokens[:, unit_tokens.shape[1] // 2, None]).sum(-1)

    def compute_tile_cosines(
        self, unit_tokens: Tensor, corner_indices: Tensor, offsets: Tensor, column_count: int
    ) -> Tensor:
        """Apply `compute_cosines` to windows of a tile with `column_count` columns.

        A window's pixels are the rows of `unit_tokens` at its corner index plus `offsets`.
        """
        if uses_experimental_kernels(self.mamba.backend, unit_tokens):
            from silvamap.models.networks.gds_mamba.gpu import windows

            patch_size = math.isqrt(len(offsets))
            return windows.compute_cosines(unit_tokens, corner_indices, column_count, patch_size)
        window_indices = corner_indices[:, None] + offsets
        return self.compute_cosines(functional.embedding(window_indices, unit_tokens))

    def select_neighbours(self, cosines: Tensor) -> Tensor:
        """Return the indices of the most similar pixels, in ascending order up to the centre."""
        if uses_experimental_kernels(self.mamba.backend, cosines):
            from silvamap.models.networks.gds_mamba.gpu import windows

            return windows.select_neighbours(cosines.detach(), self.selected_count)
        scores = cosines.detach().clone()
        # Unlike an assignment, fill_ copies no scalar from the host.
        scores[:, cosines.shape[1] // 2].fill_(torch.inf)
        return scores.argsort(dim=1, descending=True, stable=True)[:, : self.selected_count].flip(1)

    def pool_updates(self, mixed: Tensor, cosines: Tensor) -> Tensor:
        """Concatenate the centre's update and the mean update, from `Mamba.mix_tokens`'s output.

        `out_proj` is linear, so it runs on these two rows instead of on every token.
        """
        weights = cosines.softmax(1)[..., None]
        weighted = mixed * weights.to(mixed.dtype)
        pooled = torch.stack(
            [weighted[:, -1] * self.selected_count, weighted.sum(1).to(mixed.dtype)], 1
        )
        return self.mamba.out_proj(pooled).flatten(1)

    def forward(self, windows: Tensor) -> Tensor:
        """`windows` is (samples, pixels of a window, width)."""
        if windows.shape[1] == 1:  # nothing to select or pool: both updates are the centre's
            return self.mamba(self.norm(windows)).expand(-1, 2, -1).flatten(1)
        cosines = self.compute_cosines(normalize_tokens(windows))
        token_indices = self.select_neighbours(cosines)
        selected = windows.gather(1, token_indices[..., None].expand(-1, -1, windows.shape[2]))
        mixed = self.mamba.mix_tokens(self.mamba.in_proj(self.norm(selected)))
        return self.pool_updates(mixed, cosines.gather(1, token_indices))
