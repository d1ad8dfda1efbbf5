"""Base classes of model options."""

from dataclasses import dataclass, fields, replace
from math import inf, sqrt
from typing import Any, ClassVar, Literal, Self

from silvamap.core.model_inputs import ViewKind
from silvamap.models.input_type import InputType

# Ablation name -> the options that it overrides.
Ablations = dict[str, dict[str, Any]]

MIN_DEFAULT_EPOCHS = 8
MAX_DEFAULT_EPOCHS = 100


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a model.

    `__post_init__` raises a ValueError that starts with the name of the invalid option.

    Attributes:
        view: The representation of the time series that the model reads.
        reads: The spatial input. A `PATCH` model also accepts chips.
        legacy_defaults: The value of an option in bundles that were stored before it existed.
    """

    view: ClassVar[ViewKind] = "regular"
    reads: ClassVar[InputType] = InputType.PIXEL
    legacy_defaults: ClassVar[dict[str, Any]] = {}

    @property
    def can_map(self) -> bool:
        """False if a pixel's prediction depends on the other samples in its batch."""
        return True

    def list_ablations(self) -> Ablations:
        """Return the published ablations of this model."""
        return {}

    def _drop_identical_ablations(self, ablations: Ablations) -> Ablations:
        """Return the `ablations` that change at least one of these options."""
        return {
            name: overrides
            for name, overrides in ablations.items()
            if any(getattr(self, key) != value for key, value in overrides.items())
        }

    def _require_positive(self, *field_names: str) -> None:
        for name in field_names:
            value = getattr(self, name)
            if value is not None and value <= 0:
                raise ValueError(f"{name} must be above 0, not {value}")

    def _require_between(self, minimum: float, maximum: float, *field_names: str) -> None:
        valid_range = f"{minimum} or more" if maximum == inf else f"between {minimum} and {maximum}"
        for name in field_names:
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise ValueError(f"{name} must be {valid_range}, not {value}")


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(Options):
    """Training options of all networks. An architecture may override the defaults."""

    # By default, training presents this many samples times the square root of the stand count.
    sample_budget: ClassVar[int] = 10_000

    epochs: int | None = None
    """The maximum number of passes over the training samples. By default 8 to 100: fewer where
    there are many samples, or many samples in each stand."""
    patience: int = 20
    """Stop after this many epochs without a better validation score."""
    batch_size: int = 64
    """Samples per training step. Above 32, it is limited to a quarter of the stand count."""
    learning_rate: float = 1e-3
    """The peak learning rate."""
    weight_decay: float = 1e-4
    """Weight decay; normalisation layers, biases and the scan's decay rates are exempt."""
    optimizer: Literal["adam", "adamw"] = "adamw"
    """The optimiser."""
    schedule: Literal["constant", "cosine"] = "cosine"
    """The learning rate schedule; `cosine` starts with a linear warm-up."""
    monitor: Literal["loss", "macro_f1", "mean_iou"] = "loss"
    """The validation metric that selects the checkpoint."""
    balance: float = 0.5
    """Class weights are frequency to the power `-balance`: 0 is unweighted, 1 is fully balanced."""
    label_smoothing: float = 0.0
    """The fraction of each target that is distributed uniformly over all classes."""
    clip_norm: float | None = 1.0
    """The maximum gradient norm."""
    augment: bool = True
    """Drop dates and months, shift seasons, add noise to static layers; flip and rotate patches."""
    residual_scale: float | None = None
    """With `augment`, add other samples' deviations from their class mean to regular series, times
    a normal variate of this standard deviation. By default 0.7 to 1.2, more with fewer stands."""
    mixup: float = 0.0
    """Blend pairs of samples with a coefficient drawn from Beta(mixup, mixup); 0 disables it."""
    average_weights: bool = True
    """Keep a moving average of the weights over the latest tenth of the steps."""
    pretrain_epochs: int = 0
    """First train this many epochs without labels, to reconstruct masked dates and bands."""
    seeds: int = 1
    """Train this many networks and average their probabilities."""
    refit: bool = True
    """After early stopping, train briefly on the validation blocks too; for the map, on all."""

    def __post_init__(self) -> None:
        self._require_positive(
            "epochs", "patience", "batch_size", "learning_rate", "clip_norm", "seeds"
        )
        self._require_between(0, 1, "balance", "label_smoothing")
        self._require_between(0, inf, "weight_decay", "mixup", "residual_scale", "pretrain_epochs")
        if self.pretrain_epochs and self.reads == InputType.WINDOW:
            raise ValueError("pretrain_epochs must be 0 here: a window model reads no series")
        if self.mixup and self.view == "irregular":
            raise ValueError("mixup must be 0 here: irregular series have no dates in common")

    def count_epochs(self, epoch_size: int, stand_count: int) -> int:
        """Return `epochs`, or its default for `epoch_size` samples from `stand_count` stands."""
        default = round(self.sample_budget * sqrt(stand_count) / max(epoch_size, 1))
        return self.epochs or min(max(default, MIN_DEFAULT_EPOCHS), MAX_DEFAULT_EPOCHS)

    def to_pretraining_options(self) -> Self:
        """Return the options of pretraining, which depend on no setting of supervised training."""
        changes = {field.name: getattr(type(self), field.name) for field in fields(NetworkOptions)}
        epochs = self.pretrain_epochs
        changes |= {"epochs": epochs, "patience": epochs, "augment": False, "seeds": 1, "mixup": 0}
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class SegmentationOptions(NetworkOptions):
    """Options of a network that classifies every pixel of a window."""

    reads: ClassVar[InputType] = InputType.WINDOW

    view: Literal["seasonal", "composite", "regular"] = "seasonal"  # type: ignore[misc]
    """Medians of up to 24 equal periods, one median as published, or the regular series."""
    window: int = 32
    """The side length of a window in pixels, a multiple of 32; clipped to the region."""
    random_crops: bool = True
    """Train on windows at random offsets; otherwise on a fixed lattice of half a window."""
    min_steps_per_epoch: int = 20
    """Lengthen the epochs of a study with few windows to this many steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("min_steps_per_epoch")
        if self.window <= 0 or self.window % 32:
            raise ValueError(f"window must be a multiple of 32, not {self.window}")
