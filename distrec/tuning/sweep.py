"""A sweep as an agenda: its trials, and then the winner's run."""

from collections.abc import Iterator
from dataclasses import dataclass

from distrec.errors import DistrecError
from distrec.progress import Observer, Working
from distrec.run_folder import Owner, RunFolder
from distrec.storage import Place
from distrec.tuning.plan import Plan, begin_run, is_run_of
from distrec.tuning.trials import Trials
from distrec.tuning.work import Agenda, Footprint, Order, Report, Work


@dataclass(frozen=True)
class Sweep(Agenda):
    plan: Plan
    folder: Place
    owner: Owner

    @property
    def best_run(self) -> RunFolder:
        return RunFolder(self.folder / "best")

    @property
    def footprints(self) -> list[Footprint]:
        return [variant.footprint for variant in self.plan.variants]

    def work(self, observe: Observer) -> Iterator[Work | None]:
        trials = Trials(self.plan, self.folder, self.owner, observe)
        yield from trials.work()
        if not (best := trials.best):
            raise DistrecError(trials.failure)
        variant, run = self.plan.variant(best.values), self.best_run
        job = variant.job(best.values, run, self.owner)
        if not (run.is_finished and is_run_of(job)):
            observe(Working(f"Saving trial {best.number}, and scoring its test rows"))
            run.discard()  # a larger budget may have found a better one
            begin_run(job)
            yield Work(Order(job, variant.footprint, trial=trials.ledger.run_of(best.number)), _must_succeed)


def _must_succeed(report: Report) -> bool:
    if report.failure:
        raise DistrecError(f"The best trial could not be saved and scored: {report.failure}")
    return False
