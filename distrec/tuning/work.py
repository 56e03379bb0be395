"""What passes between a sweep or comparison, Ray Tune, and the actors that train."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from distrec.config import ClusterConfig
from distrec.progress import Observer
from distrec.run_folder import Job, RunFolder


@dataclass(frozen=True)
class Footprint:
    """What one piece of work takes of the cluster. All but `workers` is for each worker."""

    workers: int
    cpus: int
    gpus: float
    table_bytes: int


@dataclass(frozen=True)
class Order:
    """A whole run of `job`, unless one of the last two is given."""

    job: Job
    footprint: Footprint
    to_beat: float | None = None
    """Makes it a trial, which reports each epoch and does not touch the test rows."""
    trial: RunFolder | None = None
    """The trial whose best epoch finishes the run."""


@dataclass(frozen=True)
class Report:
    is_last: bool = True
    failure: str | None = None
    seconds: float = 0.0
    """Since the order was taken up."""

    # Of a trial:
    losses: list[float] = field(default_factory=list)
    """On validation, after each epoch so far."""
    validation: dict[str, float | int] = field(default_factory=dict)
    """Of the best epoch."""

    # Of a run:
    test_by_lane: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Work:
    order: Order
    hear: Callable[[Report], bool]
    """Returns whether to go on. After False it hears no more."""


class Agenda(ABC):
    """It keeps all its state in its folder, so that any command can go on from what another left."""

    @property
    @abstractmethod
    def footprints(self) -> list[Footprint]: ...

    @abstractmethod
    def work(self, observe: Observer) -> Iterator[Work | None]:
        """What is left to do. None means that the rest must wait for work that is running."""


@dataclass(frozen=True)
class Assignment:
    agenda: Agenda
    cluster: ClusterConfig
    parallel: int | None
