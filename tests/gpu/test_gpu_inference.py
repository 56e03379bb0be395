"""A finished run scored with cluster.gpus=1, compared with the CPU."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from ray_support import start_two_node_cluster

import distrec
from distrec.cli import main

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = "cluster.gpus=1"
FP64 = "train.precision=fp64"
SEQUENTIAL_SPLIT = "data.split={method: last, test: 2}"
ROWS = {
    "user": [*range(1, 301), 999],
    "item": [*(f"film-{7 * index % 120}" for index in range(300)), "unknown-film"],
}


def assert_same_lists(actual, expected, tolerance=1e-4):
    """Compare top-k tables. Items may differ only where rounding can reorder nearly equal scores."""
    query_column, item_column = expected.column_names[:2]
    assert actual.select([query_column, "rank"]).equals(expected.select([query_column, "rank"]))
    scores = expected["score"].to_numpy()
    np.testing.assert_allclose(actual["score"].to_numpy(), scores, rtol=0, atol=tolerance)
    is_near_next = np.append(np.abs(np.diff(scores)) <= 2 * tolerance, False)
    ranks = expected["rank"].to_numpy()
    is_unambiguous = ~is_near_next & ~np.roll(is_near_next, 1) & (ranks < ranks.max())
    assert actual[item_column].filter(is_unambiguous).equals(expected[item_column].filter(is_unambiguous))


def assert_same_predictions(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(
        actual["prediction"].to_numpy(), expected["prediction"].to_numpy(), rtol=0, atol=tolerance
    )


def read_vectors(path):
    return np.array(pq.read_table(path)["vector"].to_pylist())


@pytest.mark.parametrize(
    ("model_name", "overrides", "tolerance"),
    [
        ("mf", [FP64], 1e-9),
        ("neumf", [FP64], 1e-9),
        ("neumf", ["train.precision=bf16"], 1e-4),
        ("fusion", [FP64], 1e-9),
        ("dlrm", [FP64], 1e-9),
        ("svdpp", [FP64], 1e-9),
        ("mf", [FP64, "model.members=2"], 1e-9),
        ("sasrec", [FP64, SEQUENTIAL_SPLIT], 1e-9),
        ("long_short", [FP64, SEQUENTIAL_SPLIT], 1e-9),
        ("ials", [], 1e-4),
        ("ease", [], 1e-4),
    ],
    ids=str,
)
def test_ranking_model_gives_the_cpu_results(config, tmp_path, model_name, overrides, tolerance):
    cpu_run = distrec.train(config, "task=ranking", f"model.name={model_name}", *overrides, quiet=True)
    gpu_run = distrec.load(cpu_run.path, GPU)
    assert gpu_run.device.type == "cuda"
    filters = {"users": [3, 999, 1], "deny": ["film-1"], "history": {"user": [1], "item": ["film-2"]}}
    for options in ({}, {"k": 500}, {"keep_seen": True}, filters):
        assert_same_lists(gpu_run.recommend(**options), cpu_run.recommend(**options), tolerance)
    assert len(gpu_run.recommend(users=[])) == 0
    assert_same_lists(gpu_run.similar(k=5), cpu_run.similar(k=5), tolerance)
    assert_same_predictions(gpu_run.predict(ROWS), cpu_run.predict(ROWS), tolerance)
    if FP64 in overrides:
        assert gpu_run.evaluate(ROWS) == pytest.approx(cpu_run.evaluate(ROWS), abs=1e-9)
    if model_name != "ease":
        actual = gpu_run.export(tmp_path / "gpu")
        expected = cpu_run.export(tmp_path / "cpu")
        np.testing.assert_allclose(read_vectors(actual.users), read_vectors(expected.users), atol=1e-4)
        np.testing.assert_allclose(read_vectors(actual.items), read_vectors(expected.items), atol=1e-4)


@pytest.mark.parametrize(
    ("task", "label", "model"),
    [
        ("rating", "rating", "{name: mf, output: ordinal}"),
        ("rating", "rating", "{name: als}"),
        ("click", "liked", "{name: dlrm}"),
    ],
)
def test_pointwise_model_gives_the_cpu_results(config, task, label, model):
    overrides = f"task={task}", f"data.interactions.label={label}", f"model={model}", FP64
    cpu_run = distrec.train(config, *overrides, quiet=True)
    gpu_run = distrec.load(cpu_run.path, GPU)
    rows = ROWS | {label: [index % 2 + (task == "rating") for index in range(len(ROWS["user"]))]}
    assert_same_predictions(gpu_run.predict(rows), cpu_run.predict(rows))
    assert gpu_run.evaluate(rows) == pytest.approx(cpu_run.evaluate(rows), abs=1e-4)
    assert_same_lists(gpu_run.recommend(), cpu_run.recommend())


def test_ties_in_a_large_catalog_go_to_the_same_items(tmp_path):
    """The catalog takes several item blocks, and popularity counts tie exactly."""
    random = np.random.default_rng(0)
    rows = {"user": random.integers(500, size=400_000), "item": random.integers(150_000, size=400_000)}
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet")
    data = {"interactions": {"path": tmp_path / "rows.parquet"}, "engine": "duckdb"}
    config = {"output": tmp_path / "run", "task": "ranking", "data": data, "model": {"name": "popular"}}
    cpu_run = distrec.train(config, quiet=True)
    gpu_run = distrec.load(cpu_run.path, GPU)
    for k in (1, 10, 300):
        assert gpu_run.recommend(k=k).equals(cpu_run.recommend(k=k))


def test_bf16_shortlist_gives_the_cpu_results(tmp_path):
    """The catalog and the network are large enough for a GPU to scan in bf16."""
    random = np.random.default_rng(0)
    rows = {"user": random.integers(200, size=40_000), "item": random.integers(20_000, size=40_000)}
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet")
    data = {
        "interactions": {"path": tmp_path / "rows.parquet"},
        "engine": "duckdb",
        "split": {"validation": 0, "test": 0},
    }
    config = {"output": tmp_path / "run", "task": "ranking", "data": data}
    cpu_run = distrec.train(
        config, "model={name: mlp, layers: [128, 64]}", "train={epochs: 1, precision: bf16}", quiet=True
    )
    users = list(range(40))
    assert_same_lists(distrec.load(cpu_run.path, GPU).recommend(users), cpu_run.recommend(users))


@pytest.mark.parametrize("command", ["recommend", "similar", "predict", "evaluate", "export"])
def test_command_allocates_gpu_memory_only_with_the_override(ranking_run, tmp_path, command):
    def count_allocations():
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    pyarrow.csv.write_csv(pa.table(ROWS), tmp_path / "rows.csv")
    rows = [str(tmp_path / "rows.csv")] if command in ("predict", "evaluate") else []
    arguments = [command, str(ranking_run.path), *rows, "--out", str(tmp_path / "output.parquet")]
    initial_count = count_allocations()
    assert main(arguments) == 0
    assert count_allocations() == initial_count
    assert main([*arguments, GPU]) == 0
    assert count_allocations() > initial_count


def test_gpu_trained_run_serves_without_a_gpu(config, tmp_path):
    run = distrec.train(config, "task=ranking", "model.name=neumf", GPU, quiet=True)
    output = tmp_path / "top.parquet"
    command = [sys.executable, "-m", "distrec", "recommend", str(run.path), "--out", str(output)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=environment, check=True)
    assert_same_lists(pq.read_table(output), distrec.load(run.path, GPU).recommend())

    result = subprocess.run([*command, GPU], env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "cannot use GPUs" in result.stderr


def test_ray_gpu_workers_give_the_cpu_recommendations(ranking_run, tmp_path, monkeypatch):
    output = tmp_path / "top.parquet"
    with start_two_node_cluster(monkeypatch, gpus_per_node=1) as cluster:
        overrides = f"cluster.address={cluster.address}", "cluster.workers=2", GPU
        distrec.recommend(ranking_run.path, *overrides, out=output, quiet=True)
    assert_same_lists(pq.read_table(output), ranking_run.recommend())
