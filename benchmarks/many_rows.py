"""10M against 100M rows with the same tables: the time for each row, and a training worker's memory.

python benchmarks/many_rows.py [ranking] [click]    # needs 30 GB of disk
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from harness import history, measure, save_config

from distrec.synthetic import Clicks, Ratings, write_log

CASES = {
    "ranking": (Ratings(), {"name": "mf", "dim": 32}),
    "click": (Clicks(categorical=6, numeric=3, values=100_000), {"name": "dlrm", "dim": 16, "layers": [64]}),
}


def run(task, rows):
    log, model = CASES[task]
    config = write_log(log, Path("log").absolute(), rows) | {"task": task, "model": model}
    config |= {
        "train": {"epochs": 1, "batch_size": 16_384},
        "cluster": {"workers": 2},
        "eval": {"candidates": 20},
    }
    file = save_config("run", config)
    preparing, training = measure("prepare", file), measure("train", file)
    [epoch] = history("run")
    times = [1e6 * seconds / rows for seconds in (preparing.seconds, epoch["seconds"])]
    worker = max(size for name, size in training.by_process.items() if name.startswith("ray::RayTrainW"))
    for folder in ("log", "run"):
        shutil.rmtree(folder)
    return [*times, sum(times), worker, preparing.total]


def main(tasks):
    print("| Task | Rows | Prepare, µs a row | Epoch | Both | Worker, GB | Prepare, GB |\n|" + "---|" * 7)
    for task in tasks:
        small, large = run(task, 10_000_000), run(task, 100_000_000)
        ratios = [after / before for before, after in zip(small, large, strict=True)]
        for label, figures in (("10M", small), ("100M", large), ("ratio", ratios)):
            print(f"| {task} | {label} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main(sys.argv[1:] or CASES)
