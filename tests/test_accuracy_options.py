"""The penalties, the ordinal output, members and the refit."""

import numpy as np
import pytest
import torch
from reference import build_chunk, make_sampler
from support import (
    assert_same_weights,
    history,
    interrupt,
    make_job,
    on_workers,
    pairs_by_part,
    prepared_lanes,
    split_for,
    trainer_for,
    whole_jobs,
)

import distrec
from distrec.data.dataset import PartitionedDataset
from distrec.distributed import SingleProcess
from distrec.models.ordinal import Ordinal
from distrec.training.regularization import L2Regularizer


def test_an_epoch_charges_each_row_its_prior_once(config):
    options = "train={l2: 0.5, id_l2: 3, time_l2: 7, unknown_share: 0}"
    job = make_job(config, options, "data.time_fields=[weekday]")
    lanes, train = PartitionedDataset(job.prepared), job.config.train
    regularizer = L2Regularizer(train, lanes, SingleProcess(), torch.float64)
    chunk = build_chunk(make_sampler(lanes, **train.model_dump()))
    for name, prior in {"user": 3, "item": 3, "time_weekday": 7}.items():
        factors = regularizer.compute_gradient_factors([lanes.schema.fields[name]], chunk)
        coefficients = (factors / (2 * chunk.loss_scales[:, None]))[chunk.query_mask]
        ids = chunk.inputs[name].ids[chunk.query_mask]
        assert np.bincount(ids, coefficients)[1:] == pytest.approx(0.5 * np.bincount(ids)[1:] + prior)


def test_a_warm_start_spreads_the_priors_over_the_earlier_rows_too(own_rows):
    header, options = (
        "user,item,rating\n",
        ("model.name=mf", "train={l2: 0, id_l2: 8, dense_l2: 40, replay: 0}"),
    )
    old = distrec.train(own_rows(header + "1,a,1\n1,b,2\n1,c,5\n", "rating"), *options, quiet=True)
    job = make_job(own_rows(header + "1,d,3\n", "rating"), *options, f"train.warm_start={old.path}")
    lanes, train = PartitionedDataset(job.prepared), job.config.train
    regularizer = L2Regularizer(train, lanes, SingleProcess(), torch.float64)
    chunk = build_chunk(make_sampler(lanes, **train.model_dump()))
    factors = [
        regularizer.compute_gradient_factors([lanes.schema.fields[side]], chunk).item()
        for side in ("user", "item")
    ]
    assert (*factors, regularizer.dense_l2) == (2 * 8 / 4, 2 * 8, 40 / 4)


def test_dense_l2_is_a_share_of_the_epochs_penalty_on_the_matrices(config):
    def after_a_step(l2):
        options = f"train={{optimizer: sgd, lr: 0.1, precision: fp64, dense_l2: {l2}}}"
        trainer, model = trainer_for(make_job(config, "model.name=mlp", options), SingleProcess())
        before = [parameter.detach().clone() for parameter in model.parameters()]
        trainer.step(next(trainer.iterate_epoch(1)))
        return before, [*model.parameters()], trainer.sampler.loss_term_count

    (before, plain, terms), (_, penalised, _) = after_a_step(0), after_a_step(50)
    for start, own, other in zip(before, plain, penalised, strict=True):
        torch.testing.assert_close(own - other, 0.1 * 2 * 50 / terms * start * (start.ndim > 1))


def test_the_ordinal_loss_and_prediction_are_of_one_distribution(config):
    schema = prepared_lanes(config).schema
    ordinal, scores = Ordinal(schema).double().requires_grad_(False), torch.tensor([-1.5, 0, 0.4, 9]).double()
    ordinal.changes.data.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
    levels = (torch.tensor(schema.levels).double()[:, 0] - schema.label.mean) / schema.label.std
    chances = torch.tensor(
        [[(-ordinal.compute_losses(s, level) / 1.2).exp() for level in levels] for s in scores]
    )
    torch.testing.assert_close(chances.sum(dim=1), torch.ones(4).double())
    torch.testing.assert_close(ordinal(scores), chances @ levels)


def test_an_ordinal_output_needs_a_few_levels(own_rows):
    text = "user,item,rating\n" + "".join(f"{row % 7},{row},{row / 10}\n" for row in range(40))
    with pytest.raises(distrec.InputError, match="ordinal is for ratings that take 2 to 32 values"):
        distrec.train(own_rows(text, "rating"), "model={name: mf, output: ordinal}", quiet=True)


def test_members_learn_apart_and_are_averaged(config):
    job = make_job(config, "model.members=2", "train.precision=fp64")
    (trainer, model), (other, _) = (trainer_for(job, SingleProcess()) for _ in range(2))
    assert not torch.equal(*(trainer.tables.shards[f"user.vector~{n}"]["weights"] for n in range(2)))
    other.tables.shards["user.vector~1"]["weights"].add_(1)
    for batch in trainer.iterate_epoch(1):
        trainer.step(batch)
        other.step(batch)
    assert torch.equal(*(each.tables.shards["item.vector~0"]["weights"] for each in (trainer, other)))

    vectors = {f"vector~{number}": torch.tensor([[value]]) for number, value in enumerate([2.0, 4.0])}
    assert model.score(vectors, {name: values[None] for name, values in vectors.items()}).item() == 10


@pytest.mark.parametrize(
    ("task", "name", "option"),
    [
        ("rating", "fm", "history=true"),
        ("rating", "fusion", "output=ordinal"),
        ("rating", "genre_mf", "output=ordinal"),
        ("ranking", "neumf", "pretrain=true"),
        ("ranking", "sasrec", "length=10"),
    ],
)
def test_an_ensemble_is_saved_and_used_as_any_model(config, planted, task, name, option):
    options = f"task={task}", f"model={{name: {name}, members: 2}}", f"model.{option}", split_for(name)
    run = distrec.train(config, *options, "train.epochs=6", "train.batch_size=64", quiet=True)
    test = run.metrics["test"]
    assert (
        test["ndcg@10"] > 0.08
        if task == "ranking"
        else test["rmse"] < 0.97 * prepared_lanes(config).schema.label.std
    )
    lists = run.recommend([1, 2], 3)
    predictions = run.predict(lists.select(["user", "item"]))["prediction"].to_pylist()
    assert predictions == pytest.approx(lists["score"].to_pylist(), abs=1e-4)


@pytest.mark.parametrize("method", ["random", "last", "time"])
def test_a_refit_has_the_same_test_rows_and_trains_on_all_others(config, method):
    job = make_job(config, f"data.split.method={method}", "train.refit=true")
    train, validation, test = pairs_by_part(PartitionedDataset(job.prepared))
    assert validation
    assert pairs_by_part(PartitionedDataset(job.refit_on)) == [sorted(train + validation), [], test]


@pytest.mark.parametrize("model", ["{name: mf}", "{name: als}", "{name: neumf, pretrain: true}"])
def test_a_refit_is_the_run_of_the_best_epochs_without_validation(config, tmp_path, model):
    options = f"model={model}", "train={epochs: 12, l2: 0, table_lr: 0.3}"
    chosen = distrec.train(config, *options, f"output={tmp_path / 'chosen'}", quiet=True)
    run = distrec.train(config, *options, "train.refit=true", quiet=True)
    assert run.metrics["validation"] == chosen.metrics["validation"]
    lines = history(run.path)
    for name in {line["model"] for line in history(chosen.path)}:
        best = min(
            (line for line in lines if line["model"] == name), key=lambda line: line["validation"]["rmse"]
        )
        assert sum(line["model"] == f"{name}-refit" for line in lines) == best["epoch"] < 12
    if "pretrain" not in model:
        whole = f"output={tmp_path / 'whole'}", "data.split.validation=0", f"train.epochs={best['epoch']}"
        assert run.metrics["test"] == distrec.train(config, *options, *whole, quiet=True).metrics["test"]


def test_a_refit_resumes_and_can_be_gone_on_from(config, tmp_path, monkeypatch):
    options = "train.refit=true", "data.split.test=0"
    unbroken = distrec.train(config, *options, f"output={tmp_path / 'unbroken'}", quiet=True)
    steps = -(-history(unbroken.path)[0]["samples"] // 256)
    with interrupt(monkeypatch, "step", 2 * steps + 1):  # only the refit has so many
        distrec.train(config, *options, quiet=True)
    run = distrec.train(config, *options, quiet=True)
    assert_same_weights(run.path, unbroken.path)

    warm = f"output={tmp_path / 'warm'}", f"train.warm_start={run.path}", "train.epochs=0"
    rows = {"user": [1, 2], "item": ["film-1", "film-2"]}
    expected = pytest.approx(run.predict(rows)["prediction"].to_pylist(), abs=1e-5)
    assert (
        distrec.train(config, *options, *warm, quiet=True).predict(rows)["prediction"].to_pylist() == expected
    )


def test_two_workers_agree_with_one_on_all_of_these(config, tmp_path):
    options = (
        "model={name: fusion, dim: 4, members: 2, output: ordinal}",
        "train={precision: fp64, refit: true, id_l2: 3, time_l2: 30, dense_l2: 10}",
        "data.time_fields=[user_month]",
        "cluster.placement=row_wise",
    )
    alone, shared = (make_job(config, *options, f"output={tmp_path / name}") for name in ("alone", "shared"))
    whole_jobs(SingleProcess(), alone)
    on_workers(2, whole_jobs, shared)
    assert_same_weights(alone.run.path, shared.run.path)


@pytest.mark.parametrize("task", ["rating", "ranking"])
def test_many_fields_do_not_overshoot_in_the_first_steps(own_rows, task):
    random, names = np.random.default_rng(0), [f"flag{number}" for number in range(30)]
    rows = (
        f"{row // 40},{random.integers(99)},{random.integers(1, 6)},{','.join('0' * len(names))}\n"
        for row in range(2000)
    )
    config = own_rows(f"user,item,rating,{','.join(names)}\n{''.join(rows)}", task, categorical=names)
    run = distrec.train(config, "model.name=fusion", "train.epochs=10", quiet=True)
    assert max(line["loss"] for line in history(run.path)) < 1.5
