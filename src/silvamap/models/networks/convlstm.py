"""The convolutional LSTM of Shi et al. (2015), without peephole connections."""

import torch
from torch import Tensor, nn

from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.layers import LinearHeadNetwork
from silvamap.models.options.convlstm import ConvLstmOptions


class ConvLstm(LinearHeadNetwork):
    """Classifies a patch from the centre pixel and the spatial mean of the last hidden state."""

    supports_cuda_graphs = True

    def __init__(self, options: ConvLstmOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.width = width = options.width
        self.gates = nn.ModuleList(
            nn.Conv2d(input_width + width, 4 * width, 3, padding=1)
            for input_width in [input_shape.channel_count] + [width] * (options.layers - 1)
        )
        self.head = nn.Linear(2 * width, input_shape.class_count)

    def embed(self, batch: Batch) -> Tensor:
        frames = list(batch.to_images().split(self.input_shape.channel_count, 1))
        sample_count, side_length, _ = batch.index.shape
        state_shape = (sample_count, self.width, side_length, side_length)
        for convolution in self.gates:
            hidden = cell = batch.values.new_zeros(state_shape)
            for date_index, frame in enumerate(frames):
                gates = convolution(torch.cat([frame, hidden], 1))
                input_gate, forget_gate, output_gate, cell_candidate = gates.chunk(4, 1)
                # A forget gate bias of 1 makes an untrained cell retain early dates.
                retained = (forget_gate + 1).sigmoid() * cell
                cell = retained + input_gate.sigmoid() * cell_candidate.tanh()
                frames[date_index] = hidden = output_gate.sigmoid() * cell.tanh()
        centre = side_length // 2
        return torch.cat([hidden[:, :, centre, centre], hidden.mean((2, 3))], 1)
