"""A trial as Ray Tune sees it: an actor that makes a step for each epoch, and then takes the next trial.

It is not a Ray Train run, which takes many seconds to start, and may hold its CPUs after it is pruned.
"""

import pickle
from pathlib import Path
from typing import Any

import ray
from ray.tune import PlacementGroupFactory, Trainable
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distrec.errors import DistrecError
from distrec.tuning.work import Order, Report

_SECONDS_TO_SETTLE = 5


def _new_member(order: Order) -> Any:
    from distrec.tuning.member import Member  # the driver does not wait for torch

    member = Member(order)
    member.validate_device()
    return member


class _Team:
    """Like one `Member`, but of an actor in each of the trial's bundles. They end when their owner does."""

    def __init__(self, private_scratch: Path | None) -> None:
        self._scratch = private_scratch
        self._members: list[Any] = []

    def take(self, order: Order) -> None:
        if not self._members:
            self._gather(order)
        ray.get([member.take.remote(order) for member in self._members])

    def step(self) -> Report:
        """The first failure counts, as the others may wait for that member for ever."""
        first, *_ = waiting = [member.step.remote() for member in self._members]
        while waiting:
            [done], waiting = ray.wait(waiting)
            try:
                report: Report = ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            if report.failure:
                self._settle(waiting)
                return report
        return ray.get(first)

    def _settle(self, waiting: list[Any]) -> None:
        """Where all fail alike, as when they diverge, they stay a group. A member that has died is raised."""
        done, stuck = ray.wait(waiting, num_returns=len(waiting), timeout=_SECONDS_TO_SETTLE)
        failures = {report.failure for report in ray.get(done)}
        if stuck or None in failures:
            for member in self._members:
                ray.kill(member)
            self._members = []

    def _gather(self, order: Order) -> None:
        from distrec.tuning.member import Member

        group, footprint = ray.util.get_current_placement_group(), order.footprint
        assert group, "Tune starts each trial in one"
        actor = ray.remote(Member)
        self._members = [
            actor.options(
                num_cpus=footprint.cpus,
                num_gpus=footprint.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            ).remote(order)
            for rank in range(footprint.workers)
        ]
        try:
            ray.get([member.validate_device.remote() for member in self._members])
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        venue = self._members[0].host.remote(self._scratch)
        ray.get(
            [member.join.remote(venue, rank, footprint.workers) for rank, member in enumerate(self._members)]
        )


class Trial(Trainable):
    """Its config has the pickled `order`, the `bundles` to reserve, and the `scratch` of a private Ray."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
        bundles = config["bundles"]
        return PlacementGroupFactory(bundles if len(bundles) == 1 else [{}, *bundles])

    def setup(self, config: dict[str, Any]) -> None:
        self._crew: Any = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._order: Order | None = pickle.loads(new_config["order"])
        return True

    def step(self) -> dict[str, Any]:
        try:
            if order := self._order:
                self._order = None
                is_alone = order.footprint.workers == 1
                self._crew = self._crew or (_new_member(order) if is_alone else _Team(self.config["scratch"]))
                self._crew.take(order)
            return {"report": self._crew.step()}
        except DistrecError as error:
            return {"report": error}
