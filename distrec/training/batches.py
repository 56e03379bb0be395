"""The batches of an epoch: read, assembled and indexed a chunk of steps ahead."""

from collections.abc import Generator, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from distrec.data.batch import BatchShape
from distrec.data.batch_builder import BatchBuilder
from distrec.data.capacities import Capacities
from distrec.data.chunk_reader import ChunkReader, RawChunk
from distrec.data.loader import Loader
from distrec.data.schema import Field
from distrec.distributed import Communicator
from distrec.embeddings.input_dist import InputDistributor, Request, index_inputs
from distrec.embeddings.row_layout import RowLayout
from distrec.kernels.cpu.threads import reserve_thread
from distrec.kernels.tensors import PackedSteps, map_tensors
from distrec.training.dense_pass import DenseInputs
from distrec.training.memory import Chunking
from distrec.training.regularization import L2Regularizer
from distrec.training.step import StepInputs


class Chunk:
    """The inputs of consecutive steps, each tensor with a leading step dimension."""

    def __init__(self, inputs: StepInputs, shapes: Sequence[BatchShape]) -> None:
        self.inputs = inputs
        self.shapes = shapes

    @cached_property
    def packed(self) -> PackedSteps[StepInputs]:
        """The inputs in one buffer, which replaces the separate tensors."""
        packed = PackedSteps(self.inputs)
        self.inputs = packed.unpack(packed.buffer)
        return packed


class Batch(NamedTuple):
    """One worker's part of a step."""

    chunk: Chunk
    step_index: int

    @property
    def shape(self) -> BatchShape:
        return self.chunk.shapes[self.step_index]

    @property
    def inputs(self) -> StepInputs:
        return map_tensors(lambda tensor: tensor[self.step_index], self.chunk.inputs)


class _LocalChunk(NamedTuple):
    requests: list[Request]
    dense: DenseInputs
    shapes: list[BatchShape]


class _ChunkIndexer:
    """The work on a chunk that needs no other worker, and so can run in the loader's thread."""

    def __init__(
        self,
        builder: BatchBuilder,
        layouts: Sequence[RowLayout],
        dense_fields: Sequence[Field],
        regularizer: L2Regularizer,
        is_static: bool,
    ) -> None:
        self._builder = builder
        self._layouts = layouts
        self._numeric_fields = [field for field in dense_fields if field.scale]
        self._regularizer = regularizer
        self._capacities = Capacities(is_static)

    def index(self, raw_chunk: RawChunk) -> _LocalChunk:
        chunk = self._builder.build(raw_chunk, self._capacities)
        requests = []
        for layout in self._layouts:
            mask = chunk.item_mask if layout.is_item_side else chunk.query_mask
            request = index_inputs(layout, chunk.inputs, mask, self._capacities, self._builder.kernels)
            l2 = self._regularizer.compute_gradient_factors(layout.fields, chunk)
            requests.append(request._replace(lookup=request.lookup._replace(l2=l2)))
        query_features: dict[str, Tensor] = {}
        item_features: dict[str, Tensor] = {}
        for field in self._numeric_fields:
            (item_features if field.side == "item" else query_features)[field.name] = (
                chunk.get_numeric_features(field)
            )
        loss_scales = chunk.loss_scales.to(self._builder.dtype)
        dense = DenseInputs(chunk.targets, query_features, item_features, chunk.sequence_offsets, loss_scales)
        return _LocalChunk(requests, dense, chunk.shapes)


class BatchSource:
    """With `is_static`, all batches have the same shapes until a capacity grows."""

    def __init__(
        self,
        reader: ChunkReader,
        builder: BatchBuilder,
        layouts: Sequence[RowLayout],
        dense_fields: Sequence[Field],
        regularizer: L2Regularizer,
        communicator: Communicator,
        chunking: Chunking,
        last_epoch: int,
        is_static: bool,
    ) -> None:
        self._layouts = layouts
        self._reserves_thread = chunking.reserves_thread
        self._distributor = InputDistributor(communicator, Capacities(is_static), builder.kernels)
        indexer = _ChunkIndexer(builder, layouts, dense_fields, regularizer, is_static)
        self._loader = Loader(
            reader.read,
            indexer.index,
            builder.sampler.step_count,
            chunking.step_count,
            last_epoch,
            chunking.reader_count,
            communicator.device,
        )

    def iterate_epoch(self, epoch: int, first_step: int = 0) -> Generator[Batch]:
        """Advancing the iterator is a collective operation."""
        with reserve_thread() if self._reserves_thread else nullcontext():
            for steps, (requests, dense, shapes) in self._loader.iterate_epoch(epoch, first_step):
                chunk = Chunk(
                    StepInputs(self._distributor.distribute(self._layouts, requests), dense), shapes
                )
                del requests, dense
                for index in range(max(first_step - steps.start, 0), len(steps)):
                    yield Batch(chunk, index)

    def close(self) -> None:
        self._loader.close()
