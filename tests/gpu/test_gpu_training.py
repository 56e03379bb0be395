"""Whole runs on a real GPU, against the CPU's. They need no Ray."""

import itertools

import pytest
import torch
from support import (
    assert_same_weights,
    files_of,
    interrupt,
    make_job,
    split_for,
    trainer_for,
)

import distrec
from distrec.distributed import SingleProcess
from distrec.models.registry import MODELS, model_class
from distrec.models.solver import Solver

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda", 0)
CASES = [
    (name, task)
    for name in MODELS
    for task in model_class(name).Config.TASKS
    if not issubclass(model_class(name), Solver)
]
EXACT = "train.precision=fp64", "train.epochs=1"


def options_for(name, task):
    label = "liked" if task == "click" else "rating"
    return f"model.name={name}", f"task={task}", f"data.interactions.label={label}", split_for(name)


@pytest.mark.parametrize(("name", "task"), CASES)
def test_gpu_trains_the_cpus_model(config, tmp_path, name, task):
    options = *options_for(name, task), *EXACT, *(["model.dropout=0"] if name == "sasrec" else [])
    expected = distrec.train(config, *options, quiet=True)
    run = distrec.train(config, *options, "cluster.gpus=1", f"output={tmp_path / 'gpu'}", quiet=True)
    assert_same_weights(run.path, expected.path)
    assert run.metrics["test"] == pytest.approx(expected.metrics["test"], abs=1e-6)


@pytest.mark.parametrize("model", ["{name: fusion, dropout: 0.3}", "{name: sasrec}"])
def test_same_run_twice_gives_the_same_bits(config, tmp_path, model):
    options = f"model={model}", "task=ranking", split_for("sasrec"), "cluster.gpus=1"
    runs = [distrec.train(config, *options, f"output={tmp_path / name}", quiet=True) for name in "ab"]
    assert files_of(runs[0].path / "model") == files_of(runs[1].path / "model")


@pytest.mark.parametrize(("name", "task"), CASES)
def test_bf16_learns_as_much_as_the_cpus_fp32(config, tmp_path, name, task):
    options = (
        *options_for(name, task),
        "train.epochs=4",
        f"train.batch_size={16 if name == 'sasrec' else 128}",
    )
    expected = distrec.train(config, *options, "train.precision=fp32", quiet=True).metrics["test"]
    found = distrec.train(
        config, *options, "cluster.gpus=1", f"output={tmp_path / 'gpu'}", quiet=True
    ).metrics
    metric = {"rating": "rmse", "click": "auc", "ranking": "ndcg@10"}[task]
    assert found["test"][metric] == pytest.approx(expected[metric], abs=0.03)


def test_a_resumed_run_with_dropout_ends_as_an_unbroken_one(config, tmp_path, monkeypatch):
    options = "model={name: neumf, dropout: 0.3}", "train.precision=fp64", "cluster.gpus=1"
    unbroken = distrec.train(config, *options, f"output={tmp_path / 'unbroken'}", quiet=True)
    with interrupt(monkeypatch, "save", 5):
        distrec.train(config, *options, "train.checkpoint_seconds=0.000001", quiet=True)
    assert_same_weights(distrec.train(config, *options, quiet=True).path, unbroken.path)


def test_a_graphs_step_never_waits_for_the_device(config):
    job = make_job(config, "task=ranking", "model.name=fusion")
    trainer, _ = trainer_for(job, SingleProcess(GPU))
    batches = list(itertools.islice(trainer.iterate_epoch(1), 3))
    for batch in batches:
        trainer.step(batch)
    trainer.close()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [trainer.step(batch) for batch in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


def test_kernel_adam_says_why_it_is_slower(config, capsys):
    distrec.train(config, "cluster.gpus=1", "train.optimizer=kernel_adam", "train.epochs=1")
    assert "Training is slower because kernel_adam" in capsys.readouterr().err
