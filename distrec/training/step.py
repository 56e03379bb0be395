"""The training step, for every device, worker count, model, loss and optimizer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrec.data.batch import BatchShape
from distrec.distributed import Communicator
from distrec.embeddings.collection import EmbeddingCollection
from distrec.embeddings.input_dist import Lookup
from distrec.kernels.graph_capture import run_outside_graph
from distrec.training.dense import DenseWeights
from distrec.training.dense_pass import DenseInputs, DensePasses


class StepInputs(NamedTuple):
    """The tensors of one step or, with a leading step dimension, of a chunk."""

    lookups: list[Lookup]
    dense: DenseInputs


class TrainStep:
    """A step reads nothing back from the device, and the shapes of its tensors depend only on its inputs'."""

    def __init__(
        self,
        tables: EmbeddingCollection,
        dense: DenseWeights,
        passes: DensePasses,
        communicator: Communicator,
    ) -> None:
        self.tables = tables
        self.dense = dense
        self._passes = passes
        self._communicator = communicator
        self._wait_for_dense_gradient: Callable[[], object] = lambda: None

    def get_hyperparameters(self, step: int) -> Tensor:
        """Return the optimizer settings of `step`: a row for the dense layers, then one per table group."""
        optimizers = [self.dense.optimizer, *(group.optimizer for group in self.tables.groups)]
        rows = {optimizer: optimizer.get_hyperparameters(step) for optimizer in set(optimizers)}
        return torch.from_numpy(np.array([rows[optimizer] for optimizer in optimizers], np.float64))

    def run(self, inputs: StepInputs, shape: BatchShape, hyperparameters: Tensor) -> Tensor:
        """Update all weights, and return this worker's summed loss. This is a collective operation."""
        dense_hyperparameters, *table_hyperparameters = hyperparameters.unbind()
        dense_pass = self._passes.get_pass(shape, inputs.dense.targets.labels.shape[1])
        self.tables.forward(inputs.lookups, dense_pass.blocks)
        gradients = dense_pass.run(inputs.dense)
        is_distributed = self._communicator.world_size > 1
        if is_distributed:
            run_outside_graph(lambda: self._start_all_reduce(gradients.dense))
        self.tables.backward(inputs.lookups, dense_pass.blocks, gradients.blocks, table_hyperparameters)
        if is_distributed:
            run_outside_graph(self._finish_all_reduce)
        self.dense.update(gradients.dense, dense_hyperparameters)
        return gradients.loss

    def _start_all_reduce(self, dense_gradient: Tensor) -> None:
        self._wait_for_dense_gradient = self._communicator.all_reduce_into(dense_gradient)

    def _finish_all_reduce(self) -> None:
        self._wait_for_dense_gradient()
