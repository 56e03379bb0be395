"""Windows, the two sequence models against one sequence at a time, and the ranking losses."""

import math

import numpy as np
import pytest
import torch
from reference import compute_plain_loss, get_single_ids, list_batches, make_sampler
from support import make_job, prepared_lanes, trainer_for
from torch.nn import functional

import distrec
from distrec.distributed import SingleProcess
from distrec.models.layers import dropout
from distrec.models.registry import build_model, model_config
from distrec.models.sequences import attend_with_fused_kernel, attend_with_products
from distrec.training import sampled_softmax

SIZES = [3, 1, 5, 2]


def windows(own_rows, length, targets, **train):
    """As (inputs, targets), in the users' own letters."""
    histories = {1: "hgfedcba", 2: "x", 3: "ay"}
    text = "user,item\n" + "".join(f"{user},{item}\n" for user, items in histories.items() for item in items)
    lanes = prepared_lanes(own_rows(text))
    fields = [lanes.schema.fields["item"], lanes.schema.history_field(length, targets)]
    sampler = make_sampler(lanes, fields, batch_size=3, unknown_share=0, **train)

    def letters(ids):
        return "".join(lanes.features.vocabulary("item").decode(np.array(ids)).to_pylist())

    found = []
    for batch in list_batches(sampler):
        inputs, own = letters(get_single_ids(batch.tokens["item"])), letters(batch.item_codes[:, 0].tolist())
        for size in batch.sequence_offsets.diff().tolist():
            found.append((inputs[:size], own[: min(size, targets)]))
            inputs, own = inputs[size:], own[min(size, targets) :]
    assert sampler.sample_count == 8
    return sorted(found)


def test_the_whole_history_is_cut_into_windows_from_its_end(own_rows):
    assert windows(own_rows, 3, 3, loss="softmax") == [("a", "y"), ("dcb", "cba"), ("gfe", "fed"), ("h", "g")]
    expected = [("a", "y"), ("h", "g"), *(("hgfedcba"[n : n + 2], "hgfedcba"[n + 2]) for n in range(6))]
    assert windows(own_rows, 2, 1) == sorted(expected)


def test_a_sequence_model_refuses_rows_that_are_held_out_at_random(config):
    with pytest.raises(distrec.InputError, match="must be the latest"):
        distrec.train(config, "task=ranking", "model.name=long_short", quiet=True)


def test_a_sequence_model_needs_a_user_with_two_rows(own_rows):
    with pytest.raises(distrec.InputError, match="no user has two"):
        distrec.train(own_rows("user,item\n1,a\n2,b\n"), "model.name=sasrec", quiet=True)


@pytest.mark.parametrize("model", ["{name: sasrec, length: 4}", "{name: long_short, length: 2}"])
def test_it_learns_what_comes_next(own_rows, model):
    """Each user walks on from a start of their own, so only the order tells."""
    rows = "".join(f"{user},{(user + 7 * step) % 100}\n" for user in range(200) for step in range(12))
    overrides = (
        f"model={model}",
        "data.split={method: last}",
        "train={epochs: 15, batch_size: 32}",
        "eval.k=3",
    )
    run = distrec.train(own_rows("user,item\n" + rows), *overrides, quiet=True)
    assert run.metrics["test"]["hr@3"] > 0.9
    assert 84 in run.recommend([0], k=3)["item"].to_pylist()


def randomised(config, **options):
    torch.manual_seed(0)
    model = build_model(model_config(options), prepared_lanes(config, "task=ranking").schema).double()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    offsets = torch.tensor([0, *np.cumsum(SIZES)])
    rows = {table.name: torch.randn(sum(SIZES), table.dim).double() for table in model.tables}
    return model, rows | {"history": torch.ones(sum(SIZES)), "history.offsets": offsets}


def test_sasrec(config):
    model, rows = randomised(config, name="sasrec", dim=6, length=5, dropout=0)
    expected = []
    for items in rows["item.vector"].split(SIZES):
        x = 6**0.5 * items + model.positions[-len(items) :]
        for block in model.blocks:
            attention = torch.nn.MultiheadAttention(6, 2).double()
            attention.in_proj_weight, attention.in_proj_bias = block.mix.weight, block.mix.bias
            attention.out_proj = block.out
            normed, later = block.attention_norm(x), torch.ones(len(x), len(x)).triu(1).bool()
            x = x + attention(normed, normed, normed, attn_mask=later)[0]
            x = x + block.second(block.first(block.forward_norm(x)).relu())
        expected.append(model.norm(x))
    torch.testing.assert_close(model.query(rows)["vector"], torch.cat(expected))
    torch.testing.assert_close(model.eval().query(rows)["vector"], torch.stack([x[-1] for x in expected]))


@pytest.mark.parametrize("omega", [0, 0.3])
def test_long_short(config, omega):
    model, rows = randomised(config, name="long_short", dim=4, length=5, blocks=2, omega=omega)
    rows |= {"user.long": rows["user.long"][: len(SIZES)]} if omega else {}
    scores = model.score(model.query(rows), {key: values[None] for key, values in model.item(rows).items()})

    def convolved(layer, x):
        return functional.conv1d(x.T, layer.weight.view(4, 3, 4).mT, layer.bias, padding=1).T

    for user, recent in enumerate(rows["item.short"].split(SIZES)):
        ages = range(len(recent) - 1, -1, -1)
        time = torch.tensor([[math.sin(t), math.cos(t), math.sin(t / 100), math.cos(t / 100)] for t in ages])
        queries, keys = (
            (recent + model.time_scale * time) @ weight.T for weight in model.mix.weight.chunk(2)
        )
        logits = (queries.relu() @ keys.relu().T / 2).fill_diagonal_(-math.inf)
        hidden = logits.softmax(dim=1) @ recent if len(recent) > 1 else recent
        for block in model.blocks:
            hidden = hidden + convolved(block.second, convolved(block.first, hidden).relu())
        distances = (1 - omega) * (hidden.mean(dim=0) - rows["item.short"]).square().sum(dim=1)
        if omega:
            distances += omega * (rows["user.long"][user] - rows["item.long"]).square().sum(dim=1)
        torch.testing.assert_close(scores[user], -distances, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("loss", "negatives"), [("softmax", 10**6), ("softmax", 30), ("hinge", 3)])
def test_a_ranking_loss_and_its_gradients(config, monkeypatch, loss, negatives):
    monkeypatch.setattr(sampled_softmax, "CPU_TILE_SIZE", 50_000)
    key = "negatives" if loss == "hinge" else "softmax_items"
    train = f"train={{loss: {loss}, {key}: {negatives}, precision: fp64, batch_size: 50}}"
    job = make_job(config, "task=ranking", "model={name: neumf, gmf_dim: 3, mlp_dim: 3, layers: [32]}", train)
    trainer, model = trainer_for(job, SingleProcess())
    [batch] = list_batches(trainer.sampler, steps=range(1))
    assert len(set(batch.shared_codes.tolist())) == (1 + min(negatives, 120) if loss == "softmax" else 0)
    shared_count = len(batch.shared_codes)
    row_counts = {"user": len(batch.users), "item": shared_count + batch.item_codes.numel()}
    rows = {
        table.name: torch.randn(row_counts[table.field.name], 3).double().requires_grad_()
        for table in model.tables
    }

    def embed(section):
        bounds = {"queries": slice(None), "shared": slice(shared_count), "items": slice(shared_count, None)}
        return {name: values[bounds[section]] for name, values in rows.items()}

    expected = compute_plain_loss(job.config, trainer.sampler.dataset.schema, model, batch, embed)
    inputs = next(trainer.iterate_epoch(1))
    actual = trainer.loss(
        model.query(rows), model.item(rows), inputs.inputs.dense.truncate(inputs.shape).targets
    )
    sources = [*rows.values(), *model.parameters()]
    torch.testing.assert_close(
        *([total, *torch.autograd.grad(total, sources)] for total in (actual, expected))
    )


def test_a_softmax_does_not_favour_items_that_training_never_saw(config, tmp_path):
    items = tmp_path / "items.csv"
    items.write_text(config["data"]["items"]["path"].read_text() + "new,drama\n")
    overrides = "task=ranking", f"data.items.path={items}", "train.loss=softmax", "train.epochs=8"
    firsts = distrec.train(config, *overrides, quiet=True).recommend(k=1)["item"].to_pylist()
    assert firsts.count("new") < 0.05 * len(firsts)


def test_both_forms_of_attention_agree():
    torch.manual_seed(0)
    projections = torch.randn(3, 5, 3, 2, 4, dtype=torch.float64, requires_grad=True)
    outputs = [attend(projections, 0.0) for attend in (attend_with_products, attend_with_fused_kernel)]
    torch.testing.assert_close(
        *([output, torch.autograd.grad(output.square().sum(), projections)] for output in outputs)
    )


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = dropout(torch.ones(40_001, 4), 0.2)
    assert dropped.unique().tolist() == [0, 1.25]
    assert dropped.mean(dim=0).tolist() == pytest.approx([1] * 4, abs=0.01)
