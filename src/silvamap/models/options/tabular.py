"""Options of the models that are not networks: tabular models and the ensemble."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any, ClassVar, Self

from silvamap.models.options.base import Options

MIN_MLP_STEPS = 1_200
MAX_MLP_STEPS = 6_000


@dataclass(frozen=True, kw_only=True)
class TabularOptions(Options):
    """A model that reads a pixel's regular series and static layers as one row."""

    # Option name -> the candidate values for `tune`.
    search_space: ClassVar[dict[str, tuple[Any, ...]]]

    balance: float = 0.5
    """Class weights are frequency to the power `-balance`: 0 is unweighted, 1 is fully balanced."""
    differences: bool = False
    """Also read each band's change from one date to the next."""
    tune: int = 0
    """The number of other option sets to evaluate, by cross-validation on the training blocks."""
    refit: bool = True
    """Once calibrated, fit again with the validation blocks; for the map, with all labels."""

    def __post_init__(self) -> None:
        self._require_between(0, 1, "balance")
        self._require_between(0, inf, "tune")

    def reduce_cost(self) -> Self:
        """Return options that give nearly the same model sooner, for inner cross-validation."""
        return self

    def to_preliminary_options(self) -> Self:
        """Return the options of a fit that only predicts validation samples, before its refit."""
        return self


@dataclass(frozen=True, kw_only=True)
class LdaOptions(TabularOptions):
    """Linear discriminant analysis."""

    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {"shrinkage": (None, 0.01, 0.03, 0.1, 0.3)}

    shrinkage: float | None = None
    """How far the covariance is shrunk towards its diagonal; by default Ledoit and Wolf's value."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("shrinkage")
        if self.shrinkage is not None:
            self._require_between(0, 1, "shrinkage")


@dataclass(frozen=True, kw_only=True)
class MlpOptions(TabularOptions):
    """A multilayer perceptron on partly whitened input, trained with residual augmentation."""

    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "residual_scale": (None, 0.3, 0.7, 1.2),
        "weight_decay": (0.1, 0.3, 1.0, 3.0),
    }

    width: int = 128
    """Units in each of the two hidden layers."""
    steps: int | None = None
    """Training steps. By default one for every two independent stands, from 1,200 to 6,000."""
    batch_size: int = 128
    """Samples per step."""
    learning_rate: float = 6e-3
    """The peak learning rate."""
    weight_decay: float = 1.0
    """AdamW's weight decay."""
    dropout: float = 0.2
    """The dropout probability of hidden units."""
    noise: float = 0.3
    """The standard deviation of the noise that is added to the whitened input in training."""
    residual_scale: float | None = None
    """The strength of residual augmentation; by default 0.7 to 1.2, more with fewer stands."""
    seeds: int = 2
    """Train this many networks and average their probabilities."""
    teacher: str | None = None
    """A slower model, such as the ensemble, to imitate on unlabelled pixels of the imagery."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("width", "steps", "batch_size", "learning_rate", "seeds")
        self._require_between(0, inf, "weight_decay", "noise", "residual_scale")
        self._require_between(0, 0.9, "dropout")

    def reduce_cost(self) -> Self:
        return replace(self, seeds=1, steps=max((self.steps or MIN_MLP_STEPS) // 2, 1))

    def count_steps(self, stand_count: int) -> int:
        return self.steps or min(max(stand_count // 2, MIN_MLP_STEPS), MAX_MLP_STEPS)


@dataclass(frozen=True, kw_only=True)
class RandomForestOptions(TabularOptions):
    """A random forest, grown on features in 128 quantile bins."""

    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "max_depth": (6, 10, 15, None),
        "min_samples_leaf": (1, 2, 5),
        "max_features": (None, 0.05, 0.2, 0.5),
        "max_samples": (0.5, 0.7, 0.9, 1.0),
    }

    differences: bool = True
    trees: int = 500
    """The number of trees."""
    max_depth: int | None = None
    """The maximum depth of a tree; unlimited by default."""
    min_samples_leaf: int = 3
    """The minimum number of samples in a leaf."""
    max_features: float | None = None
    """The fraction of features tried per split; by default the square root of their number."""
    max_samples: float = 1.0
    """The size of each tree's bootstrap sample, as a fraction of the samples."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("trees", "max_depth", "min_samples_leaf")
        self._require_positive("max_features", "max_samples")
        self._require_between(0, 1, "max_samples")
        if self.max_features is not None:
            self._require_between(0, 1, "max_features")

    def reduce_cost(self) -> Self:
        return replace(self, trees=min(self.trees, 50))

    def to_preliminary_options(self) -> Self:
        return replace(self, trees=min(self.trees, 100))


@dataclass(frozen=True, kw_only=True)
class GradientBoostingOptions(TabularOptions):
    """Gradient-boosted trees, fitted by XGBoost."""

    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "max_depth": (3, 4, 6, 10),
        "learning_rate": (0.03, 0.1, 0.2, 0.3),
        "subsample": (0.5, 0.7, 0.9),
        "colsample": (0.1, 0.3, 0.5, 0.9),
        "reg_lambda": (0.001, 0.1, 1.0, 10.0),
    }

    rounds: int = 200
    """Boosting rounds; each adds a tree for every class."""
    max_depth: int = 4
    """The maximum depth of a tree."""
    learning_rate: float = 0.1
    """The weight of each new tree."""
    subsample: float = 0.7
    """The fraction of samples used in each round."""
    colsample: float | None = None
    """The fraction of features per tree; by default 3 / √(feature count), at most 0.5."""
    reg_lambda: float = 1.0
    """The L2 penalty on leaf values."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("rounds", "max_depth", "learning_rate", "subsample", "colsample")
        self._require_between(0, 1, "subsample")
        self._require_between(0, inf, "reg_lambda")
        if self.colsample is not None:
            self._require_between(0, 1, "colsample")

    def reduce_cost(self) -> Self:
        rate = max(min(3 * self.learning_rate, 0.3), self.learning_rate)
        rounds = max(round(self.rounds * self.learning_rate / rate), 1)
        return replace(self, rounds=rounds, learning_rate=rate)


@dataclass(frozen=True, kw_only=True)
class SvmOptions(TabularOptions):
    """A support vector machine with an RBF kernel, fitted by scikit-learn."""

    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "cost": (1.0, 3.0, 10.0, 100.0),
        "gamma": (0.03, 0.1, 0.3, 1.0),
    }

    cost: float = 10.0
    """The penalty on a sample inside the margin (C); `tune: 0` keeps it as given."""
    gamma: float = 0.3
    """The RBF kernel coefficient, in units of 1 / feature count."""
    tune: int = 15
    """The number of other option sets to evaluate, by cross-validation on the training blocks."""
    max_samples: int = 10_000
    """The maximum number of training samples; common classes are subsampled first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("cost", "gamma", "max_samples")


@dataclass(frozen=True, kw_only=True)
class EnsembleOptions(Options):
    """A weighted mean of other models, each fitted by its own job."""

    members: tuple[str, ...] = ()
    """The models to combine. By default all the others, and `lda` and `mlp` even if unlisted."""
    shrinkage: float = 3.0
    """The shrinkage towards equal weights, in validation samples per member."""
    min_weight: float = 0.05
    """Members with a smaller weight are dropped, and do not run when mapping."""

    def __post_init__(self) -> None:
        self._require_between(0, inf, "shrinkage")
        self._require_between(0, 1, "min_weight")
