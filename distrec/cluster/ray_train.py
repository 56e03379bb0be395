"""A job on Ray Train, as the driver sees it: the worker group, its recovery, and its messages."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.train.v2.api.callback import UserCallback
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer
from ray.util.queue import Queue

from distrec.cluster.messages import Lost, Message
from distrec.cluster.nodes import check_nodes, even_share, on_node, places
from distrec.cluster.ray_worker import Assignment, OwnProcessGroup, work
from distrec.errors import root_cause
from distrec.progress import Note
from distrec.run_folder import Job
from distrec.storage import on_filesystem, remove


class _ReportLoss(UserCallback):
    def __init__(self, messages: Queue) -> None:
        self._messages = messages

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        # The survivors fail too, but only for having lost their peer.
        deaths = [rank for rank, error in worker_exceptions.items() if "health check" in str(error)]
        rank = min(deaths or worker_exceptions)
        cause = "died" if deaths else f"failed with {root_cause(worker_exceptions[rank])}"
        self._messages.put_nowait(Lost(f"worker {rank} {cause}"))


def train_on_workers(job: Job, scratch: Path, send: Callable[[Message], None], stop: threading.Event) -> None:
    """Needs a connection to Ray. The workers' messages go to `send`; `stop` makes them save and stop."""
    cluster = job.config.cluster
    threads = cluster.cpus or even_share(cluster)
    if cluster.address:
        check_nodes(job, threads)
        if sum(places(cluster, threads).values()) < cluster.fewest_workers:
            need = f"{cluster.fewest_workers} workers with {threads} CPUs and {cluster.gpus} GPUs each"
            send(Note(f"The cluster is too small for {need}. Waiting for it to grow; Ctrl-C gives up."))

    # The queues live beside the driver, since any other node may be lost.
    here = on_node(ray.get_runtime_context().get_node_id())
    messages, stops = Queue(actor_options=here), Queue(actor_options=here)

    def relay_messages() -> None:
        while message := messages.get():
            send(message)

    def relay_stop() -> None:
        stop.wait()
        stops.put(True)

    assignment = Assignment(job, threads, None if cluster.address else scratch, messages, stops)
    relaying = threading.Thread(target=relay_messages, daemon=True)
    relaying.start()
    threading.Thread(target=relay_stop, daemon=True).start()
    try:
        _trainer(assignment).fit()
    finally:
        messages.put(None)
        relaying.join()


def _trainer(assignment: Assignment) -> TorchTrainer:
    cluster, storage = assignment.job.config.cluster, assignment.job.run.ray_storage
    remove(storage)  # distrec resumes from its own checkpoints; Ray Train would from whatever it found here
    filesystem, path = on_filesystem(storage)
    is_elastic = cluster.address and cluster.fewest_workers < cluster.workers
    return TorchTrainer(
        partial(work, assignment),
        torch_config=OwnProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=(cluster.fewest_workers, cluster.workers) if is_elastic else cluster.workers,
            use_gpu=bool(cluster.gpus),
            resources_per_worker={"CPU": assignment.threads},
        ),
        run_config=RunConfig(
            name="distrec",
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=FailureConfig(max_failures=cluster.retries),
            callbacks=[_ReportLoss(assignment.messages)],
        ),
    )
