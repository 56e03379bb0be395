"""`fusion`'s top 10 on ml-1m, beside a plain forward pass of each pair with the same weights."""

import timeit

import numpy as np
import pyarrow as pa
import torch
from comparison import Row, operations_in, trained
from machine import PRECISIONS
from torch.nn.functional import linear

from distrec.data.bags import Bags
from distrec.data.schema import Part
from distrec.distributed import SingleProcess
from distrec.training.precision import Precision
from distrec.training.saved_model import open_model

USERS = 500


def plain_forward(model, dtype):
    """From each pair's vectors [N, F, D] and linear weights [N, F]."""
    branches, weights = model.branches, {name: each.to(dtype) for name, each in model.state_dict().items()}

    def whole(name):
        return torch.cat([weights[f"branches.{name}.{side}.weight"] for side in ("query", "item")], dim=1)

    first, neuron, gates = whole("deep.tower.first"), whole("wide.neuron"), whole("cross.weights")
    join = torch.cat([weights["join.weight"], whole("cross.projection")], dim=1)

    def forward(vectors, linears):
        crossed = x0 = vectors.flatten(start_dim=1)
        fm = [
            linears.sum(dim=1, keepdim=True),
            (vectors.sum(dim=1).square() - vectors.square().sum(dim=1)) / 2,
        ]
        wide = linear(x0, neuron, weights["branches.wide.neuron.query.bias"]).relu_()
        deep = linear(x0, first, weights["branches.deep.tower.first.query.bias"]).relu_()
        for number in range(len(branches.deep.tower.rest)):
            deep = linear(
                deep, *(weights[f"branches.deep.tower.rest.{number}.{n}"] for n in ("weight", "bias"))
            ).relu_()
        for gate, bias in zip(gates, weights["branches.cross.biases"], strict=True):
            crossed = (crossed + bias).addcmul_(x0, linear(crossed, gate[None]))
        hidden = linear(torch.cat([*fm, wide, deep, crossed], dim=1), join, weights["join.bias"]).relu_()
        return linear(hidden, weights["out.weight"])[:, 0] + torch.cat(fm, dim=1).sum(dim=1)

    return forward


def plain_top_ten(scorer, users, dtype):
    """Each side's vectors are looked up once. One user's pairs at a time stay in the cache."""
    forward, items = plain_forward(scorer.model, dtype), np.arange(1, scorer.features.schema.catalogue + 1)
    sides = []
    for found in (scorer.query_rows(users, Part.TRAIN), scorer.item_rows(items)):
        by_role = (
            [rows for name, rows in found.items() if name.endswith(role)] for role in ("vector", "linear")
        )
        sides.append([torch.stack(each, dim=1).to(dtype) for each in by_role])
    lists = []
    for user in range(len(users)):
        vectors, linears = (
            torch.cat([own[user].expand(len(items), -1, -1), others], dim=1)
            for own, others in zip(*sides, strict=True)
        )
        lists.append(forward(vectors, linears[..., 0]).topk(10).indices + 1)
    return torch.stack(lists).numpy()


def compared(run, precision):
    search, users = open_model(run.path / "model"), pa.record_batch({"user": np.arange(1, USERS + 1)})
    kinds, scorer = Precision.of(precision, SingleProcess()), search.scorer
    found = {}

    def ours():
        own = kinds.search(scorer.model, scorer._tables, scorer.features, SingleProcess())
        found["ours"], _ = own.best(scorer.encode_queries(users, Part.TRAIN), Bags.empty(USERS), 10)

    def plain():
        with torch.inference_mode():
            found["plain"] = plain_top_ten(scorer, users, kinds.compute)

    theirs, own = (min(timeit.repeat(each, number=1, repeat=2)) for each in (plain, ours))
    same = (found["ours"][:, :, None] == found["plain"][:, None]).any(axis=2).mean()
    speeds = f"A plain forward pass, {precision}", theirs, precision, own
    operations = operations_in(ours) / own if precision == "bf16" else 0
    return Row(
        f"`fusion`, ranking every item for {USERS} users", "s", *speeds, 3, f"{same:.1%} the same", operations
    )


def rows(setting):
    run, _ = trained(setting.ml_1m("rating", {"name": "fusion"}, validation=0), "train.epochs=1")
    return [compared(run, precision) for precision in PRECISIONS]
