"""Counter-based randomness.

Each draw is a pure function of a key and a counter. So it is the same whichever worker makes it, in
whatever order, and there is no generator state to checkpoint.
"""

import hashlib

import numpy as np
from numba import njit
from numpy.typing import NDArray

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
FEISTEL_ROUNDS = 4


def make_key(*parts: int | str) -> int:
    """A 63-bit key, the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@njit(inline="always", cache=True)
def draw(key: int, counter: int) -> int:
    """63 random bits, by SplitMix64's output function. The result can serve as a key."""
    bits = np.uint64(key) + np.uint64(counter + 1) * GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * MIXERS[0]
    bits = (bits ^ (bits >> np.uint64(27))) * MIXERS[1]
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@njit(inline="always", cache=True)
def uniform(key: int, counter: int) -> float:
    """In [0, 1)."""
    return (draw(key, counter) >> 10) * 2.0**-53


@njit(cache=True, nogil=True)
def uniforms(key: int, counters: NDArray[np.int64]) -> NDArray[np.float64]:
    values = np.empty(len(counters))
    for index in range(len(counters)):
        values[index] = uniform(key, counters[index])
    return values


@njit(cache=True, nogil=True)
def permute(key: int, position: int, size: int) -> int:
    """Where a random permutation of `range(size)` sends `position`, with no memory of that size.

    A Feistel network permutes the next power of four; a result out of range goes through it again.
    """
    half = 1
    while 1 << (2 * half) < size:
        half += 1
    mask = (1 << half) - 1
    while True:
        left, right = position >> half, position & mask
        for round_number in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (draw(key, right * FEISTEL_ROUNDS + round_number) & mask)
        position = (left << half) | right
        if position < size:
            return position
