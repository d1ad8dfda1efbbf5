"""A multilayer perceptron with two hidden layers and a linear skip connection to the logits.

It is written in NumPy: importing torch takes longer than a fit, and scikit-learn's MLP has neither
per-batch augmentation nor a skip connection.
"""

import math
from typing import NamedTuple

import numpy as np

from silvamap.core.progress import Progress
from silvamap.models.calibration import softmax
from silvamap.models.input_schema import compute_mean_and_std
from silvamap.models.options.tabular import MlpOptions
from silvamap.models.predictor import NamedArrays
from silvamap.models.tabular import within_class
from silvamap.models.tabular.base import ABSENT_CLASS_LOGIT, FeatureTable, TabularPredictor

WARM_UP_FRACTION = 0.05
ADAM_BETAS = (0.9, 0.99)
NOISE_POOL_ROW_COUNT = 4096  # batches take slices of it: new random numbers would dominate a step


class MlpWeights(NamedTuple):
    """The parameters of one network. The field names are the stored array names."""

    first: np.ndarray
    second: np.ndarray
    output: np.ndarray
    skip: np.ndarray
    first_bias: np.ndarray
    second_bias: np.ndarray
    output_bias: np.ndarray


class MlpPredictor(TabularPredictor):
    """Averages the probabilities of one network per seed."""

    @staticmethod
    def fit_arrays(
        options: MlpOptions,
        table: FeatureTable,
        *,
        seed: int,
        thread_count: int = 1,
        progress_label: str = "",
    ) -> NamedArrays:
        from threadpoolctl import threadpool_limits

        mean, std = compute_mean_and_std(table.features, residual_dtype=np.float32).astype("f4")
        features = (table.features - mean) / std
        absent_logits = np.where(table.targets.any(0), 0, ABSENT_CLASS_LOGIT).astype(np.float32)
        step_count = options.count_steps(table.independent_count)
        progress = Progress(f"{progress_label} steps".strip(), options.seeds * step_count)
        networks = []
        with threadpool_limits(1):  # the last bits of BLAS results depend on the thread count
            class_means = within_class.compute_class_means(features, table.targets, table.weights)
            residuals = within_class.compute_residuals(features, table.targets, class_means)
            whitening = within_class.compute_partial_whitening(features, residuals)
            features, residuals = features @ whitening, residuals @ whitening
            input_transform = whitening / std[:, None]
            for seed_index in range(options.seeds):
                rng = np.random.default_rng([seed, seed_index])
                weights = _train_network(
                    options, step_count, features, residuals, table, rng, progress
                )
                networks.append(
                    weights._replace(
                        first=input_transform @ weights.first,
                        skip=input_transform @ weights.skip,
                        output_bias=weights.output_bias + absent_logits,
                    )
                )
        stacked = MlpWeights(*map(np.stack, zip(*networks, strict=True)))
        return {"mean": mean, **stacked._asdict()}

    def predict_rows(self, features: np.ndarray) -> np.ndarray:
        inputs = features - self.arrays["mean"]
        networks = zip(*(self.arrays[name] for name in MlpWeights._fields), strict=True)
        probabilities = [
            compute_activations(MlpWeights(*arrays), inputs)[-1] for arrays in networks
        ]
        return np.mean(probabilities, axis=0)


def compute_activations(
    weights: MlpWeights, inputs: np.ndarray, dropout_masks: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both hidden layers and the probabilities. `dropout_masks` is (2, rows, width)."""
    first = np.maximum(inputs @ weights.first + weights.first_bias, 0)
    if dropout_masks is not None:
        first *= dropout_masks[0]
    second = np.maximum(first @ weights.second + weights.second_bias, 0)
    if dropout_masks is not None:
        second *= dropout_masks[1]
    logits = second @ weights.output + inputs @ weights.skip + weights.output_bias
    return first, second, softmax(logits)


def compute_gradients(
    weights: MlpWeights, inputs: np.ndarray, targets: np.ndarray, dropout_masks: np.ndarray
) -> MlpWeights:
    """Return the gradients of the mean cross-entropy."""
    first, second, probabilities = compute_activations(weights, inputs, dropout_masks)
    # The lower bound avoids denormal gradients, whose arithmetic is slow.
    output_error = (probabilities.clip(1e-12) - targets) / len(inputs)
    second_error = output_error @ weights.output.T * dropout_masks[1] * (second > 0)
    first_error = second_error @ weights.second.T * dropout_masks[0] * (first > 0)
    return MlpWeights(
        inputs.T @ first_error,
        first.T @ second_error,
        second.T @ output_error,
        inputs.T @ output_error,
        first_error.sum(0),
        second_error.sum(0),
        output_error.sum(0),
    )


def _train_network(
    options: MlpOptions,
    step_count: int,
    features: np.ndarray,
    residuals: np.ndarray,
    table: FeatureTable,
    rng: np.random.Generator,
    progress: Progress,
) -> MlpWeights:
    """Train with AdamW, a warm-up and a cosine decay, on rows drawn in proportion to weight."""
    feature_count = features.shape[1]
    width = options.width
    batch_size = options.batch_size
    class_count = table.class_count
    matrix_shapes = [(feature_count, width), (width, width), (width, class_count)]
    matrix_shapes.append((feature_count, class_count))
    shapes = [*matrix_shapes, (width,), (width,), (class_count,)]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    # The weights are views of one vector, so that an update is a few array operations.
    parameters, momentum, variance = np.zeros((3, ends[-1]), np.float32)
    weights = MlpWeights(*map(np.reshape, np.split(parameters, ends[:-1]), shapes))
    for matrix in (weights.first, weights.second):
        matrix[:] = rng.normal(0, len(matrix) ** -0.5, matrix.shape)

    residual_scale = options.residual_scale
    if residual_scale is None:
        residual_scale = within_class.select_residual_scale(table.independent_count)
    pool_size = NOISE_POOL_ROW_COUNT + batch_size
    noise_pool = options.noise * rng.standard_normal((pool_size, feature_count), np.float32)
    is_active = rng.random((2, pool_size, width), np.float32) >= options.dropout
    dropout_pool = is_active / np.float32(1 - options.dropout)
    targets = table.targets.astype(np.float32)
    sampling_weights = table.weights.astype(float)
    batches = rng.choice(
        len(features), (step_count, batch_size), p=sampling_weights / sampling_weights.sum()
    )
    first_beta, second_beta = ADAM_BETAS
    for step, rows in enumerate(batches, 1):
        noise_start, dropout_start = rng.integers(NOISE_POOL_ROW_COUNT, size=2)
        inputs = residuals[rng.integers(len(residuals), size=batch_size)]
        inputs *= residual_scale * rng.standard_normal((batch_size, 1), np.float32)
        inputs += features[rows]
        inputs += noise_pool[noise_start : noise_start + batch_size]
        dropout_masks = dropout_pool[:, dropout_start : dropout_start + batch_size]
        gradients = compute_gradients(weights, inputs, targets[rows], dropout_masks)
        gradient = np.concatenate(gradients, axis=None)
        gradient += 1e-12  # keeps the moments of inactive units from becoming denormal
        momentum += (1 - first_beta) * (gradient - momentum)
        variance += (1 - second_beta) * (np.square(gradient, out=gradient) - variance)
        warm_up = min(step / (WARM_UP_FRACTION * step_count), 1)
        decay = (1 + math.cos(math.pi * (step - 1) / step_count)) / 2
        learning_rate = options.learning_rate * warm_up * decay
        bias_correction = math.sqrt(1 - second_beta**step) / (1 - first_beta**step)
        parameters[: ends[len(matrix_shapes) - 1]] *= 1 - learning_rate * options.weight_decay
        parameters -= learning_rate * bias_correction * momentum / (np.sqrt(variance) + 1e-8)
        progress.advance()
    return weights
