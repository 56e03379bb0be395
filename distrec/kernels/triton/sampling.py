"""Negative sampling and ID dropout. The random numbers are those of `distrec.randomness`, bit for bit."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from distrec import randomness
from distrec.kernels.interface import Ranges

_BLOCK_SIZE = 1024
_GOLDEN = tl.constexpr(int(randomness.GOLDEN))
_FIRST_MIXER = tl.constexpr(int(randomness.MIXERS[0]))
_SECOND_MIXER = tl.constexpr(int(randomness.MIXERS[1]))
_MANTISSA_RANGE = tl.constexpr(1 << 53)


def draw_negatives(
    key: int, row_numbers: Tensor, positives: Ranges, item_count: int, negative_count: int
) -> Tensor:
    negatives = row_numbers.new_empty((len(row_numbers), negative_count), dtype=torch.int32)
    _draw_negatives[(triton.cdiv(negatives.numel(), _BLOCK_SIZE),)](
        key, row_numbers, positives.ids, positives.starts, positives.lengths, negatives, negatives.numel(),
        item_count, negative_count, _BLOCK_SIZE,
    )  # fmt: skip
    return negatives


def apply_id_dropout(key: int, counters: Tensor, ids: Tensor, probability: float) -> Tensor:
    result = torch.empty_like(ids)
    # Triton would round a float argument to fp32, so the comparison is made between integers.
    threshold = math.ceil(probability * _MANTISSA_RANGE.value)
    _apply_id_dropout[(triton.cdiv(len(ids), _BLOCK_SIZE),)](
        key, counters, ids, result, len(ids), threshold, _BLOCK_SIZE
    )
    return result


@triton.jit
def _draw_mantissa(key, counters):
    """Return 53 random bits as int64."""
    bits = key.to(tl.uint64) + (counters + 1).to(tl.uint64) * tl.full((), _GOLDEN, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full((), _FIRST_MIXER, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full((), _SECOND_MIXER, tl.uint64)
    return ((bits ^ (bits >> 31)) >> 11).to(tl.int64)


@triton.jit(do_not_specialize=["key", "element_count", "item_count"])
def _draw_negatives(
    key, row_numbers, positives, starts, lengths, negatives, element_count, item_count,
    NEGATIVES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    elements = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = elements < element_count
    rows = elements // NEGATIVES
    row_starts = tl.load(starts + rows, mask=mask, other=0)
    remaining = tl.load(lengths + rows, mask=mask, other=0).to(tl.int32)
    candidate_counts = item_count - remaining
    counters = tl.load(row_numbers + rows, mask=mask, other=0) * NEGATIVES + elements % NEGATIVES
    uniforms = _draw_mantissa(key, counters).to(tl.float64) / tl.full((), _MANTISSA_RANGE, tl.int64).to(
        tl.float64
    )
    ranks = 1 + (uniforms * candidate_counts.to(tl.float64)).to(tl.int32)
    preceding_counts = tl.zeros((BLOCK,), tl.int32)
    max_remaining = tl.max(remaining)
    while max_remaining > 0:
        half = (remaining + 1) >> 1
        probes = preceding_counts + half - 1
        probed_items = tl.load(positives + row_starts + probes, mask=remaining > 0, other=0)
        preceding_counts += tl.where(probed_items - probes <= ranks, half, 0)
        remaining -= half
        max_remaining = max_remaining >> 1
    tl.store(negatives + elements, tl.where(candidate_counts > 0, ranks + preceding_counts, 0), mask=mask)


@triton.jit(do_not_specialize=["key", "element_count", "threshold"])
def _apply_id_dropout(key, counters, ids, result, element_count, threshold, BLOCK: tl.constexpr):
    elements = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = elements < element_count
    is_dropped = _draw_mantissa(key, tl.load(counters + elements, mask=mask, other=0)) < threshold
    tl.store(
        result + elements, tl.where(is_dropped, 0, tl.load(ids + elements, mask=mask, other=0)), mask=mask
    )
