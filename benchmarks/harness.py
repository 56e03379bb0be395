"""Running the `distrec` command while watching its time and memory."""

import contextlib
import hashlib
import json
import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

DISTREC = Path(sys.executable).with_name("distrec")


@dataclass
class Usage:
    """Memory is the peak in GB, without mapped files, sampled ten times a second."""

    seconds: float = 0.0
    total: float = 0.0
    by_process: dict = field(default_factory=lambda: defaultdict(float))
    """By name; of several with one name, the largest."""


def measure(*arguments, environment=None):
    command, usage = [DISTREC, *map(str, arguments)], Usage()
    started = time.perf_counter()
    with (
        Path("screen.log").open("w") as screen,
        psutil.Popen(command, env=os.environ | (environment or {}), stdout=screen, stderr=screen) as process,
    ):
        family = [process]
        for tick in range(sys.maxsize):
            with contextlib.suppress(psutil.NoSuchProcess):
                family = family if tick % 10 else [process, *process.children(recursive=True)]  # it is slow
                sizes = [(member.name(), member.memory_info()) for member in family]
                sizes = [(name, (memory.rss - memory.shared) / 1e9) for name, memory in sizes]
                usage.total = max(usage.total, sum(size for _, size in sizes))
                for name, size in sizes:
                    usage.by_process[name] = max(usage.by_process[name], size)
            with contextlib.suppress(psutil.TimeoutExpired):
                assert process.wait(0.1) == 0, Path("screen.log").read_text()
                break
    usage.seconds = time.perf_counter() - started
    return usage


def save_config(name, config):
    """With `name` as its output."""
    (file := Path(f"{name}.yaml")).write_text(json.dumps(config | {"output": name}, default=str))
    return file


def large_ratings():
    """Writes large.csv, of 10M generated rows, and returns a config for it."""
    from distrec.synthetic import Ratings, write_log

    config = write_log(Ratings(users=200_000, items=50_000), Path("log").absolute(), 10_000_000)
    pyarrow.csv.write_csv(pyarrow.parquet.read_table("log"), "large.csv")
    config["data"]["interactions"]["path"] = "large.csv"
    return config


def export_rows(config, file):
    """So that a peer gets the same split: for each part, user and item from 0, in time order; and labels.

    Each attribute is a sparse matrix, as the three arrays of its CSR form.
    """
    import distrec
    from distrec.data.dataset import PartitionedDataset
    from distrec.data.schema import Part

    lanes, rows, labels = PartitionedDataset(distrec.prepare(config, quiet=True)), {}, {}
    for part in Part:
        table = pa.Table.from_batches(lanes.rows(part))
        rows[part.key] = np.column_stack([table["user"], table["item"]]).astype(np.int64) - 1
        labels |= {f"{part.key}_{n}s": table[n] for n in ("label", "time") if n in table.column_names}
    shape, features, attributes = np.concatenate([*rows.values()]).max(axis=0) + 1, lanes.features, {}
    fields = [field for field in lanes.schema.fields.values() if field.kind != "id"]
    users, items = (np.arange(1, count + 1) for count in shape)
    inputs = features.query_inputs(fields, pa.record_batch({"user": users}), Part.TRAIN)
    for name, bags in (inputs | features.item_inputs(fields, items)).items():
        prefix = f"{lanes.schema.fields[name].side}.{name}"
        attributes |= {f"{prefix}.{array}": getattr(bags, array) for array in ("weights", "ids", "offsets")}
    np.savez(file, shape=shape, **rows, **labels, **attributes)


def history(run):
    return [json.loads(line) for line in Path(run, "history.jsonl").read_text().splitlines()]


def digests(folder):
    found = {}
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            found[path.relative_to(folder)] = hashlib.file_digest(file, "sha256").hexdigest()
    assert found
    return found
