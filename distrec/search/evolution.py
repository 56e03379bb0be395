"""Differential evolution (Storn and Price 1997), without generations, so that no worker waits for one."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from distrec.search.proposer import Curve, Proposer
from distrec.search.space import Point

_FEWEST_PARENTS = 4
_ELITE_SHARE = 0.2


class DifferentialEvolution(Proposer):
    """Trial n competes for place n mod `size` of the population. The first ones are a Latin hypercube.

    With x the holder of that place, e one of the elite, a another member and b a member or a former one,
    the mutant is x + F (e - x) + F (a - b), as in JADE (Zhang and Sanderson 2009). The child takes each
    coordinate from it with the chance CR. F and CR are drawn for each child: budgets are too small to
    learn them.
    """

    def __init__(self, dimensions: int, size: int, seed: int, random_share: float = 0.0) -> None:
        self._dimensions, self._size, self._seed, self._random_share = dimensions, size, seed, random_share
        generator = np.random.default_rng(seed)
        strata = generator.permuted(np.tile(np.arange(size), (dimensions, 1)), axis=1).T
        self._first_points = (strata + generator.random(strata.shape)) / size
        self.population: dict[int, tuple[Point, Curve]] = {}
        """By place."""
        self._losses: dict[int, float] = {}
        self._former: dict[int, Point] = {}

    def candidates(self, number: int) -> Iterator[Point]:
        if number < self._size:
            yield self._first_points[number]
        generator = np.random.default_rng([self._seed, number + 1])
        while True:
            if len(self.population) < _FEWEST_PARENTS or generator.random() < self._random_share:
                yield generator.random(self._dimensions)
            else:
                yield self._child(number % self._size, generator)

    def tell(self, number: int, point: Point, curve: Curve) -> None:
        place = number % self._size
        if holder := self.population.get(place):
            if not curve.is_as_good_as(holder[1]):
                return
            self._former[place] = holder[0]
        self.population[place], self._losses[place] = (point, curve), curve.best_by()

    def _child(self, place: int, generator: np.random.Generator) -> Point:
        ranking = sorted(self._losses, key=self._losses.__getitem__)
        members = [self.population[member][0] for member in ranking]
        # The place is empty while its first trial runs.
        target = self.population[place][0] if place in self.population else members[0]
        elite = members[generator.integers(math.ceil(_ELITE_SHARE * len(members)))]
        others = [member for member in members if member is not target]
        first = others.pop(generator.integers(len(others)))
        others += self._former.values()
        second = others[generator.integers(len(others))]

        mutant = target + generator.uniform(0.4, 0.9) * (elite - target + first - second)
        # Few coordinates at a time suit a loss that is a sum over them, and nearly all one with a valley.
        crossed = generator.random(self._dimensions) < (0.1 if generator.random() < 0.4 else 0.95)
        crossed[generator.integers(self._dimensions)] = True
        child = np.where(crossed, mutant, target)
        # Clipping alone would pile members up on the faces of the cube, where their differences vanish.
        return np.where((child < 0) | (child > 1), (target + child.clip(0, 1)) / 2, child)


def minimise(
    loss: Callable[[Point], float], dimensions: int, evaluations: int, seed: int = 0
) -> tuple[Point, float]:
    """The best point found in the unit cube, and its loss. NaN is worse than any number."""
    size = max(8, min(round(0.5 * evaluations**0.5), 10 * dimensions))
    evolution = DifferentialEvolution(dimensions, size, seed)
    for number in range(evaluations):
        value = loss(point := next(evolution.candidates(number)))
        evolution.tell(number, point, Curve([] if math.isnan(value) else [value]))
    point, curve = min(evolution.population.values(), key=lambda member: member[1].best_by())
    return point, curve.best_by()
