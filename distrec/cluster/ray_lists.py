"""Recommendations on Ray, as the driver sees it. Each actor maps the model, and takes pieces of users."""

import threading
from collections import deque
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from distrec.cluster.group import dedicate_process
from distrec.cluster.messages import Message, Output
from distrec.cluster.nodes import even_share, places
from distrec.config import ClusterConfig
from distrec.distributed.gpu import validate_gpu
from distrec.errors import InputError
from distrec.inference.audience import Audience
from distrec.inference.lists import Lister, Order, Terms
from distrec.inference.run import Run
from distrec.progress import Note, Working
from distrec.storage import Place

_PIECES_AHEAD = 2  # for each actor; so memory is bounded even if the output is slow


class _Actor:
    def __init__(self, run: Place, terms: Terms, threads: int, uses_gpu: bool) -> None:
        self._run, self._terms = run, terms
        self._uses_gpu = uses_gpu
        self._lister: Lister | None = None
        dedicate_process(threads)

    def lists(self, audience: Audience) -> pa.Table | InputError:
        try:
            self._lister = self._lister or Lister(self._open_run().recommender, self._terms)
        except InputError as error:
            return error
        return self._lister(audience)

    def _open_run(self) -> Run:
        if self._uses_gpu:
            validate_gpu()  # first, because the remedy below does not apply to its errors
        try:
            return Run(self._run, ["cluster.gpus=1"] if self._uses_gpu else [])
        except InputError as error:
            raise InputError(
                f"cluster.address: on a node, {error} All must see it: use S3, or a shared disk."
            ) from None


def list_on_workers(
    job: tuple[Place, Order, ClusterConfig],
    scratch: Path,
    send: Callable[[Message], None],
    stop: threading.Event,
) -> None:
    """Needs a connection to Ray. The tables are sent in order."""
    run, order, cluster = job
    threads = cluster.cpus or even_share(cluster)
    capacity = int(sum(places(cluster, threads).values()))
    if not capacity:
        resources = f"{threads} CPUs and {cluster.gpus} GPUs"
        send(Note(f"No node has {resources} for a worker. Waiting for one to join; press Ctrl-C to cancel."))
    count = max(1, min(cluster.workers, capacity))
    remote = ray.remote(
        num_cpus=threads,
        num_gpus=cluster.gpus,
        max_restarts=cluster.retries,
        max_task_retries=cluster.retries,
    )(_Actor)
    actors: list[Any] = [remote.remote(run, order.terms, threads, bool(cluster.gpus)) for _ in range(count)]
    pending: deque[Any] = deque()

    def pass_on_the_oldest() -> None:
        if isinstance(result := ray.get(pending.popleft()), InputError):
            raise result
        send(Output(result))

    for number, (piece, actor) in enumerate(zip(order.pieces(), cycle(actors))):
        pending.append(actor.lists.remote(piece.compact()))
        if len(pending) > _PIECES_AHEAD * count:
            pass_on_the_oldest()
            send(Working(f"Recommending on {count} workers", number * order.piece_size, len(order.audience)))
    while pending:
        pass_on_the_oldest()
