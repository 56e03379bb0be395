"""A first run that needs no data: generated ratings, two Ray workers, and a baseline to compare with."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from distrec import api
from distrec.console import print_metrics
from distrec.storage import atomic

_GENRES = np.array(["action", "comedy", "drama", "horror", "romance", "science"])
_GROUPS = np.array(["student", "parent", "retired", "night owl"])


def generate(folder: Path, users: int = 2000, items: int = 500, per_user: int = 50, seed: int = 0) -> None:
    """Write ratings.csv, users.csv and items.csv, with structure planted in them.

    A user has a taste for each genre, partly shared with their group. They tend to pick, and to rate
    highly, the items that suit it.
    """
    rng = np.random.default_rng(seed)
    group = rng.integers(len(_GROUPS), size=users)
    taste = rng.normal(size=(len(_GROUPS), len(_GENRES)))[group] + rng.normal(size=(users, len(_GENRES)))
    has_genre = rng.random((items, len(_GENRES))) < 0.15
    has_genre[np.arange(items), rng.integers(len(_GENRES), size=items)] = True
    quality = rng.normal(scale=0.4, size=items)
    appeal = 0.6 * taste @ (has_genre / np.linalg.norm(has_genre, axis=1, keepdims=True)).T + quality

    picks = np.argsort(-(1.5 * appeal + rng.gumbel(size=appeal.shape)), axis=1)[:, :per_user]
    order = rng.permutation(picks.size)
    user, item = np.repeat(np.arange(users), per_user)[order], picks.ravel()[order]
    stars = np.rint(2.4 + appeal[user, item] + rng.normal(scale=0.4, size=len(user))).clip(1, 5)

    user_ids, item_ids = np.arange(1, users + 1), np.array([f"film-{index}" for index in range(items)])
    tables: dict[str, dict[str, Any]] = {
        "ratings": {
            "user": user_ids[user],
            "item": item_ids[item],
            "rating": stars,
            "liked": stars >= 4,
            "time": 1_700_000_000 + 60 * np.arange(len(user)),
        },
        "users": {
            "user": user_ids,
            "group": _GROUPS[group],
            "age": 20 + 12 * group + rng.integers(9, size=users),
        },
        "items": {"item": item_ids, "genres": ["|".join(_GENRES[row]) for row in has_genre]},
    }
    for name, columns in tables.items():
        with atomic(folder / f"{name}.csv") as draft:
            pyarrow.csv.write_csv(pa.table(columns), draft)


def data_section(folder: Path) -> dict[str, Any]:
    """The `data` of a config for the generated files."""
    return {
        "interactions": {"path": folder / "ratings.csv", "label": "rating", "time": "time"},
        "users": {"path": folder / "users.csv", "id": "user", "categorical": ["group"], "numeric": ["age"]},
        "items": {"path": folder / "items.csv", "id": "item", "multi": {"genres": "|"}},
    }


def main(folder: Path) -> None:
    print("These ratings are generated, with structure planted in them. They are not real data.", flush=True)
    if not ((files := folder / "data") / "items.csv").exists():
        generate(files)
    config = {
        "task": "rating",
        "data": data_section(files) | {"engine": "duckdb", "cache": folder / "prepared"},
    }
    run = api.train(config, f"output={folder / 'fusion'}", "model.name=fusion", "cluster.workers=2")
    baseline = api.train(config, f"output={folder / 'popular'}", "model.name=popular", quiet=True)

    print("\nOn the test rows (lower is better):", flush=True)
    print_metrics(
        {"fusion, on 2 Ray workers": run.metrics["test"], "each item's mean": baseline.metrics["test"]}
    )
    print("Recommendations, with the predicted rating:")
    for row in run.recommend([1, 2, 3], k=3).to_pylist():
        print("  user {user}  #{rank}  {item:<9} {score:.2f}".format(**row))
    print(f"\nThe run is in {run.path}")


if __name__ == "__main__":
    main(Path("runs/distrec-demo"))
