"""Placing tables by their sizes, by how often their rows are wanted, and by the workers' memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import ByteSize

from distrec.embeddings.sharding_plan import Placement, Plan, Strategy
from distrec.errors import InputError

TABLES_SHARE = 0.8
"""The largest fraction of a worker's memory that tables may take, however small its other buffers are."""

# Asking another worker for a table's rows costs, beyond the bytes, about as long as sending these many.
_ASKING_BYTES = 1 << 16
_MOST_REPLICATED_SHARE = 0.01  # of the memory for tables, for each
# A table with this small a part of a worker's even share, of bytes and of traffic, upsets no balance.
_MOST_TABLE_WISE_SHARE = 0.1


@dataclass(frozen=True)
class Demand:
    """What the tables of one field ask for."""

    field: str
    rows: int
    row_bytes: int
    """In memory, with the optimizer's state and the average."""
    vector_bytes: int
    """Of a row, or of its gradient, in the exchange."""
    ids: float = 0.0
    """The distinct rows that one worker looks up in a step."""
    is_by_lane: bool = False
    """Whether, split by row, each row is on the very worker that looks it up."""
    label: str = ""

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def traffic(self) -> float:
        return self.ids * self.vector_bytes


def make_plan(
    demands: Sequence[Demand],
    workers: int,
    memory: int,
    strategy: Strategy | Literal["auto"] = "auto",
    buffers: Mapping[str, int] | None = None,
) -> Plan:
    """Place the tables on workers that have `memory` bytes each, and need `buffers` bytes besides the tables.

    Raises InputError if the tables cannot fit.
    """
    buffer_bytes = sum(buffers.values()) if buffers else 0
    if buffers and buffer_bytes >= memory:
        raise InputError(
            f"A worker has {readable(memory)}, and its buffers do not fit: "
            f"they take {describe_buffers(buffers)}. "
            "Lower train.batch_size, use more workers, or set cluster.memory if they have more."
        )
    memory_budget = min(TABLES_SHARE * memory, memory - buffer_bytes)
    plan = _place(demands, workers, memory_budget, "replicated" if workers == 1 else strategy)
    if (most := max(bytes_held(plan, demands))) <= memory_budget:
        return plan
    tightest = _place(demands, workers, memory_budget, "row_wise")
    if max(bytes_held(tightest, demands)) > memory_budget:
        raise InputError(_refusal(demands, workers, memory, memory_budget))
    if strategy != "auto":
        raise InputError(
            f"cluster.placement: with {strategy}, a worker would hold {readable(most)} of tables, "
            f"and has room for {readable(memory_budget)}. Leave it at auto."
        )
    return tightest


def bytes_held(plan: Plan, demands: Sequence[Demand]) -> list[int]:
    """By each worker."""
    ranks = range(max((placement.world_size for placement in plan.values()), default=1))
    return [sum(len(plan[d.field].rows_on(rank)) * d.row_bytes for d in demands) for rank in ranks]


def bytes_sent(placement: Placement, demand: Demand) -> float:
    """To other workers in a step, on average over the workers: 4-byte IDs, rows and gradients."""
    others = placement.world_size - 1
    if placement.strategy == "replicated":
        return others * demand.ids * (4 + demand.vector_bytes)
    if placement.strategy == "row_wise" and demand.is_by_lane:
        return 0.0
    return others / placement.world_size * demand.ids * (4 + 2 * demand.vector_bytes)


def describe_buffers(buffers: Mapping[str, int]) -> str:
    """Return the total size of `buffers`, and the largest three."""
    largest = sorted(buffers, key=buffers.__getitem__, reverse=True)[:3]
    details = ", ".join(f"{purpose} {readable(buffers[purpose])}" for purpose in largest)
    return f"{readable(sum(buffers.values()))} ({details})"


def describe(plan: Plan, demands: Sequence[Demand], memory: int, buffers: Mapping[str, int]) -> str:
    held = bytes_held(plan, demands)
    if len(held) == 1:
        return (
            f"The tables take {readable(held[0])} of {readable(memory)}, "
            f"and other buffers {describe_buffers(buffers)}"
        )
    sent = sum(bytes_sent(plan[demand.field], demand) for demand in demands)
    width = max(len(demand.label) for demand in demands)
    lines = [
        f"Plan for {len(held)} workers: up to {readable(max(held))} of tables in each one's "
        f"{readable(memory)}, and {readable(sent)} sent for them in a step, before padding",
        f"  Other buffers take {describe_buffers(buffers)}",
        f"  {'':<{width}} {'rows':>13} {'size':>9} {'ids a step':>11}",
    ]
    for demand in demands:
        numbers = f"{demand.rows:>13,} {readable(demand.size):>9} {demand.ids:>11,.0f}"
        lines.append(f"  {demand.label:<{width}} {numbers}  {where(plan[demand.field])}")
    return "\n".join(lines)


def where(placement: Placement) -> str:
    if placement.world_size == 1:
        return "whole"
    return placement.strategy + (
        f" on worker {placement.owner}" if placement.strategy == "table_wise" else ""
    )


def _place(
    demands: Sequence[Demand], workers: int, memory_budget: float, strategy: Strategy | Literal["auto"]
) -> Plan:
    total_size = sum(demand.size for demand in demands)
    total_traffic = max(1.0, sum(demand.traffic for demand in demands))

    def burden(demand: Demand) -> float:
        return max(demand.size / total_size, demand.traffic / total_traffic)

    def choose(demand: Demand) -> Strategy:
        if demand.is_by_lane:
            return "row_wise"
        # Each copy receives and applies every worker's gradients, where a split table's owner gets a share.
        extra_traffic = 2 * demand.traffic * (workers - 1) ** 2 / workers
        if extra_traffic <= _ASKING_BYTES and demand.size <= _MOST_REPLICATED_SHARE * memory_budget:
            return "replicated"
        return "table_wise" if burden(demand) <= _MOST_TABLE_WISE_SHARE / workers else "row_wise"

    plan, loads = {}, [0.0] * workers
    for demand in sorted(demands, key=burden, reverse=True):
        chosen, lightest = choose(demand) if strategy == "auto" else strategy, loads.index(min(loads))
        plan[demand.field] = Placement(chosen, demand.rows, workers, lightest)
        loads[lightest] += burden(demand) if chosen == "table_wise" else 0
    return plan


def _refusal(demands: Sequence[Demand], workers: int, memory: int, memory_budget: float) -> str:
    total = sum(demand.size for demand in demands)
    largest = max(demands, key=lambda demand: demand.size)
    return (
        f"The tables do not fit. With the optimizer's state they take {readable(total)}, or "
        f"{readable(total / workers)} for each of {workers} workers, and a worker has room for "
        f"{readable(memory_budget)} ({memory_budget / memory:.0%} of {readable(memory)}). "
        f"The largest is {largest.label}: {largest.rows:,} rows, {readable(largest.size)}.\n"
        f"It would take {max(workers + 1, math.ceil(total / memory_budget))} workers of this "
        "size. Use more workers (at most one for each lane of the data) or larger ones; or set "
        "cluster.memory, if they have more. Or shrink the tables: narrower vectors, data.min_count, "
        "hash_rows for categories, or train.averaging=0."
    )


def readable(count: float) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")
