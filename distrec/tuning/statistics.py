"""How sure a comparison can be."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtr, stdtrit


def margin(values: ArrayLike) -> float | None:
    """Half the width of Student's 95% interval for their mean."""
    if (count := np.size(values)) < 2:
        return None
    return float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5)  # type: ignore[arg-type]


def paired_p_value(first: NDArray[np.float64], second: NDArray[np.float64]) -> float | None:
    """Two-sided, that two models have the same mean on such test rows. Each is [seeds, 2, lanes]: for each
    lane a count and a sum.

    Seeds alone would miss that other users give other scores, and would call any gap between two models
    without randomness certain. So the error has three parts: that of the difference, paired by lane; and
    that of each model's mean over its seeds. Their degrees of freedom are pooled as in Welch's test.
    """
    if (lanes := int(np.count_nonzero(first[0, 0]))) < 2:
        return None
    means, residuals, parts = [], [], []
    for runs in (first, second):
        counts, sums = runs[0, 0], runs[:, 1] / runs[0, 0].sum()
        means.append(sums.sum(axis=1).mean())
        residuals.append(sums.mean(axis=0) - means[-1] * counts / counts.sum())
        if (seeds := len(runs)) > 1:
            parts.append((np.var(sums.sum(axis=1), ddof=1) / seeds, seeds - 1))
    parts.append((np.square(residuals[0] - residuals[1]).sum() * lanes / (lanes - 1), lanes - 1))
    gap = means[0] - means[1]
    if not (variance := sum(part for part, _ in parts)):
        return float(gap == 0)
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return float(2 * stdtr(freedom, -abs(gap) / variance**0.5))


def holm(p_values: ArrayLike) -> list[float]:
    """Adjusted so that the chance of any false finding among them keeps to the level (Holm 1979)."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
