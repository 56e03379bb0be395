"""What the planner needs to know: the tables' sizes, and how often their rows are looked up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from distrec.config import ClusterConfig, Config, TrainConfig
from distrec.data.batch_builder import BatchBuilder
from distrec.data.capacities import Capacities
from distrec.data.chunk_reader import ChunkReader
from distrec.data.dataset import PartitionedDataset
from distrec.data.jagged import LeaveOneOutBags, interleave_fields
from distrec.distributed import Communicator, SingleProcess
from distrec.embeddings.collection import TableOptimizers
from distrec.embeddings.kernel_adam import RateKernel
from distrec.embeddings.optimizer import SparseOptimizer
from distrec.embeddings.planner import TABLES_SHARE, Demand, make_plan, readable
from distrec.errors import InputError
from distrec.kernels.interface import PADDING, JaggedTensor
from distrec.models.model import Model
from distrec.models.solver import Solver
from distrec.training.memory import FieldStatistics, get_device_memory
from distrec.training.precision import Precision

_MAX_AVERAGED_STEPS = 10_000  # Over more, fp32 would round each step's contribution away.
_MEASURED_STEPS = 2


def create_optimizers(
    train: TrainConfig, step_count: int, dense_lr_factor: float = 1.0
) -> tuple[TableOptimizers, SparseOptimizer]:
    """Return the optimizers of the tables and of the dense layers, for epochs of `step_count` steps."""
    averaged_steps = min(train.averaging * step_count, _MAX_AVERAGED_STEPS)
    average_decay = math.exp(-1 / averaged_steps) if averaged_steps else 0.0

    def create_optimizer(
        name: Literal["adagrad", "adam", "kernel_adam", "sgd"], lr: float, weight_decay: float
    ) -> SparseOptimizer:
        if name == "kernel_adam":
            kernel = RateKernel(train.kernel_start, train.kernel_width)
            return SparseOptimizer("adam", lr, weight_decay, average_decay, kernel)
        return SparseOptimizer(name, lr, weight_decay, average_decay)

    table_optimizer = create_optimizer(train.table_optimizer, train.table_lr, 0.0)
    table_optimizers = TableOptimizers(
        replace(table_optimizer, warmup_steps=train.table_warmup), train.bias_pace
    )
    return table_optimizers, create_optimizer(train.optimizer, train.lr * dense_lr_factor, train.weight_decay)


def list_demands(model: Model, train: TrainConfig, precision: Precision) -> list[Demand]:
    """Return the sizes of each field's tables, without access counts."""
    optimizers, _ = create_optimizers(train, _MAX_AVERAGED_STEPS)
    demands = []
    for field in model.fields:
        if tables := [table for table in model.tables if table.field.name == field.name]:
            row_bytes = sum(
                optimizers.get_optimizer(table).count_row_bytes(table.dim, precision.full) for table in tables
            )
            vector_bytes = sum(table.dim for table in tables) * precision.compute.itemsize
            demands.append(Demand(field.name, field.rows, row_bytes, vector_bytes, label=field.label))
    return demands


def measure_fields(
    reader: ChunkReader, builder: BatchBuilder, communicator: Communicator
) -> dict[str, FieldStatistics]:
    """Count each field's IDs in real batches, which show the skew. This is a collective."""
    sampler = builder.sampler
    steps = range(min(sampler.step_count, _MEASURED_STEPS))
    chunk = builder.build(reader.read(1, steps), Capacities(is_static=False))
    counts = []
    for field in (field for field in sampler.fields if field.name in chunk.inputs):
        bags = chunk.inputs[field.name]
        mask: Tensor | None = chunk.item_mask if field.side == "item" else chunk.query_mask
        if isinstance(bags, LeaveOneOutBags):
            bags, mask = bags.unique_bags, None
        entries = interleave_fields([bags], mask, lambda count: max(count, 1), builder.kernels)
        unique_ids = builder.kernels.deduplicate(JaggedTensor(entries.ids), field.rows).unique_ids
        counts.append((field.name, [int((ids != PADDING).sum()) for ids in (entries.ids, unique_ids)]))
    totals = communicator.all_reduce(torch.tensor([field_counts for _, field_counts in counts]))
    means = (totals.double() / (len(steps) * communicator.world_size)).tolist()
    return {name: FieldStatistics(*field_means) for (name, _), field_means in zip(counts, means, strict=True)}


def add_access_counts(
    demands: Sequence[Demand],
    statistics: Mapping[str, FieldStatistics],
    partition_count: int,
    world_size: int,
) -> list[Demand]:
    return [
        replace(
            demand,
            ids=statistics[demand.field].unique_count,
            is_by_lane=demand.field == "user" and not partition_count % world_size,
        )
        for demand in demands
    ]


def demands_here(model: Model, train: TrainConfig) -> list[Demand]:
    """Before there are workers to ask, this machine stands for them."""
    return list_demands(model, train, Precision.of(train.precision, SingleProcess()))


def memory_here(cluster: ClusterConfig, workers: int) -> int:
    """For each of that many workers, if they ran on this machine."""
    on_gpu = cluster.gpus and torch.cuda.is_available()
    return get_device_memory(cluster, torch.device("cuda" if on_gpu else "cpu"), workers)


def refuse_unless_solver_fits(config: Config, model: Solver, lanes: PartitionedDataset) -> None:
    """On this machine."""
    need, memory = model.bytes_needed(lanes), get_device_memory(config.cluster, torch.device("cpu"), 1)
    if need > TABLES_SHARE * memory:
        raise InputError(
            f"model.name: {config.model['name']} would take {readable(need)} on this data, and has room for "
            f"{readable(TABLES_SHARE * memory)} ({TABLES_SHARE:.0%} of {readable(memory)}). {model.remedy}"
        )


def refuse_unless_it_fits(config: Config, model: Model) -> None:
    """Before any worker starts. Of a running cluster, only `cluster.memory` tells that early."""
    cluster = config.cluster
    if cluster.memory or not cluster.address:
        memory, demands = memory_here(cluster, cluster.workers), demands_here(model, config.train)
        make_plan(demands, cluster.workers, memory, cluster.placement)
        if cluster.address and cluster.min_workers:
            try:
                make_plan(demands, cluster.min_workers, memory, cluster.placement)
            except InputError as error:
                raise InputError(f"cluster.min_workers is too low. {error}") from None
