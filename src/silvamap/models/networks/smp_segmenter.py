"""Segmentation baselines from segmentation-models-pytorch."""

from typing import Any

import segmentation_models_pytorch as smp
import timm
import torch
from torch import Tensor
from torch.nn import functional

from silvamap.core.errors import UserError, format_suggestion
from silvamap.models.networks.base import Batch, InputShape
from silvamap.models.networks.layers import PretrainedNetwork, allow_single_sample_batches
from silvamap.models.networks.pixel_path import PixelPath
from silvamap.models.options.smp_segmenter import ResUNetOptions


class SmpSegmenter(PretrainedNetwork):
    """Classifies every pixel of a window with `options.encoder` and `options.decoder`."""

    def __init__(self, options: ResUNetOptions, input_shape: InputShape) -> None:
        super().__init__(input_shape)
        self.options = options
        encoder_names = smp.encoders.get_encoder_names()
        encoder_names = [*encoder_names, *(f"tu-{name}" for name in timm.list_models())]
        if options.encoder.split(".")[0] not in encoder_names:
            suggestion = format_suggestion(options.encoder, encoder_names)
            raise UserError(f"encoder: there is no encoder '{options.encoder}'. {suggestion}")
        try:
            self.model = self._build_model(pretrained=False)
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            raise UserError(
                f"encoder: {options.encoder} is incompatible with the {options.decoder} decoder: "
                f"{error}. Choose another encoder."
            ) from error
        self.pixel_path = None
        if options.full_resolution:
            self.pixel_path = PixelPath(
                input_shape.stacked_channel_count, input_shape.class_count, options.pixel_steps
            )
        self.register_pretrained_flag(options.pretrained)
        allow_single_sample_batches(self)

    def load_pretrained_weights(self) -> None:
        self.model.encoder.load_state_dict(self._build_model(pretrained=True).encoder.state_dict())

    def prepare_training(
        self, centre_values: Tensor, labels: Tensor, generator: torch.Generator
    ) -> None:
        super().prepare_training(centre_values, labels, generator)
        if self.pixel_path is not None:
            decoder_head = self.model.segmentation_head
            self.pixel_path.initialize_logits(
                centre_values.flatten(1), labels, decoder_head, generator
            )

    def forward(self, batch: Batch) -> Tensor:
        logits = self.model(batch.to_images()).permute(0, 2, 3, 1)
        if self.pixel_path is None:
            return logits
        return logits + self.pixel_path(batch.values.flatten(1))[batch.index]

    def embed(self, batch: Batch) -> Tensor:
        features = self.model.decoder(self.model.encoder(batch.to_images()))
        features = functional.interpolate(features, batch.index.shape[1:], mode="bilinear")
        return features.permute(0, 2, 3, 1)

    def _build_model(self, pretrained: bool) -> Any:
        encoder_name = self.options.encoder
        encoder_weights: str | bool = "imagenet"
        arguments = {}
        if encoder_name.startswith("tu-"):
            encoder_weights = True
            pretrained_config = timm.get_pretrained_cfg(encoder_name.removeprefix("tu-"))
            if pretrained_config and pretrained_config.fixed_input_size:
                arguments["img_size"] = self.input_shape.side_length
        return smp.create_model(
            self.options.decoder,
            encoder_name,
            encoder_weights=encoder_weights if pretrained else None,
            in_channels=self.input_shape.stacked_channel_count,
            classes=self.input_shape.class_count,
            **arguments,
        )
