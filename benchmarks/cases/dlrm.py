"""DLRM with 26 large tables beside TorchRec: the same model, optimizers and rows."""

import shutil
from pathlib import Path

import numpy as np
import torch
from comparison import Row, fastest, metric, operations_a_sample, trained
from harness import history
from machine import PRECISIONS

import distrec
from distrec.config import TrainConfig
from distrec.data.batch_builder import BatchBuilder
from distrec.data.capacities import Capacities
from distrec.data.chunk_reader import ChunkReader
from distrec.data.dataset import PartitionedDataset
from distrec.data.sampler import Sampler
from distrec.distributed import SingleProcess
from distrec.kernels.interface import get_kernels
from distrec.synthetic import Clicks, write_log

BATCH, STEPS, EPOCHS = 4096, 30, 3
MODEL = {"name": "dlrm", "dim": 64, "bottom": [512, 256], "layers": [512, 256]}
TRAIN = {"batch_size": BATCH, "epochs": EPOCHS, "averaging": 0, "l2": 0, "unknown_share": 0}
ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}  # as distrec's


def export_batches(config, file):
    """The peer gets its batches ready-made, in memory."""
    dataset, device = PartitionedDataset(distrec.prepare(config, quiet=True)), torch.device("cpu")
    fields = dataset.schema.context
    sampler = Sampler(dataset, fields, TrainConfig(**TRAIN), 0, SingleProcess())
    raw_chunk = ChunkReader(sampler, pins_memory=False).read(1, range(STEPS))
    chunk = BatchBuilder(sampler, torch.float64, device, get_kernels(device)).build(
        raw_chunk, Capacities(False)
    )
    np.savez(
        file,
        ids=torch.stack([chunk.inputs[field.name].ids.long() for field in fields if not field.scale], dim=1),
        numbers=torch.stack([chunk.inputs[field.name].weights for field in fields if field.scale], dim=1),
        labels=chunk.targets.labels[..., 0],
    )


def torchrec(setting, workers, precision):
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={workers}", "--master-addr=127.0.0.1"
    arguments = "torchrec_dlrm.py", "batches.npz", precision, EPOCHS
    return setting.peer("torchrec", *arguments, launcher=launcher, variables=ALLOCATOR)["epochs"]


def rows(setting):
    config = write_log(Clicks(), Path("clicks").absolute(), BATCH * STEPS)
    config["data"]["interactions"]["hash_rows"] = 400_000
    config["data"] |= {"split": {"validation": 0, "test": 0}, "cache": "cache"}
    config |= {"output": "run", "model": MODEL, "train": TRAIN}
    export_batches(config, "batches.npz")
    operations = operations_a_sample(config)
    pairs = dict.fromkeys([("fp32", PRECISIONS[0]), *((precision, precision) for precision in PRECISIONS)])
    for workers in (1, 2):
        peers, ours = {}, {}
        for precision in PRECISIONS:
            peers[precision] = torchrec(setting, workers, precision)
            run, _ = trained(config, f"train.precision={precision}", f"cluster.workers={workers}")
            ours[precision] = history(run.path)
            shutil.rmtree(run.path)  # gigabytes
        for theirs, own in pairs:
            quality, rate = (
                metric("First loss", peers[theirs][0]["loss"], ours[own][0]["loss"]),
                fastest(ours[own]),
            )
            speeds = f"TorchRec, {theirs}", fastest(peers[theirs]), own, rate
            work = f"DLRM training, {workers} worker{'s' * (workers > 1)}"
            yield Row(work, "samples/s", *speeds, 1.3 if theirs == own else 2, quality, operations * rate)
