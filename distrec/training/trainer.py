"""One worker's part in training one model: its share of the weights, its batches, and the step."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from distrec.config import Config, TrainConfig
from distrec.config.run import MAX_AUTO_BATCH_SIZE
from distrec.data.batch_builder import BatchBuilder
from distrec.data.chunk_reader import ChunkReader
from distrec.data.dataset import PartitionedDataset
from distrec.data.sampler import Sampler
from distrec.distributed import Communicator
from distrec.embeddings.checkpoint import StoredRows, save_row_slices, save_rows
from distrec.embeddings.collection import EmbeddingCollection
from distrec.embeddings.optimizer import AVERAGE_ARRAYS
from distrec.embeddings.planner import describe, make_plan, readable, where
from distrec.embeddings.sharding_plan import Plan
from distrec.embeddings.table import list_row_slices
from distrec.evaluation.top_k import CatalogueSearch
from distrec.kernels.interface import Kernels, OptimizerState, get_kernels
from distrec.kernels.tensors import list_tensors
from distrec.models.model import Model
from distrec.progress import Note, Observer, ignore
from distrec.randomness import make_key
from distrec.report.findings import PlacedField
from distrec.storage import Place
from distrec.training.batches import Batch, BatchSource
from distrec.training.dense import DenseWeights
from distrec.training.dense_checkpoint import load_dense_state, save_dense_state
from distrec.training.dense_pass import DenseModel, DensePasses
from distrec.training.losses import Loss
from distrec.training.memory import BufferPlanner, gather_worker_memory
from distrec.training.planning import add_access_counts, create_optimizers, list_demands, measure_fields
from distrec.training.precision import Precision
from distrec.training.regularization import L2Regularizer
from distrec.training.step import TrainStep
from distrec.training.step_runner import EagerRunner, GraphRunner, StepRunner


@dataclass(frozen=True)
class Execution:
    """How the step runs. No choice here changes what it computes."""

    kernels: Kernels
    has_static_shapes: bool
    uses_graphs: bool
    forces_exchange: bool = False
    """As in EmbeddingCollection."""

    @classmethod
    def from_device(cls, device: torch.device, train: TrainConfig) -> Self:
        is_gpu = device.type == "cuda"
        uses_kernel_adam = "kernel_adam" in (train.optimizer, train.table_optimizer)
        return cls(get_kernels(device), has_static_shapes=is_gpu, uses_graphs=is_gpu and not uses_kernel_adam)


class Trainer:
    """Everything here is a collective operation, apart from `save` and `load`."""

    def __init__(
        self,
        config: Config,
        model: Model,
        dataset: PartitionedDataset,
        communicator: Communicator,
        observe: Observer = ignore,
        max_auto_batch_size: int = MAX_AUTO_BATCH_SIZE,
        execution: Execution | None = None,
    ) -> None:
        self._seed = config.seed
        self._dataset = dataset
        self.communicator = communicator
        train, device = config.train, communicator.device
        execution = execution or Execution.from_device(device, train)
        kernels = execution.kernels
        self.precision = Precision.of(train.precision, communicator)
        dtype = self.precision.full

        self.sampler = Sampler(dataset, model.fields, train, config.seed, communicator, max_auto_batch_size)
        reader = ChunkReader(self.sampler, pins_memory=device.type == "cuda")
        builder = BatchBuilder(self.sampler, dtype, device, kernels)
        regularizer = L2Regularizer(train, dataset, communicator, dtype)
        table_optimizers, dense_optimizer = create_optimizers(
            train, self.sampler.step_count, train.get_dense_lr_factor(self.sampler.batch_size)
        )

        statistics = measure_fields(reader, builder, communicator)
        constants = list_tensors([builder.item_attributes, regularizer.row_coefficients])
        buffer_planner = BufferPlanner(
            model,
            self.sampler,
            statistics,
            table_optimizers,
            dense_optimizer,
            self.precision,
            communicator,
            sum(tensor.nbytes for tensor in constants),
            *gather_worker_memory(config.cluster, communicator),
        )
        chunking = buffer_planner.plan_chunks()
        self.buffers = buffer_planner.gather_device_buffers(chunking)
        """The estimated bytes on the device besides the tables, by purpose."""
        plan, self.plan = self._place_tables(config, buffer_planner, observe)
        if execution.forces_exchange:
            plan = {name: replace(placement, strategy="row_wise") for name, placement in plan.items()}

        self.tables = EmbeddingCollection(
            model.tables,
            plan,
            table_optimizers,
            self.sampler.leave_one_out_fields,
            communicator,
            kernels,
            config.seed,
            dtype,
            execution.forces_exchange,
        )
        first_rows = model.first_rows(dataset)
        self.started_from_data = set(first_rows)
        for name, (rows, values) in first_rows.items():
            self.tables.assign(name, rows, values)
        dense_l2 = 2 * regularizer.dense_l2 / self.sampler.loss_term_count
        self.dense = DenseWeights(model, dense_optimizer, dense_l2, self.precision, device, kernels)
        self.loss = Loss(config, dataset.schema, model, dtype, self.sampler.shared_item_count, kernels)

        is_static = execution.has_static_shapes
        self._batches = BatchSource(
            reader,
            builder,
            self.tables.layouts,
            model.plain,
            regularizer,
            communicator,
            chunking,
            train.epochs,
            is_static,
        )
        dense_model = DenseModel(model, self.loss, self.dense.parameters, self.tables.groups, self.precision)
        passes = DensePasses(dense_model, replays=not is_static and self.sampler.sequence is None)
        self.train_step = TrainStep(self.tables, self.dense, passes, communicator)
        self.runner: StepRunner = (GraphRunner if execution.uses_graphs else EagerRunner)(
            self.train_step, device
        )
        if device.type == "cuda":
            for reason in self._list_gpu_slowdowns(config, execution):
                observe(Note(f"Training is slower because {reason}"))

    def _place_tables(
        self, config: Config, planner: BufferPlanner, observe: Observer
    ) -> tuple[Plan, list[PlacedField]]:
        """Return the sharding plan, and its rows for the report."""
        world_size = self.communicator.world_size
        demands = list_demands(planner.model, config.train, self.precision)
        demands = add_access_counts(demands, planner.statistics, self._dataset.schema.lanes, world_size)
        plan = make_plan(demands, world_size, planner.device_memory, config.cluster.placement, self.buffers)
        observe(Note(describe(plan, demands, planner.device_memory, self.buffers)))
        return plan, [
            PlacedField(
                label=demand.label,
                rows=demand.rows,
                size=readable(demand.size),
                placement=where(plan[demand.field]),
            )
            for demand in demands
        ]

    def _list_gpu_slowdowns(self, config: Config, execution: Execution) -> Iterator[str]:
        if not execution.uses_graphs:
            yield "kernel_adam reads values back from the GPU, so the step cannot be a CUDA graph"
        if config.cluster.backend == "horovod" and self.communicator.world_size > 1:
            yield "cluster.backend=horovod sends all tensors through the host's memory"
        if config.train.precision == "auto" and self.precision.compute != torch.bfloat16:
            yield "a GPU has no bf16 arithmetic, so train.precision=auto is fp32"

    def iterate_epoch(self, epoch: int, first_step: int = 0) -> Generator[Batch]:
        return self._batches.iterate_epoch(epoch, first_step)

    def close(self) -> None:
        """Stop preparing batches. The weights stay usable."""
        self._batches.close()

    def step(self, batch: Batch) -> Tensor:
        """Update the weights, and return this worker's summed loss."""
        dropout_seed = make_key(self._seed, self.tables.step, self.communicator.rank)
        hyperparameters = self.train_step.get_hyperparameters(self.tables.step + 1)
        loss = self.runner.run(batch, hyperparameters, dropout_seed).clone()
        self.tables.step += 1
        return loss

    def is_finite(self) -> bool:
        """A step can overflow after its loss was computed, and a rare row may appear in no later loss."""
        states = [self.dense.state, *self.tables.shards.values()]
        sums = [array.sum() for state in states for array in state.values() if array.is_floating_point()]
        non_finite_count = torch.stack(sums).isfinite().logical_not().sum().cpu()
        return not self.communicator.all_reduce(non_finite_count[None]).item()

    def final_model(self) -> Model:
        return self.dense.final_model(self.tables.step)

    def search(self) -> CatalogueSearch:
        """Return a scorer with the current averaged weights."""
        return self.precision.search(
            self.final_model(), self.tables, self._dataset.features, self.communicator
        )

    def save(self, directory: Place) -> None:
        """Write this worker's rows, with their optimizer state."""
        rank = self.communicator.rank
        if rank == 0:
            save_dense_state(directory, self.dense.state, self.dense.named_shapes)
        for name, state in self.tables.shards.items():
            placement = self.tables.placements[name]
            if placement.is_saved_by(rank):
                save_rows(directory / name, state, placement.rows_on(rank).start, placement.stride)

    def save_final_tables(self, directory: Place) -> None:
        """Write this worker's rows of the averaged weights, which are computed a slice at a time."""
        rank = self.communicator.rank
        for name, state in self.tables.shards.items():
            placement, optimizer, weights = (
                self.tables.placements[name],
                self.tables.optimizers[name],
                state["weights"],
            )
            if placement.is_saved_by(rank):
                slices = (
                    {"weights": optimizer.compute_final_weights(state, rows, self.tables.step)}
                    for rows in list_row_slices(len(weights), weights.shape[1] * weights.itemsize)
                )
                save_row_slices(directory / name, slices, placement.rows_on(rank).start, placement.stride)

    def load(self, directory: Place, step: int) -> None:
        """Read this worker's rows from a checkpoint of any number of workers."""
        load_dense_state(directory, self.dense.state, self.dense.named_shapes)
        for name, state in self.tables.shards.items():
            self._load_table(directory, name, state)
        self.tables.step = step
        self.dense.refresh()

    def continue_from(self, step: int) -> None:
        """Treat the current weights and optimizer state as the result of `step` steps."""
        self.tables.step = step
        self.dense.optimizer.start_average(self.dense.state, step)
        for name, state in self.tables.shards.items():
            self.tables.optimizers[name].start_average(state, step)

    def inherit_tables(self, directory: Place, names: Sequence[str]) -> None:
        """Initialize the tables `names` from another model's checkpoint, without its average."""
        for name in names:
            state = {
                key: array for key, array in self.tables.shards[name].items() if key not in AVERAGE_ARRAYS
            }
            self._load_table(directory, name, state)

    def _load_table(self, directory: Place, name: str, state: OptimizerState) -> None:
        rows = self.tables.placements[name].rows_on(self.communicator.rank)
        StoredRows(directory / name).copy_into(state, rows)
