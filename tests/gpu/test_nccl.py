"""Two NCCL ranks that share one GPU, compared with training on the CPU."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from ray_support import SHARED_GPU_NCCL_ENVIRONMENT, start_two_node_cluster
from support import assert_same_weights, make_job, whole_jobs

import distrec

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

RANK_TIMEOUT_SECONDS = 240
POLL_INTERVAL_SECONDS = 0.01


def run_two_ranks(directory, function, *arguments):
    """Call `function(communicator, *arguments)` in two processes, and kill them if they hang."""
    context = torch.multiprocessing.spawn(run_rank, (directory / "store", function, arguments), 2, join=False)
    deadline = time.monotonic() + RANK_TIMEOUT_SECONDS
    try:
        while not context.join(timeout=1):
            assert time.monotonic() < deadline, f"The ranks did not finish in {RANK_TIMEOUT_SECONDS} seconds."
    finally:
        for process in context.processes:
            process.kill()


def run_rank(rank, store_path, function, arguments):
    from distrec.cluster.group import join  # it imports Ray, which the pytest process does not need

    os.environ.update(SHARED_GPU_NCCL_ENVIRONMENT, NCCL_HOSTID=f"rank-{rank}")
    torch.set_num_threads(1)
    communicator = join(store_path, rank, 2, torch.device("cuda", 0), "torch")
    function(communicator, *arguments)
    torch.cuda.synchronize()
    communicator.barrier()
    os._exit(0)  # like Ray's workers, which are killed without destroying their process group


def check_collectives(communicator):
    rank = communicator.rank
    assert dist.get_backend_config() == "cpu:gloo,cuda:nccl"
    assert communicator.all_gather(10 + rank) == [10, 11]
    for device in (torch.device("cpu"), communicator.device):
        total = communicator.all_reduce(torch.full((3,), 1.0 + rank, device=device))
        assert total.device == device
        assert total.tolist() == [3, 3, 3]

        values = torch.arange(3, device=device) + 10 * rank
        received = communicator.all_to_all(values, [[1, 2], [0, 3]][rank], [[1, 0], [2, 3]][rank])
        assert received.device == device
        assert received.tolist() == [[0], [1, 2, 10, 11, 12]][rank]

        output = torch.empty(2, dtype=torch.int64, device=device)
        communicator.all_to_all_into(output, values[:2], [1, 1])
        assert output.tolist() == [rank, 10 + rank]

        wait_for_sum = communicator.all_reduce_into(output)
        wait_for_sum()
        assert output.tolist() == [1, 21]


@requires_gpu
def test_collectives_keep_tensors_on_their_device(tmp_path):
    run_two_ranks(tmp_path, check_collectives)


@requires_gpu
@pytest.mark.parametrize("placement", ["replicated", "table_wise", "row_wise"])
def test_two_nccl_ranks_train_the_cpu_weights(config, tmp_path, placement):
    overrides = "task=ranking", "model.name=fusion", "train.precision=fp64", "train.epochs=1"
    job = make_job(config, *overrides, f"cluster.placement={placement}", f"output={tmp_path / 'nccl'}")
    run_two_ranks(tmp_path, whole_jobs, job)
    expected = distrec.train(config, *overrides, quiet=True)
    assert_same_weights(tmp_path / "nccl", expected.path)
    assert distrec.load(tmp_path / "nccl").metrics["test"] == pytest.approx(
        expected.metrics["test"], abs=1e-6
    )


def kill_worker_after_first_epoch(cluster, run_directory, is_finished):
    """Kill one Ray Train worker, and return the NCCL_HOSTID of each one that was running."""
    history = run_directory / "history.jsonl"
    while not (history.exists() and history.read_text()):
        if is_finished.wait(POLL_INTERVAL_SECONDS):
            return []
    workers = cluster.find_train_workers()
    host_ids = [worker.environ()["NCCL_HOSTID"] for worker in workers]
    workers[0].kill()
    return host_ids


@pytest.mark.parametrize("gpus", [pytest.param(0, id="gloo"), pytest.param(1, id="nccl", marks=requires_gpu)])
def test_ray_train_resumes_after_a_worker_is_killed(config, tmp_path, monkeypatch, capsys, gpus):
    # Without validation rows the last epoch is kept, so the weights depend on the resumed epochs.
    overrides = (
        "task=ranking",
        "data.split.validation=0",
        "train={precision: fp64, epochs: 10, batch_size: 256}",
    )
    expected = distrec.train(config, *overrides, f"output={tmp_path / 'cpu'}", quiet=True)
    is_finished = threading.Event()
    with start_two_node_cluster(monkeypatch, gpus_per_node=gpus) as cluster, ThreadPoolExecutor(1) as pool:
        host_ids = pool.submit(kill_worker_after_first_epoch, cluster, config["output"], is_finished)
        workers = f"cluster={{address: '{cluster.address}', workers: 2, gpus: {gpus}, placement: row_wise}}"
        try:
            run = distrec.train(config, *overrides, workers)
        except distrec.DistrecError:
            print((config["output"] / "distrec.log").read_text())
            raise
        finally:
            is_finished.set()
    assert sorted(host_ids.result()) == ["head-node", "second-node"]
    assert "Resuming mf" in capsys.readouterr().err
    assert_same_weights(run.path, expected.path)
    assert run.metrics["test"] == pytest.approx(expected.metrics["test"], abs=1e-6)


@requires_gpu
def test_sweep_on_gpu_nodes_trains_the_cpu_weights(config, tmp_path, monkeypatch):
    overrides = (
        "train.precision=fp64",
        "tune={workers: 2, search: grid, space: {train.table_lr: [0.03, 0.1]}}",
    )
    with start_two_node_cluster(monkeypatch, gpus_per_node=1) as cluster:
        workers = f"cluster={{address: '{cluster.address}', workers: 2, gpus: 1}}"
        result = distrec.tune(config, *overrides, workers, quiet=True)
    expected = distrec.train(
        result.path / "best.yaml", f"output={tmp_path / 'cpu'}", "cluster={}", quiet=True
    )
    assert_same_weights(result.best.path, expected.path)
