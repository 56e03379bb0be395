"""A model's checkpoints. Each worker writes its own rows, and `checkpoint.json` follows once all have."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from distrec.config import Config, TrainConfig
from distrec.config.run import MAX_AUTO_BATCH_SIZE
from distrec.distributed import Communicator
from distrec.randomness import make_key
from distrec.run_folder import CHECKPOINT_FILE, Job
from distrec.storage import Document, DocumentMigration, Place, children, remove

REFIT = "-refit"
"""Follows a model's name, in its checkpoints and its history, when it is trained again."""


class Checkpoint(Document):
    """The training progress, stored beside the tables and the dense state.

    `epoch` and `steps_done` determine the next batch.
    """

    FILE: ClassVar[str] = CHECKPOINT_FILE
    VERSION: ClassVar[int] = 2
    MIGRATIONS: ClassVar[Mapping[int, DocumentMigration]] = {
        1: lambda content: content | {"max_auto_batch_size": 8192},
    }

    name: str = ""
    """Of its folder."""
    step: int = 0
    history: list[dict[str, Any]] = []  # noqa: RUF012
    """A line of `history.jsonl` for each finished epoch."""
    best_epoch: int = 0
    best_name: str = ""
    max_auto_batch_size: int = MAX_AUTO_BATCH_SIZE
    """The upper bound of `train.batch_size=auto` when training started, which a resumed run keeps."""

    # Of the epoch that is under way:
    steps_done: int = 0
    loss: float = 0.0
    seconds: float = 0.0

    @property
    def epoch(self) -> int:
        """How many are finished."""
        return len(self.history)

    @property
    def best_validation(self) -> dict[str, Any]:
        return self.history[self.best_epoch - 1]["validation"]

    def is_last(self, train: TrainConfig) -> bool:
        return 0 < train.patience <= self.epoch - self.best_epoch or self.epoch >= train.epochs


def best_epochs(history: Iterable[dict[str, Any]], config: Config) -> dict[str, int]:
    """By model. With no validation rows, it is the last."""

    def standing(line: dict[str, Any]) -> tuple[float, int]:
        return (
            (config.loss(line["validation"]), line["epoch"])
            if line["validation"]["rows"]
            else (0, -line["epoch"])
        )

    return {line["model"]: line["epoch"] for line in sorted(history, key=standing, reverse=True)}


def best_in(folder: Place) -> tuple[Place, Checkpoint] | None:
    """Of one model's checkpoints, the best epoch's, and where it is."""
    name = _latest_in(folder).best_name
    return (
        (folder / name, Checkpoint.load(folder / name)) if name and Checkpoint.is_in(folder / name) else None
    )


def _latest_in(folder: Place) -> Checkpoint:
    whole = next((child for child in reversed(children(folder)) if Checkpoint.is_in(child)), None)
    return Checkpoint.load(whole) if whole else Checkpoint()


class Checkpoints:
    """Collective. The latest is kept, to resume from, and the best epoch's, to finish with."""

    def __init__(self, job: Job, model_name: str, communicator: Communicator) -> None:
        self._job, self._communicator = job, communicator
        self.folder = job.run.checkpoints / model_name

    def latest(self) -> Checkpoint:
        """Or the state before the first step."""
        state = _latest_in(self.folder)
        if len(set(self._communicator.all_gather(make_key(state.name)))) > 1:
            raise OSError(f"The workers see different checkpoints in {self.folder}.")
        return state

    def best(self) -> Checkpoint:
        return Checkpoint.load(self.folder / self.latest().best_name)

    def save(self, state: Checkpoint, write: Callable[[Place], None]) -> Checkpoint:
        """`write` puts this worker's rows into a folder. Returns `state` with its name."""
        # No folder is used twice, so one can hold nothing from a killed attempt. Names sort by progress.
        token = self._communicator.all_gather(secrets.randbits(32))[0]
        name = f"epoch-{state.epoch:06}-step-{state.steps_done:010}-{token:08x}"
        is_best = state.best_epoch == state.epoch and not state.steps_done
        state = state.model_copy(update={"name": name, "best_name": name if is_best else state.best_name})
        try:
            write(self.folder / name)
        except OSError:
            with suppress(OSError):
                remove(self.folder / name)  # it may be what filled the disk
            raise
        self._communicator.barrier()
        if self._communicator.rank == 0:
            self._job.owner.check()
            state.save(self.folder / name)
        self.drop_all_but(state)
        return state

    def drop_all_but(self, state: Checkpoint) -> None:
        """Its best epoch's stays too."""
        if self._communicator.rank == 0:
            folders = children(self.folder)
            self._job.owner.check()  # after listing: then none of these can be a successor's
            for folder in folders:
                if folder.name.startswith("epoch-") and folder.name not in (state.name, state.best_name):
                    Checkpoint.discard(folder)
        self._communicator.barrier()
