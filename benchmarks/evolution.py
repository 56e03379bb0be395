"""The core of differential evolution beside SciPy's, at equal evaluations, on standard test functions.

python benchmarks/evolution.py [SEEDS]
"""

import sys
from itertools import product

import numpy as np
from scipy import optimize, stats

from distrec.search.evolution import minimise

SOLVED = 1e-8
# Each is 0 at its minimum. Its half-width is the usual one.
FUNCTIONS = {
    "sphere": (lambda x: x @ x, 5.12),
    "Rosenbrock": (lambda x: optimize.rosen(x + 1), 2.048),
    "Rastrigin": (lambda x: x @ x + 10 * (1 - np.cos(2 * np.pi * x)).sum(), 5.12),
    "Ackley": (
        lambda x: 20 + np.e - 20 * np.exp(-0.2 * np.mean(x**2) ** 0.5) - np.exp(np.cos(2 * np.pi * x).mean()),
        32.768,
    ),
    "Griewank": (lambda x: 1 + x @ x / 4000 - np.cos(x / np.sqrt(np.arange(len(x)) + 1)).prod(), 600),
    "Schwefel 1.2": (lambda x: (x.cumsum() ** 2).sum(), 100),
}
CASES = [(2, 300), (5, 750), (5, 4_500), (10, 9_000)]  # dimensions and evaluations


def losses(name, dimensions, evaluations, seed):
    """The minimum is moved off the centre. SciPy has its defaults, but neither stops early nor polishes."""
    function, half_width = FUNCTIONS[name]
    minimum = np.random.default_rng(seed + 1000).uniform(0.3, 0.7, dimensions)

    def loss(point):
        return function((point - minimum) * 2 * half_width)

    generations = evaluations // (15 * dimensions) - 1
    peer = optimize.differential_evolution(
        loss, [(0, 1)] * dimensions, maxiter=generations, tol=0, polish=False, rng=seed
    )
    return np.maximum([peer.fun, minimise(loss, dimensions, evaluations, seed)[1]], SOLVED)


def main(seeds):
    print("| Function | Dimensions | Evaluations | SciPy | distrec | p < 0.05 |\n|" + "---|" * 6)
    for name, (dimensions, evaluations) in product(FUNCTIONS, CASES):
        peer, own = np.transpose([losses(name, dimensions, evaluations, seed) for seed in range(seeds)])
        test = stats.mannwhitneyu(peer, own)
        verdict = ("better" if test.statistic > seeds**2 / 2 else "worse") if test.pvalue < 0.05 else ""
        medians = f"{np.median(peer):.1e} | {np.median(own):.1e}"
        print(f"| {name} | {dimensions} | {evaluations:,} | {medians} | {verdict} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 15)
