"""Codes without a vocabulary: a category's code is its hash. Stored models depend on this very function."""

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from distrec.data.bags import Indices
from distrec.data.schema import UNKNOWN
from distrec.randomness import draw

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)


def hash_codes(values: pa.Array, rows: int) -> NDArray[np.int32]:
    """From 1 to `rows - 1`, by FNV-1a of the UTF-8 text, mixed. A missing or empty value is UNKNOWN."""
    text = values.cast(pa.large_string()).fill_null("")
    _, offsets, characters = text.buffers()
    bounds = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return _hash(np.frombuffer(characters or b"", np.uint8), bounds, rows)


@njit(cache=True, nogil=True)
def _hash(characters: NDArray[np.uint8], bounds: Indices, rows: int) -> NDArray[np.int32]:
    codes = np.full(len(bounds) - 1, UNKNOWN, np.int32)
    for index in range(len(codes)):
        if bounds[index] < bounds[index + 1]:
            bits = _FNV_BASIS
            for place in range(bounds[index], bounds[index + 1]):
                bits = (bits ^ np.uint64(characters[place])) * _FNV_PRIME
            codes[index] = 1 + draw(bits, 0) % (rows - 1)
    return codes
