import importlib.util

import pytest
import torch
from support import assert_same_weights, make_job, on_workers, require, whole_jobs

import distrec

EXACT = "model.name=fusion", "train.precision=fp64", "cluster.placement=row_wise", "cluster.workers=2"


@pytest.fixture(autouse=True)
def horovod():
    require(importlib.util.find_spec("horovod"), "Horovod is not installed; run make horovod")


def test_horovod_trains_the_same_weights_as_torch(config, tmp_path):
    on_workers(2, whole_jobs, make_job(config, *EXACT, f"output={tmp_path / 'torch'}"))
    run = distrec.train(config, *EXACT, "cluster.backend=horovod", quiet=True)
    assert_same_weights(run.path, tmp_path / "torch")


def moves(group):
    from distrec.distributed.horovod import Horovod

    results = []
    for communicator in (group, Horovod(group, "127.0.0.1", "lo")):
        rank = communicator.rank
        sizes = [[0, 2, 1], [3, 0, 0], [0, 0, 0]]
        send, receive = sizes[rank], [row[rank] for row in sizes]
        results.append(
            [communicator.all_gather(2**62 + rank), communicator.all_reduce(torch.ones(2) * rank).tolist()]
        )
        for dtype in (torch.bfloat16, torch.float64, torch.int64):
            values = (torch.arange(sum(send)) + 1e10 * rank).to(dtype)
            results[-1].append(communicator.all_to_all(values, send, receive).tolist())
    return results


def test_the_backends_move_uneven_and_empty_pieces_alike():
    for by_torch, by_horovod in on_workers(3, moves):
        assert by_torch == by_horovod
        assert by_torch[:2] == [[2**62, 2**62 + 1, 2**62 + 2], [3, 3]]
