"""Large generated logs for benchmarks, with skewed ids and a planted signal, written in bounded memory.

python -m distrec.synthetic clicks|ratings FOLDER ROWS    # prints a config for them
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from distrec.data.bags import Indices
from distrec.randomness import make_key, uniforms
from distrec.storage import Place, atomic, children, locate

_ROWS_PER_FILE = 1_000_000
_FACTORS = 4


@dataclass(frozen=True)
class Clicks:
    """Criteo's layout. The logit has a term for each number and category, and a product for each pair."""

    categorical: int = 26
    numeric: int = 13
    values: int = 400_000
    """In each categorical column, at most."""
    skew: float = 4.0

    def rows(self, count: int, first: int, rng: np.random.Generator) -> dict[str, Any]:
        columns, logits = {}, np.full(count, -1.5)
        for index in range(self.numeric):
            size = rng.normal(size=count)
            columns[f"n{index}"] = np.floor(np.exp(2 + 1.5 * size)).astype(np.int64)  # a long-tailed count
            logits += size * _planted("weight", np.array([index])) * self.numeric**-0.5
        previous = np.zeros(count)
        for index in range(self.categorical):
            ids = columns[f"c{index}"] = _skewed(count, self.values, self.skew, rng)
            factor = _planted(f"factor {index}", ids)
            logits += (_planted(f"bias {index}", ids) + factor * previous) * self.categorical**-0.5
            previous = factor
        return {"label": (rng.random(count) < 1 / (1 + np.exp(-logits))).astype(np.int8), **columns}

    def config(self, folder: Place) -> dict[str, Any]:
        columns = {
            "numeric": [f"n{index}" for index in range(self.numeric)],
            "categorical": [f"c{index}" for index in range(self.categorical)],
        }
        interactions = {"path": str(folder), "label": "label", **columns}
        return {"task": "click", "data": {"interactions": interactions}, "model": {"name": "dlrm"}}


@dataclass(frozen=True)
class Ratings:
    """From 1 to 5 stars, by a bias for the user and for the item, four factors, and noise."""

    users: int = 500_000
    items: int = 100_000

    def rows(self, count: int, first: int, rng: np.random.Generator) -> dict[str, Any]:
        users, items = _skewed(count, self.users, 2, rng), _skewed(count, self.items, 3, rng)
        stars = 3.4 + 0.4 * (_planted("user", users) + _planted("item", items)) + rng.normal(0, 0.5, count)
        for factor in range(_FACTORS):
            stars += 0.3 * _planted(f"user {factor}", users) * _planted(f"item {factor}", items)
        times = 1_500_000_000 + first + np.arange(count)
        return {
            "user": users,
            "item": items,
            "rating": stars.round().clip(1, 5).astype(np.int8),
            "time": times,
        }

    def config(self, folder: Place) -> dict[str, Any]:
        interactions = {"path": str(folder), "label": "rating", "time": "time"}
        return {"task": "rating", "data": {"interactions": interactions}, "model": {"name": "mf"}}


def write_log(log: Clicks | Ratings, folder: Place, rows: int, seed: int = 0) -> dict[str, Any]:
    """Write Parquet files, and return a config for them that lacks only `output`."""
    for number, first in enumerate(range(0, rows, _ROWS_PER_FILE)):
        columns = log.rows(min(_ROWS_PER_FILE, rows - first), first, np.random.default_rng([seed, number]))
        with atomic(folder / f"{number:06}.parquet") as draft:
            pq.write_table(pa.table(columns), draft)
    return log.config(folder)


def _skewed(count: int, values: int, skew: float, rng: np.random.Generator) -> Indices:
    """A power law: the first share s of the values takes s^(1/skew) of the rows."""
    return (values * rng.random(count) ** skew).astype(np.int64)


def _planted(name: str, ids: Indices) -> NDArray[np.float64]:
    """A number for each id, of mean 0 and variance 1, with no table behind it."""
    return (uniforms(make_key("planted", name), ids) - 0.5) * 12**0.5


def main() -> None:
    logs: dict[str, Callable[[], Clicks | Ratings]] = {"clicks": Clicks, "ratings": Ratings}
    parser = argparse.ArgumentParser(description="Write a generated log, and print a config for it.")
    parser.add_argument("kind", choices=logs)
    parser.add_argument("folder", type=locate, help="a new folder")
    parser.add_argument("rows", type=int)
    options = parser.parse_args()
    if children(options.folder):
        parser.error(f"{options.folder} is not empty")
    config = write_log(logs[options.kind](), options.folder, options.rows)
    print(json.dumps({"output": f"runs/{options.kind}", **config}))


if __name__ == "__main__":
    main()
