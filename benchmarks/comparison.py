"""What the cases of bench.py share: running either side, and a row of the table."""

import itertools
import json
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from harness import history
from torch.utils._python_dispatch import TorchDispatchMode

import distrec
from distrec.config import load_config
from distrec.data.dataset import PartitionedDataset
from distrec.distributed import SingleProcess
from distrec.models.registry import build_model, model_config, with_model_defaults
from distrec.training.trainer import Trainer

SCRIPTS = Path(__file__).parent.resolve() / "peers"
_LEFT_FACTORS = {"mm": 0, "bmm": 0, "linear": 0, "addmm": 1, "baddbmm": 1}
_runs = itertools.count()


@dataclass(frozen=True)
class Setting:
    data: Path
    peers: Path

    def ml_1m(self, task, model, **split):
        data = {"dataset": "ml-1m", "root": self.data, "split": split, "cache": "cache"}
        return {"output": "run", "task": task, "data": data, "model": model}

    def peer(self, environment, script, *arguments, launcher=(), variables=None):
        """The last line that it prints, as JSON; with the `command`'s seconds."""
        python = self.peers / environment / "bin/python" if environment else sys.executable
        command, started = [python, *launcher, SCRIPTS / script, *map(str, arguments)], time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (variables or {}))
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1]) | {"command": time.perf_counter() - started}


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    """Seconds, or something a second."""
    peer: str
    peers: float
    own: str
    ours: float
    aim: float | None = None
    metric: str = ""
    operations: float = 0
    """In distrec's matrix products, each second. `own` then starts with their precision."""

    def line(self, rates):
        in_seconds = self.unit == "s"
        speeds = [f"{value:,.{2 * in_seconds}f} {self.unit}" for value in (self.peers, self.ours)]
        ratio = self.peers / self.ours if in_seconds else self.ours / self.peers
        share = f"{self.operations / rates[self.own[:4]]:.0%}" if self.operations else ""
        cells = self.work, self.peer, speeds[0], self.own, speeds[1], f"**{ratio:.2f}**", self.aim or ""
        return "| " + " | ".join(map(str, (*cells, self.metric, share))) + " |"


def trained(config, *overrides):
    """A new run, and its samples a second."""
    run = distrec.train(config, *overrides, f"output=run-{next(_runs)}", quiet=True)
    return run, fastest(history(run.path))


def fastest(epochs):
    """Other tenants of a machine can only slow an epoch down."""
    return max(epoch["samples"] / epoch["seconds"] for epoch in epochs)


def metric(name, peers, ours):
    return f"{name} {peers:.4f}, {ours:.4f}"


class _Products(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if (left := _LEFT_FACTORS.get(op.overloadpacket.__name__)) is not None:
            self.operations += 2 * result.numel() * args[left].shape[-1]
        return result


def operations_in(work):
    """Of matrix products. It counts only torch's own, so the work should be in bf16."""
    with _Products() as products:
        work()
    return products.operations


def operations_a_sample(config):
    config = with_model_defaults(load_config(config, ["train.precision=bf16"]))
    lanes = PartitionedDataset(distrec.prepare(config, quiet=True))
    trainer = Trainer(config, build_model(model_config(config.model), lanes.schema), lanes, SingleProcess())
    with closing(trainer):
        batch = next(trainer.iterate_epoch(1))
    sample_count = batch.shape.target_count * (1 + trainer.sampler.negative_count)
    return operations_in(lambda: trainer.step(batch)) / sample_count
