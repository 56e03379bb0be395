"""One table of 17M x 128, which has over 2^31 values, on one worker: train, stop, resume and predict.

python benchmarks/largest_table.py    # needs 12 GB of memory and 30 GB of disk
"""

import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import DISTREC, measure, save_config

from distrec.synthetic import Clicks, write_log


def main():
    config = write_log(Clicks(categorical=1, numeric=2, values=100_000), Path("log").absolute(), 1_000_000)
    config["data"]["interactions"]["hash_rows"] = 17_000_000
    config["model"]["dim"] = 128
    config["train"] = {"epochs": 2, "batch_size": 4096}
    file = save_config("run", config)

    history = Path("run/history.jsonl")
    with subprocess.Popen([DISTREC, "train", file]) as process:
        while process.poll() is None and not (history.exists() and history.read_text()):
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 143

    usage = measure("train", file)
    assert "Resuming dlrm" in Path("screen.log").read_text()
    test_metrics = json.loads(Path("run/metrics.json").read_text())["test"]
    print(f"Resumed and finished in {usage.seconds:.0f} s with {usage.total:.2f} GB: {test_metrics}")

    usage = measure("predict", "run", "log/000000.parquet", "--out", "predictions.parquet")
    rows = pq.read_table("predictions.parquet")
    predictions, labels = rows["prediction"].to_numpy(), rows["label"].to_numpy()
    log_loss = -np.log(np.where(labels == 1, predictions, 1 - predictions)).mean()
    print(f"Predicted {len(rows):,} rows in {usage.seconds:.0f} s with {usage.total:.2f} GB: {log_loss=:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        main()
