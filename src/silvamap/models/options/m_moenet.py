"""Options of M-MoENet."""

from dataclasses import dataclass
from math import inf
from typing import Any, ClassVar, Literal

from silvamap.models.options.base import Ablations, SegmentationOptions


@dataclass(frozen=True, kw_only=True)
class MMoENetTrainingOptions(SegmentationOptions):
    """The options that M-MoENet shares with its baselines."""

    legacy_defaults: ClassVar[dict[str, Any]] = {"view": "composite", "full_resolution": False}

    full_resolution: bool = True
    """Add the logits of a small perceptron on each pixel's own values to the decoder's."""
    pixel_steps: int = 1_200
    """With `full_resolution`, first train that perceptron alone for this many steps."""

    epochs: int = 10
    patience: int = 4
    batch_size: int = 4
    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    monitor: Literal["loss", "macro_f1", "mean_iou"] = "mean_iou"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("pixel_steps")


@dataclass(frozen=True, kw_only=True)
class MMoENetOptions(MMoENetTrainingOptions):
    """An encoder for each sensor, then a transformer whose feed-forward layers are experts."""

    width: int = 32
    """Channels of the encoders and the first stage; later stages have 2, 5 and 8 times as many."""
    blocks: int = 2
    """Blocks in each of the four stages."""
    modality_encoders: bool = True
    """Encode optical, radar and terrain channels separately; otherwise concatenate them."""
    without: tuple[
        Literal["optical", "phenology", "radar", "terrain", "embedding", "other"], ...
    ] = ()
    """Groups of channels that the network ignores."""
    mixture: bool = True
    """Use experts; otherwise each block has one plain feed-forward layer."""
    experts: int = 4
    """Experts in a block."""
    top_k: int = 2
    """The number of experts that each token is routed to."""
    confidence: bool = True
    """Raise the gate temperature of uncertain tokens; otherwise use a plain softmax."""
    dropout: float = 0.1
    """Dropout within the experts."""
    minority_weight: float = 0.5
    """The weight of the focal loss that favours rare classes."""
    focus: float = 2.0
    """The focal loss's exponent."""
    load_weight: float = 0.01
    """The weight of the experts' load-balancing loss."""
    gate_weight: float = 0.1
    """The weight of the gates' auxiliary classification loss."""

    balance: float = 0.0  # the focal loss already weights the classes

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("blocks", "experts")
        self._require_between(4, inf, "width")
        self._require_between(1, self.experts, "top_k")
        self._require_between(0, 1, "dropout")
        self._require_between(0, inf, "minority_weight", "focus", "load_weight", "gate_weight")

    def list_ablations(self) -> Ablations:
        ablations: Ablations = {
            "plain-feed-forward": {"mixture": False},
            "no-confidence-gate": {"confidence": False},
            "no-minority-loss": {"minority_weight": 0.0},
            "raw-concatenation": {"modality_encoders": False},
            "optical-only": {"without": ("phenology", "radar", "terrain")},
            "optical-phenology": {"without": ("radar", "terrain")},
            "optical-phenology-radar": {"without": ("terrain",)},
            "optical-phenology-terrain": {"without": ("radar",)},
        }
        return self._drop_identical_ablations(ablations)
