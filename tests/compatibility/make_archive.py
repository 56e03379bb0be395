"""Store one of everything, from generated data, for all later releases to open.

python tests/compatibility/make_archive.py VERSION    # only for a new version: an archive is never made again
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import distrec
from distrec import demo
from distrec.models.registry import MODELS, model_class
from distrec.training.trainer import Trainer

DATA = demo.data_section(Path("files")) | {"engine": "duckdb", "cache": "prepared"}
DATA["items"] |= {"hash_rows": 16}
DATA["split"] = {"method": "last", "validation": 2, "test": 2}
SMALL = dict.fromkeys(["dim", "gmf_dim", "mlp_dim", "width", "memories", "category_dim", "iterations"], 2)
SMALL |= {"layers": [4, 2], "bottom": [4], "length": 4}
STEPS_BEFORE_THE_BREAK = 7  # in the second epoch


def config_for(folder, name, task=None, **options):
    section = model_class(name).Config
    small = {key: value for key, value in SMALL.items() if key in section.model_fields}
    train = {"epochs": 3, "patience": 0, "batch_size": 64, "precision": "fp32"}
    task = task or section.TASKS[0]
    data = DATA | {"interactions": DATA["interactions"] | {"label": "liked" if task == "click" else "rating"}}
    model = {"name": name, **small, **options}
    config = {"output": folder, "task": task, "data": data, "model": model, "train": train}
    return json.loads(json.dumps(config, default=str))


def finished_runs():
    """Of all but the first, only what it takes to use them stays."""
    configs = [
        config_for("runs/whole", "fusion"),
        config_for("runs/ensemble", "fm", members=2, output="ordinal"),
        config_for("runs/clicks", "dlrm", "click"),
        *(config_for(f"runs/{name}", name) for name in MODELS if name != "fusion"),
    ]
    for config in configs:
        run = distrec.train(config, quiet=True)
        yield (
            config["output"],
            {
                "predictions": run.predict("files/rows.csv")["prediction"].to_pylist(),
                "scores": run.recommend([1, 2], k=3)["score"].to_pylist(),
            },
        )
        for child in run.path.iterdir() if config is not configs[0] else ():
            if child.name not in ("model", "config.yaml", "metrics.json"):
                (shutil.rmtree if child.is_dir() else Path.unlink)(child)


def break_off(config):
    step = Trainer.step

    def step_until_the_break(trainer, batch):
        if trainer.tables.step == STEPS_BEFORE_THE_BREAK:
            raise KeyboardInterrupt
        return step(trainer, batch)

    with mock.patch.object(Trainer, "step", step_until_the_break), contextlib.suppress(KeyboardInterrupt):
        distrec.train(config, "train.checkpoint_seconds=1e-9", quiet=True)


def store_everything():
    demo.generate(Path("files"), users=40, items=30, per_user=12)
    Path("files/rows.csv").write_text("user,item\n1,film-0\n2,film-7\n40,film-29\n999,film-1\n3,new\n")
    Path("expected.json").write_text(json.dumps(dict(finished_runs())))
    configs = {
        "unfinished": config_for("unfinished", "fusion"),
        "sweep": config_for("sweep", "mf") | {"tune": {"trials": 3}},
        "comparison": config_for("comparison", "mf")
        | {"compare": {"models": ["popular", "als"], "seeds": 1}},
    }
    for name, config in configs.items():
        Path(f"{name}.yaml").write_text(json.dumps(config))
    break_off("unfinished.yaml")
    distrec.tune("sweep.yaml", quiet=True)
    distrec.compare("comparison.yaml", quiet=True)
    for log in Path().rglob("distrec.log"):
        log.write_text("")


def without_owner(member):
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    with (
        tarfile.open(Path(__file__).parent / f"archives/{int(sys.argv[1])}.tar.xz", "x:xz") as archive,
        tempfile.TemporaryDirectory(prefix="distrec-") as folder,
        contextlib.chdir(folder),
    ):
        store_everything()
        archive.add(".", filter=without_owner)
