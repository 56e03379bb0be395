"""How much memory a worker has, and what training needs of it besides the tables."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from distrec.config import ClusterConfig
from distrec.data.sampler import Sampler
from distrec.data.schema import Part
from distrec.distributed import Communicator
from distrec.embeddings.collection import TableOptimizers
from distrec.embeddings.optimizer import SparseOptimizer
from distrec.embeddings.planner import TABLES_SHARE, describe_buffers, readable
from distrec.embeddings.table import SLICE_BYTES
from distrec.errors import InputError
from distrec.models.model import Model
from distrec.randomness import make_key
from distrec.training.precision import Precision
from distrec.training.sampled_softmax import CPU_TILE_SIZE, GPU_TILE_SIZE

_CONTAINER_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# A chunk must be long enough to amortize the visit to every partition, and the launches of the indexing.
_MAX_CPU_CHUNK_ROWS = 1 << 15
_MAX_GPU_CHUNK_ROWS = 1 << 20
_MAX_CPU_CHUNK_ENTRIES = 1 << 23
_MAX_GPU_CHUNK_ENTRIES = 1 << 25
_MAX_CHUNK_STEPS = 256
_MAX_CHUNK_MEMORY_FRACTION = 0.08
_MAX_READERS = 6

# An entry's ID, weight and sorted copies, in the three chunks that can exist at once. A GPU also packs each
# chunk, and sorts with 64-bit temporaries.
_CPU_BYTES_PER_ENTRY = 3 * 20
_GPU_BYTES_PER_ENTRY = 3 * 24 + 56
_BYTES_PER_RAW_ROW = 48  # its row number, and the indices of its user and its target
_ACTIVATION_COPIES = 4  # forward values, gradients, and the temporaries of each
_EXCHANGE_COPIES = 5
# The CPU time of indexing an entry, and of an activation, in multiply-adds of a dense layer's forward pass.
_ENTRY_COST = 150
_ACTIVATION_COST = 10
_GPU_RUNTIME_BYTES = 3 << 29  # the CUDA context, cuBLAS and NCCL
_GPU_EVALUATION_BYTES = 1 << 31


class FieldStatistics(NamedTuple):
    """The means of one worker's step."""

    entry_count: float
    unique_count: float


class Chunking(NamedTuple):
    step_count: int
    """The steps that are read and indexed together. It is the same on all workers."""
    reader_count: int
    reserves_thread: bool = False
    """Whether the step leaves one of a CPU worker's threads to the loader."""


def get_device_memory(cluster: ClusterConfig, device: torch.device, workers_on_host: int) -> int:
    """Return the bytes that one worker has on `device`."""
    if cluster.memory:
        return cluster.memory
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return get_host_memory() // workers_on_host


def get_host_memory() -> int:
    """Return the machine's memory, or its container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in map(Path, _CONTAINER_LIMIT_FILES):
        with suppress(OSError, ValueError):  # The file is missing, or says "max".
            limits.append(int(file.read_text()))
    return min(limits)


def gather_worker_memory(cluster: ClusterConfig, communicator: Communicator) -> tuple[int, int]:
    """Return the least device memory and the least host memory of any worker. This is a collective."""
    hosts = communicator.all_gather(make_key(socket.gethostname()))
    workers_on_host = hosts.count(hosts[communicator.rank])
    device_memory = get_device_memory(cluster, communicator.device, workers_on_host)
    host_memory = get_host_memory() // workers_on_host
    return min(communicator.all_gather(device_memory)), min(communicator.all_gather(host_memory))


@dataclass(frozen=True)
class BufferPlanner:
    """Estimates every buffer of a worker, apart from the tables and their optimizer state."""

    model: Model
    sampler: Sampler
    statistics: Mapping[str, FieldStatistics]
    table_optimizers: TableOptimizers
    dense_optimizer: SparseOptimizer
    precision: Precision
    communicator: Communicator
    constant_bytes: int
    """Of the item attributes and the L2 coefficients."""
    device_memory: int
    host_memory: int

    @property
    def _is_gpu(self) -> bool:
        return self.communicator.device.type == "cuda"

    @property
    def _bytes_per_entry(self) -> int:
        return _GPU_BYTES_PER_ENTRY if self._is_gpu else _CPU_BYTES_PER_ENTRY

    @property
    def _step_row_count(self) -> float:
        return self.sampler.target_count / (self.sampler.step_count * self.communicator.world_size)

    @property
    def _step_entry_count(self) -> float:
        return max(1.0, sum(field.entry_count for field in self.statistics.values()))

    def plan_chunks(self) -> Chunking:
        """Raise InputError if the host's memory cannot hold the buffers of even one reader thread."""
        max_rows = _MAX_GPU_CHUNK_ROWS if self._is_gpu else _MAX_CPU_CHUNK_ROWS
        max_entries = min(
            _MAX_GPU_CHUNK_ENTRIES if self._is_gpu else _MAX_CPU_CHUNK_ENTRIES,
            _MAX_CHUNK_MEMORY_FRACTION * self.device_memory / self._bytes_per_entry,
        )
        step_count = min(
            max_rows / self._step_row_count, max_entries / self._step_entry_count, _MAX_CHUNK_STEPS
        )
        chunk_count = -(-self.sampler.step_count // max(1, int(step_count)))
        step_count = -(-self.sampler.step_count // chunk_count)
        if not self._is_gpu:
            return Chunking(step_count, reader_count=1, reserves_thread=self._is_dominated_by_indexing())
        for reader_count in range(min(torch.get_num_threads(), _MAX_READERS), 0, -1):
            buffers = self.estimate_host_buffers(Chunking(step_count, reader_count))
            if sum(buffers.values()) <= TABLES_SHARE * self.host_memory:
                return Chunking(step_count, reader_count)
        raise InputError(
            f"A GPU worker has {readable(self.host_memory)} of host memory, "
            f"and needs {describe_buffers(buffers)}. "
            "Give its container more memory, or lower train.batch_size."
        )

    def estimate_host_buffers(self, chunking: Chunking) -> dict[str, int]:
        """Return the bytes, by purpose, that a GPU worker needs on the host."""
        return {
            # Pinned allocations are rounded up to a power of two.
            "raw rows": 2 * (chunking.reader_count + 2) * self._estimate_raw_chunk_bytes(chunking),
            "table slices": 2 * torch.get_num_threads() * SLICE_BYTES,
            "dense layers": self._estimate_dense_bytes(),
            "attributes": 2 * self.constant_bytes,
        }

    def gather_device_buffers(self, chunking: Chunking) -> dict[str, int]:
        """Return the most bytes, by purpose, that any worker needs on its device. This is a collective."""
        compute_size, full_size = self.precision.compute.itemsize, self.precision.full.itemsize
        exchange_bytes = partial_sum_bytes = touched_row_bytes = 0.0
        for table in self.model.tables:
            entry_count, unique_count = self.statistics[table.field.name]
            row_bytes = self.table_optimizers.get_optimizer(table).count_row_bytes(
                table.dim, self.precision.full
            )
            exchange_bytes += _EXCHANGE_COPIES * unique_count * table.dim * compute_size
            partial_sum_bytes += entry_count / 8 * table.dim * full_size
            touched_row_bytes += unique_count * (row_bytes + 2 * table.dim * full_size)
        raw_chunk_bytes = self.communicator.all_gather(self._estimate_raw_chunk_bytes(chunking))
        buffers = {
            "activations": self._estimate_activation_count() * compute_size,
            "indices": chunking.step_count * self._step_entry_count * self._bytes_per_entry,
            "raw rows": (2 if self._is_gpu else 3) * max(raw_chunk_bytes),
            "dense layers": self._estimate_dense_bytes(),
            "attributes": self.constant_bytes,
            "exchange": exchange_bytes if self.communicator.world_size > 1 else 0,
        }
        if self._is_gpu:
            buffers["partial sums"] = partial_sum_bytes
            # The self-check has freed its copy of the step's rows before the first evaluation.
            buffers["evaluation"] = max(_GPU_EVALUATION_BYTES, touched_row_bytes)
            buffers["CUDA runtime"] = _GPU_RUNTIME_BYTES
        return {purpose: int(size) for purpose, size in buffers.items() if size}

    def _is_dominated_by_indexing(self) -> bool:
        """With long bags and few dense layers, the loader keeps a core busy.

        A torch thread that shared that core would stall every parallel operation, and gain little.
        """
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        dense_cost = self._step_row_count * (1 + self.sampler.negative_count) * parameter_count
        dense_cost += _ACTIVATION_COST * self._estimate_activation_count()
        return _ENTRY_COST * self._step_entry_count > dense_cost

    def _estimate_activation_count(self) -> float:
        sampler, model = self.sampler, self.model
        pair_count = self._step_row_count * (1 + sampler.negative_count)
        example_count = self._step_row_count * sampler.example_count / sampler.target_count
        element_count = pair_count * model.pair_width + example_count * model.query_width
        for table in model.tables:
            is_item_side = table.field.side == "item"
            element_count += table.dim * (
                pair_count + sampler.shared_item_count if is_item_side else example_count
            )
        softmax_count = self._step_row_count * sampler.shared_item_count * model.pair_width
        return _ACTIVATION_COPIES * (
            element_count + min(softmax_count, GPU_TILE_SIZE if self._is_gpu else CPU_TILE_SIZE)
        )

    def _estimate_dense_bytes(self) -> int:
        """Count the optimizer state, the working copy, two copies of the gradient, the L2 and the average."""
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        state_bytes = self.dense_optimizer.count_row_bytes(parameter_count, self.precision.full)
        return state_bytes + 6 * parameter_count * self.precision.full.itemsize

    def _estimate_raw_chunk_bytes(self, chunking: Chunking) -> int:
        """A row comes with its user's lists, but those are at most all lists of the worker's users."""
        dataset = self.sampler.dataset
        partitions = dataset.rows(Part.TRAIN)
        stored_row_count = max(1, sum(map(len, partitions)))
        row_bytes = _BYTES_PER_RAW_ROW + sum(partition.nbytes for partition in partitions) / stored_row_count
        row_count = chunking.step_count * self._step_row_count
        list_count = bool(self.sampler.negative_count) + 3 * sum(
            field.kind in ("history", "raters") for field in self.sampler.fields
        )
        rows_per_user = self.sampler.target_count / dataset.schema.fields["user"].rows
        return int(
            row_count * row_bytes + 4 * list_count * min(stored_row_count, 4 * row_count * rows_per_user)
        )
