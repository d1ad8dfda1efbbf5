"""The arguments and the result of a fit.

They are not in `fit`, because `fit` imports the modules that use them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from silvamap.models.options.tabular import TabularOptions
from silvamap.models.predictor import Predictor


@dataclass(frozen=True)
class FitContext:
    """The arguments of a fit other than its options and samples.

    Attributes:
        class_count: The number of classes.
        seed: The seed of all random draws.
        device: auto, cpu, cuda or cuda:N. Tabular models ignore it.
        thread_count: The number of CPU threads.
        checkpoint_directory: The directory for a network's checkpoints; None disables them.
        progress_label: The prefix of progress lines and error messages.
        pretrained_predictor: A stored network to fine-tune.
        pretrained_class_indices: Each class's index in `pretrained_predictor`, or -1 for a new
            class. Empty if the classes are the same.
        is_preliminary: Whether a refit will replace the first fit, which may then be cheaper.
    """

    class_count: int
    seed: int
    device: str = "auto"
    thread_count: int = 1
    checkpoint_directory: Path | None = None
    progress_label: str = ""
    pretrained_predictor: Predictor | None = None
    pretrained_class_indices: Sequence[int] = ()
    is_preliminary: bool = False


@dataclass(frozen=True)
class FitResult:
    """A fitted, uncalibrated model.

    Attributes:
        predictor: The model.
        history: The first seed's losses and scores per epoch; empty for a tabular model.
        training_seconds: The training time, summed over resumed runs.
        trained_prior: The class proportions in the loss, after class weighting.
        refit_options: The options of a tabular model's refit, if `predictor` has cheaper ones.
    """

    predictor: Predictor
    history: list[dict[str, float]]
    training_seconds: float
    trained_prior: np.ndarray
    refit_options: TabularOptions | None = None
