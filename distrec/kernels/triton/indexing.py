"""Sorting and copying the IDs of a chunk of steps."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from distrec.kernels.interface import PADDING, Deduplicated, JaggedTensor, Ranges, Segments
from distrec.kernels.tensors import compute_cumulative_sums, select

_BAGS_PER_PROGRAM = 32
_ENTRIES_PER_ITERATION = 32
_MAX_INT32 = torch.iinfo(torch.int32).max


def sort_by_id(bags: JaggedTensor, id_count: int) -> Segments:
    segments, _ = _sort(bags, id_count)
    return segments


def deduplicate(bags: JaggedTensor, id_count: int) -> Deduplicated:
    segments, positions = _sort(bags, id_count)
    is_entry = segments.ids != PADDING
    is_first = is_entry.clone()
    is_first[:, 1:] &= segments.ids[:, 1:] != segments.ids[:, :-1]
    counts = compute_cumulative_sums(is_first)
    sorted_indices = torch.where(is_entry, counts - 1, PADDING)
    max_count = max(1, int(counts[:, -1].max()))
    # The i-th unique ID is at the first entry whose count exceeds i.
    ranks = torch.arange(max_count, dtype=torch.int32, device=counts.device).repeat(len(counts), 1)
    first_entries = torch.searchsorted(counts, ranks, right=True).clamp_(max=counts.shape[1] - 1)
    unique_ids = torch.where(ranks < counts[:, -1:], segments.ids.gather(1, first_entries), PADDING)
    inverse_indices = torch.empty_like(sorted_indices)
    inverse_indices.view(-1).scatter_(0, positions.view(-1), sorted_indices.view(-1))
    return Deduplicated(unique_ids, inverse_indices, segments._replace(ids=sorted_indices))


def remap_ids(mapping: Tensor, ids: Tensor) -> Tensor:
    """Unlike `gather`, this needs no int64 copy of `ids`."""
    padded = functional.pad(mapping, (1, 0), value=PADDING)
    row_starts = torch.arange(1, padded.numel() + 1, padded.shape[1], dtype=torch.int32, device=ids.device)
    return select(padded.view(-1), ids + row_starts[:, None])


def copy_ranges(ranges: Ranges, output_starts: Tensor, ids: Tensor, weights: Tensor | None) -> None:
    bag_count = len(ranges.starts)
    _copy_ranges[(triton.cdiv(bag_count, _BAGS_PER_PROGRAM),)](
        *ranges, output_starts, ids, weights, bag_count, _BAGS_PER_PROGRAM, _ENTRIES_PER_ITERATION
    )


def match_ranges(ranges: Ranges, ids: Tensor) -> tuple[Tensor, Tensor]:
    counts = torch.empty_like(ids, dtype=torch.int32)
    weight_sums = torch.empty_like(ids, dtype=torch.float64)
    _match_ranges[(triton.cdiv(len(ids), _BAGS_PER_PROGRAM),)](
        *ranges[:4], ids, counts, weight_sums, len(ids), _BAGS_PER_PROGRAM, _ENTRIES_PER_ITERATION
    )
    return counts, weight_sums


def _sort(bags: JaggedTensor, id_count: int) -> tuple[Segments, Tensor]:
    """Sort all steps at once, by (step, ID). Also return each sorted entry's index in the flattened input."""
    step_count, entry_count = bags.ids.shape
    device = bags.ids.device
    key_count = id_count + 1  # PADDING takes the last key of its step.
    key_dtype = torch.int32 if step_count * key_count <= _MAX_INT32 else torch.int64  # It halves the passes.
    steps = torch.arange(step_count, dtype=key_dtype, device=device)[:, None]
    keys = torch.where(bags.ids == PADDING, id_count, bags.ids).to(key_dtype) + steps * key_count
    keys, positions = keys.view(-1).sort(stable=True)
    positions = positions.view(step_count, entry_count)
    ids = (keys.view_as(positions) - steps * key_count).to(bags.ids.dtype)
    ids.masked_fill_(ids == id_count, PADDING)

    if bags.offsets is None:
        bag_indices = (positions - steps * entry_count).int()
    else:
        entries = torch.arange(entry_count, dtype=torch.int32, device=device).repeat(step_count, 1)
        ends = bags.offsets[:, 1:].contiguous()
        bag_indices = torch.searchsorted(ends, entries, right=True, out_int32=True).take(positions)
    weights = None if bags.weights is None else bags.weights.take(positions)
    return Segments(ids, bag_indices, weights), positions


@triton.jit(do_not_specialize=["bag_count"])
def _copy_ranges(
    ids, weights, starts, lengths, scales, raw_ids, excluded_ids, output_starts, output_ids, output_weights,
    bag_count, BAGS: tl.constexpr, ENTRIES: tl.constexpr,
):  # fmt: skip
    bags = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    is_bag = bags < bag_count
    bag_lengths = tl.load(lengths + bags, mask=is_bag, other=0)
    sources = tl.load(starts + bags, mask=is_bag, other=0)[:, None]
    targets = tl.load(output_starts + bags, mask=is_bag, other=0)[:, None]
    offsets = tl.arange(0, ENTRIES)[None, :]
    remaining = tl.max(bag_lengths)
    while remaining > 0:
        mask = offsets < bag_lengths[:, None]
        values = tl.load(ids + sources + offsets, mask=mask, other=-1)
        if excluded_ids is not None:
            excluded = tl.load(excluded_ids + bags, mask=is_bag, other=-1)[:, None]
            values = tl.where(
                tl.load(raw_ids + sources + offsets, mask=mask, other=-1) == excluded, -1, values
            )
        tl.store(output_ids + targets + offsets, values, mask=mask)
        if output_weights is not None:
            entry_weights = tl.full((BAGS, ENTRIES), 1, tl.float32)
            if weights is not None:
                entry_weights = tl.load(weights + sources + offsets, mask=mask, other=0)
            if scales is not None:
                entry_weights *= tl.load(scales + bags, mask=is_bag, other=0)[:, None]
            tl.store(output_weights + targets + offsets, entry_weights, mask=mask)
        offsets += ENTRIES
        remaining -= ENTRIES


@triton.jit(do_not_specialize=["bag_count"])
def _match_ranges(
    ids, weights, starts, lengths, queries, counts, weight_sums, bag_count,
    BAGS: tl.constexpr, ENTRIES: tl.constexpr,
):  # fmt: skip
    bags = tl.program_id(0).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    is_bag = bags < bag_count
    bag_lengths = tl.load(lengths + bags, mask=is_bag, other=0)
    sources = tl.load(starts + bags, mask=is_bag, other=0)[:, None]
    bag_queries = tl.load(queries + bags, mask=is_bag, other=0)[:, None]
    offsets = tl.arange(0, ENTRIES)[None, :]
    matches = tl.zeros((BAGS, ENTRIES), tl.int32)
    sums = tl.zeros((BAGS, ENTRIES), tl.float64)
    remaining = tl.max(bag_lengths)
    while remaining > 0:
        mask = offsets < bag_lengths[:, None]
        is_match = mask & (tl.load(ids + sources + offsets, mask=mask, other=-1) == bag_queries)
        matches += is_match.to(tl.int32)
        if weights is not None:
            sums += tl.load(weights + sources + offsets, mask=is_match, other=0).to(tl.float64)
        offsets += ENTRIES
        remaining -= ENTRIES
    if weights is None:
        sums = matches.to(tl.float64)
    tl.store(counts + bags, tl.sum(matches, axis=1), mask=is_bag)
    tl.store(weight_sums + bags, tl.sum(sums, axis=1), mask=is_bag)
