"""The interface that a backend implements, and the backend of a lone worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor


class Communicator(ABC):
    """Every worker must make the same calls in the same order.

    Tensors may be on any device, and results come back on the device of the input.
    """

    def __init__(self, rank: int, world_size: int, device: torch.device) -> None:
        self.rank = rank
        self.world_size = world_size
        self.device = device

    @abstractmethod
    def all_reduce(self, values: Tensor) -> Tensor:
        """The element-wise sum over workers. `values` may be overwritten."""

    @abstractmethod
    def all_to_all(self, values: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """Cut flat `values` into `send[r]` elements for each rank r; join what arrives, in rank order."""

    def all_reduce_into(self, output: Tensor) -> Callable[[], object]:
        """Start summing `output` over the workers in place, and return a function that waits for the sum."""
        output.copy_(self.all_reduce(output))
        return lambda: None

    def all_to_all_into(self, output: Tensor, values: Tensor, split_sizes: Sequence[int]) -> None:
        """Run `all_to_all` with `split_sizes` in both directions, and write the result to `output`."""
        output.copy_(self.all_to_all(values, split_sizes, split_sizes))

    def all_gather(self, number: int) -> list[int]:
        """Every worker's int64, in rank order."""
        numbers = torch.zeros(self.world_size, dtype=torch.int64)
        numbers[self.rank] = number
        return self.all_reduce(numbers).tolist()

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def in_step[T](self, work: Iterable[T], idle: T) -> Iterator[T]:
        """Yield `work`, and then `idle` for as long as another worker has more.

        A worker that has run out must still serve its rows to the others.
        """
        remaining = iter(work)
        while True:
            piece = next(remaining, None)
            if not self.all_reduce(torch.tensor([int(piece is not None)])).item():
                return
            yield idle if piece is None else piece


class SingleProcess(Communicator):
    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__(rank=0, world_size=1, device=torch.device(device))

    def all_reduce(self, values: Tensor) -> Tensor:
        return values

    def all_to_all(self, values: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        return values
