"""What several test files share."""

import json
import os
import pickle
import signal
import socket
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import distrec
from distrec.config import load_config
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part
from distrec.data.summary import Summary
from distrec.distributed import TorchDistributed
from distrec.embeddings.checkpoint import StoredRows
from distrec.models.registry import build_model, model_class, model_config, with_model_defaults
from distrec.preprocess.recipe import Recipe
from distrec.run_folder import Job, RunFolder
from distrec.storage import files_in, locate
from distrec.training.trainer import Trainer
from distrec.training.worker import run_job


def prepared_lanes(config, *overrides):
    return PartitionedDataset(distrec.prepare(config, *overrides, quiet=True))


def summary_of(lanes):
    return Summary.load(lanes.features.folder)


def split_for(name):
    """As an override."""
    latest = model_class(name).Config.IS_SEQUENTIAL
    return "data.split={method: last, test: 2}" if latest else "data.split={}"


def make_job(config, *overrides):
    resolved = with_model_defaults(load_config(config, overrides))
    prepared, run = distrec.prepare(resolved, quiet=True), RunFolder(locate(resolved.output))
    owner = run.claim(resolved, prepared.name, lambda earlier: []).owner_of(run.path)
    whole = Recipe.of(resolved).for_refit(resolved)
    return Job(resolved, prepared, run, owner, prepared.parent / whole.fingerprint if whole else None)


def pairs(lanes, part):
    """The (user, item) of a part's rows, with the user's own ids."""
    rows = pa.Table.from_batches(lanes.rows(part))
    ids = (
        lanes.features.vocabulary(side).decode(rows[side].to_numpy()).to_pylist() for side in ("user", "item")
    )
    return list(zip(*ids, strict=True))


def as_matrix(bags, rows):
    """[examples, rows]: the weight with which each example has each row."""
    matrix = np.zeros((len(bags), rows))
    np.add.at(matrix, (bags.owners, bags.ids), bags.weights)
    return matrix


def pairs_by_part(lanes):
    return [sorted(pairs(lanes, part)) for part in Part]


def stored_weights(folder, rows, array="weights"):
    if folder.name == "dense":
        return safetensors.torch.load_file(folder.with_suffix(".safetensors"))[array][None]
    return StoredRows(folder).take(array, torch.arange(rows).numpy())


def files_of(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


def history(run_path):
    return [json.loads(line) for line in (run_path / "history.jsonl").read_text().splitlines()]


def assert_same_weights(*run_paths):
    """Within 1e-9, however the rows are spread over files."""

    def weights(model):
        found = safetensors.torch.load_file(model / "dense.safetensors")
        for table in (model / "tables").iterdir():
            stored = StoredRows(table)
            found[table.name] = stored_weights(table, stored.row_count)
        return found

    torch.testing.assert_close(*(weights(path / "model") for path in run_paths), rtol=0, atol=1e-9)


def trainer_for(job, communicator, execution=None):
    lanes = PartitionedDataset(job.prepared, communicator.rank, communicator.world_size)
    model = build_model(model_config(job.config.model), lanes.schema)
    return Trainer(job.config, model, lanes, communicator, execution=execution), model


def whole_jobs(communicator, *jobs):
    for job in jobs:
        run_job(job, communicator)


@contextmanager
def interrupt(monkeypatch, method, step):
    """In the block, `Trainer.method` does its work and is then interrupted, once `step` is reached."""
    original = getattr(Trainer, method)

    def interrupted(trainer, *arguments):
        result = original(trainer, *arguments)
        if trainer.tables.step >= step:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Trainer, method, interrupted)
        yield


def require(condition, reason):
    """CI has everything, so there nothing is skipped."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def on_workers(count, function, *arguments):
    """Call `function(collectives, *arguments)` on `count` gloo processes, and return each one's result."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_be_worker, (count, Path(folder), function, arguments), count)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _be_worker(rank, count, folder, function, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=count)
    (folder / str(rank)).write_bytes(pickle.dumps(function(TorchDistributed(), *arguments)))
    dist.barrier()
    dist.destroy_process_group()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(look, seconds=180):
    """Its first true result."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return found


def allow_ctrl_c():
    """For a child process: tests that were started in the background would hand it an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def write_config(config):
    path = config["output"].with_suffix(".yaml")
    path.write_text(json.dumps(config, default=str))
    return str(path)
