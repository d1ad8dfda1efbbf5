"""The full-resolution path of segmentation networks."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from silvamap.models.options.tabular import MlpOptions
from silvamap.models.tabular.base import FeatureTable
from silvamap.models.tabular.mlp import MlpPredictor, MlpWeights

MAX_INITIALIZATION_PIXEL_COUNT = 20_000
# Not lower, so that a refit can still learn a class that the first fit lacked.
ABSENT_CLASS_BIAS = -8.0
MAX_TRAINING_LOGIT_RANGE = 15.0


class PixelPath(nn.Module):
    """The architecture `mlp` on each pixel's own values, whose logits are added to a decoder's.

    A decoder at a quarter of the resolution blurs small stands. With few stands it also learns
    their shapes and neighbours sooner than their spectra.
    """

    def __init__(self, channel_count: int, class_count: int, step_count: int) -> None:
        super().__init__()
        self.options = MlpOptions(steps=step_count, seeds=1, residual_scale=1.0)
        width = self.options.width
        self.first = nn.Linear(channel_count, width)
        self.second = nn.Linear(width, width)
        self.output = nn.Linear(width, class_count)
        self.skip = nn.Linear(channel_count, class_count, bias=False)

    def forward(self, values: Tensor) -> Tensor:
        """Map `values` (..., channels) to logits (..., classes)."""
        logits = self.output(self.second(self.first(values).relu()).relu()) + self.skip(values)
        if not self.training:
            return logits
        # Lower logits give subnormal gradients, which are very slow on a CPU.
        floor = logits.amax(-1, keepdim=True) - MAX_TRAINING_LOGIT_RANGE
        return logits + (floor - logits).relu().detach()

    @torch.no_grad()
    def initialize_logits(
        self, values: Tensor, labels: Tensor, decoder_head: nn.Module, generator: torch.Generator
    ) -> None:
        """Make the network start as a perceptron that is trained on single pixels.

        Species differ along directions of low variance, which take thousands of steps to find.
        A step on pixels costs a hundredth of a step on windows.

        Args:
            values: Shuffled, standardised training pixels (pixels, channels).
            labels: Their class indices (pixels,).
            decoder_head: The decoder's last layer, which is set to zero.
            generator: Supplies the seed.
        """
        rows = slice(MAX_INITIALIZATION_PIXEL_COUNT)
        targets = functional.one_hot(labels[rows], self.output.out_features).float().numpy()
        ones = np.ones(len(targets))
        table = FeatureTable(values[rows].numpy(), targets, weights=ones, blocks=ones)
        seed = int(torch.randint(2**31, (), generator=generator))
        arrays = MlpPredictor.fit_arrays(self.options, table, seed=seed)
        weights = MlpWeights(*(arrays[name][0] for name in MlpWeights._fields))
        mean = arrays["mean"]
        output_bias = weights.output_bias.clip(ABSENT_CLASS_BIAS) - mean @ weights.skip
        state = {
            "first.weight": weights.first.T,
            "first.bias": weights.first_bias - mean @ weights.first,
            "second.weight": weights.second.T,
            "second.bias": weights.second_bias,
            "output.weight": weights.output.T,
            "output.bias": output_bias,
            "skip.weight": weights.skip.T,
        }
        self.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
        for parameter in decoder_head.parameters():
            parameter.zero_()
