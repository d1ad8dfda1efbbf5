"""The training loop of one network: optimisation, weight averaging, early stopping and resuming.

It needs no training framework: it seeds each epoch, so that a resumed run is bit-identical to an
uninterrupted one, and it reads the loss from the GPU only once per epoch.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from silvamap.core.errors import UserError
from silvamap.core.metrics import compute_confusion_matrix, compute_overall_scores
from silvamap.core.progress import Progress
from silvamap.models.calibration import compute_temperature_scaled_loss
from silvamap.models.networks.base import Network
from silvamap.models.networks.devices import (
    create_autocast_context,
    get_autocast_dtype,
    get_memory_budget,
)
from silvamap.models.networks.predictor import StateDict
from silvamap.models.options import NetworkOptions
from silvamap.ops.backends import is_experimental_gpu_enabled
from silvamap.training.checkpoints import Checkpoint
from silvamap.training.cuda_graphs import GraphedStep
from silvamap.training.dataset import TrainingBatch, TrainingDataset
from silvamap.training.optimizer import AdamOptimizer

WARM_UP_FRACTION = 0.05  # of all steps
MIN_DELTA = 1e-3  # a smaller improvement does not reset the early-stopping counter
MIN_VALIDATION_SAMPLE_COUNT = 20  # with fewer, the best epoch is mostly noise
MAX_LOSS_SAMPLE_COUNT = 20_000


@dataclass
class TrainingState:
    """The progress of a training run, as stored in its checkpoint."""

    history: list[dict[str, float]] = field(default_factory=list)
    elapsed_seconds: float = 0.0
    best_weights: StateDict = field(default_factory=dict)
    best_score: float = -math.inf
    last_improvement_score: float = -math.inf
    last_improvement_epoch: int = 0
    is_finished: bool = False


def train_network(
    network: Network,
    options: NetworkOptions,
    train: TrainingDataset,
    validation: TrainingDataset | None,
    seed_sequence: list[int],
    checkpoint: Checkpoint,
    progress_label: str,
) -> TrainingState:
    """Train `network` in place, resuming from `checkpoint` if it exists.

    On return `network` has the weights of its best epoch, or of its last without `validation`.

    Raises:
        UserError: If the training loss is not finite.
    """
    trainer = _Trainer(network.to(train.device), options, train)
    saved = checkpoint.load()
    state = TrainingState(**saved["state"]) if saved else TrainingState()
    if saved and not state.is_finished:
        trainer.load_state_dict(saved["trainer"])
    validation_count = int(np.count_nonzero(validation.weights)) if validation else 0
    progress = Progress(f"{progress_label} epochs".strip(), train.epoch_count - len(state.history))
    while not state.is_finished:
        start_time = time.monotonic()
        epoch = len(state.history) + 1
        rng = np.random.default_rng([*seed_sequence, epoch])
        torch.manual_seed(int(rng.integers(2**63)))
        train_loss = trainer.run_epoch(epoch, rng)
        if not math.isfinite(train_loss):
            raise UserError(
                f"{progress_label or 'Training'}: the loss is not finite in epoch {epoch}. Lower "
                "learning_rate, or set clip_norm."
            )
        metrics = trainer.compute_metrics(validation) if validation else {}
        state.history.append(
            {
                "epoch": epoch,
                "train_loss": train_loss,
                "validation_loss": metrics.get("loss", math.nan),
                "validation_macro_f1": metrics.get("macro_f1", math.nan),
            }
        )
        score, standard_error = _compute_monitor_score(
            metrics, options.monitor, validation_count, epoch
        )
        # An early epoch is often best by chance, so keep the latest within one standard error.
        if score >= state.best_score - standard_error or not state.best_weights:
            state.best_weights = trainer.copy_averaged_weights()
            state.best_score = max(score, state.best_score)
        if score > state.last_improvement_score + MIN_DELTA:
            state.last_improvement_score = score
            state.last_improvement_epoch = epoch
        state.is_finished = (
            epoch == train.epoch_count or epoch - state.last_improvement_epoch >= options.patience
        )
        state.elapsed_seconds += time.monotonic() - start_time
        if state.is_finished:
            checkpoint.save({"state": vars(state)})
        elif checkpoint.is_due:
            checkpoint.save({"state": vars(state), "trainer": trainer.state_dict()})
        progress.advance(detail=f"loss {train_loss:.3f}")
    network.load_state_dict(state.best_weights)
    network.zero_grad()
    return state


def _compute_monitor_score(
    metrics: dict[str, float], monitor: str, sample_count: int, epoch: int
) -> tuple[float, float]:
    """Return an epoch's score (higher is better) and its approximate standard error.

    With too few validation samples the score is `epoch`, so that training never stops early.
    """
    if sample_count < MIN_VALIDATION_SAMPLE_COUNT:
        return epoch, 0
    if monitor == "loss":
        return -metrics["loss"], math.sqrt(abs(metrics["loss"]) / sample_count)
    score = metrics[monitor]
    # Subtract 0.01 * loss to break ties between epochs with equal `monitor` values.
    return score - 0.01 * metrics["loss"], math.sqrt(score * (1 - score) / sample_count)


def _compute_learning_rate(options: NetworkOptions, step: int, step_count: int) -> float:
    """Return a constant, or a linear warm-up times a cosine decay to 1% of the peak."""
    if options.schedule == "constant":
        return options.learning_rate
    warm_up = min((step + 1) / (WARM_UP_FRACTION * step_count), 1)
    decay = 0.01 + 0.99 * (1 + math.cos(math.pi * step / step_count)) / 2
    return options.learning_rate * warm_up * decay


class _Trainer:
    """The optimiser and the weight average of one network."""

    def __init__(self, network: Network, options: NetworkOptions, train: TrainingDataset) -> None:
        self.network = network
        self.options = options
        self.train = train
        self.device = train.device
        scales_loss = get_autocast_dtype(self.device) == torch.float16
        self.optimizer = AdamOptimizer(network, options, scales_loss)
        # torch's `AveragedModel` averages all buffers or none; only BatchNorm's may be averaged.
        statistics = [tensor for name, tensor in network.named_buffers() if "running_" in name]
        self.current_tensors = self.optimizer.list_weights() + statistics
        self.averaged_tensors = (
            [tensor.clone() for tensor in self.current_tensors] if options.average_weights else []
        )
        can_capture = self.device.type == "cuda" and network.supports_cuda_graphs
        uses_graphs = can_capture and is_experimental_gpu_enabled()
        self.graphed_step = GraphedStep(self.device) if uses_graphs else None

    def run_epoch(self, epoch: int, rng: np.random.Generator) -> float:
        """Train for one epoch (counted from 1) and return the mean loss."""
        self.network.train()
        total_loss = torch.zeros((), device=self.device)
        first_step = (epoch - 1) * self.train.steps_per_epoch
        for step, training_batch in enumerate(self.train.iterate_epoch(rng), first_step):
            total_loss += self.run_step(training_batch, step)
        return total_loss.item() / self.train.steps_per_epoch

    def run_step(self, training_batch: TrainingBatch, step: int) -> Tensor:
        """Update the weights and their average, and return the loss. `step` counts from 0."""
        if self.graphed_step:
            loss = self.graphed_step.run(self._compute_gradients, training_batch)
        else:
            loss = self._compute_gradients(training_batch)
        step_count = self.train.epoch_count * self.train.steps_per_epoch
        self.optimizer.update_weights(_compute_learning_rate(self.options, step, step_count))
        if self.averaged_tensors:
            torch._foreach_lerp_(self.averaged_tensors, self.current_tensors, 10 / (10 + step))
        return loss

    def _compute_gradients(self, training_batch: TrainingBatch) -> Tensor:
        with create_autocast_context(self.device):
            loss = self.network.compute_loss(*training_batch)
        self.optimizer.compute_gradients(loss)
        return loss.detach()

    def copy_averaged_weights(self) -> StateDict:
        with self._use_averaged_weights():
            return {name: tensor.clone() for name, tensor in self.network.state_dict().items()}

    @torch.no_grad()
    def compute_metrics(self, validation: TrainingDataset) -> dict[str, float]:
        """Score the averaged weights on `validation`.

        The loss is taken at its best temperature, since calibration corrects overconfidence.
        """
        self.network.eval()
        batch_size = get_memory_budget(self.device) // self.network.estimate_sample_bytes()
        batches = validation.iterate_batches(max(batch_size, self.options.batch_size))
        with self._use_averaged_weights(), create_autocast_context(self.device):
            batch_logits = [self.network(batch).float().cpu() for batch in batches]
        class_count = self.network.input_shape.class_count
        logits = torch.cat(batch_logits).numpy().reshape(-1, class_count)
        targets = validation.targets.reshape(-1, class_count)
        weights = validation.weights.ravel()
        rows = np.flatnonzero(weights)
        confusion_matrix = compute_confusion_matrix(
            validation.labels.ravel()[rows], logits[rows].argmax(1), class_count
        )
        scores = compute_overall_scores(confusion_matrix)
        rows = rows[:: math.ceil(len(rows) / MAX_LOSS_SAMPLE_COUNT)]
        loss = compute_temperature_scaled_loss(logits[rows], targets[rows], weights[rows])
        return {name: float(value) for name, value in scores.items()} | {"loss": loss}

    def state_dict(self) -> dict[str, StateDict]:
        return {
            "weights": self.network.state_dict(),
            "averaged_weights": self.copy_averaged_weights(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, StateDict]) -> None:
        with self._use_averaged_weights():
            self.network.load_state_dict(state["averaged_weights"])
        self.network.load_state_dict(state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])

    @contextmanager
    def _use_averaged_weights(self) -> Iterator[None]:
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def _swap_weights(self) -> None:
        for current, averaged in zip(self.current_tensors, self.averaged_tensors, strict=False):
            previous = current.clone()
            current.copy_(averaged)
            averaged.copy_(previous)
