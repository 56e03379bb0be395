"""Kernel Adam (Li et al.): Adam, with each weight's rate held to a Gaussian average of its earlier rates.

The text says that much. The cap, and keeping the means of a few periods for the history, are ours.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distrec.kernels.interface import Hyperparameter, OptimizerState

_PERIODS = 8


@dataclass(frozen=True)
class RateKernel:
    """After step `start`, G_n = min(g_n, sum_i k_i g_i / sum_i k_i), k_i = exp(-(n - t_i)^2 / (2 width^2)).

    g_i is the mean of Adam's own rates over the steps of an earlier period in which the row was updated,
    and t_i is that period's middle. Were G averaged in their place, it could never rise again.
    """

    start: int
    width: int

    @property
    def period(self) -> int:
        """In steps. Those that are kept reach back over three widths."""
        return -(-self.width // 2)

    def new_state(self, weights: Tensor) -> dict[str, Tensor]:
        """A ring for each row: period p is in slot p mod 8."""
        rows, dim = weights.shape
        return {
            "rates": weights.new_zeros(rows, _PERIODS * dim),
            "rate_counts": weights.new_zeros(rows, _PERIODS),
            "rate_periods": weights.new_full((rows, _PERIODS), -_PERIODS, dtype=torch.int64),
        }

    def compute_changes(
        self, state: OptimizerState, rows: Tensor, gradients: Tensor, hyperparameters: Tensor
    ) -> Tensor:
        """Advance the moments of the unique `rows`, and return what to subtract from their weights."""
        values = hyperparameters.tolist()
        momentum = state["momentum"][rows].lerp(gradients, 1 - values[Hyperparameter.BETA1])
        squares = state["squares"][rows].lerp(gradients.square(), 1 - values[Hyperparameter.BETA2])
        state["momentum"][rows] = momentum
        state["squares"][rows] = squares
        rates = 1 / (squares.sqrt() * values[Hyperparameter.ADAM_CORRECTION] + values[Hyperparameter.EPSILON])
        rates = self._smooth_rates(state, rows, rates, step=int(values[Hyperparameter.PREVIOUS_STEP]) + 1)
        decay = state["weights"][rows] * (1 - values[Hyperparameter.DECAY_FACTOR])
        return decay.addcmul_(momentum, rates, value=values[Hyperparameter.ADAM_STEP_SIZE])

    def _smooth_rates(self, state: OptimizerState, rows: Tensor, rates: Tensor, step: int) -> Tensor:
        """Record the `rates` g [rows, D] of `step`, which counts from 1, and return G."""
        present = (step - 1) // self.period
        slot, means = present % _PERIODS, state["rates"].unflatten(1, (_PERIODS, -1))
        counts = 1 + state["rate_counts"][rows, slot] * (state["rate_periods"][rows, slot] == present)
        means[rows, slot] = means[rows, slot].lerp(rates, 1 / counts[:, None])
        state["rate_counts"][rows, slot], state["rate_periods"][rows, slot] = counts, present
        if step <= self.start:
            return rates
        periods = state["rate_periods"][rows]
        distances = (step - (periods * self.period).to(rates.dtype) - (self.period + 1) / 2) / self.width
        kernel = torch.exp(-0.5 * distances.square()) * ((periods < present) & (periods > present - _PERIODS))
        # With no earlier rate this is NaN, which fmin passes over.
        return rates.fmin((kernel[:, :, None] * means[rows]).sum(dim=1) / kernel.sum(dim=1, keepdim=True))
