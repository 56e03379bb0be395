"""Capturing a function as CUDA graphs, with eager calls between them."""

import gc
from collections.abc import Callable
from contextvars import ContextVar

import torch

_capturing_graph: ContextVar[SegmentedGraph | None] = ContextVar("capturing_graph", default=None)


def run_outside_graph(call: Callable[[], object]) -> None:
    """Run `call` now or, during a capture, between two graphs of every replay.

    Collectives run this way. Then every backend works, and NCCL's watchdog notices a lost peer. `call` must
    write its results to tensors that it holds.
    """
    graph = _capturing_graph.get()
    if graph is None:
        call()
    else:
        graph.insert_call(call)


class SegmentedGraph:
    """CUDA graphs that share a memory pool, and the eager calls between them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._marker = torch.empty(1, device=device)
        self._calls: list[Callable[[], object]] = []

    def warm_up[T](self, function: Callable[[], T]) -> T:
        """Run `function` eagerly on the capture stream, so that kernels compile and libraries allocate."""
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            result = function()
        torch.cuda.synchronize(self._device)
        return result

    def capture[T](self, function: Callable[[], T]) -> T:
        """Record `function` without running its kernels. Each replay fills the tensors that it returns."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # The graphs' pool cannot reuse the memory of the warm-up.
        was_collecting = gc.isenabled()
        gc.disable()  # Freeing an older graph during a capture would invalidate the capture.
        token = _capturing_graph.set(self)
        try:
            with torch.cuda.stream(self._stream):
                self._begin_segment()
                try:
                    return function()
                finally:
                    self._end_segment()
        finally:
            _capturing_graph.reset(token)
            if was_collecting:
                gc.enable()

    def insert_call(self, call: Callable[[], object]) -> None:
        self._end_segment()
        self._calls.append(call)
        self._begin_segment()
        self._marker.zero_()  # torch warns about a graph without a kernel.

    def replay(self) -> None:
        for call in self._calls:
            call()

    def _begin_segment(self) -> None:
        self._segment = torch.cuda.CUDAGraph()
        # The loader's threads keep using the device during a capture.
        self._segment.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end_segment(self) -> None:
        self._segment.capture_end()
        self._calls.append(self._segment.replay)
