"""The start-up check that a captured step computes what the eager step does."""

import math

import torch
from torch import Tensor

from distrec.errors import DistrecError
from distrec.kernels.interface import PADDING
from distrec.training.step import StepInputs, TrainStep

# The two normally agree bit for bit. But attention over long sequences adds its gradients in any order, and
# Adam's first step magnifies the rounding of a gradient that is nearly zero.
_LOSS_TOLERANCE = 1e-3
_UPDATE_TOLERANCE = 0.1


class StepCheck:
    """Saves the rows that the step of `inputs` will change, so that the step can be run twice."""

    def __init__(self, step: TrainStep, inputs: StepInputs) -> None:
        self._dense = step.dense
        first_row = step.dense.state["weights"].new_zeros(1, dtype=torch.int64)
        self._states = {"the dense layers": (step.dense.state, first_row)}
        for group, lookup in step.tables.get_group_lookups(inputs.lookups):
            ids = (lookup.route.owner_segments if lookup.route else lookup.entries.segments).ids
            rows = ids[ids != PADDING].unique_consecutive().long()
            self._states[f"the table {group.tables[0].name}"] = group.state, rows
        self._initial_states = {
            label: {name: array[rows] for name, array in state.items()}
            for label, (state, rows) in self._states.items()
        }

    def record_and_undo(self, eager_loss: Tensor) -> None:
        """Keep the results of the eager step, and restore the state from before it."""
        self._eager_loss = eager_loss
        self._eager_weights = {}
        for label, (state, rows) in self._states.items():
            self._eager_weights[label] = state["weights"][rows]
            for name, array in state.items():
                array[rows] = self._initial_states[label][name]
        self._dense.refresh()

    def compare(self, captured_loss: Tensor) -> None:
        """Raise DistrecError unless the captured step, which has just run, agrees with the eager one."""
        _validate_difference("the loss", captured_loss - self._eager_loss, self._eager_loss, _LOSS_TOLERANCE)
        for label, (state, rows) in self._states.items():
            eager_weights = self._eager_weights[label]
            eager_update = eager_weights - self._initial_states[label]["weights"]
            difference = state["weights"][rows] - eager_weights
            _validate_difference(f"the update of {label}", difference, eager_update, _UPDATE_TOLERANCE)


def _validate_difference(label: str, difference: Tensor, expected: Tensor, tolerance: float) -> None:
    """An eager result that is not finite passes, because the training loop reports it as divergence."""
    difference_norm = torch.linalg.vector_norm(difference).item()
    expected_norm = torch.linalg.vector_norm(expected).item()
    if math.isfinite(expected_norm) and not difference_norm <= tolerance * expected_norm:
        raise DistrecError(
            f"The GPU self-check failed: {label} differs between the CUDA graph and the eager step by "
            f"{difference_norm:.3g}, where its norm is {expected_norm:.3g} and the tolerance is "
            f"{tolerance:.1%}. No checkpoint was changed. Run benchmarks/gpu.py to check this GPU, driver "
            "and torch version, or train with cluster.gpus=0."
        )
