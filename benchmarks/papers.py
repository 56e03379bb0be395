"""The experiments of conf/papers, cut down to what two cores can run.

python benchmarks/papers.py DATA_FOLDER RESULTS_FOLDER [EXPERIMENT ...]    # run again to go on

Each model is tuned once, on ml-100k's validation rows, and keeps those settings everywhere else. The small
sets get three seeds, and ml-1m gets one. `ncf` and `long_short` run on ml-100k, unless given as `ncf:ml-1m`.
"""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import distrec
from distrec.config import load_config
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part

CONFIGS = Path(__file__).parent.parent / "conf/papers"
SMALL_SETS = ["ml-100k", "ml-latest-small", "filmtrust"]


def models_of(paper):
    return [
        {"label": model["name"]} | model for model in load_config(CONFIGS / f"{paper}.yaml").compare.models
    ]


def compare(paper, step, dataset, *overrides, **section):
    section = {"tune": False, "seeds": 1 if dataset == "ml-1m" else 3} | section
    places = f"output={RESULTS / paper / step}", f"data.root={DATA}", f"data.cache={RESULTS / 'prepared'}"
    own = (f"compare.{key}={json.dumps(value)}" for key, value in section.items())
    return distrec.compare(CONFIGS / f"{paper}.yaml", *places, f"data.dataset={dataset}", *overrides, *own)


def tuned(paper, models, step="tuning", **grid):
    """By label, the models with their best values."""
    entries = compare(paper, step, "ml-100k", models=models, grid=grid, tune=True, seeds=1).table.to_pylist()
    found = {model["label"]: model | {"train": dict(model.get("train", {}))} for model in models}
    for entry in entries:
        for key, value in json.loads(entry.get("tuned") or "{}").items():
            section, _, option = key.partition(".")
            model = found[entry["model"]]
            (model if section == "model" else model["train"])[option] = value
    print(*(found[entry["model"]] for entry in entries), sep="\n")
    return {entry["model"]: found[entry["model"]] for entry in entries}


def show(title, result, *metrics):
    def cell(entry, name):
        if (value := entry[name]) is None or not isinstance(value, float):
            return "" if value is None else str(value)
        return f"{value:.4f}" + (f" ± {margin:.4f}" if (margin := entry.get(f"{name}_margin")) else "")

    names = [
        "model",
        *(name for name in result.table.column_names if "." in name),
        *metrics,
        "best",
        "p_value",
    ]
    print(f"\n{title}\n| {' | '.join(names)} |\n|" + "---|" * len(names))
    for entry in result.table.to_pylist():
        print(f"| {' | '.join(cell(entry, name) for name in names)} |", flush=True)


def fusion():
    plain = {"model.history": [False]}
    best = tuned("fusion", models_of("fusion"), **plain)
    for dataset in (*SMALL_SETS, "ml-1m"):
        grid = plain | {"data.split.test": [0.2] if dataset == "ml-1m" else [0.2, 0.5, 0.8]}
        result = compare("fusion", dataset, dataset, models=[*best.values()], grid=grid)
        show(dataset, result, "rmse", "mae", "epoch_seconds")
    for paper in ("fusion-size", "fusion-branches"):
        show(
            paper,
            compare(paper, "ml-100k", "ml-100k", models=[best["fusion"]]),
            "rmse",
            "mae",
            "epoch_seconds",
        )


def ncf(dataset="ml-100k"):
    models = models_of("ncf")
    best = tuned("ncf", [m for m in models if m["label"].endswith(" 32") and not m.get("pretrain")])
    models = [model | {"train": best[f"{model['name']} 32"]["train"]} for model in models]
    models = [model for model in models if dataset != "ml-1m" or model["label"].endswith(" 32")]
    show(dataset, compare("ncf", dataset, dataset, models=models), "hr@10", "ndcg@10")


def liked_precision(path, k=10):
    """The paper's precision: of the items with the highest predicted ratings, the share that the user has
    rated 4 or more in the test rows. `recommend` would leave those out.
    """
    lanes, run = (
        PartitionedDataset(distrec.prepare(Path(path, "config.yaml"), quiet=True)),
        distrec.load(path),
    )

    def rows(part):
        table = pa.Table.from_batches(lanes.rows(part))
        ids = {
            side: lanes.features.vocabulary(side).decode(table[side].to_numpy()) for side in ("user", "item")
        }
        return pa.table(ids | {"label": table["label"]})

    train, validation, test = map(rows, Part)
    users, items = pc.unique(test["user"]), pc.unique(train["item"])
    pairs = pa.table(
        {"user": users.to_numpy().repeat(len(items)), "item": pa.concat_arrays([items] * len(users))}
    )
    unseen = pairs.join(pa.concat_tables([train, validation]), ["user", "item"], join_type="left anti")
    scored = run.predict(unseen).to_pandas().sort_values(["prediction", "item"], ascending=False)
    lists = scored.groupby("user").head(k).merge(test.to_pandas())
    return (lists["label"] >= 4).sum() / (k * len(users))


def genre():
    models = [*tuned("genre", models_of("genre"), **{"model.neighbours": [30]}).values()]
    optimizers = [*tuned("kernel-adam", models_of("kernel-adam")).values()]
    for dataset in ("ml-100k", "ml-1m"):
        show(dataset, result := compare("genre", dataset, dataset, models=models), "mae", "rmse")
        for run in result.runs.to_pylist() if dataset == "ml-100k" else ():
            if run["seed"] == 0:
                print(run["model"], run["model.neighbours"], f"precision {liked_precision(run['run']):.4f}")
        show(dataset, compare("kernel-adam", dataset, dataset, models=optimizers), "mae", "rmse", "seconds")


def long_short(dataset="ml-100k"):
    models = models_of("long-short")
    best = tuned("long-short", [model for model in models if model["label"] == model["name"]])
    models = [best[model["name"]] | model for model in models]
    show(dataset, compare("long-short", dataset, dataset, models=models), "hr@10", "ndcg@10", "seconds")


def tcup():
    top = [f"{name}@10" for name in ("precision", "recall", "f1", "fpr", "accuracy")]
    for task, metrics in (
        ("rating", ["rmse", "mae"]),
        ("ranking", [*top, *(f"f1@{k}" for k in (1, 5, 20, 50, 100))]),
    ):
        models = [*tuned("tcup", models_of("tcup"), f"tuning-{task}", task=[task]).values()]
        for dataset in SMALL_SETS[:2]:
            result = compare("tcup", f"{dataset}-{task}", dataset, models=models, grid={"task": [task]})
            show(f"{dataset}, {task}", result, *metrics)


if __name__ == "__main__":
    DATA, RESULTS = (Path(argument).resolve() for argument in sys.argv[1:3])
    experiments = {function.__name__: function for function in (fusion, ncf, genre, long_short, tcup)}
    for name in sys.argv[3:] or experiments:
        experiment, *dataset = name.split(":")
        experiments[experiment](*dataset)
