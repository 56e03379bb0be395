"""The step as a GPU runs it: Triton kernels, static shapes, the padded exchange, and the graph runner.

Without a GPU, Triton interprets the kernels, and a graph is emulated.
"""

import dataclasses
import itertools
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gpu_kernels import DEVICE, GPU_EXECUTION, run_as_on_gpu
from reference import train_plain_model
from support import make_job, on_workers, stored_weights, trainer_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distrec.data import capacities
from distrec.data.capacities import Capacities
from distrec.data.dataset import PartitionedDataset
from distrec.data.jagged import SingleIds
from distrec.data.schema import Field
from distrec.distributed import SingleProcess, TorchDistributed
from distrec.embeddings.input_dist import index_inputs
from distrec.embeddings.row_layout import RowLayout
from distrec.embeddings.sharding_plan import Placement
from distrec.errors import DistrecError
from distrec.kernels.cpu import backend as numba_kernels
from distrec.kernels.tensors import map_tensors
from distrec.models.registry import build_model, model_config
from distrec.synthetic import Clicks, write_log
from distrec.training import memory, step_runner
from distrec.training import trainer as trainer_module
from distrec.training.trainer import Trainer

STEP_COUNT = 4
PLACEMENTS = ["replicated", "table_wise", "row_wise"]
CLICKS = ["task=click", "data.interactions.label=liked"]
SEQUENCES = ["task=ranking", "data.split={method: last, test: 2}", "train.batch_size=7"]
SHARED_OPTIONS = ["train.precision=fp64", "train.l2=0.01", "train.id_l2=0", "train.unknown_share=0.1"]
STEP_KERNELS = {
    "_embedding_bag_forward",
    "_sum_blocks",
    "_merge_partial_sums",
    "_update_dense",
    "_apply_id_dropout",
}
HISTORY_KERNELS = {"_copy_ranges", "_match_ranges"}
# By name: the options, and the kernels that must run besides STEP_KERNELS.
CASES = {
    "fusion": (
        ["model={name: fusion, dim: 3, length: 4, raters: 3, layers: [4], width: 4}"],
        HISTORY_KERNELS,
    ),
    "neumf": (
        [
            "task=ranking",
            "model={name: neumf, gmf_dim: 5, mlp_dim: 4, layers: [4]}",
            "train.table_optimizer=adam",
        ],
        {"_draw_negatives"},
    ),
    "dlrm": ([*CLICKS, "model={name: dlrm, dim: 4, layers: [4]}"], {"_copy_ranges"}),
    "click_history": ([*CLICKS, "model={name: dnn, dim: 2, length: 3, layers: [4]}"], HISTORY_KERNELS),
    "sasrec": (
        [
            *SEQUENCES,
            "model={name: sasrec, dim: 4, length: 5, dropout: 0}",
            "train.softmax_items=20",
            "train.optimizer=sgd",
        ],
        {"_softmax_gradient"},
    ),
    "long_short": (
        [*SEQUENCES, "model={name: long_short, dim: 4, max_norm: 0.02}", "train.table_optimizer=sgd"],
        {"_draw_negatives"},
    ),
}
# One worker has every table whole, so the placement matters only with several.
RUNS = [(1, "replicated"), *itertools.product([2, 3], PLACEMENTS)]


def train_steps(trainer, first_step, end_step):
    batches = itertools.islice(trainer.iterate_epoch(1, first_step), end_step - first_step)
    return [trainer.step(batch).item() for batch in batches]


def make_gpu_trainer(job, communicator=None, **execution):
    communicator = SingleProcess(DEVICE) if communicator is None else TorchDistributed(DEVICE)
    # The interpreter would take long over a whole chunk.
    with mock.patch.object(memory, "_MAX_CHUNK_STEPS", execution.pop("chunk_step_count", STEP_COUNT)):
        return trainer_for(job, communicator, dataclasses.replace(GPU_EXECUTION, **execution))[0]


def train_jobs(communicator, jobs, directory):
    launched_kernels = {}
    with run_as_on_gpu() as launches:
        for (case, placement), job in jobs.items():
            launches.clear()
            trainer = make_gpu_trainer(job, communicator)
            train_steps(trainer, 0, STEP_COUNT)
            trainer.save(directory / case / placement / "latest")
            trainer.save_final_tables(directory / case / placement / "final")
            trainer.close()
            launched_kernels[case, placement] = set(launches)
    return launched_kernels


def assert_saved_weights(directory, expected):
    for name, weights in expected.items():
        torch.testing.assert_close(stored_weights(directory / name, len(weights)), weights, rtol=0, atol=1e-9)


@pytest.fixture(scope="module")
def jobs(planted, tmp_path_factory):
    config = {
        "output": tmp_path_factory.mktemp("jobs"),
        "task": "rating",
        "data": planted,
        "train": {"batch_size": 21},
    }
    return {
        (case, placement): make_job(config, *options, *SHARED_OPTIONS, f"cluster.placement={placement}")
        for case, (options, _) in CASES.items()
        for placement in PLACEMENTS
    }


@pytest.fixture(scope="module")
def train_on_workers(jobs, tmp_path_factory):
    results = {}

    def train(worker_count):
        if worker_count not in results:
            directory = tmp_path_factory.mktemp("weights")
            selected_jobs = {key: job for key, job in jobs.items() if (worker_count, key[1]) in RUNS}
            results[worker_count] = directory, on_workers(worker_count, train_jobs, selected_jobs, directory)
        return results[worker_count]

    return train


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("worker_count", "placement"), RUNS)
def test_gpu_kernels_train_the_plain_models_weights(jobs, train_on_workers, worker_count, placement, case):
    directory, kernels_by_rank = train_on_workers(worker_count)
    latest, averaged = train_plain_model(jobs[case, placement], STEP_COUNT)
    assert_saved_weights(directory / case / placement / "latest", latest)
    del averaged["dense"]
    assert_saved_weights(directory / case / placement / "final", averaged)
    for launched_kernels in kernels_by_rank:
        assert launched_kernels[case, placement] == STEP_KERNELS | CASES[case][1]


def train_with_growing_capacities(communicator, job, directory):
    """With no headroom and chunks of one step, every new maximum makes the workers capture again."""
    with run_as_on_gpu(), mock.patch.multiple(capacities, _HEADROOM=0, _TIGHT_HEADROOM=0, _ALIGNMENT=1):
        trainer = make_gpu_trainer(job, communicator, chunk_step_count=1)
        train_steps(trainer, 0, 1)
        trainer.save(directory / "checkpoint")
        capture_counts = [trainer.runner.capture_count]
        train_steps(trainer, 1, 5)
        trainer.save(directory / "uninterrupted")
        capture_counts.append(trainer.runner.capture_count)
        trainer.close()
        communicator.barrier()

        trainer = make_gpu_trainer(job, communicator, chunk_step_count=1)
        trainer.load(directory / "checkpoint", step=1)
        train_steps(trainer, 1, 5)
        trainer.save(directory / "resumed")
        trainer.close()
    return capture_counts


@pytest.mark.parametrize(("case", "placement"), [("fusion", "row_wise"), ("sasrec", "replicated")])
def test_capacity_growth_drops_no_id_and_survives_a_resume(jobs, tmp_path, case, placement):
    job = jobs[case, placement]
    for captures_before, captures_after in on_workers(2, train_with_growing_capacities, job, tmp_path):
        assert captures_after > captures_before >= 1
    expected, _ = train_plain_model(job, 5)
    assert_saved_weights(tmp_path / "uninterrupted", expected)
    assert_saved_weights(tmp_path / "resumed", expected)


def test_forced_exchange_trains_the_same_weights(jobs, tmp_path):
    with run_as_on_gpu():
        trainer = make_gpu_trainer(jobs["neumf", "replicated"], forces_exchange=True)
        assert all(lookup.route.remote_slot_count for lookup in next(trainer.iterate_epoch(1)).inputs.lookups)
        train_steps(trainer, 0, STEP_COUNT)
        trainer.save(tmp_path)
        trainer.close()
    assert_saved_weights(tmp_path, train_plain_model(jobs["neumf", "replicated"], STEP_COUNT)[0])


@pytest.mark.parametrize(
    "options",
    [
        ["model={name: mf, dim: 2, members: 2, output: ordinal}", "train.id_l2=1"],
        [
            "model.name=genre_mf",
            "train={table_optimizer: kernel_adam, optimizer: kernel_adam, kernel_start: 1, kernel_width: 1}",
        ],
    ],
    ids=["ordinal_ensemble", "kernel_adam"],
)
def test_gpu_kernels_train_the_cpus_weights(config, options):
    job = make_job(config, *options, "train.precision=fp64", "train.batch_size=21")
    with run_as_on_gpu():
        uses_graphs = job.config.train.optimizer != "kernel_adam"
        trainers = make_gpu_trainer(job, uses_graphs=uses_graphs), trainer_for(job, SingleProcess())[0]
        results = [
            (train_steps(trainer, 0, STEP_COUNT), trainer.tables.shards, trainer.dense.state)
            for trainer in trainers
        ]
        trainers[0].close()
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9, check_device=False)


def test_bf16_loss_stays_near_fp64(config):
    losses = []
    with run_as_on_gpu():
        for precision in ("bf16", "fp64"):
            job = make_job(config, *CASES["neumf"][0], f"train.precision={precision}", "train.batch_size=21")
            trainer = make_gpu_trainer(job)
            losses.append(train_steps(trainer, 0, STEP_COUNT))
            trainer.close()
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("skip", "the loss differs"), ("tables", "the update of the table user.gmf differs")],
)
def test_self_check_stops_a_graph_that_differs_from_the_eager_step(jobs, fault, message):
    with run_as_on_gpu():
        trainer = make_gpu_trainer(jobs["neumf", "replicated"])
        replay = step_runner.SegmentedGraph.replay

        def replay_with_fault(graph):
            if fault == "tables":
                replay(graph)
                trainer.tables.shards["user.gmf"]["weights"].mul_(2)

        with (
            mock.patch.object(step_runner.SegmentedGraph, "replay", replay_with_fault),
            pytest.raises(DistrecError, match=f"self-check failed: {message}"),
        ):
            train_steps(trainer, 0, 1)
        trainer.close()


class MirroredCommunicator(SingleProcess):
    """Rank 0 of a group in which every peer sends what this worker sends."""

    def __init__(self, world_size, device):
        super().__init__(device)
        self.world_size = world_size

    def all_gather(self, number):
        return [number] * self.world_size

    def all_to_all_into(self, output, values, split_sizes):
        output.copy_(values)


class OperationCounter(TorchDispatchMode):
    """Counts the operations that launch a kernel or a collective, and refuses tensors of the host."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        tensors = [value for value in tree_leaves((arguments, options)) if torch.is_tensor(value)]
        assert all(tensor.is_meta for tensor in tensors), operation
        if not operation.is_view and "empty" not in operation.__name__:
            self.counts[str(operation)] += 1
        return operation(*arguments, **options or {})


def count_step_operations(job, world_size):
    """Run one step on the meta device, whose tensors have no values to read, in a fake process group."""
    dataset = PartitionedDataset(job.prepared, 0, min(world_size, 48))
    execution = dataclasses.replace(GPU_EXECUTION, kernels=numba_kernels)
    statistics = []
    measure_fields = trainer_module.measure_fields

    def measure_once(*arguments):
        statistics.append(statistics[0] if statistics else measure_fields(*arguments))
        return statistics[0]

    def make_trainer(device, execution):
        model = build_model(model_config(job.config.model), dataset.schema)
        return Trainer(
            job.config, model, dataset, MirroredCommunicator(world_size, device), execution=execution
        )

    with mock.patch.object(trainer_module, "measure_fields", measure_once):
        batch = next(make_trainer("cpu", execution).iterate_epoch(1))
        trainer = make_trainer("meta", GPU_EXECUTION)
    inputs, hyperparameters = map_tensors(
        lambda tensor: tensor.to("meta"), [batch.inputs, trainer.train_step.get_hyperparameters(1)]
    )
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=world_size)
    try:
        group = TorchDistributed("meta")
        trainer.communicator.all_to_all_into = group.all_to_all_into
        trainer.communicator.all_reduce_into = group.all_reduce_into
        with run_as_on_gpu(runs_kernels=False) as launches:
            trainer.train_step.run(inputs, batch.shape, hyperparameters)  # It fills the caches of constants.
            launches.clear()
            with OperationCounter() as operations:
                assert trainer.train_step.run(inputs, batch.shape, hyperparameters).is_meta
    finally:
        dist.destroy_process_group()
    return launches + operations.counts


def count_collectives(counts):
    return sum(count for name, count in counts.items() if name.startswith("c10d."))


@pytest.mark.parametrize("world_size", [1, 8, 64])
@pytest.mark.parametrize("case", CASES)
def test_step_reads_nothing_back_and_makes_three_collectives(jobs, case, world_size):
    counts = count_step_operations(jobs[case, "row_wise"], world_size)
    assert count_collectives(counts) == (3 if world_size > 1 else 0)


@pytest.mark.parametrize("world_size", [1, 8, 64])
def test_launches_do_not_grow_with_the_table_count(tmp_path, world_size):
    counts = []
    for table_count in (4, 36):
        config = write_log(Clicks(table_count, 2, 500), tmp_path / f"log-{table_count}", 3000)
        options = (
            f"output={tmp_path / str(table_count)}",
            "cluster.placement=row_wise",
            "train.precision=bf16",
        )
        counts.append(count_step_operations(make_job(config, *options), world_size))
    assert counts[0] == counts[1]
    assert counts[0]["_sum_blocks"] == (2 if world_size > 1 else 1)


def measure_padding(world_size, step_count, table_count=26, row_count=400_000, batch_size=65_536):
    """Return the fraction of the exchanged slots that are padding, for IDs with a power law of 1.05."""
    fields = [
        Field(name=f"c{index}", side="context", kind="categorical", column="c", rows=row_count)
        for index in range(table_count)
    ]
    plan = {field.name: Placement("row_wise", row_count, world_size) for field in fields}
    random = np.random.default_rng(0)
    # Each field draws from one large sample of the distribution, which is faster than a search for each ID.
    probabilities = np.cumsum(np.arange(1, row_count + 1) ** -1.05)
    sampled_ranks = probabilities.searchsorted(
        np.linspace(0, probabilities[-1], 1 << 24, endpoint=False)
    ).astype(np.int32)
    rows_by_frequency = [random.permutation(row_count).astype(np.int32) for _ in fields]
    used_slot_count = max_count = 0
    for rank in range(world_size):
        ranks = random.choice(sampled_ranks, (table_count, step_count, batch_size // world_size))
        inputs = {
            field.name: SingleIds(torch.from_numpy(rows[field_ranks]))
            for field, rows, field_ranks in zip(fields, rows_by_frequency, ranks, strict=True)
        }
        layout = RowLayout(fields, plan, rank, world_size - 1)
        request = index_inputs(layout, inputs, None, Capacities(is_static=True), numba_kernels)
        used_slot_count += int(request.block_starts[:, -2].sum())
        max_count = max(max_count, request.max_remote_count)
    capacity = Capacities(is_static=True).reserve("remote", max_count, is_tight=True)
    return 1 - used_slot_count / (capacity * world_size * (world_size - 1) * step_count)


@pytest.mark.parametrize(("world_size", "chunk_step_count"), [(8, 128), (64, 256)])
def test_exchange_padding_is_at_most_30_percent(world_size, chunk_step_count):
    """The capacity follows the largest count of a chunk, so the chunks have the length that a GPU uses."""
    assert 0 < measure_padding(world_size, chunk_step_count) <= 0.3


def test_gpu_benchmark_runs_at_a_small_scale():
    script = Path(__file__).parents[1] / "benchmarks/gpu.py"
    output = subprocess.check_output([sys.executable, script, "--small"], text=True)
    assert (output.count("samples/s"), output.count("the same bits"), output.count("log loss")) == (9, 3, 2)
