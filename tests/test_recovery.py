"""Whatever stops a run, it goes on to the weights of an unbroken one."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from support import (
    allow_ctrl_c,
    assert_same_weights,
    files_of,
    history,
    interrupt,
    make_job,
    on_workers,
    whole_jobs,
    write_config,
)

import distrec
from distrec import DistrecError, InputError
from distrec.control import Wish
from distrec.distributed import SingleProcess
from distrec.errors import StoppedError
from distrec.run_folder import RunFolder
from distrec.training import meetings
from distrec.training.trainer import Trainer
from distrec.training.worker import run_job

EVERY_STEP = "train.checkpoint_seconds=1e-9"


@pytest.fixture
def config(config):
    return config | {"model": {"name": "fusion", "dropout": 0.2}, "train": {"epochs": 3, "batch_size": 256}}


@pytest.fixture
def unbroken(config, tmp_path):
    return distrec.train(config, f"output={tmp_path / 'unbroken'}", quiet=True)


def assert_resumes_exactly(config, unbroken):
    resumed = distrec.train(config, quiet=True)
    assert files_of(resumed.path / "model") == files_of(unbroken.path / "model")
    assert resumed.metrics == unbroken.metrics
    losses = [[line["loss"] for line in history(run.path)] for run in (resumed, unbroken)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-12)
    assert len(list((resumed.path / "checkpoints/fusion").iterdir())) <= 2


def checkpoints(config):
    files = sorted(config["output"].glob("checkpoints/*/*/checkpoint.json"))
    return [json.loads(file.read_text()) for file in files]


@pytest.mark.parametrize(("method", "kept"), [("step", 29), ("save", 29), ("save_final_tables", 60)])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(config, unbroken, monkeypatch, method, kept):
    with interrupt(monkeypatch, method, step=30):
        distrec.train(config, EVERY_STEP, quiet=True)
    assert checkpoints(config)[-1]["step"] == kept
    first_epoch = history(config["output"])[0]
    assert_resumes_exactly(config, unbroken)
    assert history(config["output"])[0] == first_epoch


def test_a_process_that_is_killed_again_and_again_resumes(config, unbroken):
    command = [sys.executable, "-m", "distrec", "train", write_config(config), EVERY_STEP]
    for reached in (3, 19, 45):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            # A folder that has just appeared is still being written.
            name = f"epoch-{reached // 20:06}-step-{reached % 20:010}"
            while not any(path.name > name for path in config["output"].glob("checkpoints/*/*")):
                assert process.poll() is None
                time.sleep(0.001)
            process.kill()
    assert_resumes_exactly(config, unbroken)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_checkpoints_first(config, stop, status):
    slow = "train.batch_size=1", "train.epochs=1000"
    command = [sys.executable, "-m", "distrec", "train", write_config(config), *slow]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c) as process:
        assert any("The tables take" in line for line in process.stderr)
        process.send_signal(stop)
        screen = process.stderr.read()
    assert (process.returncode, "Traceback" in screen) == (status, False)
    [checkpoint] = checkpoints(config)
    assert checkpoint["steps_done"] == checkpoint["step"] > 0


def test_a_callers_own_signal_handler_runs_after_the_checkpoint(config, monkeypatch):
    seen, step = [], Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda *given: (signal.raise_signal(signal.SIGTERM), step(*given))[1]
    )
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(len(checkpoints(config))))
    try:
        with pytest.raises(StoppedError):
            distrec.train(config, quiet=True)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [1]


def stop_midway(communicator, job, meeting):
    """One worker alone wants to stop."""
    meetings._SECONDS_BETWEEN, wishes = 0, [Wish.GO_ON] * (meeting - 1 if communicator.rank == 1 else 10**4)
    with pytest.raises(StoppedError, match=r"in epoch 2, after step [1-9] of 10"):
        run_job(job, communicator, control=lambda: wishes.pop() if wishes else Wish.STOP)


def test_a_checkpoint_from_mid_epoch_resumes_on_any_number_of_workers(config, tmp_path):
    def job(name, placement):
        exact = "model.dropout=0", "train={precision: fp64, epochs: 2, batch_size: 512}"
        return make_job(config, *exact, f"output={tmp_path / name}", f"cluster.placement={placement}")

    on_workers(2, whole_jobs, job("unbroken", "auto"))
    on_workers(2, stop_midway, job("on-1", "row_wise"), 15)
    shutil.copytree(tmp_path / "on-1", tmp_path / "on-3")
    on_workers(3, whole_jobs, job("on-3", "table_wise"))
    run_job(job("on-1", "auto"), SingleProcess())
    for name in ("on-1", "on-3"):
        assert_same_weights(tmp_path / name, tmp_path / "unbroken")


@pytest.mark.parametrize("writes", [30, 41])
def test_a_full_disk_is_explained_and_loses_no_checkpoint(config, unbroken, monkeypatch, writes):
    fsync, left = os.fsync, iter(range(writes * 20))

    def fsync_until_full(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(DistrecError, match="A disk is full"):  # noqa: PT012
        patch.setattr(os, "fsync", fsync_until_full)
        distrec.train(config, EVERY_STEP, quiet=True)
    assert checkpoints(config)
    assert_resumes_exactly(config, unbroken)


@pytest.mark.parametrize("spoilt", ["the loss is nan", "some weights are not finite"])
def test_divergence_keeps_the_last_good_checkpoint(config, monkeypatch, spoilt):
    step = Trainer.step

    def spoiling(trainer, batch):
        if trainer.tables.step == 25 and "loss" in spoilt:
            batch.inputs.dense.targets.labels[0] = torch.nan
        loss = step(trainer, batch)
        if trainer.tables.step == 26:
            trainer.tables.shards["user.vector"]["weights"][7] = torch.inf
        return loss

    monkeypatch.setattr(Trainer, "step", spoiling)
    with pytest.raises(DistrecError, match=f"epoch 2: {spoilt}.*after step 5 of"):
        distrec.train(config, EVERY_STEP, quiet=True)
    monkeypatch.undo()
    assert checkpoints(config)[-1]["step"] == 25
    assert distrec.train(config, "train.lr=0.0005", quiet=True).metrics["test"]["rmse"] < 1.5


def test_weights_that_have_run_away_replace_no_checkpoint(config):
    overrides = "model={name: mf}", "train={table_optimizer: sgd, table_lr: 30, batch_size: 256, patience: 0}"
    with pytest.raises(DistrecError, match="diverged"):
        distrec.train(config, *overrides, EVERY_STEP, quiet=True)
    run = distrec.train(config, *overrides, "train.table_lr=0.01", "train.epochs=4", quiet=True)
    assert history(run.path)[-1]["loss"] < 10


def test_a_pretrained_model_resumes_without_its_parents(config, monkeypatch):
    overrides = "model={name: neumf, pretrain: true}", "train={epochs: 2, patience: 0, batch_size: 256}"
    monkeypatch.setattr(RunFolder, "finish", lambda *_: signal.default_int_handler(0, None))
    with pytest.raises(KeyboardInterrupt):
        distrec.train(config, *overrides, quiet=True)
    monkeypatch.undo()
    run = distrec.train(config, *overrides, "train.epochs=3", quiet=True)
    assert [line["model"] for line in history(run.path)] == ["gmf"] * 2 + ["mlp"] * 2 + ["neumf"] * 3


def test_divergence_before_any_checkpoint_leaves_none(config):
    with pytest.raises(DistrecError, match="diverged in epoch 1"):
        distrec.train(config, "train.table_optimizer=sgd", "train.table_lr=1e12", quiet=True)
    assert not checkpoints(config)
    assert not (config["output"] / "metrics.json").exists()


def test_a_checkpoint_refuses_other_settings_but_takes_more_epochs(config, monkeypatch):
    with interrupt(monkeypatch, "step", step=30):
        distrec.train(config, quiet=True)
    with pytest.raises(InputError, match=r"unfinished run that differs: model\.dim was 32 and is now 8"):
        distrec.train(config, "model.dim=8", quiet=True)
    with pytest.raises(InputError, match=r"train\.lr was 0\.001"):
        distrec.train(config, "train.lr=0.1", quiet=True)
    assert len(history(distrec.train(config, "train.epochs=4", "train.patience=0", quiet=True).path)) == 4


@pytest.mark.parametrize("shards_remain", [True, False])
def test_a_checkpoint_refuses_other_data_but_not_a_touched_file(
    own_rows, tmp_path, monkeypatch, shards_remain
):
    (folder := tmp_path / "parts").mkdir()
    (file := folder / "a.csv").write_text("user,item\n1,a\n2,b\n")
    config = own_rows("", path=folder) | {"model": {"name": "mf"}, "train": {"epochs": 3}}
    with interrupt(monkeypatch, "step", step=2):
        distrec.train(config, quiet=True)
    if not shards_remain:
        shutil.rmtree(config["output"] / "prepared")
    file.write_text("user,item\n1,b\n2,a\n")
    with pytest.raises(InputError, match=r"a\.csv has changed"):
        distrec.train(config, quiet=True)
    file.write_text("user,item\n1,a\n2,b\n")
    shutil.copy(file, folder / "b.csv")
    with pytest.raises(InputError, match=r"b\.csv is new"):
        distrec.train(config, quiet=True)
    (folder / "b.csv").unlink()
    first_epoch = history(config["output"])[0]
    assert history(distrec.train(config, quiet=True).path)[0] == first_epoch


def test_a_finished_run_is_never_overwritten(own_rows):
    config = own_rows("user,item\n1,a\n")
    before = files_of(distrec.train(config, quiet=True).path)
    distrec.train(config, "cluster.workers=2", quiet=True)
    with pytest.raises(InputError, match="finished run that differs: seed was 0 and is now 1"):
        distrec.train(config, "seed=1", quiet=True)
    config["data"]["interactions"]["path"].write_text("user,item\n1,b\n")
    with pytest.raises(InputError, match=r"rows-0\.csv has changed"):
        distrec.train(config, quiet=True)
    assert files_of(config["output"]) == before


def test_two_runs_cannot_share_a_folder(config):
    with RunFolder(config["output"]).locked(), pytest.raises(InputError, match="another run is writing"):
        distrec.train(config, quiet=True)


def test_workers_that_outlive_their_command_commit_nothing(config):
    def succeed_the_job(event):
        if "epoch 1" in getattr(event, "activity", ""):
            make_job(config)

    with pytest.raises(DistrecError, match="Another command has taken over"):
        run_job(make_job(config), SingleProcess(), succeed_the_job)
    assert not checkpoints(config)


def test_a_folder_of_the_users_own_files_is_left_alone(config):
    (config["output"] / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="is not a run, and its model would be lost"):
        distrec.train(config, quiet=True)
