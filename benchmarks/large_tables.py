"""DLRM with 8 GB of tables on four workers: the most memory that any one process holds.

python benchmarks/large_tables.py    # needs 30 GB of disk
"""

import contextlib
import json
import tempfile
from pathlib import Path

from harness import measure, save_config

from distrec.synthetic import Clicks, write_log


def report(label, usage):
    largest = sorted(usage.by_process.items(), key=lambda pair: -pair[1])[:3]
    print(
        f"| {label} | {usage.seconds:.0f} | {', '.join(f'{name} {size:.2f}' for name, size in largest)} |",
        flush=True,
    )


def main():
    config = write_log(Clicks(values=1_000_000, skew=2), Path("log").absolute(), 1_600_000)
    config["model"]["dim"] = 128
    config["train"] = {"epochs": 1, "batch_size": 8192, "averaging": 0}
    config["cluster"] = {"workers": 4}
    file = save_config("run", config)

    print("| | Seconds | The largest processes, GB |\n|---|---|---|")
    report("Prepare, train, checkpoint, evaluate and save", measure("train", file))
    print(next(line for line in Path("screen.log").read_text().splitlines() if line.startswith("Plan")))
    print(
        f"{sum(path.stat().st_size for path in Path('run/model/tables').rglob('*')) / 1e9:.2f} GB of weights"
    )
    metrics = json.loads(Path("run/metrics.json").read_text())
    Path("run/metrics.json").unlink()
    report("Load the checkpoint, evaluate and save", measure("train", file))
    assert json.loads(Path("run/metrics.json").read_text()) == metrics
    report(
        "Load the model, and predict 600,000 rows",
        measure("predict", "run", "log/000001.parquet", "--out", "p.parquet"),
    )
    print(metrics["test"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main()
