"""One search: which point comes next, and whether a trial goes on."""

from collections.abc import Mapping
from itertools import chain, islice
from typing import Any

from distrec.config import TuneConfig
from distrec.search.asha import Rungs
from distrec.search.evolution import DifferentialEvolution
from distrec.search.proposer import Curve, GridSearch, Proposer, RandomSearch
from distrec.search.space import Point, Space

_OWN_TRIES, _RANDOM_TRIES = 10, 20_000


class Study:
    """No two trials have the same values.

    Except in a grid, trial 0 is the point nearest to `start`. It is never pruned, so the winner is no worse.
    """

    def __init__(self, space: Space, config: TuneConfig, start: Mapping[str, Any], seed: int) -> None:
        self._space, self._proposer = space, _proposer(config.search, space, seed)
        self._start = None if config.search == "grid" else space.point(start)
        self._fallback = None if config.search == "grid" else RandomSearch(len(space), seed + 1)
        self._rungs = Rungs(config.first_rung) if config.scheduler == "asha" else None
        self._taken: set[str] = set()

    def propose(self, number: int) -> Point | None:
        """None once the space is used up."""
        if len(self._taken) >= self._space.size:
            return None
        candidates = chain(
            [self._start] if number == 0 and self._start is not None else [],
            islice(self._proposer.candidates(number), _OWN_TRIES),
            islice(self._fallback.candidates(number), _RANDOM_TRIES) if self._fallback else [],
        )
        return next(filter(self.take, candidates), None)

    def take(self, point: Point) -> bool:
        """Note that a trial has it. False if another had it before."""
        is_new = (key := repr(self._space.values(point))) not in self._taken
        self._taken.add(key)
        return is_new

    def lets_pass(self, number: int, curve: Curve) -> bool:
        """To be asked after each epoch but the last."""
        is_start = number == 0 and self._start is not None
        return not self._rungs or self._rungs.lets_pass(number, curve) or is_start

    def tell(self, number: int, point: Point, curve: Curve) -> None:
        """Of a trial that has ended, now or under an earlier command."""
        self._proposer.tell(number, point, curve)
        if self._rungs:
            self._rungs.record(number, curve)


def _proposer(search: str, space: Space, seed: int) -> Proposer:
    match search:
        case "de":
            return DifferentialEvolution(len(space), max(10, 2 * len(space)), seed, random_share=0.1)
        case "grid":
            return GridSearch(space, seed)
        case "tpe":
            from distrec.search.tpe import ParzenSearch  # Optuna is slow to import

            return ParzenSearch(space, seed)
    return RandomSearch(len(space), seed)
