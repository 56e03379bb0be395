import json
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest
from support import allow_ctrl_c, write_config

from distrec.cli import main


def imported_by(code):
    listing = subprocess.check_output(
        [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True
    )
    return set(listing.split())


def test_train_recommend_predict(config, tmp_path, capsys):
    assert main(["train", write_config(config), "train.epochs=1"]) == 0
    metrics = json.loads((config["output"] / "metrics.json").read_text())
    assert f"{metrics['test']['rmse']:.4f}" in capsys.readouterr().out

    run, rows = str(config["output"]), str(config["data"]["interactions"]["path"])
    assert main(["recommend", run, "--k", "3", "--out", str(tmp_path / "top.parquet")]) == 0
    top = pd.read_parquet(tmp_path / "top.parquet")
    assert (list(top.columns), len(top), top["user"].dtype) == (
        ["user", "item", "rank", "score", "source"],
        900,
        "int64",
    )

    assert main(["predict", run, rows, "--out", str(tmp_path / "new/predicted.csv")]) == 0
    predicted = pd.read_csv(tmp_path / "new/predicted.csv")
    assert predicted.pop("prediction").between(1, 5).all()
    pd.testing.assert_frame_equal(predicted, pd.read_csv(rows))


def test_prepare_prints_its_folder(config, capsys):
    assert main(["prepare", write_config(config)]) == 0
    assert capsys.readouterr().out.startswith(str(config["data"]["cache"]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=1", 'Did you mean "epochs"'),
        ("cluster.workers=49", "at most 48"),
        ("cluster.gpus=1", "GPUs"),
    ],
)
def test_wrong_input_is_one_message_and_status_2(config, capsys, monkeypatch, override, message):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert main(["train", write_config(config), override]) == 2
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("distrec: ")
    assert message in last_line


def test_help_imports_nothing_heavy():
    assert not imported_by("import distrec.cli") & {"torch", "numpy", "pydantic", "pyarrow"}


def test_the_training_core_imports_no_engine():
    assert not imported_by("import distrec.training.worker") & {"ray", "pyspark", "duckdb", "narwhals"}


def test_using_a_run_imports_neither_ray_nor_spark(ranking_run):
    code = f"import distrec; distrec.load({str(ranking_run.path)!r}).recommend([1])"
    assert not imported_by(code) & {"ray", "pyspark"}


@pytest.mark.usefixtures("java")
def test_spark_keeps_off_the_screen_and_is_gone_before_training(config):
    overrides = "data.engine=spark", "data.cache=null", "train.epochs=10000", "train.patience=0"
    command = [sys.executable, "-m", "distrec", "train", write_config(config), *overrides]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c) as process:
        screen = [process.stderr.readline() for _ in range(4)]
        children = process.children()
        process.send_signal(signal.SIGINT)
        screen += process.stderr.readlines()
    assert (process.returncode, children) == (130, [])
    assert "for training" in screen[0]
    assert all("samples/s" in line or "checkpoint" in line for line in screen[3:-1])
    assert "log level" in (config["output"] / "distrec.log").read_text()
