"""Batches as dense matrices, and training in plain torch, for tests to compare the real step against."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from distrec.config import TrainConfig
from distrec.data.batch_builder import BatchBuilder
from distrec.data.capacities import Capacities
from distrec.data.chunk_reader import ChunkReader
from distrec.data.dataset import PartitionedDataset
from distrec.data.jagged import LeaveOneOutBags, SingleIds
from distrec.data.sampler import Sampler
from distrec.distributed import SingleProcess
from distrec.kernels.interface import get_kernels
from distrec.models.registry import build_model, model_config
from distrec.training.dense import in_row_order

CPU = torch.device("cpu")


def make_sampler(dataset, fields=None, **train):
    """By default, for all fields of the schema."""
    return Sampler(
        dataset, fields or [*dataset.schema.fields.values()], TrainConfig(**train), 0, SingleProcess()
    )


def build_chunk(sampler, epoch=1, steps=None, is_static=False):
    raw_chunk = ChunkReader(sampler, pins_memory=False).read(epoch, steps or range(sampler.step_count))
    return BatchBuilder(sampler, torch.float64, CPU, get_kernels(CPU)).build(raw_chunk, Capacities(is_static))


def list_entries(bags, step, index):
    """Return the (table row, weight) pairs of one bag."""
    if isinstance(bags, SingleIds):
        return [
            (int(bags.ids[step, index]), 1.0 if bags.weights is None else float(bags.weights[step, index]))
        ]
    if isinstance(bags, LeaveOneOutBags):
        return [
            (row, factor * weight)
            for bag, factor in list_entries(bags.combination, step, index)
            for row, weight in list_entries(bags.unique_bags, step, bag)
        ]
    start = int(bags.starts[step, index])
    entries = np.arange(start, start + int(bags.lengths[step, index]))
    if bags.excluded_ids is not None:
        entries = entries[bags.raw_ids.numpy()[entries] != int(bags.excluded_ids[step, index])]
    weights = np.ones(len(entries), np.float32) if bags.weights is None else bags.weights.numpy()[entries]
    weights = weights if bags.scales is None else weights * bags.scales.numpy()[step, index]
    return list(zip(bags.ids.numpy()[entries].tolist(), weights.tolist(), strict=True))


def to_matrix(bags, row_count):
    """Return [bags, row_count] from a list of `list_entries` results."""
    matrix = np.zeros((len(bags), row_count))
    for index, entries in enumerate(bags):
        for row, weight in entries:
            matrix[index, row] += weight
    return matrix


def list_batches(sampler, epoch=1, steps=None):
    """Return each step without its padding. `queries`, `items`, `shared` and `tokens` have bags by field."""
    chunk = build_chunk(sampler, epoch, steps)
    batches = []
    for step, shape in enumerate(chunk.shapes):
        sections = {
            "queries": range(shape.example_count),
            "shared": range(chunk.target_items.start),
            "items": range(chunk.target_items.start, shape.item_count),
            "tokens": range(shape.token_start, shape.token_start + shape.token_count),
        }
        bags = {
            section: {
                field.name: [list_entries(chunk.inputs[field.name], step, index) for index in indices]
                for field in sampler.fields
                if field.name in chunk.inputs and (field.side == "item") == (section != "queries")
            }
            for section, indices in sections.items()
        }
        labels = chunk.targets.labels[step, : shape.target_count]
        offsets = chunk.sequence_offsets
        batch = SimpleNamespace(
            **bags,
            labels=labels,
            users=chunk.users[step, : shape.example_count],
            item_codes=chunk.items[step, chunk.target_items.start : shape.item_count].view(labels.shape),
            shared_codes=chunk.items[step, : chunk.target_items.start],
            sequence_offsets=None if offsets is None else offsets[step, : shape.example_count + 1],
            loss_scale=chunk.loss_scales[step].item(),
        )
        batches.append(batch)
    return batches


def get_single_ids(bags):
    return [row for [(row, _)] in bags]


def compute_plain_loss(config, schema, model, batch, embed):
    """Return the summed loss. `embed` turns a section of the batch into the model's inputs."""
    query_rows = embed("queries")
    if batch.sequence_offsets is not None:
        query_rows |= embed("tokens") | {"history.offsets": batch.sequence_offsets}
    queries = model.query(query_rows)
    items = model.item(embed("items"))
    scores = model.score(
        queries, {name: values.unflatten(0, batch.labels.shape) for name, values in items.items()}
    )
    if config.train.loss == "softmax":
        shared_items = model.item(embed("shared"))
        shared_scores = model.score(queries, {name: values[None] for name, values in shared_items.items()})
        is_excluded = (batch.shared_codes == 0) | (batch.shared_codes == batch.item_codes)
        logits = torch.cat([scores, shared_scores.masked_fill(is_excluded, -torch.inf)], dim=1)
        return -logits.log_softmax(dim=1)[:, 0].sum()
    if config.train.loss == "hinge":
        return (config.train.margin - scores[:, :1] + scores[:, 1:]).relu().sum()
    if config.task == "rating":
        return functional.mse_loss(scores, batch.labels, reduction="sum")
    return functional.binary_cross_entropy_with_logits(
        scores + schema.base_logit, batch.labels, reduction="sum"
    )


def train_plain_model(job, step_count):
    """Train with whole tables as parameters, dense gradients, and each optimizer written out.

    Return the latest and the averaged weights, by table name and under "dense".
    """
    train, dataset = job.config.train, PartitionedDataset(job.prepared)
    model = build_model(model_config(job.config.model), dataset.schema).double()
    tables = {}
    for table in model.tables:
        weights = torch.empty(table.field.rows, table.dim, dtype=torch.float64)
        table.initialize_rows(weights, range(table.field.rows), seed=0)
        tables[table.name] = weights.requires_grad_()
    squares = {name: torch.zeros_like(weights) for name, weights in tables.items()}
    momentum = {name: torch.zeros_like(weights) for name, weights in tables.items()}
    if train.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), train.lr)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), train.lr, weight_decay=train.weight_decay)
    sampler = Sampler(dataset, model.fields, train, 0, SingleProcess())
    assert step_count <= sampler.step_count
    decay, averages = math.exp(-1 / (train.averaging * sampler.step_count)), {}

    for step, batch in enumerate(list_batches(sampler, steps=range(step_count)), 1):
        penalties, used_rows = [], {name: set() for name in tables}

        def embed(section, batch=batch, penalties=penalties, used_rows=used_rows):
            inputs, rows = getattr(batch, section), {}
            for table in (table for table in model.tables if table.field.name in inputs):
                bags = inputs[table.field.name]
                rows[table.name] = torch.tensor(to_matrix(bags, table.field.rows)) @ tables[table.name]
                used_rows[table.name] |= {row for entries in bags for row, _ in entries}
                penalties.append(train.l2 * rows[table.name].square().sum() * (section != "shared"))
            for field in (field for field in model.plain if field.name in inputs):
                rows[field.name] = torch.tensor(
                    [[row * value, 1.0 - row] for [(row, value)] in inputs[field.name]]
                )
            return rows

        loss = compute_plain_loss(job.config, dataset.schema, model, batch, embed)
        matrix_norms = sum(weights.square().sum() for weights in model.parameters() if weights.ndim > 1)
        optimizer.zero_grad()
        (
            (loss + sum(penalties)) * batch.loss_scale
            + train.dense_l2 * matrix_norms / sampler.loss_term_count
        ).backward()
        optimizer.step()

        with torch.no_grad():
            for table in model.tables:
                name, weights, used = table.name, tables[table.name], sorted(used_rows[table.name])
                change = gradient = weights.grad[used]
                weights.grad = None
                if train.table_optimizer == "adagrad":
                    squares[name][used] += gradient.square().mean(dim=1, keepdim=True)
                    change = gradient / (squares[name][used].sqrt() + 1e-8)
                elif train.table_optimizer == "adam":
                    momentum[name][used] = 0.9 * momentum[name][used] + 0.1 * gradient
                    squares[name][used] = 0.999 * squares[name][used] + 0.001 * gradient.square()
                    root = (squares[name][used] / (1 - 0.999**step)).sqrt()
                    change = momentum[name][used] / (1 - 0.9**step) / (root + 1e-8)
                factor = train.bias_pace if table.dim == 1 and table.field.kind == "id" else 1
                weights[used] -= train.table_lr * factor * step / max(step, train.table_warmup) * change
                if table.max_norm:
                    weights[used] /= (weights[used].norm(dim=1, keepdim=True) / table.max_norm).clamp(min=1)
            latest = tables | {"dense": torch.nn.utils.parameters_to_vector(in_row_order(model))[None]}
            averages = {
                name: decay * averages.get(name, 0) + (1 - decay) * weights
                for name, weights in latest.items()
            }
    return (
        {name: weights.detach() for name, weights in latest.items()},
        {name: average / (1 - decay**step_count) for name, average in averages.items()},
    )
