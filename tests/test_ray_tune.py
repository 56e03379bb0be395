"""Sweeps on a real Ray Tune. Their logic is tested without it, in test_tuning.py."""

import subprocess
import sys

import psutil
import pyarrow.parquet as pq
import pytest
from ray_support import running_cluster
from support import assert_same_weights

import distrec
from distrec.tuning.records import Ledger


def test_a_sweep_survives_a_killed_actor_and_its_own_death(config, start):
    overrides = "tune={trials: 40, parallel: 2}", "train.epochs=4"
    command, ledger = start(*overrides, verb="tune"), Ledger(config["output"])
    command.wait_for("trial   5")
    next(process for process in command.processes() if process.name().startswith("ray::Trial")).kill()
    command.wait_for("A worker was lost")
    processes = command.processes()
    command.process.kill()
    assert psutil.wait_procs(processes, timeout=20)[1] == []
    before = [record for record in ledger.read() if record.status != "running"]
    assert 0 < len(before) < 40

    command = start(*overrides, verb="tune")
    status, screen = command.finish()
    assert status == 0, screen
    after = ledger.read()
    assert all(record in after for record in before)
    assert sorted(record.ended for record in after) == [record.number for record in after] == [*range(40)]
    assert {record.status for record in after} == {"completed", "pruned"}
    best = min(pq.read_table(command.output / "trials.parquet")["rmse"].to_pylist())
    assert distrec.load(command.output / "best").metrics["validation"]["rmse"] == best
    assert command.processes() == []


def test_trials_of_two_workers_are_pruned_or_fail_and_leave_the_cluster_free(config, monkeypatch, tmp_path):
    space = "{train.table_lr: [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 1e12]}"
    overrides = (
        f"tune={{workers: 2, search: grid, first_rung: 1, space: {space}}}",
        "train={epochs: 3, precision: fp64, table_optimizer: sgd}",
        "cluster.placement=row_wise",
    )
    with running_cluster(monkeypatch) as address:
        # One trial takes both CPUs. So each can start only if the one before has given them up.
        result = distrec.tune(config, *overrides, f"cluster.address={address}", quiet=True)
        take_both = "ray.get(ray.remote(num_cpus=2)(lambda: 0).remote(), timeout=20)"
        subprocess.run([sys.executable, "-c", f"import ray; ray.init({address!r}); {take_both}"], check=True)
    assert set(result.trials["status"].to_pylist()) == {"completed", "pruned", "failed"}

    alone = distrec.train(result.path / "best.yaml", f"output={tmp_path / 'alone'}", "cluster={}", quiet=True)
    assert result.best.metrics["test"] == pytest.approx(alone.metrics["test"], abs=1e-9)
    assert_same_weights(result.best.path, alone.path)


def test_trials_that_rays_memory_monitor_kills_are_recorded(config, monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "1000")
    with pytest.raises(distrec.DistrecError, match=r"All 2 trials failed.* ran out of memory"):
        distrec.tune(config, "tune.trials=2", "train={epochs: 100000, patience: 0}", quiet=True)
