import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import make_job, on_workers, trainer_for

import distrec
from distrec import InputError
from distrec.distributed import SingleProcess
from distrec.embeddings.planner import Demand, bytes_held, bytes_sent, make_plan
from distrec.kernels.interface import PADDING
from distrec.training.memory import BufferPlanner

GB = 10**9


def demand(name, rows, ids):
    return Demand(name, rows, row_bytes=260, vector_bytes=256, ids=ids, label=name)


def strategies(*demands, workers=4, memory=100 * GB):
    return {field: placement.strategy for field, placement in make_plan(demands, workers, memory).items()}


def test_sizes_and_accesses_decide():
    assert strategies(
        demand("tiny", 20, 20),
        demand("quiet", 50_000, 300),
        demand("busy", 50_000, 20_000),
        demand("huge", 10**7, 300),
    ) == {"tiny": "replicated", "quiet": "table_wise", "busy": "row_wise", "huge": "row_wise"}


def test_whole_tables_are_spread_evenly():
    demands = [demand(str(index), 10**5, 2000) for index in range(48)]
    assert bytes_held(make_plan(demands, 4, 100 * GB), demands) == [12 * 26_000_000] * 4


def test_a_table_is_split_when_memory_is_short():
    demands = demand("small", 10**4, 10), demand("huge", 10**7, 10**4)
    assert strategies(*demands)["small"] == "replicated"
    assert strategies(*demands, memory=int(651e6 / 0.8)) == {"small": "row_wise", "huge": "row_wise"}


def test_a_refusal_gives_the_numbers_and_the_remedy():
    demands = [demand("user", 10**8, 1000), demand("item", 10**6, 1000)]
    with pytest.raises(
        InputError, match=r"(?s)26.3 GB, or 6.6 GB for each of 4 .* 3.2 GB .* user: 100,000,000 .*take 9 w"
    ):
        make_plan(demands, 4, 4 * GB)
    assert max(bytes_held(make_plan(demands, 9, 4 * GB), demands)) <= 3.2 * GB
    with pytest.raises(InputError, match=r"with table_wise, a worker would hold 26.0 GB"):
        make_plan(demands, 9, 4 * GB, "table_wise")


def test_tables_that_cannot_fit_are_refused_before_ray_starts(config, monkeypatch):
    monkeypatch.delattr("distrec.pipeline.run_on_ray")
    with pytest.raises(InputError, match="do not fit"):
        distrec.train(config, "cluster={workers: 2, memory: 100KB}", quiet=True)
    with pytest.raises(InputError, match="do not fit"):
        distrec.train(config, "model.dim=10000000000", "cluster.workers=2", quiet=True)


def measure(communicator, jobs):
    """Count the bytes that this worker holds, and those of the rows that it exchanges, without padding."""
    results = []
    for job in jobs:
        with mock.patch("distrec.training.trainer.make_plan", wraps=make_plan) as planner:
            trainer, _ = trainer_for(job, communicator)
        demands, plan = planner.call_args.args[0], make_plan(*planner.call_args.args)
        sent_bytes = 0
        for batch in itertools.islice(trainer.iterate_epoch(2), 10):
            for layout, lookup in zip(trainer.tables.layouts, batch.inputs.lookups, strict=True):
                row_count = (
                    (lookup.route.served_rows[: lookup.route.remote_slot_count] != PADDING).sum().item()
                )
                dim = sum(group.dim for group in trainer.tables.groups if group.layout is layout)
                trip_count = 1 if layout.is_replicated else 2
                sent_bytes += row_count * (4 + trip_count * dim * trainer.precision.compute.itemsize)
        held_bytes = sum(array.nbytes for state in trainer.tables.shards.values() for array in state.values())
        predicted_sent_bytes = sum(bytes_sent(plan[demand.field], demand) for demand in demands)
        results.append(
            (held_bytes, bytes_held(plan, demands)[communicator.rank], sent_bytes / 10, predicted_sent_bytes)
        )
    return results


def test_buffers_reduce_the_memory_for_tables():
    demands = [demand("user", 10**7, 1000)]
    assert make_plan(demands, 1, 4 * GB, buffers={"activations": GB})
    with pytest.raises(InputError, match=r"tables do not fit.* room for 2.5 GB"):
        make_plan(demands, 1, 4 * GB, buffers={"activations": GB, "indices": GB // 2})
    with pytest.raises(InputError, match=r"buffers do not fit: they take 5.0 GB \(activations 5.0 GB\)"):
        make_plan(demands, 1, 4 * GB, buffers={"activations": 5 * GB})


def test_a_batch_whose_activations_cannot_fit_is_refused(config):
    options = "task=ranking", "model={name: mlp, layers: [2048]}", "cluster.memory=100MB"
    trainer_for(make_job(config, *options, "train.batch_size=16"), SingleProcess())
    with pytest.raises(InputError, match=r"buffers do not fit.*activations.*Lower train.batch_size"):
        distrec.train(config, *options, "train.batch_size=5000", quiet=True)


def test_gpu_worker_uses_fewer_readers_and_then_refuses_as_host_memory_shrinks(config, monkeypatch):
    with mock.patch("distrec.training.trainer.BufferPlanner", wraps=BufferPlanner) as constructor:
        trainer_for(make_job(config), SingleProcess())
    planner = replace(BufferPlanner(*constructor.call_args.args), communicator=SingleProcess("cuda:0"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    chunking = planner.plan_chunks()
    assert chunking.reader_count == 4
    required_bytes = sum(planner.estimate_host_buffers(chunking._replace(reader_count=2)).values())
    assert replace(planner, host_memory=required_bytes / 0.8 + 1).plan_chunks().reader_count == 2
    with pytest.raises(InputError, match=r"has 1.0 MB of host memory, and needs .*table slices"):
        replace(planner, host_memory=10**6).plan_chunks()


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_the_model_of_bytes_held_and_sent_is_right(config, workers):
    overrides = "model.name=fusion", "task=ranking"
    jobs = [
        make_job(config, *overrides, f"cluster.placement={name}")
        for name in ("row_wise", "replicated", "auto")
    ]
    for by_rank in zip(*on_workers(workers, measure, jobs), strict=True):
        held, predicted_held, sent, predicted_sent = zip(*by_rank, strict=True)
        assert held == predicted_held
        assert sum(sent) == pytest.approx(sum(predicted_sent), rel=0.05)
