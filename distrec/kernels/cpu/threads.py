"""Dividing torch's threads among tasks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from threadpoolctl import ThreadpoolController

NUMPY_BLAS = ThreadpoolController().select(user_api="blas")


def side_by_side[T](work: Callable[[T], None], tasks: Sequence[T]) -> None:
    """Then Numba's kernels use every core too, and a task's tensors stay in one core's cache."""
    if not 1 < (threads := torch.get_num_threads()) <= len(tasks):
        for task in tasks:
            work(task)
        return
    try:
        with (
            NUMPY_BLAS.limit(limits=1),
            ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        ):
            list(pool.map(work, tasks))
    finally:
        torch.set_num_threads(threads)  # a new thread starts with the last number that any has set


@contextmanager
def reserve_thread() -> Iterator[None]:
    """Give torch one thread fewer, if it has several, so that a background thread has a core to itself."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(max(1, thread_count - 1))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
