"""Which device scores a finished run. No test needs a GPU."""

import shutil

import numpy as np
import pytest
import torch

import distrec
from distrec.cli import main
from distrec.config import dump_yaml, load_config
from distrec.training.saved_model import open_model


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)


@pytest.fixture
def gpu_trained_run(ranking_run, tmp_path):
    """Return the path of a run whose config has two GPU workers."""
    path = shutil.copytree(ranking_run.path, tmp_path / "gpu-run")
    config = load_config(path / "config.yaml", ["cluster={gpus: 1, workers: 2}"])
    (path / "config.yaml").write_text(dump_yaml(config))
    return path


@pytest.mark.parametrize("override", ["cluster.gpus=1", "cluster={gpus: 1, workers: 2}"])
@pytest.mark.parametrize("command", ["recommend", "similar", "predict", "evaluate", "export"])
def test_gpu_override_without_a_gpu_is_an_error(no_gpu, ranking_run, tmp_path, capsys, command, override):
    rows = tmp_path / "rows.csv"
    rows.write_text("user,item\n1,film-1\n")
    arguments = [str(rows)] if command in ("predict", "evaluate") else []
    output = tmp_path / "output.csv"
    assert main([command, str(ranking_run.path), *arguments, "--out", str(output), override]) == 2
    assert "cannot use GPUs" in capsys.readouterr().err
    assert not output.exists()


@pytest.mark.parametrize(
    "overrides",
    [[], ["cluster.cpus=1"], ["cluster.gpus=1", "cluster={}"], ["cluster.gpus=1", "cluster.gpus=0"]],
)
def test_gpu_trained_run_scores_on_the_cpu_by_default(no_gpu, gpu_trained_run, ranking_run, overrides):
    run = distrec.load(gpu_trained_run, *overrides)
    assert run.device.type == "cpu"
    assert run.recommend([1]) == ranking_run.recommend([1])


def test_default_load_does_not_read_the_config(ranking_run, monkeypatch):
    monkeypatch.setattr(
        "distrec.inference.reading.Reading.config", property(lambda self: pytest.fail("read"))
    )
    distrec.load(ranking_run.path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.gpu=1", 'Did you mean "gpus"'),
        ("cluster.gpus=2", "cluster.gpus"),
        ("cluster.gpus=a", "cluster.gpus"),
    ],
)
def test_invalid_gpu_override_is_an_error(ranking_run, override, message):
    with pytest.raises(distrec.InputError, match=message):
        distrec.load(ranking_run.path, override)


@pytest.mark.parametrize("model_name", ["user_knn", "item_knn"])
def test_cpu_only_model_rejects_the_gpu_override(config, tmp_path, model_name):
    path = distrec.train(config, f"model.name={model_name}", quiet=True).path
    with pytest.raises(distrec.InputError, match=f"{model_name} scores only on CPUs"):
        distrec.load(path, "cluster.gpus=1")
    with pytest.raises(distrec.InputError, match=f"{model_name} scores only on CPUs"):
        distrec.recommend(path, "cluster={gpus: 1, workers: 2}", out=tmp_path / "top.csv", quiet=True)


def test_recommend_on_one_local_gpu_does_not_start_ray(gpu_trained_run, tmp_path, monkeypatch):
    opened_devices = []

    def open_fake_gpu():
        opened_devices.append(torch.device("cpu"))
        return opened_devices[-1]

    monkeypatch.setattr("distrec.inference.run.validate_gpu", open_fake_gpu)
    monkeypatch.setattr("distrec.serving.validate_gpu", lambda: None)
    monkeypatch.setattr("distrec.serving.run_on_ray", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert distrec.recommend(gpu_trained_run, "cluster.gpus=1", out=tmp_path / "top.csv", quiet=True) == 3000
    assert len(opened_devices) == 1


def test_open_model_moves_weights_and_embeddings_to_the_device(ranking_run, monkeypatch):
    kernel_arguments = []  # Triton cannot launch a kernel on the meta device.
    monkeypatch.setattr(
        "distrec.kernels.triton.backend.embedding_bag_forward",
        lambda weights, bags, output: kernel_arguments.extend([weights, bags.ids, output]),
    )
    scorer = open_model(ranking_run.path / "model", "meta").scorer
    assert all(parameter.is_meta for parameter in scorer.model.parameters())
    assert all(values.is_meta for values in scorer.encode_items(np.arange(5)).values())
    assert {tensor.device.type for tensor in kernel_arguments} == {"meta"}
