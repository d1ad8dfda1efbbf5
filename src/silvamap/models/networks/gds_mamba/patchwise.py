"""The layers of GDS-Mamba, and their forward pass on a batch of patches."""

import torch
from torch import Tensor, nn

from silvamap.models.networks.base import Batch, InputShape, Network
from silvamap.models.networks.gds_mamba.graph import GraphStream
from silvamap.models.networks.gds_mamba.pixel_encoder import PixelEncoder
from silvamap.models.networks.gds_mamba.spatial import SpatialBranch
from silvamap.models.networks.linear_skip import LinearSkip
from silvamap.models.options.gds_mamba import GdsMambaOptions


class PatchwiseGdsMamba(Network):
    """The pixel encoder, the spatial branch, the graph stream and the classification head.

    The attribute names of the submodules are the keys of the stored weights.
    """

    supports_cuda_graphs = True

    def __init__(self, options: GdsMambaOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.options = options
        sizes = options.sizes
        self.pixels = PixelEncoder(options, input_shape)
        self.spatial = self.graph = None
        fused_width = 2 * self.pixels.width
        if options.spatial:
            self.spatial = SpatialBranch(options, input_shape.side_length)
            fused_width += 2 * sizes.width
        if options.graph:
            feature_count = input_shape.date_count * input_shape.channel_count
            self.graph = GraphStream(
                feature_count, sizes.graph_width, sizes.anchors, options.batch_graph
            )
            fused_width += sizes.graph_width
        self.norm = nn.LayerNorm(fused_width)
        self.hidden = nn.Linear(fused_width, sizes.head_width)
        self.activation = nn.GELU()
        self.dropout = nn.Dropout(options.dropout)
        self.classify = nn.Linear(sizes.head_width, input_shape.class_count)
        self.skip = LinearSkip(input_shape) if options.linear_skip else None

    def prepare_training(
        self, centre_values: Tensor, labels: Tensor, generator: torch.Generator
    ) -> None:
        if self.graph is not None:
            self.graph.sample_anchors(centre_values.flatten(1), labels, generator)
        if self.skip is not None:
            self.skip.fit_whitening(centre_values, labels)

    def embed(self, batch: Batch) -> Tensor:
        """Return the input of the last linear layer, as (samples, head width)."""
        index = batch.index.flatten(1)
        # index_select, unlike indexing, sums its gradient in a fixed order on a CPU.
        windows = self.pixels(batch.values).index_select(0, index.flatten())
        windows = windows.unflatten(0, index.shape)
        streams = [windows[:, index.shape[1] // 2], windows.mean(1)]
        if self.spatial is not None:
            streams.append(self.spatial(windows[..., -self.spatial.mamba.d_model :]))
        if self.graph is not None:
            streams.append(self.graph(batch.values[batch.centre_indices].flatten(1)))
        return self.fuse_streams(streams)

    def fuse_streams(self, streams: list[Tensor]) -> Tensor:
        return self.activation(self.hidden(self.norm(torch.cat(streams, 1))))

    def forward(self, batch: Batch) -> Tensor:
        logits = self.classify(self.dropout(self.embed(batch)))
        if self.skip is None:
            return logits
        return logits + self.skip(batch.values[batch.centre_indices])
