from unittest import mock

import pytest
import torch
from support import files_of, history, interrupt

import distrec
from distrec.config import TrainConfig
from distrec.storage import map_arrow
from distrec.training.trainer import Trainer


def test_it_stops_early_and_keeps_the_best_epoch(config):
    run = distrec.train(
        config, "train.epochs=60", "train.patience=2", "train.l2=0", "train.table_lr=0.2", quiet=True
    )
    errors = [line["validation"]["rmse"] for line in history(config["output"])]
    assert len(errors) == errors.index(min(errors)) + 3 < 60
    assert run.metrics["validation"]["rmse"] == min(errors)


def test_a_very_large_table_is_not_averaged(config, monkeypatch):
    monkeypatch.setattr("distrec.embeddings.collection._MAX_AVERAGED_ELEMENTS", 10_000)
    checkpoint = max((distrec.train(config, quiet=True).path / "checkpoints/mf").iterdir())
    user, item = (map_arrow(checkpoint / f"{side}.vector/0-of-1.arrow") for side in ("user", "item"))
    assert ("average" in user.schema.names, "average" in item.schema.names) == (False, True)


def test_history_counts_negatives(config):
    distrec.train(
        config, "task=ranking", "train.negatives=3", "data.split={validation: 0, test: 0}", quiet=True
    )
    assert [(line["epoch"], line["samples"]) for line in history(config["output"])] == [
        (1, 24_000),
        (2, 24_000),
    ]
    assert all(line["seconds"] > 0 and 0 < line["loss"] < 1 for line in history(config["output"]))


@pytest.mark.parametrize("task", ["rating", "ranking"])
def test_the_test_rows_influence_nothing(config, tmp_path, task):
    def weights(name, rows):
        (test := tmp_path / f"{name}.csv").write_text("user,item,rating,time\n" + rows)
        overrides = f"task={task}", "model.name=fusion", "data.split.method=given", f"data.split.test={test}"
        run = distrec.train(config, *overrides, f"output={tmp_path / name}", quiet=True)
        return files_of(run.path / "model/tables"), run.metrics["validation"]

    many = "".join(f"{user},film-{user % 150},99,0\n" for user in range(-50, 400))
    assert weights("one", "1,new,1,0\n") == weights("many", many)


def test_ratings_on_any_scale_train_alike(own_rows):
    def predictions(scale):
        rows = [(user, item, (user * item) % 5) for user in range(20) for item in range(20)]
        text = "user,item,rating\n" + "".join(
            f"{user},{item},{stars * scale}\n" for user, item, stars in rows
        )
        run = distrec.train(own_rows(text, "rating"), "model.name=mf", "train.precision=fp64", quiet=True)
        return run.predict({"user": [1, 2], "item": [3, 4]})["prediction"].to_numpy()

    assert predictions(1000) == pytest.approx(1000 * predictions(1))


@pytest.mark.parametrize(
    ("example_count", "batch_size", "lr_factor"),
    [
        (10**5, 1024, 1),
        (10**6, 5000, 1),
        (8 * 10**6, 8192, 1),
        (32_768_000, 32_768, 2),
        (10**9, 65_536, 8**0.5),
    ],
)
def test_auto_batch_size_and_dense_learning_rate_grow_with_the_data(example_count, batch_size, lr_factor):
    train = TrainConfig(batch_size="auto")
    assert train.get_batch_size(example_count) == batch_size
    assert train.get_dense_lr_factor(batch_size) == pytest.approx(lr_factor)
    assert train.get_batch_size(example_count, max_auto_batch_size=8192) == min(batch_size, 8192)
    assert TrainConfig(batch_size=batch_size).get_dense_lr_factor(batch_size) == 1


def test_training_leaves_the_callers_torch_as_it_was(config):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        distrec.train(config, "cluster.cpus=1", quiet=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_resumed_run_keeps_its_automatic_batch_size(config, monkeypatch):
    limits = []
    get_batch_size = TrainConfig.get_batch_size

    def record_limit(train, example_count, max_auto_batch_size):
        limits.append(max_auto_batch_size)
        return get_batch_size(train, example_count, max_auto_batch_size)

    monkeypatch.setattr(TrainConfig, "get_batch_size", record_limit)
    options = "train.batch_size=auto", "train.refit=true"
    with interrupt(monkeypatch, "step", 7), mock.patch("distrec.training.worker.MAX_AUTO_BATCH_SIZE", 8192):
        distrec.train(config, *options, quiet=True)
    distrec.train(config, *options, quiet=True)
    assert limits == [8192] * 3  # the interrupted stage, its resumption, and the refit


@pytest.mark.parametrize(
    ("model", "expected_thread_count"), [("{name: svdpp, dim: 4}", 1), ("{name: neumf}", 2)]
)
def test_only_a_model_dominated_by_indexing_leaves_a_thread_to_the_loader(
    config, monkeypatch, model, expected_thread_count
):
    thread_counts = set()
    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda *arguments: thread_counts.add(torch.get_num_threads()) or step(*arguments)
    )
    distrec.train(config, f"model={model}", "cluster.cpus=2", quiet=True)
    assert thread_counts == {expected_thread_count}
