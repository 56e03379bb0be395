"""The dense part of a step: from the pooled embeddings to the loss, and back to the gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distrec.data.batch import BatchShape, Targets
from distrec.embeddings.collection import TableGroup
from distrec.kernels.cpu.elements import lasting
from distrec.kernels.cpu.replay import Replay
from distrec.kernels.tensors import list_tensors, map_tensors
from distrec.models.model import Model
from distrec.training.losses import Loss
from distrec.training.precision import Precision

# A recording keeps all of a pass's tensors. Above this many elements, that costs more than Python does.
_MAX_RECORDED_ELEMENTS = 1 << 22
_MAX_RECORDINGS = 16


class DenseInputs(NamedTuple):
    """What the model and the loss need besides the embeddings. Features are as in `Model.plain`."""

    targets: Targets
    query_features: dict[str, Tensor]
    item_features: dict[str, Tensor]
    sequence_offsets: Tensor | None
    loss_scale: Tensor

    def truncate(self, shape: BatchShape) -> DenseInputs:
        """Return one step's inputs without the padding beyond `shape`."""
        return DenseInputs(
            map_tensors(lambda tensor: tensor[: shape.target_count], self.targets),
            {name: values[: shape.example_count] for name, values in self.query_features.items()},
            {name: values[: shape.item_side_count] for name, values in self.item_features.items()},
            None if self.sequence_offsets is None else self.sequence_offsets[: shape.example_count + 1],
            self.loss_scale,
        )


class Gradients(NamedTuple):
    loss: Tensor
    """Summed over this worker's targets."""
    blocks: list[Tensor]
    """For each table group."""
    dense: Tensor
    """Of all parameters, flattened, in full precision."""


@dataclass(frozen=True)
class DenseModel:
    """A model with its loss. `parameters` are in the order of the dense weights."""

    model: Model
    loss: Loss
    parameters: Sequence[Tensor]
    groups: Sequence[TableGroup]
    precision: Precision

    def allocate_blocks(self, shape: BatchShape) -> list[Tensor]:
        """Return a buffer for the pooled embeddings of each table group."""
        return [
            group.state["weights"].new_empty(
                (
                    shape.item_side_count if group.layout.is_item_side else shape.example_count,
                    len(group.tables) * group.dim,
                ),
                dtype=self.precision.compute,
            )
            for group in self.groups
        ]

    def compute_gradients(
        self, blocks: Sequence[Tensor], inputs: DenseInputs, shape: BatchShape
    ) -> Gradients:
        leaves = [block.detach().requires_grad_() for block in blocks]
        queries = dict(inputs.query_features)
        items: dict[str, Tensor] = {}
        if inputs.sequence_offsets is not None:
            queries["history.offsets"] = inputs.sequence_offsets
        for name, values in inputs.item_features.items():
            items[name], queries[name] = _split_item_side(values, shape)
        for group, leaf in zip(self.groups, leaves, strict=True):
            if not group.layout.is_item_side:
                queries |= group.name_embeddings(leaf)
                continue
            item_block, token_block = _split_item_side(leaf, shape)
            items |= group.name_embeddings(item_block)
            if inputs.sequence_offsets is not None:
                queries |= group.name_embeddings(token_block)

        loss = self.loss(self.model.query(queries), self.model.item(items), inputs.targets)
        # With this scale, the workers' gradients add up to the gradient of the mean loss.
        gradients = torch.autograd.grad(loss, [*leaves, *self.parameters], inputs.loss_scale)
        block_gradients = [
            gradient if gradient.stride(1) == 1 else gradient.contiguous()
            for gradient in gradients[: len(leaves)]
        ]
        dense_gradient = torch.cat([gradient.reshape(-1) for gradient in gradients[len(leaves) :]])
        return Gradients(
            loss.detach() / self.loss.member_count, block_gradients, dense_gradient.to(self.precision.full)
        )


def _split_item_side(values: Tensor, shape: BatchShape) -> tuple[Tensor, Tensor]:
    """Return the rows of the items to score, and those of the sequences' items."""
    if not shape.token_count:
        return values, values[:0]
    items, _, tokens = values.split(
        [shape.item_count, shape.token_start - shape.item_count, shape.token_count]
    )
    return items, tokens


class DensePass:
    """The lookup fills `blocks`, and then `run` computes the gradients."""

    def __init__(self, model: DenseModel, shape: BatchShape) -> None:
        self._model = model
        self._shape = shape
        self.blocks = model.allocate_blocks(shape)

    def run(self, inputs: DenseInputs) -> Gradients:
        return self._model.compute_gradients(self.blocks, inputs.truncate(self._shape), self._shape)


class _ReplayedPass(DensePass):
    """Records its second run on a CPU, and replays that recording afterwards."""

    def __init__(self, model: DenseModel, shape: BatchShape) -> None:
        super().__init__(model, shape)
        self.blocks = [lasting(block) for block in self.blocks]
        self._input_buffers: list[Tensor] = []

    def run(self, inputs: DenseInputs) -> Gradients:
        inputs = inputs.truncate(self._shape)
        if not self._input_buffers:
            static_inputs = map_tensors(torch.empty_like, inputs)
            self._input_buffers = list_tensors(static_inputs)
            self._replay = Replay(
                partial(self._model.compute_gradients, self.blocks, static_inputs, self._shape)
            )
        for buffer, values in zip(self._input_buffers, list_tensors(inputs), strict=True):
            buffer.copy_(values)
        return self._replay()


class DensePasses:
    """With `replays`, the passes of small steps are kept by shape. Sequences seldom repeat a shape."""

    def __init__(self, model: DenseModel, replays: bool) -> None:
        self._model = model
        self._replays = replays
        self._embedding_width = sum(table.dim for table in model.model.tables)
        self._replayed_passes: dict[BatchShape, DensePass] = {}

    def get_pass(self, shape: BatchShape, items_per_target: int) -> DensePass:
        if not shape.token_count:
            shape = shape._replace(token_start=0)  # It varies with the chunk's padding, and is not used.
        if shape in self._replayed_passes:
            return self._replayed_passes[shape]
        pair_count = shape.target_count * items_per_target
        pair_width = self._model.model.pair_width
        element_count = pair_count * (pair_width + self._embedding_width)
        element_count += shape.target_count * (shape.item_count - pair_count) * pair_width
        is_small = element_count <= _MAX_RECORDED_ELEMENTS and len(self._replayed_passes) < _MAX_RECORDINGS
        if not (self._replays and is_small):
            return DensePass(self._model, shape)
        return self._replayed_passes.setdefault(shape, _ReplayedPass(self._model, shape))
