"""A worker of a trial. It keeps its process, its mapped data and its group from one trial to the next."""

import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import torch

from distrec.cluster.group import Host, Venue, dedicate_process, join
from distrec.data.dataset import PartitionedDataset
from distrec.distributed import Communicator, SingleProcess
from distrec.distributed.gpu import validate_gpu
from distrec.errors import DivergedError, InputError, root_cause
from distrec.storage import storage_errors_explained
from distrec.training.worker import Worker
from distrec.tuning.work import Order, Report

_open_lanes = lru_cache(maxsize=4)(PartitionedDataset)


class Member:
    """One worker of a trial. After `join`, everything is collective."""

    def __init__(self, order: Order) -> None:
        self._threads, self._backend = order.footprint.cpus, order.job.config.cluster.backend
        device = torch.device("cuda", 0) if order.footprint.gpus else torch.device("cpu")
        self._communicator: Communicator = SingleProcess(device)
        self._reports: Iterator[Report] = iter(())
        dedicate_process(self._threads)

    def validate_device(self) -> None:
        """Raise InputError if this worker's GPU is unusable. Ray would hide an error of `__init__`."""
        if self._communicator.device.type == "cuda":
            validate_gpu(self._communicator.device.index)

    def host(self, private_scratch: Path | None) -> Venue:
        self._host = Host(private_scratch)
        return self._host.venue

    def join(self, venue: Venue, rank: int, size: int) -> None:
        self._communicator = join(venue, rank, size, self._communicator.device, self._backend)
        dedicate_process(self._threads)

    def take(self, order: Order) -> None:
        """The order before is dropped, and its tables are freed."""
        self._reports = self._carry_out(order)

    def step(self) -> Report:
        """A failure that is due to this order's values is reported. Any other is raised."""
        try:
            with storage_errors_explained():
                return next(self._reports)
        except (DivergedError, InputError) as error:
            return Report(failure=str(error))
        except (MemoryError, RuntimeError) as error:
            # On a CPU, torch has no error of its own for this.
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
                return Report(failure=f"It ran out of memory: {root_cause(error)}")
            raise

    def _carry_out(self, order: Order) -> Iterator[Report]:
        started, job, communicator = time.monotonic(), order.job, self._communicator
        worker = Worker(
            job, _open_lanes(job.prepared, communicator.rank, communicator.world_size), communicator
        )
        if order.to_beat is not None:
            for state, is_last in worker.trial(order.to_beat):
                losses = [job.config.loss(line["validation"]) for line in state.history]
                seconds = time.monotonic() - started
                yield Report(is_last, seconds=seconds, losses=losses, validation=state.best_validation)
            return
        if order.trial:
            worker.run_from(order.trial)
        else:
            worker.run()
        yield Report(seconds=time.monotonic() - started, test_by_lane=worker.evaluator.by_lane().tolist())
