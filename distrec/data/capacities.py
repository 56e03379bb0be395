"""The sizes to which a chunk's variable-length buffers are padded."""

import math
from collections.abc import Hashable

_ALIGNMENT = 8  # Tensor cores need sizes that are multiples of 8.
_HEADROOM = 0.1
_TIGHT_HEADROOM = 0.02


class Capacities:
    """With `is_static`, a capacity changes only when a chunk exceeds it, so a CUDA graph stays valid.

    Otherwise each chunk is padded to its own largest step. In neither case is an ID ever dropped.
    """

    def __init__(self, is_static: bool) -> None:
        self.is_static = is_static
        self._sizes: dict[Hashable, int] = {}

    def reserve(self, name: Hashable, size: int, is_tight: bool = False) -> int:
        """Return a capacity of at least `size`, and at least 1, for the buffer `name`.

        A buffer that crosses the network `is_tight`: it has less padding, and may grow more often.
        """
        if self.is_static and size <= self._sizes.get(name, -1):
            return self._sizes[name]
        headroom = _TIGHT_HEADROOM if is_tight else _HEADROOM
        self._sizes[name] = self.align(math.ceil(size * (1 + headroom)) if self.is_static else size)
        return self._sizes[name]

    def align(self, size: int) -> int:
        """Return the capacity of a buffer whose `size` never changes."""
        size = max(size, 1)
        return size + -size % _ALIGNMENT if self.is_static else size
