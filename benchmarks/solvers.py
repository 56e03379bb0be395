"""The solvers on ml-1m, through the command line: seconds, memory and test metrics.

python benchmarks/solvers.py DATA_FOLDER
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from harness import history, measure

CONFIGS = Path(__file__).parent.parent.resolve() / "conf"
RUNS = [
    ("ncf/ease", "model={name: popular}"),
    ("ncf/ease",),
    ("ncf/ials",),
    ("ml-1m/als", "model.dim=0"),
    *((f"ml-1m/{name}",) for name in ("als", "user_knn", "item_knn", "hosvd", "precon", "tcup")),
    ("ml-1m/tcup", "model.centre=mean", "model.bound=4.2", "model.iterations=200"),
]


def main(data):
    print("| Config | Command, s | Fitting, s | GB | Test |\n|" + "---|" * 5)
    Path("ncf").symlink_to(data / "ncf")
    for number, (name, *overrides) in enumerate(RUNS):
        root = [] if name.startswith("ncf") else [f"data.root={data}"]
        usage = measure("train", CONFIGS / f"{name}.yaml", f"output={number}", *root, *overrides)
        test = json.loads(Path(f"{number}/metrics.json").read_text())["test"]
        scores = ", ".join(f"{key} {test[key]:.4f}" for key in ("rmse", "hr@10", "ndcg@10") if key in test)
        cost = f"{usage.seconds:.1f} | {history(str(number))[0]['seconds']:.1f} | {usage.total:.1f}"
        print(f"| `{' '.join([name, *overrides])}` | {cost} | {scores} |", flush=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        main(folder)
