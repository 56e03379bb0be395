"""The dense layers, which every worker holds and updates identically."""

import copy

import torch
from torch import Tensor, nn

from distrec.embeddings.optimizer import SparseOptimizer
from distrec.kernels.interface import Kernels
from distrec.models.model import Model
from distrec.training.precision import Precision

_ALIGNMENT = 32


class DenseWeights:
    """All of a model's parameters as a table of one row.

    So a step makes one all-reduce, one update and one cast, however many layers there are, and it shares the
    optimizers of the tables. The model computes on a copy of that row, in the compute type. The gradient of
    each matrix gains `l2` times that matrix.
    """

    def __init__(
        self,
        model: Model,
        optimizer: SparseOptimizer,
        l2: float,
        precision: Precision,
        device: torch.device,
        kernels: Kernels,
    ) -> None:
        self.optimizer = optimizer
        self._kernels = kernels
        self._template = copy.deepcopy(model)
        row = nn.utils.parameters_to_vector(in_row_order(model)).detach()
        self.state = optimizer.create_state(row.to(device, precision.full)[None])
        self._working = self.state["weights"][0].to(precision.compute, copy=True)
        self.parameters = _point_at(model, self._working)
        names = {parameter: name for name, parameter in model.named_parameters()}
        self.named_shapes = {names[parameter]: parameter.shape for parameter in self.parameters}
        coefficients = [
            torch.full((parameter.numel(),), l2 * (parameter.ndim > 1), dtype=precision.full)
            for parameter in self.parameters
        ]
        self._l2 = torch.cat(coefficients).to(device) if l2 else None

    def update(self, gradient: Tensor, hyperparameters: Tensor) -> None:
        """Apply the `gradient` of all `parameters`, summed over the workers. It may be overwritten."""
        gradient = gradient[None]
        if self._l2 is not None:
            gradient.addcmul_(self.state["weights"], self._l2)
        self.optimizer.update_dense(self.state, gradient, hyperparameters, self._kernels)
        self.refresh()

    def refresh(self) -> None:
        """Make the model follow a change of `state`."""
        self._working.copy_(self.state["weights"][0])

    def final_model(self, step: int) -> Model:
        """A copy of the model with the averaged weights, in full precision."""
        model = copy.deepcopy(self._template)
        _point_at(model, self.optimizer.compute_final_weights(self.state, slice(None), step)[0].clone())
        return model


def in_row_order(model: Model) -> list[nn.Parameter]:
    """Return the parameters by name, with the odd sizes last, so that the matrices stay aligned."""
    named = sorted(model.named_parameters(), key=lambda pair: (pair[1].numel() % _ALIGNMENT > 0, pair[0]))
    return [parameter for _, parameter in named]


def _point_at(model: Model, row: Tensor) -> list[nn.Parameter]:
    parameters = in_row_order(model.to(row.device))
    nn.utils.vector_to_parameters(row, parameters)
    return parameters
