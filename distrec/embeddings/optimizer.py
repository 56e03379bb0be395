"""The optimizers' settings and state. The device's kernels apply them."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from distrec.embeddings.kernel_adam import RateKernel
from distrec.kernels.cpu.elements import lasting
from distrec.kernels.interface import PADDING, BagGradients, Hyperparameter, Kernels, OptimizerState, Segments

EPSILON = 1e-8
BETA1 = 0.9
BETA2 = 0.999

AVERAGE_ARRAYS = ("average", "averaged_at")


@dataclass(frozen=True)
class SparseOptimizer:
    """Only the rows that a step looked up change. With g the summed gradient of a row:

    sgd       w -= lr g
    adagrad   s += mean(g^2);  w -= lr g / (sqrt(s) + eps), with one s for each row
    adam      AdamW, with the bias correction of the global step; with a `kernel`, kernel Adam
    """

    algorithm: Literal["adagrad", "adam", "sgd"]
    lr: float
    weight_decay: float = 0.0
    """It applies only to Adam."""
    average_decay: float = 0.0
    """The per-step decay of the weights' exponential moving average. With 0, none is kept."""
    kernel: RateKernel | None = None
    max_norm: float | None = None
    """A row whose norm exceeds this after an update is scaled down to it."""
    warmup_steps: int = 0
    """The learning rate rises linearly over these steps."""

    def create_state(self, weights: Tensor) -> OptimizerState:
        state = {"weights": weights}
        if self.algorithm == "adagrad":
            state["squares"] = weights.new_zeros(len(weights))
        if self.algorithm == "adam":
            state["momentum"] = torch.zeros_like(weights)
            state["squares"] = torch.zeros_like(weights)
        if self.kernel:
            state |= self.kernel.new_state(weights)
        if self.average_decay:
            state["average"] = torch.zeros_like(weights)
            state["averaged_at"] = weights.new_zeros(len(weights), dtype=torch.int64)
        return {name: lasting(array) for name, array in state.items()}

    def count_row_bytes(self, dim: int, dtype: torch.dtype) -> int:
        """Return the size of a row with its state."""
        state = self.create_state(
            torch.empty(0, dim, dtype=dtype)
        )  # Even one row may be too large to allocate.
        return sum(array.shape[1:].numel() * array.itemsize for array in state.values())

    def get_hyperparameters(self, step: int) -> list[float]:
        """Return the kernels' settings for `step`, which counts from 1, in the order of `Hyperparameter`."""
        lr = self.lr * step / self.warmup_steps if step < self.warmup_steps else self.lr
        values = {
            Hyperparameter.PREVIOUS_STEP: step - 1,
            # Kernel Adam computes the whole change itself, and has the SGD kernel apply it.
            Hyperparameter.LEARNING_RATE: 1.0 if self.kernel else lr,
            Hyperparameter.DECAY_FACTOR: 1 - lr * self.weight_decay,
            Hyperparameter.ADAM_STEP_SIZE: lr / (1 - BETA1**step),
            Hyperparameter.ADAM_CORRECTION: (1 - BETA2**step) ** -0.5,
            Hyperparameter.BETA1: BETA1,
            Hyperparameter.BETA2: BETA2,
            Hyperparameter.EPSILON: EPSILON,
            Hyperparameter.LOG_AVERAGE_DECAY: math.log(self.average_decay or 1),
            Hyperparameter.MAX_NORM: self.max_norm or 0,
        }
        return [values[name] for name in Hyperparameter]

    def update_rows(
        self,
        state: OptimizerState,
        gradients: BagGradients,
        segments: Segments,
        hyperparameters: Tensor,
        kernels: Kernels,
    ) -> None:
        """Update each row that `segments` has, with the sum of its gradients."""
        if self.kernel:
            entry_count = int((segments.ids != PADDING).sum())
            if not entry_count:
                return
            rows, inverse_indices = segments.ids[:entry_count].unique_consecutive(return_inverse=True)
            sums = state["weights"].new_empty((len(rows), state["weights"].shape[1]))
            kernels.segment_sum(gradients, segments._replace(ids=inverse_indices.int()), sums)
            gradients = BagGradients(self.kernel.compute_changes(state, rows.long(), sums, hyperparameters))
            segments = Segments(rows, torch.arange(len(rows), dtype=torch.int32, device=rows.device))
            state = _get_sgd_state(state)
        kernels.segment_sum_and_update(gradients, segments, state, hyperparameters)

    def update_dense(
        self, state: OptimizerState, gradient: Tensor, hyperparameters: Tensor, kernels: Kernels
    ) -> None:
        """Update a `state` of one row with `gradient` [1, D]."""
        if self.kernel:
            first_row = gradient.new_zeros(1, dtype=torch.int64)
            gradient = self.kernel.compute_changes(state, first_row, gradient, hyperparameters)
            state = _get_sgd_state(state)
        kernels.update_dense(gradient, state, hyperparameters)

    def start_average(self, state: OptimizerState, step: int) -> None:
        """Set the average as if the weights had been constant for `step` steps."""
        if self.average_decay:
            torch.mul(state["weights"], 1 - self.average_decay**step, out=state["average"])
            state["averaged_at"].fill_(step)

    def compute_final_weights(self, state: OptimizerState, rows: Tensor | slice, step: int) -> Tensor:
        """Return the weights that evaluation and the saved model use: the bias-corrected average at `step`.

        The average is updated lazily. A row has not changed since the step in `averaged_at`.
        """

        def read(name: str) -> Tensor:
            return state[name][rows] if isinstance(rows, slice) else state[name].index_select(0, rows)

        weights = read("weights")
        if not (self.average_decay and step):
            return weights
        idle_steps = (step - read("averaged_at")).to(weights.dtype)
        # This is 1 - decay^idle_steps. The decay itself is too close to 1 to be rounded to fp32.
        fractions = -torch.expm1(idle_steps * math.log(self.average_decay))
        return read("average").lerp(weights, fractions[:, None]).div_(1 - self.average_decay**step)


def _get_sgd_state(state: OptimizerState) -> OptimizerState:
    return {name: array for name, array in state.items() if name in ("weights", *AVERAGE_ARRAYS)}
