"""Sorting and copying the IDs of a chunk of steps."""

import numpy as np
import torch
from torch import Tensor

from distrec.kernels.cpu.elements import Array, as_array, as_optional_array, kernel
from distrec.kernels.interface import PADDING, Deduplicated, JaggedTensor, Ranges, Segments
from distrec.kernels.tensors import allocate

_RADIX_BITS = 11


def sort_by_id(bags: JaggedTensor, id_count: int) -> Segments:
    segments, _ = _sort(bags, id_count, returns_positions=False)
    return segments


def deduplicate(bags: JaggedTensor, id_count: int) -> Deduplicated:
    segments, positions = _sort(bags, id_count, returns_positions=True)
    assert positions is not None
    sorted_indices = allocate(positions.shape, torch.int32, positions.device)
    inverse_indices = allocate(positions.shape, torch.int32, positions.device)
    unique_ids = segments.ids  # They are compacted in place.
    max_count = _deduplicate(*map(as_array, (unique_ids, positions, sorted_indices, inverse_indices)))
    return Deduplicated(
        unique_ids[:, :max_count].clone(), inverse_indices, segments._replace(ids=sorted_indices)
    )


def remap_ids(mapping: Tensor, ids: Tensor) -> Tensor:
    _remap_ids(as_array(mapping), as_array(ids))
    return ids


def copy_ranges(ranges: Ranges, output_starts: Tensor, ids: Tensor, weights: Tensor | None) -> None:
    bounds = as_array(ranges.starts), as_array(ranges.lengths), as_array(output_starts)
    raw_ids = as_optional_array(ranges.raw_ids, np.int32)
    excluded_ids = as_optional_array(ranges.excluded_ids, np.int32)
    _copy_ids(as_array(ranges.ids), raw_ids, excluded_ids, *bounds, as_array(ids))
    if weights is not None:
        source_weights = as_optional_array(ranges.weights, np.float32)
        _copy_weights(
            source_weights, as_optional_array(ranges.scales, np.float32), *bounds, as_array(weights)
        )


def match_ranges(ranges: Ranges, ids: Tensor) -> tuple[Tensor, Tensor]:
    counts, weight_sums = _match_ranges(
        as_array(ranges.ids),
        as_optional_array(ranges.weights, np.float32),
        as_array(ranges.starts),
        as_array(ranges.lengths),
        as_array(ids),
    )
    return torch.from_numpy(counts), torch.from_numpy(weight_sums)


def _sort(bags: JaggedTensor, id_count: int, returns_positions: bool) -> tuple[Segments, Tensor | None]:
    ids = bags.ids.contiguous()
    bag_indices = allocate(ids.shape, torch.int32, ids.device)
    weights = None if bags.weights is None else allocate(ids.shape, torch.float32, ids.device)
    segments = Segments(allocate(ids.shape, ids.dtype, ids.device), bag_indices, weights)
    positions = allocate(ids.shape, torch.int32, ids.device) if returns_positions else None
    _sort_steps(
        as_array(ids),
        as_optional_array(bags.offsets, np.int32, ndim=2),
        as_optional_array(bags.weights, np.float32, ndim=2),
        id_count,
        as_array(segments.ids),
        as_array(bag_indices),
        as_optional_array(weights, np.float32, ndim=2),
        as_optional_array(positions, np.int32, ndim=2),
    )
    return segments, positions


@kernel
def _sort_steps(
    ids: Array,
    offsets: Array,
    weights: Array,
    id_count: int,
    sorted_ids: Array,
    bag_indices: Array,
    sorted_weights: Array,
    positions: Array,
) -> None:
    """Give each entry a bucket, and then counting-sort the buckets.

    In a small table the bucket is the ID itself. In a large one it is the ID's rank among the step's IDs.
    """
    entry_count = ids.shape[1]
    uses_ranks = id_count > 2 * entry_count
    # An entry's fields are scattered as one record, because each scattered array costs a cache miss.
    weight_column = 1
    position_column = weight_column + (len(weights) > 0)
    records = np.empty((entry_count, position_column + (len(positions) > 0)), np.int32)
    weight_bits = weights.view(np.int32)
    for step in range(len(ids)):
        buckets, bucket_ids = ids[step], np.arange(0 if uses_ranks else id_count, dtype=ids.dtype)
        if uses_ranks:
            buckets, bucket_ids = _rank_ids(ids[step], id_count)
        cursors = np.zeros(len(bucket_ids) + 1, np.int32)  # Cursor 0 is for PADDING.
        for bucket in buckets:
            cursors[np.uint64(bucket + 1)] += 1
        valid_count = 0
        for bucket, bucket_id in enumerate(bucket_ids):
            size = cursors[bucket + 1]
            cursors[bucket + 1] = valid_count
            for entry in range(np.uint64(valid_count), np.uint64(valid_count + size)):
                sorted_ids[step, entry] = bucket_id
            valid_count += size
        cursors[0] = valid_count
        for bag in range(offsets.shape[1] - 1 if len(offsets) else entry_count):
            first = np.int64(offsets[step, bag]) if len(offsets) else bag
            end = np.int64(offsets[step, bag + 1]) if len(offsets) else bag + 1
            for entry in range(np.uint64(first), np.uint64(end)):
                cursor = np.uint64(buckets[entry] + 1)
                target = np.uint64(cursors[cursor])
                cursors[cursor] += 1
                records[target, 0] = bag
                if len(weights):
                    records[target, weight_column] = weight_bits[step, entry]
                if len(positions):
                    records[target, np.uint64(position_column)] = entry
        _copy_column(records, 0, bag_indices[step])
        if len(weights):
            _copy_column(records, weight_column, sorted_weights[step].view(np.int32))
        if len(positions):
            _copy_column(records, position_column, positions[step])
        sorted_ids[step, valid_count:] = PADDING
        bag_indices[step, valid_count:] = 0


@kernel
def _copy_column(records: Array, column: int, output: Array) -> None:
    for index in range(len(output)):
        output[index] = records[index, np.uint64(column)]


@kernel
def _rank_ids(ids: Array, id_count: int) -> tuple[Array, Array]:
    """Return each ID's rank, and the unique IDs, by a radix sort. The rank of PADDING is PADDING."""
    order = np.flatnonzero(ids != PADDING).astype(np.int32)
    keys = ids[order]
    next_order, next_keys = np.empty_like(order), np.empty_like(keys)
    digit_mask = (1 << _RADIX_BITS) - 1
    shift = 0
    while (id_count - 1) >> shift:
        cursors = np.zeros(digit_mask + 2, np.int32)
        for key in keys:
            cursors[np.uint64((key >> shift & digit_mask) + 1)] += 1
        for digit in range(digit_mask):
            cursors[digit + 1] += cursors[digit]
        for index, key in enumerate(keys):
            key_digit = np.uint64(key >> shift & digit_mask)
            target = np.uint64(cursors[key_digit])
            cursors[key_digit] += 1
            next_keys[target] = key
            next_order[target] = order[index]
        order, next_order = next_order, order
        keys, next_keys = next_keys, keys
        shift += _RADIX_BITS
    ranks = np.full_like(ids, PADDING)
    unique_ids, unique_count = next_keys, 0
    for index, key in enumerate(keys):
        unique_count += index == 0 or key != keys[index - 1]
        unique_ids[unique_count - 1] = key
        ranks[order[index]] = unique_count - 1
    return ranks, unique_ids[:unique_count]


@kernel
def _deduplicate(ids: Array, positions: Array, sorted_indices: Array, inverse_indices: Array) -> int:
    """Compact the sorted `ids` of each step in place, and return the largest unique count."""
    max_count = 1
    inverse_indices.fill(PADDING)
    for step in range(len(ids)):
        count, entry, previous = 0, 0, PADDING
        while entry < ids.shape[1] and ids[step, entry] != PADDING:
            count += ids[step, entry] != previous
            previous = ids[step, entry]
            ids[step, count - 1] = previous
            sorted_indices[step, entry] = count - 1
            inverse_indices[step, positions[step, entry]] = count - 1
            entry += 1
        ids[step, count:] = PADDING
        sorted_indices[step, entry:] = PADDING
        max_count = max(max_count, count)
    return max_count


@kernel
def _remap_ids(mapping: Array, ids: Array) -> None:
    for step in range(len(ids)):
        for entry in range(ids.shape[1]):
            if ids[step, entry] != PADDING:
                ids[step, entry] = mapping[step, np.uint64(ids[step, entry])]


@kernel
def _copy_ids(
    ids: Array,
    raw_ids: Array,
    excluded_ids: Array,
    starts: Array,
    lengths: Array,
    output_starts: Array,
    output: Array,
) -> None:
    for bag in range(len(starts)):
        source, target = np.uint64(starts[bag]), np.uint64(output_starts[bag])
        for offset in range(np.uint64(lengths[bag])):
            is_excluded = len(excluded_ids) and raw_ids[source + offset] == excluded_ids[bag]
            output[target + offset] = PADDING if is_excluded else ids[source + offset]


@kernel
def _copy_weights(
    weights: Array, scales: Array, starts: Array, lengths: Array, output_starts: Array, output: Array
) -> None:
    for bag in range(len(starts)):
        source, target = np.uint64(starts[bag]), np.uint64(output_starts[bag])
        scale = scales[bag] if len(scales) else np.float32(1)
        for offset in range(np.uint64(lengths[bag])):
            output[target + offset] = scale * weights[source + offset] if len(weights) else scale


@kernel
def _match_ranges(
    ids: Array, weights: Array, starts: Array, lengths: Array, queries: Array
) -> tuple[Array, Array]:
    counts, weight_sums = np.empty(len(queries), np.int32), np.empty(len(queries), np.float64)
    for bag, query in enumerate(queries):
        entries = range(np.uint64(starts[bag]), np.uint64(starts[bag] + lengths[bag]))
        count = np.int32(0)
        for entry in entries:
            count = np.int32(count + (ids[entry] == query))
        weight_sum = np.float64(count)
        if count and len(weights):
            weight_sum = np.float64(0)
            for entry in entries:
                weight_sum += weights[entry] * np.float32(ids[entry] == query)
        counts[bag], weight_sums[bag] = count, weight_sum
    return counts, weight_sums
