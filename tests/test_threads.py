import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from distrec.kernels.cpu.threads import side_by_side


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_tasks_run_at_once_with_one_thread_each():
    both, seen = threading.Barrier(2, timeout=30), {}

    def work(task):
        both.wait()
        seen[task] = torch.get_num_threads()

    side_by_side(work, range(4))
    assert seen == dict.fromkeys(range(4), 1)


def test_a_lone_task_keeps_all_the_threads():
    seen = []
    side_by_side(lambda _: seen.append(torch.get_num_threads()), [0])
    assert seen == [2]


def test_an_error_reaches_the_caller_whose_later_threads_are_as_before():
    with pytest.raises(ZeroDivisionError):
        side_by_side(lambda task: 1 / task, range(4))
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
