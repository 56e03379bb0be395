"""Asynchronous successive halving (Li et al. 2020), in the form that stops trials and never pauses one.

Ray Tune's own keeps its rungs only in memory. These can be filled again from a sweep's records.
"""

from collections import defaultdict

from distrec.search.proposer import Curve

_REDUCTION = 3
_RUNGS = 12


class Rungs:
    """At `first`, 3 `first`, 9 `first`, ... epochs, a trial goes on if it is in the best third so far."""

    def __init__(self, first: int) -> None:
        self._epochs = [first * _REDUCTION**rung for rung in range(_RUNGS)]
        self._cut: dict[int, dict[int, float]] = defaultdict(dict)
        """By epoch and trial."""
        self._converged: dict[int, tuple[int, float]] = {}
        """By trial: its epochs, and its loss at every later rung."""

    def record(self, number: int, curve: Curve) -> None:
        """It may be told the same trial again."""
        for epoch in self._epochs:
            if epoch <= len(curve.losses):
                self._cut[epoch][number] = curve.best_by(epoch)
        if curve.losses and not curve.is_cut:
            self._converged[number] = len(curve.losses), curve.best_by()

    def lets_pass(self, number: int, curve: Curve) -> bool:
        self.record(number, curve)
        if (epoch := len(curve.losses)) not in self._epochs:
            return True
        converged = [loss for epochs, loss in self._converged.values() if epochs < epoch]
        rivals, own = [*self._cut[epoch].values(), *converged], curve.best_by()
        return _REDUCTION * sum(loss < own for loss in rivals) < len(rivals)
