"""A model's embedding tables, sharded over the workers while it trains."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from distrec.data.bags import Indices
from distrec.data.capacities import Capacities
from distrec.data.jagged import ScoringInputs, count_bags, upload_as_step
from distrec.data.schema import Field
from distrec.distributed import Communicator
from distrec.embeddings.input_dist import InputDistributor, Lookup, index_inputs, list_split_sizes
from distrec.embeddings.optimizer import SparseOptimizer
from distrec.embeddings.row_layout import RowLayout
from distrec.embeddings.sharding_plan import Plan
from distrec.embeddings.table import Table, get_block_name
from distrec.kernels.graph_capture import run_outside_graph
from distrec.kernels.interface import BagGradients, JaggedTensor, Kernels, OptimizerState
from distrec.kernels.tensors import allocate, map_tensors

_MAX_AVERAGED_ELEMENTS = 1 << 28  # 1 GiB in fp32


@dataclass(frozen=True)
class TableOptimizers:
    """Derives each table's optimizer from the settings that all share."""

    base: SparseOptimizer
    bias_lr_factor: float = 1.0

    def get_optimizer(self, table: Table) -> SparseOptimizer:
        """A very large table is not averaged, because the average would double its memory."""
        is_averaged = table.field.rows * table.dim <= _MAX_AVERAGED_ELEMENTS
        is_bias = table.dim == 1 and table.field.kind == "id"
        return replace(
            self.base,
            lr=self.base.lr * (self.bias_lr_factor if is_bias else 1),
            average_decay=self.base.average_decay * is_averaged,
            max_norm=table.max_norm,
        )


@dataclass(frozen=True)
class TableGroup:
    """Tables that share one buffer, and so each kernel launch. Their pooled embeddings are one block."""

    tables: Sequence[Table]
    layout: RowLayout
    optimizer: SparseOptimizer
    state: OptimizerState

    @property
    def dim(self) -> int:
        return self.tables[0].dim

    def name_embeddings(self, block: Tensor) -> dict[str, Tensor]:
        """Return the `block` [N, tables * dim] under its name, and a view of it for each table."""
        names = [table.name for table in self.tables]
        views = dict(zip(names, block.split(self.dim, dim=1), strict=True)) if len(names) > 1 else {}
        return views | {get_block_name(names): block}


class EmbeddingCollection:
    """Every worker must call `forward`, `backward`, `read` and `assign`, if only with empty inputs.

    Embeddings and gradients travel in the model's compute type, in one all-to-all for all tables. With
    `forces_exchange`, a worker's own rows travel too, which shows the cost of the exchange on one device.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        plan: Plan,
        optimizers: TableOptimizers,
        leave_one_out_fields: Collection[Field],
        communicator: Communicator,
        kernels: Kernels,
        seed: int,
        dtype: torch.dtype,
        forces_exchange: bool = False,
    ) -> None:
        self._communicator = communicator
        self._kernels = kernels
        self._dtype = dtype
        self._peer_count = communicator.world_size - (not forces_exchange)
        self.placements = {table.name: plan[table.field.name] for table in tables}
        self.optimizers = {table.name: optimizers.get_optimizer(table) for table in tables}
        self.step = 0
        """The number of updates so far."""

        members: dict[object, list[Table]] = {}
        for table in tables:
            is_replicated = self.placements[table.name].strategy == "replicated"
            lookup_kind = table.field.side == "item", is_replicated, table.field in leave_one_out_fields
            members.setdefault((table.role, table.dim, self.optimizers[table.name], lookup_kind), []).append(
                table
            )
        # Groups with the same fields share a layout, so their IDs are indexed and sent once.
        layouts: dict[tuple[str, ...], RowLayout] = {}
        self.groups: list[TableGroup] = []
        self.shards: dict[str, OptimizerState] = {}
        """By table name, this worker's rows, as views of the group's state."""
        for group_tables in members.values():
            layout = RowLayout(
                [table.field for table in group_tables], plan, communicator.rank, self._peer_count
            )
            layout = layouts.setdefault(tuple(field.name for field in layout.fields), layout)
            self.groups.append(self._create_group(group_tables, layout, seed))
        self.layouts = list(layouts.values())

    def _create_group(self, tables: Sequence[Table], layout: RowLayout, seed: int) -> TableGroup:
        weights = allocate((layout.local_row_count, tables[0].dim), self._dtype, self._communicator.device)
        optimizer = self.optimizers[tables[0].name]
        state = optimizer.create_state(weights)
        for table in tables:
            local_slice = layout.get_local_slice(table.field)
            self.shards[table.name] = {name: array[local_slice] for name, array in state.items()}
            rows = self.placements[table.name].rows_on(self._communicator.rank)
            table.initialize_rows(weights[local_slice], rows, seed)
        return TableGroup(tables, layout, optimizer, state)

    def forward(self, lookups: Sequence[Lookup], blocks: Sequence[Tensor]) -> None:
        """Pool one step's embeddings into `blocks`. There is a lookup per layout, and a block per group."""
        group_lookups = self.get_group_lookups(lookups)
        served = {}
        for index, (group, lookup) in enumerate(group_lookups):
            if lookup.route and not group.layout.is_replicated:
                rows = blocks[index].new_empty((len(lookup.route.served_rows), group.dim))
                self._kernels.embedding_bag_forward(
                    group.state["weights"], JaggedTensor(lookup.route.served_rows), rows
                )
                served[index] = rows.tensor_split([lookup.route.remote_slot_count])
        received = self._exchange(served)
        for index, (group, lookup) in enumerate(group_lookups):
            source, bags = received.get(index, group.state["weights"]), lookup.entries.bags
            if lookup.combination:
                # The combination subtracts one bag from another, so those keep the full precision.
                unique_bags = self._allocate_unique_bags(group, lookup)
                self._kernels.embedding_bag_forward(source, bags, unique_bags)
                source, bags = unique_bags.view(-1, group.dim), lookup.combination.bags
            self._kernels.embedding_bag_forward(source, bags, blocks[index])

    def backward(
        self,
        lookups: Sequence[Lookup],
        blocks: Sequence[Tensor],
        block_gradients: Sequence[Tensor],
        hyperparameters: Sequence[Tensor],
    ) -> None:
        """Update the rows that `forward` read. There are `hyperparameters` for each group."""
        group_lookups = self.get_group_lookups(lookups)
        outgoing = {}
        for index, (group, lookup) in enumerate(group_lookups):
            gradients = BagGradients(
                block_gradients[index], None if lookup.l2 is None else blocks[index], lookup.l2
            )
            if lookup.combination:
                bag_gradients = self._allocate_unique_bags(group, lookup).view(-1, group.dim)
                self._kernels.segment_sum(gradients, lookup.combination.segments, bag_gradients)
                gradients = BagGradients(bag_gradients)
            route, segments = lookup.route, lookup.entries.segments
            if route is None:
                group.optimizer.update_rows(
                    group.state, gradients, segments, hyperparameters[index], self._kernels
                )
                continue
            is_replicated = group.layout.is_replicated
            sums = blocks[index].new_empty(
                (len(route.served_rows) - is_replicated * route.remote_slot_count, group.dim)
            )
            self._kernels.segment_sum(gradients, segments, sums)
            if is_replicated:
                outgoing[index] = sums.repeat(self._peer_count, 1), sums
            else:
                outgoing[index] = sums[: route.remote_slot_count], sums[route.remote_slot_count :]
        for index, sums in self._exchange(outgoing).items():
            group, lookup = group_lookups[index]
            assert lookup.route
            group.optimizer.update_rows(
                group.state,
                BagGradients(sums),
                lookup.route.owner_segments,
                hyperparameters[index],
                self._kernels,
            )

    def read(self, inputs: ScoringInputs) -> dict[str, Tensor]:
        """Return the pooled, averaged embeddings of the fields in `inputs`, for evaluation."""
        layouts = [layout for layout in self.layouts if layout.fields[0].name in inputs]
        device, capacities = self._communicator.device, Capacities(is_static=False)
        requests = {}
        for layout in layouts:
            bags = {field.name: upload_as_step(field, inputs[field.name], device) for field in layout.fields}
            requests[layout] = index_inputs(
                layout, bags, None, capacities, self._kernels, always_deduplicates=True
            )
        sharded = [layout for layout in layouts if not layout.is_replicated]
        distributor = InputDistributor(self._communicator, capacities, self._kernels)
        lookups = dict(
            zip(
                sharded,
                distributor.distribute(sharded, [requests[layout] for layout in sharded]),
                strict=True,
            )
        )

        groups = {index: group for index, group in enumerate(self.groups) if group.layout in requests}
        local, served = {}, {}
        for index, group in groups.items():
            route = lookups[group.layout].route if group.layout in lookups else None
            rows = route.served_rows if route else requests[group.layout].unique_keys
            assert rows is not None
            local[index] = group.optimizer.compute_final_weights(group.state, rows[0].clamp(min=0), self.step)
            if route:
                served[index] = local[index].tensor_split([route.remote_slot_count])
        embeddings: dict[str, Tensor] = {}
        for index, source in (local | self._exchange(served)).items():
            group = groups[index]
            lookup = lookups.get(group.layout, requests[group.layout].lookup)
            block = source.new_empty(
                (count_bags(inputs[group.tables[0].field.name]), len(group.tables) * group.dim)
            )
            if len(block):
                self._kernels.embedding_bag_forward(
                    source, map_tensors(lambda tensor: tensor[0], lookup.entries.bags), block
                )
            embeddings |= group.name_embeddings(block)
        return embeddings

    def assign(self, name: str, rows: Indices, values: Tensor) -> None:
        """Set these `rows` of a table on the workers that hold them. No row may be given twice."""
        communicator, placement, weights = (
            self._communicator,
            self.placements[name],
            self.shards[name]["weights"],
        )
        ranges = [placement.rows_on(rank) for rank in range(communicator.world_size)]
        by_owner = [np.flatnonzero((rows % held.step == held.start) & bool(held)) for held in ranges]
        ones = [1] * communicator.world_size
        sent_counts = torch.tensor([len(indices) for indices in by_owner])
        received_counts = communicator.all_to_all(sent_counts, ones, ones)

        def send(array: Tensor, width: int) -> Tensor:
            outgoing = array[torch.from_numpy(np.concatenate(by_owner))].reshape(-1)
            return communicator.all_to_all(
                outgoing, (sent_counts * width).tolist(), (received_counts * width).tolist()
            )

        local_rows = send(torch.from_numpy(rows // placement.stride), 1)
        weights[local_rows] = (
            send(values.to(weights.dtype), weights.shape[1]).view(-1, weights.shape[1]).to(weights)
        )

    def get_group_lookups(self, lookups: Sequence[Lookup]) -> list[tuple[TableGroup, Lookup]]:
        return [(group, lookups[self.layouts.index(group.layout)]) for group in self.groups]

    def _allocate_unique_bags(self, group: TableGroup, lookup: Lookup) -> Tensor:
        assert lookup.entries.bags.offsets is not None
        row_count = (len(lookup.entries.bags.offsets) - 1) // len(group.tables)
        return group.state["weights"].new_empty((row_count, len(group.tables) * group.dim))

    def _exchange(self, buffers: Mapping[int, Sequence[Tensor]]) -> dict[int, Tensor]:
        """Swap the remote slots of each (remote, local) pair with the peers. Return the joined slots."""
        outputs, outgoing, incoming = {}, [], []
        for key, (remote, local) in buffers.items():
            outputs[key] = local.new_empty((len(remote) + len(local), local.shape[1]))
            outputs[key][len(remote) :] = local
            outgoing.append(remote.view(self._peer_count, -1))
            incoming.append(outputs[key][: len(remote)].view(self._peer_count, -1))
        if not buffers:
            return outputs
        is_packed = len(buffers) > 1
        sent = torch.cat(outgoing, dim=1) if is_packed else outgoing[0]
        received = torch.empty_like(sent) if is_packed else incoming[0]
        split_sizes = list_split_sizes(self._communicator, self._peer_count, sent.shape[1])
        run_outside_graph(
            partial(self._communicator.all_to_all_into, received.view(-1), sent.view(-1), split_sizes)
        )
        if is_packed:
            parts = received.split([target.shape[1] for target in incoming], dim=1)
            for target, part in zip(incoming, parts, strict=True):
                target.copy_(part)
        return outputs
