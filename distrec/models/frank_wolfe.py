"""Sparse tensor completion under the scaled latent nuclear norm, by Frank-Wolfe (Guo, Yao and Kwok 2017).

X = sum over the modes d of sqrt(I_d) fold(U_d diag(w_d) V_d^T), where the weights w add up to at most the
bound. X is only ever formed at the observed cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distrec.models.tensor import Matrix, Unfolding

_STEPS_BETWEEN_REDUCTIONS = 40  # a core fitted within few pairs overfits them
_CORE_STEPS = 3
_VERTEX_TOLERANCE = 0.1  # a rough vertex does nearly as well, and the line search makes up for it


@dataclass
class Mode:
    unfolding: Unfolding
    left: Matrix  # [I_d, pairs], of unit columns
    weights: Matrix
    right: Matrix

    @property
    def scale(self) -> float:
        return self.unfolding.shape[0] ** 0.5

    @property
    def scaled_left(self) -> Matrix:
        return self.scale * self.left * self.weights


class Completion:
    """Minimises the squared error on the cells, which have `values` and lie in the `unfoldings`."""

    def __init__(
        self, values: Matrix, unfoldings: Sequence[Unfolding], bound: float, random: np.random.Generator
    ) -> None:
        self._values, self._bound, self._random = values, bound, random
        self.modes = [
            Mode(u, np.empty((u.shape[0], 0)), np.empty(0), np.empty((u.shape[1], 0))) for u in unfoldings
        ]
        self.residual = values.copy()

    def run(self, iterations: int, tolerance: float) -> None:
        """It stops once the gap, which bounds what is left to gain, is that share of the squared error."""
        for iteration in range(1, iterations + 1):
            if not self.residual.any() or self.step() <= tolerance * _inner(self.residual, self.residual):
                break
            if not iteration % _STEPS_BETWEEN_REDUCTIONS:
                self.reduce()

    def step(self) -> float:
        """Towards the best vertex. Returns the gap."""
        mode, left, right = max(
            map(self._leading_pair, self.modes), key=lambda found: np.linalg.norm(found[2])
        )
        right /= np.linalg.norm(right)
        vertex = mode.unfolding.sample(self._bound * mode.scale * left, right)
        gap, share = self._move(vertex - (self._values - self.residual))
        for each in self.modes:
            each.weights *= 1 - share
        mode.left, mode.right = np.hstack([mode.left, left]), np.hstack([mode.right, right])
        mode.weights = np.append(mode.weights, share * self._bound)
        return gap

    def reduce(self) -> None:
        """Improve a small core between orthonormal bases of the pairs, and drop what it no longer needs."""
        modes, cores = [mode for mode in self.modes if len(mode.weights)], []
        for mode in modes:
            (mode.left, before), (mode.right, after) = np.linalg.qr(mode.left), np.linalg.qr(mode.right)
            cores.append(before * mode.weights @ after.T)

        def at_cells(parts: Sequence[Matrix]) -> Matrix:
            pieces = (
                m.unfolding.sample(m.scale * m.left @ part, m.right)
                for m, part in zip(modes, parts, strict=True)
            )
            return sum(pieces, start=np.zeros(1))

        for _ in range(_CORE_STEPS):
            descents = [m.scale * m.left.T @ (m.unfolding.matrix(self.residual) @ m.right) for m in modes]
            if not (curvature := _inner(change := at_cells(descents), change)):
                break
            length = _inner(self.residual, change) / curvature
            aims = _within([core + length * d for core, d in zip(cores, descents, strict=True)], self._bound)
            moves = [aim - core for aim, core in zip(aims, cores, strict=True)]
            _, share = self._move(at_cells(moves))
            cores = [core + share * move for core, move in zip(cores, moves, strict=True)]

        for mode, core in zip(modes, cores, strict=True):
            before, weights, after = np.linalg.svd(core, full_matrices=False)
            kept = weights > 1e-12 * self._bound
            mode.left, mode.weights, mode.right = (
                mode.left @ before[:, kept],
                weights[kept],
                mode.right @ after[kept].T,
            )

    def _leading_pair(self, mode: Mode) -> tuple[Mode, Matrix, Matrix]:
        """Of the residual. The right vector's length is the scaled singular value."""
        left = mode.unfolding.leading_vectors(self.residual, 1, self._random, _VERTEX_TOLERANCE)
        return mode, left, mode.scale * (mode.unfolding.matrix(self.residual).T @ left)

    def _move(self, change: Matrix) -> tuple[float, float]:
        """Take the best share of a `change` at the cells. Returns the slope along it, and that share."""
        slope = _inner(self.residual, change)
        share = min(1.0, slope / _inner(change, change)) if slope > 0 else 0.0
        self.residual -= share * change
        return slope, share


def _inner(first: Matrix, second: Matrix) -> float:
    return float(first @ second)


def _within(cores: Sequence[Matrix], bound: float) -> list[Matrix]:
    """The nearest cores whose singular values, all together, add up to at most `bound`."""
    parts = [np.linalg.svd(core, full_matrices=False) for core in cores]
    values = np.sort(np.concatenate([part.S for part in parts]))[::-1]
    cut = max(0.0, ((values.cumsum() - bound) / np.arange(1, len(values) + 1)).max())
    return [part.U * np.maximum(part.S - cut, 0) @ part.Vh for part in parts]
