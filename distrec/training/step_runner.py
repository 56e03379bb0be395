"""The ways to run a step: eagerly, or by replaying its CUDA graphs."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from distrec.kernels.graph_capture import SegmentedGraph
from distrec.training.batches import Batch
from distrec.training.step import StepInputs, TrainStep
from distrec.training.step_check import StepCheck


class StepRunner(Protocol):
    def run(self, batch: Batch, hyperparameters: Tensor, seed: int) -> Tensor:
        """Run one step with its dropout seeded by `seed`. Return the loss, which the next may overwrite."""


class EagerRunner:
    def __init__(self, step: TrainStep, device: torch.device) -> None:
        self._step = step
        self._device = device
        self._generator = _get_generator(device)

    def run(self, batch: Batch, hyperparameters: Tensor, seed: int) -> Tensor:
        self._generator.manual_seed(seed)
        return self._step.run(batch.inputs, batch.shape, hyperparameters.to(self._device))


class GraphRunner:
    """Copies each batch to static buffers, and replays the step on them.

    The step is captured again whenever a capacity has grown. The first capture is checked against the eager
    step.
    """

    def __init__(self, step: TrainStep, device: torch.device) -> None:
        self._step = step
        self._device = device
        self._generator = _get_generator(device)
        self._layout: object = None
        self._graph: SegmentedGraph | None = None
        self.capture_count = 0

    def run(self, batch: Batch, hyperparameters: Tensor, seed: int) -> Tensor:
        packed = batch.chunk.packed
        self._generator.manual_seed(seed)
        if self._graph is None or (packed.layout, batch.shape) != self._layout:
            return self._capture(batch, hyperparameters, seed)
        self._words.copy_(packed.buffer[batch.step_index])
        # From pinned memory, the copy does not wait for the steps that are still queued.
        source = hyperparameters.pin_memory() if self._device.type == "cuda" else hyperparameters
        self._hyperparameters.copy_(source, non_blocking=True)
        self._graph.replay()
        return self._loss

    def _capture(self, batch: Batch, hyperparameters: Tensor, seed: int) -> Tensor:
        """Run the step of `batch` eagerly, and capture it for the batches that follow."""
        packed = batch.chunk.packed
        self._graph = None  # It frees the memory of the previous graphs.
        self._words: Tensor = packed.buffer[batch.step_index].clone()
        self._hyperparameters: Tensor = hyperparameters.to(self._device, copy=True)
        inputs: StepInputs = packed.unpack(self._words)
        run_step: Callable[[], Tensor] = partial(self._step.run, inputs, batch.shape, self._hyperparameters)
        check = None if self.capture_count else StepCheck(self._step, inputs)
        graph = SegmentedGraph(self._device)
        eager_loss = graph.warm_up(run_step)
        self._loss: Tensor = graph.capture(run_step)
        if check:
            check.record_and_undo(eager_loss)
            self._generator.manual_seed(seed)
            graph.replay()
            check.compare(self._loss)
        self._graph = graph
        self._layout = packed.layout, batch.shape
        self.capture_count += 1
        return eager_loss


def _get_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
