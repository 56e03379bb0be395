"""Inside a Ray Train worker: joining the others, and hearing of evictions."""

import signal
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ray.train import get_context, get_preemption_info
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, get_device
from ray.util.queue import Queue

from distrec.cluster.group import Host, dedicate_process, join
from distrec.cluster.messages import Began
from distrec.control import Wish
from distrec.distributed.gpu import validate_gpu
from distrec.errors import DistrecError, StoppedError
from distrec.run_folder import Job

_terminated = threading.Event()


@dataclass(frozen=True)
class Assignment:
    job: Job
    threads: int
    private_scratch: Path | None
    """Of a private Ray, whose workers are all on this machine."""
    messages: Queue
    stops: Queue
    """It is empty until the caller wants to stop."""


class _Backend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_hear_sigterm)  # in each worker's main thread, as training is not


@dataclass
class OwnProcessGroup(TorchConfig):
    """Ray's would listen on every interface even on one machine, and offer peers a host's name."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


def _hear_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: _terminated.set())


def work(assignment: Assignment) -> None:
    from distrec.training.worker import run_job  # the driver does not need the training core

    rank, size = get_context().get_world_rank(), get_context().get_world_size()
    cluster = assignment.job.config.cluster
    try:
        device = validate_gpu(get_device().index) if cluster.gpus else torch.device("cpu")
        host = Host(assignment.private_scratch) if rank == 0 else None
        venue = broadcast_from_rank_zero(host.venue if host else None)
        communicator = join(venue, rank, size, device, cluster.backend)
        dedicate_process(assignment.threads)
        if communicator.rank == 0:
            assignment.messages.put(Began())
        run_job(assignment.job, communicator, assignment.messages.put, _Control(assignment.stops))
    except DistrecError as error:
        # Told of an error, the caller ends the job. Workers that were evicted, Ray Train replaces.
        if not isinstance(error, StoppedError) or not assignment.stops.empty():
            assignment.messages.put(error)
        raise


class _Control:
    """Collective, as Ray's question about draining nodes is."""

    def __init__(self, stops: Queue) -> None:
        self._stops, self._draining = stops, None

    def __call__(self) -> Wish:
        draining, known = get_preemption_info(), self._draining
        self._draining = draining
        if _terminated.is_set() or (get_context().get_world_rank() == 0 and not self._stops.empty()):
            return Wish.STOP
        # Training goes on for as long as the node does: Ray Train would put new workers on it no sooner.
        return Wish.SAVE if draining and draining != known else Wish.GO_ON
