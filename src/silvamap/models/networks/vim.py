"""Vision Mamba (Zhu, Liao, Zhang, Wang, Liu and Wang, 2024)."""

import torch
from torch import Tensor, nn

from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.layers import LinearHeadNetwork
from silvamap.models.networks.tokens import TokenProjection
from silvamap.models.options.vim import VimOptions
from silvamap.ops import Mamba

INITIAL_STD = 0.02
NORM_EPSILON = 1e-5


class BidirectionalBlock(nn.Module):
    """A residual block whose two scan directions share their input and output projections."""

    def __init__(self, width: int, block_count: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, NORM_EPSILON)
        self.forward_mixer = Mamba(width)
        self.backward_mixer = Mamba(width)
        del self.backward_mixer.in_proj, self.backward_mixer.out_proj
        # As in the authors' code, only the forward direction has Mamba's step initialisation.
        self.backward_mixer.dt_proj.reset_parameters()
        nn.init.zeros_(self.backward_mixer.dt_proj.bias)
        with torch.no_grad():
            self.forward_mixer.out_proj.weight /= block_count**0.5

    def forward(self, tokens: Tensor) -> Tensor:
        projected = self.forward_mixer.in_proj(self.norm(tokens))
        forward_output = self.forward_mixer.mix_tokens(projected)
        backward_output = self.backward_mixer.mix_tokens(projected.flip(1)).flip(1)
        return tokens + self.forward_mixer.out_proj((forward_output + backward_output) / 2)


class Vim(LinearHeadNetwork):
    """Classifies from a class token in the middle, which precedes a patch's centre pixel."""

    supports_cuda_graphs = True

    def __init__(self, options: VimOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        width = options.width
        self.projection = TokenProjection(input_shape, width, options.token_size)
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.pos_embed = nn.Parameter(torch.empty(1, self.projection.token_count + 1, width))
        self.blocks = nn.Sequential(
            *(BidirectionalBlock(width, options.blocks) for _ in range(options.blocks))
        )
        self.norm = nn.RMSNorm(width, NORM_EPSILON)
        head = nn.Linear(width, input_shape.class_count)
        self.head = head
        nn.init.kaiming_normal_(self.projection.weight, nonlinearity="linear")
        for weight in (self.cls_token, self.pos_embed, head.weight):
            nn.init.trunc_normal_(weight, std=INITIAL_STD)
        for bias in (self.projection.bias, head.bias):
            assert bias is not None
            nn.init.zeros_(bias)

    def embed(self, batch: Batch) -> Tensor:
        tokens = self.projection(batch.to_images())
        middle = tokens.shape[1] // 2
        class_tokens = self.cls_token.expand(len(tokens), -1, -1)
        # The float32 position embedding keeps the residual stream in float32 under autocast.
        tokens = torch.cat([tokens[:, :middle], class_tokens, tokens[:, middle:]], 1)
        return self.norm(self.blocks(tokens + self.pos_embed)[:, middle])

    def estimate_sample_bytes(self) -> int:
        image_bytes = 12 * self.input_shape.stacked_channel_count * self.input_shape.side_length**2
        return 128 * self.pos_embed.numel() + image_bytes
