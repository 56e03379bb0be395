"""An agenda on Ray Tune: its work comes through a searcher, and its verdicts through a scheduler."""

import logging
import math
import pickle
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from distrec.cluster.messages import Message
from distrec.cluster.nodes import check_nodes
from distrec.errors import DistrecError, root_cause
from distrec.progress import Note, Observer
from distrec.storage import storage_errors_explained
from distrec.tuning.trainable import Trial
from distrec.tuning.work import Assignment, Footprint, Report, Work

# Tune remembers every trial, and goes through them all in each of its steps. So it is started afresh after
# this many for each that runs at a time.
_TRIALS_PER_ROUND = 500


class _Dispatch:
    """Which work is which of Tune's trials. Work whose actor is lost is handed out again."""

    def __init__(self, assignment: Assignment, scratch: Path, observe: Observer) -> None:
        self._cluster, self._observe = assignment.cluster, observe
        self._has_unchecked_nodes = bool(assignment.cluster.address)
        self._scratch = None if assignment.cluster.address else scratch
        self._bundles = {footprint: _bundle(footprint) for footprint in assignment.agenda.footprints}
        self._work, self._is_exhausted = assignment.agenda.work(observe), False
        self._running: dict[str, Work] = {}
        self._lost: list[Work] = []
        self._losses: Counter[Work] = Counter()

    @property
    def is_done(self) -> bool:
        return self._is_exhausted and not (self._running or self._lost)

    def start(self, trial_id: str) -> dict[str, Any] | None:
        try:
            work = self._lost.pop() if self._lost else next(self._work)
        except StopIteration:
            work, self._is_exhausted = None, True
        if not work:
            return None
        self._running[trial_id], footprint = work, work.order.footprint
        if self._has_unchecked_nodes:
            self._has_unchecked_nodes = False
            check_nodes(work.order.job, footprint.cpus)
        bundles = [self._bundles[footprint]] * footprint.workers
        # Tune copies a config several times, and puts it into words.
        return {"order": pickle.dumps(work.order), "bundles": bundles, "scratch": self._scratch}

    def hear(self, trial_id: str, report: Report | DistrecError) -> bool:
        if isinstance(report, DistrecError):
            raise report
        with storage_errors_explained():
            if not (goes_on := self._running[trial_id].hear(report)):
                self._losses.pop(self._running.pop(trial_id), None)
        return goes_on

    def lose(self, trial_id: str, trace: str) -> None:
        """Short of memory, Ray kills bystanders too, so each gets a second try. More would risk others."""
        work = self._running[trial_id]
        self._losses[work] += 1
        if "out of memory" in trace and self._losses[work] > min(1, self._cluster.retries):
            self.hear(trial_id, Report(failure="Its node ran out of memory. Lower tune.parallel."))
        elif self._losses[work] > self._cluster.retries:
            self.hear(trial_id, Report(failure=f"Its worker failed: {root_cause(trace)}"))
        else:
            self._observe(Note("A worker was lost. Its trial starts again."))
            self._lost.append(self._running.pop(trial_id))


class _Searcher(Searcher):
    def __init__(self, dispatch: _Dispatch) -> None:
        super().__init__()
        self._dispatch = dispatch

    def suggest(self, trial_id: str) -> Any:
        config = self._dispatch.start(trial_id)
        return Searcher.FINISHED if self._dispatch.is_done else config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The agenda has heard of it through the scheduler."""

    def save(self, checkpoint_path: str) -> None:
        """Tune's snapshots are seconds old. The agenda's own records are not."""


class _Scheduler(FIFOScheduler):
    def __init__(self, dispatch: _Dispatch) -> None:
        super().__init__()
        self._dispatch = dispatch

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.CONTINUE if self._dispatch.hear(trial.trial_id, result["report"]) else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._dispatch.lose(trial.trial_id, Path(trial.error_file).read_text())


def _count_any_loss_as_a_death() -> None:
    """Tune ends the whole sweep when Ray's memory monitor kills an actor, as it does not know that error."""
    fail = RayActorManager._actor_task_failed

    def fail_as_known(self: RayActorManager, tracked_actor_task: Any, exception: Exception) -> None:
        if not isinstance(exception, RayActorError | RayTaskError):
            exception = RayActorError(error_msg=f"{type(exception).__name__}: {exception}")
        fail(self, tracked_actor_task, exception)

    RayActorManager._actor_task_failed = fail_as_known  # type: ignore[method-assign]


def work_through(
    assignment: Assignment, scratch: Path, send: Callable[[Message], None], stop: threading.Event
) -> None:
    """Needs a connection to Ray. It is stopped by ending its process."""
    logging.getLogger("ray.tune.analysis.experiment_analysis").disabled = True  # it misses Tune's own logs
    _count_any_loss_as_a_death()
    with storage_errors_explained():
        dispatch, room = _Dispatch(assignment, scratch, send), _room(assignment.agenda.footprints, send)
        parallel = assignment.parallel or room
        while not dispatch.is_done:
            try:
                tune.run(
                    Trial,
                    search_alg=ConcurrencyLimiter(_Searcher(dispatch), parallel),
                    scheduler=_Scheduler(dispatch),
                    num_samples=_TRIALS_PER_ROUND * parallel,
                    reuse_actors=True,
                    raise_on_failed_trial=False,
                    name="distrec",
                    storage_path=str(scratch / "tune"),
                    trial_dirname_creator=lambda trial: trial.trial_id,
                    verbose=0,
                )
            except tune.TuneError as error:
                raise error.__context__ or error from None
            for leftovers in [scratch / "tune", *scratch.glob("ray/session_2*/artifacts")]:
                shutil.rmtree(leftovers, ignore_errors=True)  # Tune makes folders for every trial


def _bundle(footprint: Footprint) -> dict[str, float]:
    """Reserving the tables' memory keeps Ray from putting more trials on a node than it can hold."""
    most = max(node["Resources"].get("memory", 0) for node in ray.nodes())
    memory = 0 if footprint.gpus else min(footprint.table_bytes, most // footprint.workers)
    return {"CPU": footprint.cpus, "GPU": footprint.gpus, "memory": memory}


def _room(footprints: list[Footprint], observe: Observer) -> int:
    """How many trials the cluster can run at a time."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def trials(footprint: Footprint) -> int:
        needs = {kind: amount for kind, amount in _bundle(footprint).items() if amount}
        places = (min(has.get(kind, 0) / amount for kind, amount in needs.items()) for has in nodes)
        return sum(math.floor(count + 1e-6) for count in places) // footprint.workers

    counts = [trials(footprint) for footprint in footprints]
    if not min(counts):
        observe(Note("The cluster is too small for a trial. Waiting for it to grow; Ctrl-C gives up."))
    return max(1, *counts)
