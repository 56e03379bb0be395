"""Optuna's tree-structured Parzen estimator."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from distrec.search.proposer import Curve, Proposer
from distrec.search.space import Choices, Point, Space

_UNIT = FloatDistribution(0, 1)


class ParzenSearch(Proposer):
    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._seed = space, seed
        self._distributions: dict[str, BaseDistribution] = {
            key: CategoricalDistribution(dimension.levels()) if isinstance(dimension, Choices) else _UNIT
            for key, dimension in space.dimensions.items()
        }
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces a new study
        self._study = optuna.create_study()
        optuna.logging.set_verbosity(verbosity)

    def candidates(self, number: int) -> Iterator[Point]:
        seed = np.random.default_rng([self._seed, number]).integers(2**32)
        self._study.sampler = optuna.samplers.TPESampler(seed=int(seed))
        for _ in count():
            asked = self._study.ask(self._distributions)
            self._study.tell(asked, state=TrialState.FAIL)  # which is ignored: only `tell` adds to the state
            yield np.array([asked.params[key] for key in self._distributions])

    def tell(self, number: int, point: Point, curve: Curve) -> None:
        units = {
            key: dimension.centre(dimension.index(unit)) if isinstance(dimension, Choices) else float(unit)
            for (key, dimension), unit in zip(self._space.dimensions.items(), point, strict=True)
        }
        # Optuna ranks pruned trials behind whole ones, by how far they got and then by their loss there.
        is_whole = curve.losses and not curve.is_cut
        self._study.add_trial(
            create_trial(
                state=TrialState.COMPLETE if is_whole else TrialState.PRUNED,
                value=curve.best_by() if is_whole else None,
                intermediate_values={len(curve.losses): curve.best_by()},
                params=units,
                distributions=self._distributions,
            )
        )
