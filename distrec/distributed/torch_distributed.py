"""Collectives over torch's default process group: gloo for host tensors, NCCL for CUDA tensors."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from distrec.distributed.communicator import Communicator


class TorchDistributed(Communicator):
    """Tensors stay on their device, which selects the backend. The group must have one for host tensors."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__(dist.get_rank(), dist.get_world_size(), torch.device(device))

    def all_reduce(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def all_to_all(self, values: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        output = values.new_empty(sum(receive))
        dist.all_to_all_single(output, values, list(receive), list(send))
        return output

    def all_reduce_into(self, output: Tensor) -> Callable[[], object]:
        return dist.all_reduce(output, async_op=True).wait

    def all_to_all_into(self, output: Tensor, values: Tensor, split_sizes: Sequence[int]) -> None:
        dist.all_to_all_single(output, values, list(split_sizes), list(split_sizes))
