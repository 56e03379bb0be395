"""Tensor utilities that serve every device."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE_BYTES = 64
_WORD_BYTES = 4
_ALIGNMENT_WORDS = 32  # Aligned pointers let kernels use their widest loads.


def map_tensors[T](function: Callable[[Tensor], Any], tree: T) -> T:
    """Return `tree` with `function` applied to each tensor in its nested named tuples, lists and dicts."""
    result: Any = tree
    if isinstance(tree, tuple):
        result = tuple.__new__(
            type(tree), [child if child is None else map_tensors(function, child) for child in tree]
        )
    elif isinstance(tree, list):
        result = [map_tensors(function, child) for child in tree]
    elif isinstance(tree, dict):
        result = {name: map_tensors(function, child) for name, child in tree.items()}
    elif isinstance(tree, Tensor):
        result = function(tree)
    return result


def list_tensors(tree: object) -> list[Tensor]:
    """Return the tensors of `tree`, in the order in which `map_tensors` visits them."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return tensors


def compute_cumulative_sums(values: Tensor) -> Tensor:
    """Return the int32 cumulative sums along each row of `values` [S, N].

    It scans the flattened tensor, because a GPU is slow at scanning a few long rows.
    """
    sums = values.reshape(-1).cumsum(0, dtype=torch.int32).view(values.shape)
    sums[1:] -= sums[:-1, -1:].clone()
    return sums


def select(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]` for one-dimensional `values`. On a CPU this is faster than indexing."""
    return values.index_select(0, indices.reshape(-1)).view(indices.shape)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a large uninitialized tensor.

    On a CPU the memory comes from NumPy, which asks for huge pages. Those cost fewer faults, and speed up
    random access.
    """
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return torch.from_numpy(buffer[start : start + byte_count]).view(dtype).view(shape)


def to_device(array: np.ndarray, device: torch.device, dtype: type[np.generic] | None = None) -> Tensor:
    """Return `array` as a tensor on `device`. On a CPU it shares memory with `array` where it can."""
    return torch.from_numpy(np.require(array, dtype, ["C", "W"])).to(device)


class PackedSteps[Tree]:
    """A `tree` of tensors [S, ...] as one `buffer` [S, words], so that one copy moves a whole step.

    Two instances with equal `layout` can unpack each other's rows.
    """

    def __init__(self, tree: Tree) -> None:
        tensors = list_tensors(tree)
        self.layout = map_tensors(lambda tensor: (tensor.shape[1:], tensor.dtype), tree)
        self._template = map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), tree)
        sizes = [tensor[0].nbytes // _WORD_BYTES for tensor in tensors]
        self._starts = [0, *accumulate(size + -size % _ALIGNMENT_WORDS for size in sizes)]
        self.buffer = tensors[0].new_empty((len(tensors[0]), self._starts[-1]), dtype=torch.int32)
        for target, tensor in zip(list_tensors(self.unpack(self.buffer)), tensors, strict=True):
            target.copy_(tensor)

    def unpack(self, words: Tensor) -> Tree:
        """Return the tree as views of `words`, which is `buffer` or has the shape of one of its rows."""
        starts = iter(self._starts)

        def get_view(template: Tensor) -> Tensor:
            values = words.narrow(-1, next(starts), template[0].nbytes // _WORD_BYTES).view(template.dtype)
            return values.view((*words.shape[:-1], *template.shape[1:]))

        return map_tensors(get_view, self._template)
