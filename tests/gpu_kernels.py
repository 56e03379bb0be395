"""Running the GPU's kernels in tests: on a GPU if there is one, and otherwise under Triton's interpreter."""

import os
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

from triton.runtime.interpreter import InterpretedFunction  # noqa: E402
from triton.runtime.jit import JITFunction  # noqa: E402

from distrec.kernels.triton import backend as triton_kernels  # noqa: E402
from distrec.training.trainer import Execution  # noqa: E402

GPU_EXECUTION = Execution(triton_kernels, has_static_shapes=True, uses_graphs=True)

_interpreter_lock = threading.RLock()


@contextmanager
def poison_uninitialized_memory():
    """In deterministic mode, torch fills new tensors with NaN, so a read of an unwritten slot shows."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class EmulatedGraph:
    """Stands for a SegmentedGraph on a CPU. A replay calls the captured function on its static buffers."""

    def __init__(self, device):
        self._loss = torch.zeros((), dtype=torch.float64, device=device)

    def warm_up(self, function):
        return function()

    def capture(self, function):
        self._function = function
        return self._loss

    def replay(self):
        self._loss.copy_(self._function())


@contextmanager
def run_as_on_gpu(runs_kernels=True):
    """Let GPU_EXECUTION run on DEVICE, and yield a Counter of the Triton launches by kernel name.

    The interpreter is not thread-safe, so the launches of the loader's thread and of the step take turns.
    """
    launches = Counter()
    kernel_class = JITFunction if DEVICE.type == "cuda" else InterpretedFunction
    run = kernel_class.run

    def run_and_count(kernel, *arguments, **options):
        with _interpreter_lock:
            launches[kernel.fn.__name__] += 1
            return run(kernel, *arguments, **options) if runs_kernels else None

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(kernel_class, "run", run_and_count))
        if DEVICE.type == "cpu":
            stack.enter_context(mock.patch("distrec.training.step_runner.SegmentedGraph", EmulatedGraph))
            stack.enter_context(poison_uninitialized_memory())
        yield launches
