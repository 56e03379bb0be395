"""The sockets of one machine, against gloo."""

import pytest
import torch
from support import on_workers

from distrec.distributed import OneMachine

LARGER_THAN_A_BUFFER = 3_000_001


@pytest.fixture
def venue(tmp_path_factory):
    return tmp_path_factory.mktemp("s") / "v"  # a socket's path must be short


def results_of(communicator):
    rank, workers = communicator.rank, communicator.world_size
    sizes = [row[:workers] for row in ([0, 2, 1], [LARGER_THAN_A_BUFFER, 1, 0], [0, 0, 0])][:workers]
    send, receive = sizes[rank], [row[rank] for row in sizes]
    results = [torch.tensor(communicator.all_gather(2**61 + rank))]
    for dtype in (torch.bfloat16, torch.float64, torch.int64):
        results.append(
            communicator.all_to_all((torch.arange(sum(send)) + 1e10 * rank).to(dtype), send, receive)
        )
    for values in (
        torch.ones(0),
        torch.ones(()),
        torch.arange(6).view(2, 3),
        torch.arange(LARGER_THAN_A_BUFFER),
    ):
        results.append(communicator.all_reduce(values * (1 + rank)))
    return results


def compare(group, venue):
    own = OneMachine(group, venue)
    torch.testing.assert_close(results_of(own), results_of(group), rtol=0, atol=0)
    return [own.all_reduce(torch.rand(size)).numpy().tobytes() for size in (5, 50_000)]


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_it_moves_what_gloo_does_and_all_get_the_same_bits(venue, workers):
    first, *others = on_workers(workers, compare, venue)
    assert others == [first] * (workers - 1)


def leave_early(group, venue):
    own = OneMachine(group, venue)
    if not group.rank:
        with pytest.raises(ConnectionError):
            own.barrier()
    return "ended"


def test_a_worker_that_has_gone_is_not_waited_for(venue):
    assert on_workers(2, leave_early, venue) == ["ended"] * 2
