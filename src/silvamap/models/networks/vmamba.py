"""VMamba (Liu, Tian, Zhao, Yu, Xie, Wang, Ye and Liu, 2024), in its variant s2l5."""

from torch import Tensor, nn

from silvamap.models.input_type import InputType
from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.cross_scan import (
    CrossScan,
    PreNormResidual,
    build_linear,
    compute_skip_rates,
)
from silvamap.models.networks.layers import LinearHeadNetwork, TokenEmbedding
from silvamap.models.options.vmamba import VMambaOptions


class VMamba(LinearHeadNetwork):
    """Classifies a chip, or a patch with a stem that does not downsample."""

    supports_cuda_graphs = True

    def __init__(self, options: VMambaOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.width = width = options.width
        self.stem_stride = stride = 2 if input_shape.input_type is InputType.CHIP else 1
        self.stem = nn.Sequential(
            TokenEmbedding(input_shape.stacked_channel_count, width // 2, 3, stride, 1),
            nn.GELU(),
            TokenEmbedding(width // 2, width, 3, stride, 1),
        )
        self.stages = nn.Sequential()
        for skip_rates in compute_skip_rates(options.depths, options.stochastic_depth):
            stage = nn.Sequential()
            if len(self.stages):
                stage.append(TokenEmbedding(width, 2 * width, 3, 2, 1))
                width *= 2
            for skip_rate in skip_rates:
                mixer = CrossScan(width, state_count=1, is_gated=False)
                feed_forward = nn.Sequential(
                    build_linear(width, 4 * width), nn.GELU(), build_linear(4 * width, width)
                )
                stage.append(PreNormResidual(width, mixer, skip_rate))
                stage.append(PreNormResidual(width, feed_forward, skip_rate))
            self.stages.append(stage)
        self.norm = nn.LayerNorm(width)
        self.head = build_linear(width, input_shape.class_count)

    def embed(self, batch: Batch) -> Tensor:
        grid = self.stem(batch.to_images().movedim(1, -1))
        return self.norm(self.stages(grid)).mean((1, 2))

    def estimate_sample_bytes(self) -> int:
        pixel_count = self.input_shape.side_length**2
        # In a patch of a few pixels, the last stage's single wide token is the largest.
        token_count = max(pixel_count // self.stem_stride**4, 8)
        image_bytes = 12 * self.input_shape.stacked_channel_count * pixel_count
        return 128 * self.width * token_count + image_bytes
