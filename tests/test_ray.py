"""Real Ray clusters, through the command. They are slow to start, so each test checks several things."""

import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import psutil
import pytest
from ray_support import running_cluster
from support import files_of, free_port, make_job, on_workers, whole_jobs

import distrec
from distrec.evaluation import block_sizes


def test_two_workers_train_the_same_model_and_keep_to_themselves(config, start, tmp_path):
    overrides = "model.name=fusion", "train.precision=fp64", "cluster.placement=row_wise"
    trace = tmp_path / "trace"
    tracer = [
        "strace",
        "--seccomp-bpf",
        "-f",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmmsg",
        "-s0",
        "-o",
        trace,
    ]
    command = start(*overrides, prefix=tracer if shutil.which("strace") else ())
    status, screen = command.finish()
    assert status == 0, screen

    alone = distrec.train(config, *overrides, f"output={tmp_path / 'alone'}", quiet=True)
    assert distrec.load(command.output).metrics["test"] == pytest.approx(alone.metrics["test"], abs=1e-9)
    assert "pid=" not in screen
    assert "pid=" in (command.output / "distrec.log").read_text()
    assert list(command.home.iterdir()) == []
    assert command.processes() == []
    if trace.exists():
        addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
        assert {address.removeprefix("::ffff:") for address in addresses} - {"::1"} == {"127.0.0.1"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_a_stopped_run_leaves_no_process_and_resumes(config, start, stop):
    command = start("train.epochs=10000", "train.patience=0")
    command.wait_for("samples/s")
    command.wait_for("samples/s")
    processes = command.processes()
    gcs = next(process for process in processes if process.name() == "gcs_server")
    scratch = Path(gcs.environ()["RAY_TMPDIR"])
    listening = [
        c.laddr for p in processes for c in p.net_connections("tcp") if c.status == psutil.CONN_LISTEN
    ]
    assert {address.ip for address in listening} <= {"127.0.0.1", "::ffff:127.0.0.1"}
    if stop == signal.SIGINT:
        assert "Authentication" in ask_without_the_token(gcs)

    os.killpg(command.process.pid, stop)
    status, screen = command.finish()
    if stop == signal.SIGINT:
        assert (status, "Traceback" in screen) == (130, False)
    else:
        psutil.wait_procs(processes, timeout=20)
    assert [process for process in processes if process.is_running()] == []
    assert not scratch.exists()

    first_epoch = (command.output / "history.jsonl").read_text().splitlines()[0]
    run = distrec.train(config, "train.patience=1", quiet=True)
    assert (run.path / "history.jsonl").read_text().startswith(first_epoch)


def test_a_run_survives_a_killed_worker_an_evicted_one_and_its_own_eviction(config, start, tmp_path):
    overrides = (
        "model={name: fusion, dropout: 0.2}",
        "train={epochs: 4, patience: 0, batch_size: 32}",
        "cluster.cpus=1",
    )
    command = start(*overrides)
    for stop in (signal.SIGKILL, signal.SIGTERM):
        command.wait_for("samples/s")
        next(p for p in command.processes() if p.name().startswith("ray::RayTrainW")).send_signal(stop)
        command.wait_for("The workers were lost")
        assert ("after step" in command.wait_for("Resuming")) == (stop == signal.SIGTERM)
    command.process.terminate()
    status, screen = command.finish()
    assert (status, "Saving a checkpoint" in screen) == (143, True)

    resumed, unbroken = (
        make_job(config, *overrides, *other) for other in ([], [f"output={tmp_path / 'whole'}"])
    )
    on_workers(2, whole_jobs, resumed, unbroken)
    assert files_of(resumed.run.model) == files_of(unbroken.run.model)


def ask_without_the_token(gcs):
    port = next(c.laddr.port for c in gcs.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
    code = f"from ray._raylet import GcsClient; GcsClient('127.0.0.1:{port}').get_all_node_info(timeout=3)"
    environment = gcs.environ() | {"RAY_AUTH_MODE": "disabled", "RAY_py_gcs_connect_timeout_s": "2"}
    del environment["RAY_AUTH_TOKEN"]
    asked = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert asked.returncode
    return asked.stderr


def test_a_running_cluster_trains_and_reports_a_workers_error(config, monkeypatch, tmp_path):
    with running_cluster(monkeypatch) as address:
        on_cluster = f"cluster.address={address}", "cluster.workers=2"
        with pytest.raises(distrec.DistrecError, match=r"^Training diverged in epoch 1"):
            distrec.train(config, *on_cluster, "train.table_optimizer=sgd", "train.table_lr=1e12", quiet=True)
        run = distrec.train(config, *on_cluster, quiet=True)
    assert len((run.path / "history.jsonl").read_text().splitlines()) == 2


def test_recommendations_from_two_workers_are_those_from_one_process(ranking_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        block_sizes, "CPU_BLOCK_SIZES", replace(block_sizes.CPU_BLOCK_SIZES, max_search_queries=40)
    )
    children = psutil.Process().children()
    options = {
        "users": [*range(300, 0, -1), 999],
        "deny": ["film-1"],
        "history": {"user": [1], "item": ["film-2"]},
    }
    monkeypatch.setattr("distrec.serving.write_tables", None)  # which this process would use
    distrec.recommend(ranking_run.path, "cluster.workers=2", out=tmp_path / "top.parquet", **options)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "top.parquet"), ranking_run.recommend(**options).to_pandas(), atol=1e-5
    )
    assert psutil.Process().children() == children


def test_a_cluster_that_is_not_there_is_refused_at_once(ranking_run, tmp_path):
    absent = f"cluster.address=127.0.0.1:{free_port()}"
    with pytest.raises(distrec.InputError, match="cannot join Ray"):
        distrec.recommend(ranking_run.path, absent, out=tmp_path / "top.csv", quiet=True)
    assert not list(tmp_path.iterdir())
    assert (
        distrec.recommend(ranking_run.path, absent, "cluster={}", out=tmp_path / "top.csv", quiet=True)
        == 3000
    )
