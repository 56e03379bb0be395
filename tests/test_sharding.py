"""Training on 1, 2 and 3 workers, in each placement, against a plain torch model."""

import itertools

import pytest
import torch
from reference import train_plain_model
from support import (
    assert_same_weights,
    make_job,
    on_workers,
    stored_weights,
    trainer_for,
    whole_jobs,
)

from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part
from distrec.distributed import SingleProcess
from distrec.evaluation.evaluator import Evaluator
from distrec.training.dense import in_row_order
from distrec.training.saved_model import open_model

STEPS = 50
PLACEMENTS = ["replicated", "table_wise", "row_wise"]
SMALL = [
    "train.precision=fp64",
    "train.l2=0.01",
    "train.id_l2=0",
    "train.averaging=0.2",
    "model.layers=[8,4]",
]
CASES = {
    "fusion": ["task=rating", "model.name=fusion", "model.dim=4", "model.width=8", "train.batch_size=64"],
    "neumf": ["task=ranking", "model.name=neumf", "train.table_optimizer=adam", "train.batch_size=64"],
    "dlrm": [
        "task=click",
        "model.name=dlrm",
        "model.dim=4",
        "train.batch_size=64",
        "data.interactions.label=liked",
    ],
    # With two rows in a step, some worker always has none.
    "dcn": ["task=ranking", "model.name=dcn", "model.dim=4", "train.batch_size=2", "eval.candidates=20"],
}


def sharded_training(communicator, jobs, folder):
    results = {}
    for (case, placement), job in jobs.items():
        lanes = PartitionedDataset(job.prepared, communicator.rank, communicator.world_size)
        trainer, _ = trainer_for(job, communicator)
        for batch in itertools.islice(trainer.iterate_epoch(1), STEPS):
            trainer.step(batch)
        trainer.save(folder / case / placement / "latest")
        trainer.save_final_tables(folder / case / placement / "final")
        results[case, placement] = {
            "held": {name: len(state["weights"]) for name, state in trainer.tables.shards.items()},
            "dense": torch.nn.utils.parameters_to_vector(in_row_order(trainer.final_model())).detach()[None],
            "metrics": Evaluator(job.config, lanes, communicator).evaluate(trainer.search(), Part.TEST),
        }
    return results


@pytest.fixture(scope="module")
def jobs(planted, tmp_path_factory):
    config = {"output": tmp_path_factory.mktemp("jobs"), "data": planted}
    return {
        (case, placement): make_job(config, *overrides, *SMALL, f"cluster.placement={placement}")
        for case, overrides in CASES.items()
        for placement in PLACEMENTS
    }


@pytest.fixture(scope="module")
def plain(jobs):
    return {case: train_plain_model(jobs[case, "replicated"], STEPS) for case in CASES}


@pytest.fixture(scope="module")
def sharded(jobs, tmp_path_factory):
    folders = {workers: tmp_path_factory.mktemp("sharded") for workers in (1, 2, 3)}
    return {n: (folder, on_workers(n, sharded_training, jobs, folder)) for n, folder in folders.items()}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_weights_and_metrics_do_not_depend_on_the_sharding(jobs, plain, sharded, workers, placement, case):
    (folder, by_rank), (latest, averaged) = sharded[workers], plain[case]
    results, saved = [result[case, placement] for result in by_rank], folder / case / placement

    def assert_equal(actual, expected):
        torch.testing.assert_close(actual, expected.detach(), rtol=0, atol=1e-9)

    for name, weights in latest.items():
        assert_equal(stored_weights(saved / "latest" / name, len(weights)), weights)
        if name != "dense":
            assert_equal(stored_weights(saved / "final" / name, len(weights)), averaged[name])
            copies = workers if placement == "replicated" else 1
            assert sum(result["held"][name] for result in results) == copies * len(weights)
    for result in results:
        assert_equal(result["dense"], averaged["dense"])
        assert result["metrics"]["rows"] == PartitionedDataset(jobs[case, placement].prepared).manifest.rows(
            Part.TEST
        )
        assert result["metrics"] == pytest.approx(sharded[1][1][0][case, placement]["metrics"], abs=1e-9)


def test_the_bf16_shortlist_works_over_split_tables(config):
    """Only some workers may doubt their shortlists, and the others must still serve them rows."""
    job = make_job(
        config, "task=ranking", "model.name=mlp", "train.precision=bf16", "cluster.placement=row_wise"
    )
    on_workers(2, whole_jobs, job)
    alone = Evaluator(job.config, PartitionedDataset(job.prepared), SingleProcess())
    search = open_model(job.run.model)
    assert job.run.metrics()["test"] == pytest.approx(alone.evaluate(search, Part.TEST), abs=1e-6)


# Each has something of its own that crosses workers: windows, shared negatives, or rows that start from data.
OWN_WAYS = {
    "sasrec": ["model={name: sasrec, dim: 4, length: 6, dropout: 0}", "train.batch_size=100"],
    "sampled": [
        "model={name: deepfm, dim: 4, layers: [4]}",
        "train.loss=softmax",
        "train.softmax_items=30",
        "train.table_optimizer=sgd",
    ],
    "long_short": ["model={name: long_short, dim: 4, max_norm: 0.2}"],
    "genre_mf": ["task=rating", "model.name=genre_mf", "train.table_optimizer=kernel_adam"],
}


def test_sequences_softmaxes_and_first_rows_do_not_depend_on_the_workers(config, tmp_path):
    shared = "task=ranking", "train={epochs: 1, precision: fp64, l2: 0.01, kernel_start: 2, kernel_width: 2}"
    shared += ("data.split.method=last",)
    jobs = {
        (case, workers, placement): make_job(
            config,
            *shared,
            *own,
            f"output={tmp_path / f'{case}-{workers}-{placement}'}",
            f"cluster.placement={placement}",
        )
        for case, own in OWN_WAYS.items()
        for workers, placement in [(1, "auto"), *((3, placement) for placement in PLACEMENTS)]
    }
    whole_jobs(SingleProcess(), *(job for key, job in jobs.items() if key[1] == 1))
    on_workers(3, whole_jobs, *(job for key, job in jobs.items() if key[1] == 3))
    for (case, _, _), job in jobs.items():
        alone = jobs[case, 1, "auto"].run
        assert_same_weights(job.run.path, alone.path)
        assert job.run.metrics()["test"] == pytest.approx(alone.metrics()["test"], abs=1e-9)


def test_workers_without_any_rows_still_take_part(own_rows):
    text = "user,item,rating\n1,a,1\n1,b,0\n1,c,1\n1,d,1\n"
    cases = {
        "rating": "{name: fm, dim: 2}",
        "click": "{name: deepfm, dim: 2, layers: [4]}",
        "ranking": "{name: sasrec, dim: 4, dropout: 0}",
    }
    jobs = {
        (task, worker_count): make_job(
            own_rows(text, task, label="rating"),
            f"model={model}",
            "train={epochs: 2, precision: fp64, optimizer: sgd}",
            "cluster.placement=row_wise",
        )
        for task, model in cases.items()
        for worker_count in (1, 3)
    }
    whole_jobs(SingleProcess(), *(jobs[task, 1] for task in cases))
    on_workers(3, whole_jobs, *(jobs[task, 3] for task in cases))
    for task in cases:
        assert_same_weights(jobs[task, 1].run.path, jobs[task, 3].run.path)
