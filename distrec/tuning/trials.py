"""The trials of one search: starting them, judging them, and keeping their records."""

import math
import time
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from distrec.errors import InputError
from distrec.progress import Note, Observer, Working
from distrec.run_folder import Owner
from distrec.search.proposer import Curve
from distrec.search.study import Study
from distrec.storage import Place, remove
from distrec.tuning.plan import Plan
from distrec.tuning.records import Ledger, Status, TrialRecord
from distrec.tuning.results import describe, standings
from distrec.tuning.work import Order, Report, Work

_FAILURES_TO_GIVE_UP = 10
_LEADERS = 5
_SECONDS_BETWEEN_STANDINGS = 0.25


class Trials:
    """All trials of one plan. Only the best of those that have ended keeps its checkpoint."""

    def __init__(self, plan: Plan, folder: Place, owner: Owner, observe: Observer, title: str = "") -> None:
        self.plan, self.ledger = plan, Ledger(folder)
        self._owner, self._observe, self._title = owner, observe, title
        self._study = Study(plan.space, plan.tune, plan.start, plan.config.seed)
        self._running: dict[int, TrialRecord] = {}
        self._leaders: list[TrialRecord] = []
        self._failures: Counter[str] = Counter()
        self._ended, self._is_used_up, self._shown_at = 0, False, 0.0

        records = self.ledger.read()
        self._count = records[-1].number + 1 if records else 0
        self._interrupted = [record for record in records if record.status == "running"]
        self._earlier_seconds, self._since = max((r.ended_at for r in records), default=0.0), time.monotonic()
        for record in sorted(records, key=lambda record: record.ended):
            self._study.take(np.array(record.point))
            if record.status != "running":
                self._count_in(record)
        self.ledger.drop_runs_but(record.number for record in [*self._interrupted, *self._leaders[:1]])

    @property
    def best(self) -> TrialRecord | None:
        return self._leaders[0] if self._leaders else None

    @property
    def failure(self) -> str:
        """For when none has succeeded."""
        [(cause, count)] = self._failures.most_common(1)
        return f"All {self._ended} trials failed. The cause, for {count} of them: {cause}"

    def work(self) -> Iterator[Work | None]:
        while (record := self._interrupted.pop(0) if self._interrupted else self._propose()) or self._running:
            if not record:
                yield None
                continue
            variant, best = self.plan.variant(record.values), self.best
            self._running[record.number] = record
            try:
                job = variant.job(record.values, self.ledger.run_of(record.number), self._owner)
            except InputError as error:  # values that are each valid, but not together
                self._hear(record.number, Report(failure=str(error)))
                continue
            self._show()
            order = Order(job, variant.footprint, to_beat=best.standing[0] if best else math.inf)
            yield Work(order, partial(self._hear, record.number))

    def _propose(self) -> TrialRecord | None:
        is_hopeless = self._failures.total() >= _FAILURES_TO_GIVE_UP and not (
            self.best or any(record.losses for record in self._running.values())
        )
        is_spent = self._count >= (self.plan.tune.most_trials or math.inf) or self._is_out_of_time()
        if is_hopeless or is_spent or self._is_used_up:
            return None
        if (point := self._study.propose(self._count)) is None:
            self._is_used_up = True
            return None
        record = TrialRecord(number=self._count, point=point.tolist(), values=self.plan.space.values(point))
        self.ledger.write(record)
        self._count += 1
        return record

    def _hear(self, number: int, report: Report) -> bool:
        record, status = self._running[number], self._verdict(number, report)
        record.status, record.failure = status, report.failure
        if not report.failure:
            record.losses, record.validation, record.seconds = (
                report.losses,
                report.validation,
                report.seconds,
            )
        if status != "running":
            self._end(self._running.pop(number))
        self._show()
        return status == "running"

    def _verdict(self, number: int, report: Report) -> Status:
        if report.failure:
            return "failed"
        if report.is_last:
            return "completed"
        if not self._study.lets_pass(number, Curve(report.losses, is_cut=True)):
            return "pruned"
        return "timed out" if self._is_out_of_time() else "running"

    def _end(self, record: TrialRecord) -> None:
        record.ended, record.ended_at, former_best = self._ended, self._seconds(), self.best
        self._owner.check()
        self.ledger.write(record)
        self._count_in(record)
        if beaten := former_best if record is self.best else record:
            remove(self.ledger.run_of(beaten.number).path)
        self._observe(Note(self._title + describe(record, self.plan.config, is_best=record is self.best)))

    def _count_in(self, record: TrialRecord) -> None:
        self._study.tell(record.number, np.array(record.point), record.curve)
        self._ended += 1
        if record.failure:
            self._failures[record.failure] += 1
        else:
            insort(self._leaders, record, key=lambda leader: leader.standing)
            del self._leaders[_LEADERS:]

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._since

    def _is_out_of_time(self) -> bool:
        return self._count > 0 and self._seconds() >= 60 * (self.plan.tune.minutes or math.inf)

    def _show(self) -> None:
        if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_STANDINGS:
            self._shown_at = time.monotonic()
            self._observe(Working(f"{self._title}Trials", self._ended, self.plan.tune.most_trials))
            self._observe(standings([*self._leaders, *self._running.values()], self.plan.config))
