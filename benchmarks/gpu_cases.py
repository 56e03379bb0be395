"""The measurements of gpu.py. Each case yields lines of its report."""

import dataclasses
import itertools
import math
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from gpu_data import MLPERF_TABLES, ClickDataset
from peers.plain_loops import PLAIN_LOOPS

from distrec.config import load_config
from distrec.data.capacities import Capacities
from distrec.data.dataset import PartitionedDataset
from distrec.data.jagged import SingleIds
from distrec.data.schema import Field, Part
from distrec.distributed import SingleProcess, TorchDistributed
from distrec.embeddings.collection import EmbeddingCollection, TableOptimizers
from distrec.embeddings.input_dist import index_inputs
from distrec.embeddings.optimizer import SparseOptimizer
from distrec.embeddings.sharding_plan import Placement
from distrec.embeddings.table import Table
from distrec.evaluation.evaluator import Evaluator
from distrec.kernels.interface import get_kernels
from distrec.kernels.tensors import map_tensors
from distrec.models.registry import build_model, model_config, with_model_defaults
from distrec.preprocess.prepare import prepare_data
from distrec.preprocess.recipe import Recipe
from distrec.synthetic import Ratings, write_log
from distrec.training.trainer import Execution, Trainer

DLRM = {"name": "dlrm", "dim": 64, "bottom": [512, 256], "layers": [512, 256]}
MLPERF = DLRM | {
    "dim": 128,
    "layers": [1024, 1024, 512, 256],
    "interaction": "dcn",
    "cross_layers": 3,
    "rank": 512,
}
NEUMF = {"name": "neumf", "gmf_dim": 64, "mlp_dim": 128, "layers": [128, 64]}
SASREC = {"name": "sasrec", "dim": 64, "blocks": 2, "heads": 2, "length": 200, "dropout": 0.2}
# By name: the task, the model and the batch size. NeuMF has 5 samples per row.
WORKLOADS = {
    "dlrm": ("click", DLRM, 65_536),
    "mlperf": ("click", MLPERF, 6912),
    "neumf": ("ranking", NEUMF, 2**20 // 5),
    "sasrec": ("ranking", SASREC, 128),
}


def make_config(task, model, **train):
    data = {"interactions": {"path": "unused", "label": "label"}, "split": {"method": "last"}}
    train = {"epochs": 10**6} | train
    return with_model_defaults(
        load_config({"output": "run", "task": task, "data": data, "model": model, "train": train})
    )


@dataclasses.dataclass
class Benchmark:
    """All sizes are divided by `divisor`, which is above 1 only to test this script."""

    directory: Path
    device: torch.device
    divisor: int = 1
    profiles: bool = False
    dlrm_rate: float = math.nan

    def shrink(self, size):
        return max(2, size // self.divisor)

    def write_dataset(self, name, executor):
        criteo_tables = [(self.shrink(400_000), 1)] * 26
        if name in ("neumf", "sasrec"):
            user_count, item_count, row_count = (
                (140_000, 27_000, 10**7) if name == "neumf" else (6040, 3706, 10**6)
            )
            log = Ratings(10 * self.shrink(user_count // 10), 10 * self.shrink(item_count // 10))
            config = write_log(log, self.directory / f"{name}-log", self.shrink(row_count))
            config["data"]["split"] = {"validation": 0, "test": 0}
            config = with_model_defaults(load_config(config | {"output": "run", "task": "ranking"}))
            prepared = prepare_data(
                Recipe.of(config), config.data, self.directory / "cache", self.directory / "log"
            )
            (self.directory / name).symlink_to(prepared)
            return
        mlperf_tables = [
            (self.shrink(min(row_count, 4_000_000)), id_count) for row_count, id_count in MLPERF_TABLES
        ]
        datasets = {
            "dlrm": ClickDataset(criteo_tables, 48, self.shrink(2**21 // 48)),
            "dlrm_large": ClickDataset(criteo_tables, 240, self.shrink(833_334), distinct_partition_count=80),
            "mlperf": ClickDataset(mlperf_tables, 48, self.shrink(6912 * 3)),
        }
        datasets[name].write(self.directory / name, executor)

    def make_trainer(self, workload, dataset=None, communicator=None, forces_exchange=False, **train):
        task, model, batch_size = WORKLOADS[workload]
        config = make_config(task, model, **{"batch_size": self.shrink(batch_size)} | train)
        dataset = dataset or PartitionedDataset(self.directory / workload)
        execution = dataclasses.replace(
            Execution.from_device(self.device, config.train), forces_exchange=forces_exchange
        )
        model = build_model(model_config(config.model), dataset.schema)
        return Trainer(
            config, model, dataset, communicator or SingleProcess(self.device), execution=execution
        )

    def measure_step_seconds(self, steps):
        """Return the mean over 3 seconds, after a warm-up of 1.5 seconds that drains prefetched batches."""

        def run_for(seconds):
            start_time, step_count = time.perf_counter(), 0
            while not step_count or time.perf_counter() - start_time < seconds / self.divisor:
                loss = next(steps)
                step_count += 1
            assert loss.isfinite().all().item()  # It waits for the device.
            return (time.perf_counter() - start_time) / step_count

        for seconds in (0, 1.5):
            run_for(seconds)
        step_seconds = run_for(3)
        if self.profiles:
            print_profile(steps)
        return step_seconds

    def measure_trainer(self, make_trainer):
        """Return the samples per second, with reading and indexing, and a note on the memory."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with closing(make_trainer()) as trainer:
            step_seconds = self.measure_step_seconds(iterate_steps(trainer))
        rate = trainer.sampler.sample_count / trainer.sampler.step_count / step_seconds
        if self.device.type != "cuda":
            return rate, ""
        table_bytes = sum(array.nbytes for group in trainer.tables.groups for array in group.state.values())
        planned_bytes = table_bytes + sum(trainer.buffers.values())
        peak_bytes = torch.cuda.max_memory_reserved()
        return rate, f"{peak_bytes / 1e9:.1f} GB reserved, {planned_bytes / 1e9:.1f} GB planned"

    def start_plain_loop(self, workload):
        dataset = PartitionedDataset(self.directory / workload)
        return PLAIN_LOOPS[workload](dataset, self.shrink(WORKLOADS[workload][2]), self.device)

    def compile_plain_loop(self, workload):
        """Fill the cache of `torch.compile`, in a process of its own."""
        next(self.start_plain_loop(workload)[0])

    def compare_with_plain_loop(self, workload):
        rate, memory = self.measure_trainer(partial(self.make_trainer, workload))
        self.dlrm_rate = rate if workload == "dlrm" else self.dlrm_rate
        yield f"{workload}: {rate:,.0f} samples/s; {memory}"
        steps, sample_count = self.start_plain_loop(workload)
        plain_rate = sample_count / self.measure_step_seconds(steps)
        yield f"{workload}, plain loop: {plain_rate:,.0f} samples/s; speedup {rate / plain_rate:.2f}"

    def measure_forced_exchange(self):
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            communicator = TorchDistributed(self.device)
            rate, memory = self.measure_trainer(partial(self.make_trainer, "dlrm", None, communicator, True))
        finally:
            dist.destroy_process_group()
        yield f"dlrm, forced exchange: {rate:,.0f} samples/s, {rate / self.dlrm_rate:.0%} of dlrm; {memory}"

    def measure_large_dataset(self):
        dataset = PartitionedDataset(self.directory / "dlrm_large")
        rate, memory = self.measure_trainer(partial(self.make_trainer, "dlrm", dataset))
        row_count = dataset.manifest.rows(Part.TRAIN)
        yield f"{row_count:,} rows: {rate:,.0f} samples/s, {rate / self.dlrm_rate:.0%} of dlrm; {memory}"

    def measure_mlperf(self):
        rate, memory = self.measure_trainer(partial(self.make_trainer, "mlperf", averaging=0, l2=0))
        yield f"MLPerf's DLRM-DCNv2 shape: {rate:,.0f} samples/s; {memory}"

    def compare_batch_sizes(self):
        """Train one epoch on the distinct partitions of the large dataset."""
        dataset = PartitionedDataset(self.directory / "dlrm_large")
        dataset.owned = range(80)
        dataset.manifest.lane_rows[80:] = [(0, 0, 0)] * 160
        for batch_size in (self.shrink(8192), "auto"):
            with closing(self.make_trainer("dlrm", dataset, batch_size=batch_size, epochs=1)) as trainer:
                start_time = time.perf_counter()
                for batch in itertools.islice(
                    trainer.iterate_epoch(1), self.shrink(trainer.sampler.step_count)
                ):
                    loss = trainer.step(batch)
                assert loss.isfinite().item()
            training_time = time.perf_counter()
            evaluator = Evaluator(make_config("click", DLRM), dataset, trainer.communicator)
            metrics = evaluator.evaluate(trainer.search(), Part.VALIDATION)
            yield (
                f"dlrm, batch_size={batch_size} ({trainer.sampler.batch_size:,}): "
                f"an epoch of {trainer.sampler.example_count:,} rows in {training_time - start_time:.1f} s; "
                f"{metrics['rows']:,} validated in {time.perf_counter() - training_time:.2f} s, "
                f"log loss {metrics['logloss']:.5f}, AUC {metrics['auc']:.5f}"
            )

    def measure_fbgemm_shape(self, step_count=16):
        """Time the indexing, the lookup and the SGD update. Each ID has its own fp32 output and gradient."""
        row_count, id_count = self.shrink(1_677_721), self.shrink(104_857)
        fields = [
            Field(name=f"c{n}", side="context", kind="categorical", column="c", rows=row_count)
            for n in range(10)
        ]
        kernels, optimizer = get_kernels(self.device), SparseOptimizer("sgd", 0.01)
        tables = EmbeddingCollection(
            [Table(field, "vector", 128) for field in fields],
            {field.name: Placement("replicated", row_count, 1) for field in fields},
            TableOptimizers(optimizer),
            (),
            SingleProcess(self.device),
            kernels,
            seed=0,
            dtype=torch.float32,
        )
        random = np.random.default_rng(0)
        # A continuous power law with the exponent 1.05, over rows in random order.
        ranks = (1 + random.random((10, step_count, id_count)) * (row_count**-0.05 - 1)) ** (-1 / 0.05)
        ids = torch.tensor(
            random.permutation(row_count)[ranks.astype(np.int64) - 1], dtype=torch.int32, device=self.device
        )
        inputs = {field.name: SingleIds(field_ids) for field, field_ids in zip(fields, ids, strict=True)}
        pooled, gradients = torch.randn(2, id_count, 10 * 128, device=self.device)
        hyperparameters = torch.tensor(
            optimizer.get_hyperparameters(1), dtype=torch.float64, device=self.device
        )

        def iterate_chunks():
            while True:
                lookup = index_inputs(tables.layouts[0], inputs, None, Capacities(True), kernels).lookup
                for step in range(step_count):
                    lookups = [map_tensors(lambda tensor, step=step: tensor[step], lookup)]
                    tables.forward(lookups, [pooled])
                    tables.backward(lookups, [pooled], [gradients], [hyperparameters])
                yield pooled[0]

        step_seconds = self.measure_step_seconds(iterate_chunks()) / step_count
        unique_count = sum(len(field_ids[0].unique()) for field_ids in ids)
        yield f"FBGEMM's shape, {10 * id_count:,} IDs, {unique_count:,} unique: {1e3 * step_seconds:.3f} ms"

    def check_determinism(self):
        for workload in ("dlrm", "neumf", "sasrec"):
            results = []
            for _ in range(2):
                with closing(self.make_trainer(workload)) as trainer:
                    list(itertools.islice(iterate_steps(trainer), self.shrink(40)))
                results.append(
                    [
                        trainer.dense.state["weights"],
                        *(shard["weights"] for shard in trainer.tables.shards.values()),
                    ]
                )
            torch.testing.assert_close(*results, rtol=0, atol=0)
            yield f"{workload}: two runs have the same bits"


def iterate_steps(trainer):
    return (trainer.step(batch) for epoch in itertools.count(1) for batch in trainer.iterate_epoch(epoch))


def print_profile(steps, step_count=32):
    """Print the microseconds per step, and the launches per step, of the slowest kernels."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        list(itertools.islice(steps, step_count))
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    print(f"    {sum(event.self_device_time_total for event in events) / step_count:8.0f} in all")
    for event in events[:36]:
        microseconds = event.self_device_time_total / step_count
        print(f"    {microseconds:8.0f} {event.count / step_count:6.1f}  {event.key[:200]}")
