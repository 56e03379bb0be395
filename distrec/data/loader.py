"""Preparing chunks of steps in the background, while the current chunk trains."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import torch

from distrec.kernels.tensors import list_tensors


class _ChunkKey(NamedTuple):
    epoch: int
    steps: range


class Loader[Raw, Chunk]:
    """`reader_count` threads call `read` on the host, and one thread calls `build` on the device.

    The loader reads across the end of an epoch, up to `last_epoch`. Chunks start at multiples of
    `chunk_step_count`, so a resumed epoch has the same chunks as an uninterrupted one.
    """

    def __init__(
        self,
        read: Callable[[int, range], Raw],
        build: Callable[[Raw], Chunk],
        step_count: int,
        chunk_step_count: int,
        last_epoch: int,
        reader_count: int,
        device: torch.device,
    ) -> None:
        self._read = read
        self._build = build
        self._step_count = step_count
        self._chunk_step_count = chunk_step_count
        self._last_epoch = last_epoch
        self._reader_count = reader_count
        # Its priority keeps the builder's short kernels from waiting behind those of the steps.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._previous_request: torch.cuda.Event | None = None
        self._readers = ThreadPoolExecutor(reader_count, "reader", _set_device, (device,))
        self._builder = ThreadPoolExecutor(1, "builder", _set_device, (device,))
        thread_count = torch.get_num_threads()
        self._builder.submit(_use_one_thread).result()
        torch.set_num_threads(thread_count)  # New threads start with the count that was set last.
        self._raw_chunks: dict[_ChunkKey, Future[Raw]] = {}
        self._next_chunk: tuple[_ChunkKey, Future[Chunk]] | None = None

    def iterate_epoch(self, epoch: int, first_step: int = 0) -> Iterator[tuple[range, Chunk]]:
        """Yield the steps and the content of each chunk, from the one that contains `first_step`."""
        if first_step >= self._step_count:
            return
        for start in range(
            first_step - first_step % self._chunk_step_count, self._step_count, self._chunk_step_count
        ):
            key, *later_keys = islice(self._list_keys(epoch, start), 2 + self._reader_count)
            if self._next_chunk is None or self._next_chunk[0] != key:
                self._prefetch([key, *later_keys[:-1]])
            yield key.steps, self._take_chunk(later_keys)

    def close(self) -> None:
        """Drop the chunks that were prefetched, and wait for the threads."""
        self._builder.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        self._raw_chunks.clear()
        self._next_chunk = None

    def _take_chunk(self, later_keys: list[_ChunkKey]) -> Chunk:
        assert self._next_chunk is not None
        future = self._next_chunk[1]
        self._next_chunk = None
        chunk = future.result()
        if self._stream is not None:
            stream = torch.cuda.current_stream(self._stream.device)
            for tensor in list_tensors(chunk):
                tensor.record_stream(stream)
            # The host stays at most two chunks ahead of the device, which bounds the memory of their buffers.
            if self._previous_request is not None:
                self._previous_request.synchronize()
            self._previous_request = torch.cuda.Event(blocking=True)
            self._previous_request.record(stream)
        if later_keys:
            self._prefetch(later_keys)
        return chunk

    def _list_keys(self, epoch: int, first_start: int) -> Iterator[_ChunkKey]:
        for key_epoch in range(epoch, max(epoch, self._last_epoch) + 1):
            for start in range(
                first_start if key_epoch == epoch else 0, self._step_count, self._chunk_step_count
            ):
                yield _ChunkKey(
                    key_epoch, range(start, min(start + self._chunk_step_count, self._step_count))
                )

    def _prefetch(self, keys: list[_ChunkKey]) -> None:
        """Read all `keys`, and build the first."""
        self._raw_chunks = {
            key: self._raw_chunks.get(key) or self._readers.submit(self._read, *key) for key in keys
        }
        if self._stream is not None and self._previous_request is None:
            self._stream.wait_stream(
                torch.cuda.current_stream(self._stream.device)
            )  # for the constant inputs
        self._next_chunk = keys[0], self._builder.submit(self._build_chunk, self._raw_chunks.pop(keys[0]))

    def _build_chunk(self, raw_chunk: Future[Raw]) -> Chunk:
        if self._stream is None:
            return self._build(raw_chunk.result())
        with torch.cuda.stream(self._stream):
            chunk = self._build(raw_chunk.result())
        self._stream.synchronize()
        return chunk


def _set_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _use_one_thread() -> None:
    """Keep this thread's torch operations from starting an OpenMP team that competes with the step's."""
    torch.get_num_threads()  # It triggers the thread's lazy initialization, which would reset the count.
    torch.set_num_threads(1)
