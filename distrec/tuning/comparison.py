"""A comparison as an agenda: for each entry, its sweep if it has one, and then a run for each seed.

comparison.json           the command that owns it
entries/NAME/trials/      as in a sweep
entries/NAME/seed-N/      a run folder, with `outcome.json` once it has ended
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, product
from typing import ClassVar

from distrec.config import Values
from distrec.progress import Note, Observer, Working
from distrec.run_folder import Owner, RunFolder
from distrec.storage import Document, Place, remove
from distrec.tuning.plan import Plan, begin_run, is_run_of
from distrec.tuning.records import FolderIdentity
from distrec.tuning.results import as_overrides
from distrec.tuning.trials import Trials
from distrec.tuning.work import Agenda, Footprint, Order, Report, Work


class ComparisonIdentity(FolderIdentity):
    FILE: ClassVar[str] = "comparison.json"
    VERSION: ClassVar[int] = 1
    KIND: ClassVar[str] = "comparison"
    OWN_NAMES: ClassVar[tuple[str, ...]] = ("entries", "comparison.parquet", "runs.parquet")


class Outcome(Document):
    FILE: ClassVar[str] = "outcome.json"
    VERSION: ClassVar[int] = 1

    failure: str | None
    seconds: float
    test_by_lane: list[list[float]]
    """As `Evaluator.by_lane` gives it."""
    tuned: Values


@dataclass(frozen=True)
class Entry:
    """One model at one point of the grid. If the plan's space is empty, it is not tuned."""

    model: str
    values: Values
    plan: Plan
    folder: Place

    @property
    def label(self) -> str:
        return f"{self.model} {as_overrides(self.values)}".strip()

    def run(self, seed: int) -> RunFolder:
        return RunFolder(self.folder / f"seed-{seed}")


@dataclass(frozen=True)
class Comparison(Agenda):
    entries: list[Entry]
    seeds: list[int]
    owner: Owner

    @property
    def footprints(self) -> list[Footprint]:
        return [variant.footprint for entry in self.entries for variant in entry.plan.variants]

    def work(self, observe: Observer) -> Iterator[Work | None]:
        """The sweeps come first, so that none with a budget in minutes shares the cluster with runs."""
        sweeps: dict[Place, Trials] = {}

        def sweep(entry: Entry) -> Iterator[Work | None]:
            sweeps[entry.folder] = Trials(entry.plan, entry.folder, self.owner, observe, f"{entry.label}: ")
            yield from sweeps[entry.folder].work()

        yield from _earliest_first([sweep(entry) for entry in self.entries if entry.plan.space])
        ended, total = count(1), len(self.entries) * len(self.seeds)

        def hear(entry: Entry, seed: int, tuned: Values, report: Report) -> bool:
            observe(Note(f"{entry.label}, seed {seed}: {self._record(entry, seed, tuned, report)}"))
            observe(Working("Runs", next(ended), total))
            return False

        observe(Working("Runs", 0, total))
        for entry, seed in product(self.entries, self.seeds):
            trials, run = sweeps.get(entry.folder), entry.run(seed)
            tuned = trials.best.values if trials and trials.best else {}
            outcome = Outcome.load(run.path) if Outcome.is_in(run.path) else None
            if trials and not trials.best:
                hear(entry, seed, tuned, Report(failure=trials.failure))
            elif outcome and not outcome.failure and outcome.tuned == tuned:
                observe(Working("Runs", next(ended), total))
            else:
                variant = entry.plan.variant(tuned)
                job = variant.job(tuned | {"seed": seed}, run, self.owner)
                if run.is_finished or not is_run_of(job):  # a larger budget may have found other values
                    Outcome.discard(run.path)
                begin_run(job)
                yield Work(Order(job, variant.footprint), partial(hear, entry, seed, tuned))

    def _record(self, entry: Entry, seed: int, tuned: Values, report: Report) -> str:
        """Returns the result, in words."""
        run, headline = entry.run(seed), entry.plan.config.headline
        self.owner.check()
        # A run that was resumed has taken at least as long as its epochs.
        seconds = 0 if report.failure else max(report.seconds, sum(line["seconds"] for line in run.history()))
        outcome = Outcome(
            failure=report.failure, seconds=seconds, test_by_lane=report.test_by_lane, tuned=tuned
        )
        outcome.save(run.path)
        remove(run.checkpoints)
        if report.failure:
            return f"failed: {report.failure}"
        return f"test {headline} {run.metrics()['test'][headline]:.4f}"


def _earliest_first(queues: list[Iterator[Work | None]]) -> Iterator[Work | None]:
    """A queue gets a turn only while all before it wait."""
    while queues:
        for queue in list(queues):
            if (work := next(queue, False)) is False:
                queues.remove(queue)
            elif isinstance(work, Work):
                yield work
                break
        else:
            if queues:
                yield None
