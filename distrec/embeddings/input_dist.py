"""Indexing a chunk's IDs, and sending them to their owners, before any of its steps runs.

No IDs travel within a step. The embeddings and the gradients travel in a buffer of slots: the same number
for each peer, and then the slots of the rows that the worker has itself.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from distrec.data.capacities import Capacities
from distrec.data.jagged import FieldInput, LeaveOneOutBags, interleave_fields
from distrec.distributed import Communicator
from distrec.embeddings.row_layout import RowLayout
from distrec.kernels.interface import PADDING, JaggedTensor, Kernels, Segments
from distrec.kernels.tensors import select


class IndexedBags(NamedTuple):
    """Bags for the forward pass, with their entries sorted for the backward pass."""

    bags: JaggedTensor
    segments: Segments


class Route(NamedTuple):
    """The owner's side of the exchange."""

    remote_slot_count: int
    served_rows: Tensor
    """By slot: the local row that a peer, or this worker, requested. Unused slots have PADDING."""
    owner_segments: Segments
    """The slots, sorted by row."""


class Lookup(NamedTuple):
    """The indices that the steps of a chunk need for the tables of one RowLayout."""

    entries: IndexedBags
    """With a `route`, the IDs are slots; but those of the bags of replicated tables are still local rows."""
    route: Route | None = None
    combination: IndexedBags | None = None
    """For LeaveOneOutBags, the bags of the pooled `entries`."""
    l2: Tensor | None = None
    """As in BagGradients."""


class Request(NamedTuple):
    """A Lookup whose IDs are still indices into `unique_keys`."""

    lookup: Lookup
    unique_keys: Tensor | None = None
    """None if no exchange is needed, and `lookup` is final."""
    block_starts: Tensor | None = None
    """[S, blocks + 1]: the bounds of each owner's keys in `unique_keys`."""
    max_remote_count: int = 0
    """The most rows that a step exchanges with one peer."""
    max_local_count: int = 0


def index_inputs(
    layout: RowLayout,
    inputs: Mapping[str, FieldInput | LeaveOneOutBags],
    mask: Tensor | None,
    capacities: Capacities,
    kernels: Kernels,
    always_deduplicates: bool = False,
) -> Request:
    """Do the part of the indexing that needs no other worker."""
    field_inputs, combinations = [], []
    for index, field in enumerate(layout.fields):
        bags = inputs[field.name]
        if isinstance(bags, LeaveOneOutBags):
            combinations.append(
                bags.combination._replace(ids=bags.combination.ids * len(layout.fields) + index)
            )
            bags = bags.unique_bags
        field_inputs.append(bags._replace(ids=layout.compute_keys(field, bags.ids)))
    reserve_entries = partial(capacities.reserve, (layout, "entries"))
    keys = interleave_fields(field_inputs, None if combinations else mask, reserve_entries, kernels)
    combination = None
    if combinations:
        assert keys.offsets is not None
        max_entry_count = 2 * len(layout.fields) * combinations[0].starts.shape[1]
        combined_bags = interleave_fields(combinations, mask, lambda _: max_entry_count, kernels)
        combination = IndexedBags(combined_bags, kernels.sort_by_id(combined_bags, keys.offsets.shape[1]))
    if not (layout.peer_count or always_deduplicates):
        return Request(
            Lookup(IndexedBags(keys, kernels.sort_by_id(keys, layout.key_count)), None, combination)
        )

    unique_keys, inverse_indices, segments = kernels.deduplicate(keys, layout.key_count)
    uses_rows = layout.is_replicated and not always_deduplicates
    entries = IndexedBags(keys if uses_rows else keys._replace(ids=inverse_indices), segments)
    bounds = torch.arange(0, layout.key_count + 1, layout.block_size, device=unique_keys.device)
    sorted_keys = torch.where(unique_keys == PADDING, layout.key_count, unique_keys)
    block_starts = torch.searchsorted(sorted_keys, bounds.to(sorted_keys.dtype).repeat(len(sorted_keys), 1))
    *remote_counts, local_count = block_starts.diff().amax(dim=0).tolist()
    lookup = Lookup(entries, None, combination)
    return Request(lookup, unique_keys, block_starts, max(remote_counts, default=local_count), local_count)


class InputDistributor:
    """Everything here is a collective operation."""

    def __init__(self, communicator: Communicator, capacities: Capacities, kernels: Kernels) -> None:
        self._communicator = communicator
        self._capacities = capacities
        self._kernels = kernels

    def distribute(self, layouts: Sequence[RowLayout], requests: Sequence[Request]) -> list[Lookup]:
        """Agree on the slot counts, and send each owner its requested rows. This consumes `requests`."""
        if all(request.unique_keys is None for request in requests):
            return [request.lookup for request in requests]
        counts = torch.zeros((self._communicator.world_size, len(requests)), dtype=torch.int64)
        counts[self._communicator.rank] = torch.tensor([request.max_remote_count for request in requests])
        max_counts = self._communicator.all_reduce(counts).amax(dim=0).tolist()
        return [
            self._route_request(
                layout, request, self._capacities.reserve((layout, "remote"), max_count, is_tight=True)
            )
            for layout, request, max_count in zip(layouts, requests, max_counts, strict=True)
        ]

    def _route_request(self, layout: RowLayout, request: Request, peer_capacity: int) -> Lookup:
        bags, segments = request.lookup.entries
        remote_slot_count = layout.peer_count * peer_capacity
        if layout.is_replicated:
            # Every replica is an owner, so each peer gets all of this worker's gradients.
            assert request.unique_keys is not None
            padding = peer_capacity - request.unique_keys.shape[1]
            local_rows = functional.pad(request.unique_keys, (0, padding), value=PADDING)
            requested_rows = local_rows.repeat(1, layout.peer_count + 1)
        else:
            local_capacity = self._capacities.reserve((layout, "local"), request.max_local_count)
            slots, requested_rows = _assign_slots(layout, request, peer_capacity, local_capacity)
            bags = bags._replace(ids=self._kernels.remap_ids(slots, bags.ids))
            segments = segments._replace(ids=self._kernels.remap_ids(slots, segments.ids))

        step_count = len(requested_rows)
        outgoing = requested_rows[:, :remote_slot_count].unflatten(1, (layout.peer_count, peer_capacity))
        outgoing = outgoing.transpose(0, 1).contiguous()
        incoming = torch.empty_like(outgoing)
        if layout.peer_count:
            split_sizes = list_split_sizes(self._communicator, layout.peer_count, step_count * peer_capacity)
            self._communicator.all_to_all_into(incoming.view(-1), outgoing.view(-1), split_sizes)
        served_rows = torch.cat(
            [incoming.transpose(0, 1).flatten(1), requested_rows[:, remote_slot_count:]], dim=1
        )
        route = Route(remote_slot_count, served_rows, self._sort_slots(layout, served_rows, peer_capacity))
        return request.lookup._replace(entries=IndexedBags(bags, segments), route=route)

    def _sort_slots(self, layout: RowLayout, served_rows: Tensor, peer_capacity: int) -> Segments:
        if not layout.is_replicated:
            return self._kernels.sort_by_id(JaggedTensor(served_rows), layout.block_size)
        # Replicas stay bitwise equal only if all of them add the workers' gradients in rank order.
        slots = torch.arange(served_rows.shape[1], dtype=torch.int32, device=served_rows.device)
        peer_slots, local_slots = slots.split([len(slots) - peer_capacity, peer_capacity])
        boundary = layout.rank * peer_capacity
        order = torch.cat([peer_slots[:boundary], local_slots, peer_slots[boundary:]])
        segments = self._kernels.sort_by_id(
            JaggedTensor(served_rows.index_select(1, order)), layout.block_size
        )
        return segments._replace(bag_indices=select(order, segments.bag_indices))


def list_split_sizes(communicator: Communicator, peer_count: int, size: int) -> list[int]:
    """Return the sizes of an all-to-all that exchanges `size` elements with each peer."""
    includes_self = peer_count == communicator.world_size
    return [size * (includes_self or rank != communicator.rank) for rank in range(communicator.world_size)]


def _assign_slots(
    layout: RowLayout, request: Request, peer_capacity: int, local_capacity: int
) -> tuple[Tensor, Tensor]:
    """Return the slot of each unique key, and the owner's local row for each slot."""
    keys, block_starts = request.unique_keys, request.block_starts
    assert keys is not None
    assert block_starts is not None
    slot_count = layout.peer_count * peer_capacity + local_capacity
    blocks = (keys.clamp(min=0) // layout.block_size).long()
    first_slots = torch.arange(layout.peer_count + 1, device=keys.device) * peer_capacity
    slots = torch.arange(keys.shape[1], device=keys.device) + (first_slots - block_starts[:, :-1]).gather(
        1, blocks
    )
    # Padding is scattered to one extra slot, which is then cut off.
    slots.masked_fill_(keys == PADDING, slot_count)
    rows = keys.new_full((len(keys), slot_count + 1), PADDING, dtype=torch.int32)
    rows.scatter_(1, slots, (keys - blocks * layout.block_size).int())
    return slots.int(), rows[:, :-1]
