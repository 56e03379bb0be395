import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from distrec.config import TuneConfig
from distrec.search.asha import Rungs
from distrec.search.evolution import DifferentialEvolution, minimise
from distrec.search.proposer import Curve
from distrec.search.space import Choices, Range, Space
from distrec.search.study import Study

SPACE = Space(
    {
        "rate": Range(1e-4, 1, log=True),
        "share": Range(0, 0.5),
        "width": Range(1, 64, log=True, whole=True),
        "kind": Choices(["a", [1, 2], None]),
    }
)
START = {"rate": 0.01, "share": 0.0, "width": 8, "kind": [1, 2]}


def bowl(values):
    distances = math.log10(values["rate"]) + 3, 4 * (values["share"] - 0.3), math.log(values["width"] / 20)
    return sum(distance**2 for distance in distances) + (values["kind"] is not None)


def search(study, numbers):
    """Trials of one epoch each."""
    for number in numbers:
        point = study.propose(number)
        study.tell(number, point, curve := Curve([bowl(SPACE.values(point))]))
        yield number, point, curve


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_every_point_has_values_within_bounds_that_lead_back_to_themselves(units):
    values = SPACE.values(np.array(units))
    assert 1e-4 <= values["rate"] <= 1
    assert 0 <= values["share"] <= 0.5
    assert values["width"] in range(1, 65)
    assert type(values["width"]) is int
    assert SPACE.values(SPACE.point(values)) == values


def test_the_ends_of_a_whole_range_get_their_share():
    values = [Range(1, 3, whole=True).value(unit) for unit in np.linspace(0.001, 0.999, 300)]
    assert np.bincount(values).tolist() == [0, 100, 100, 100]


def test_a_narrow_range_keeps_its_digits():
    assert Range(0.999, 0.9999, log=True).value(0.5) == pytest.approx(0.99945, abs=1e-6)


@pytest.mark.parametrize("name", ["de", "random", "tpe"])
def test_a_search_starts_from_the_config_and_is_restored_by_its_results(name):
    config = TuneConfig(search=name)
    unbroken = list(search(Study(SPACE, config, START, seed=1), range(30)))
    assert SPACE.values(unbroken[0][1]) == START

    restored = Study(SPACE, config, START, seed=1)
    for number, point, curve in unbroken[:20]:
        restored.take(point)
        restored.tell(number, point, curve)
    assert [SPACE.values(point) for _, point, _ in search(restored, range(20, 30))] == [
        SPACE.values(point) for _, point, _ in unbroken[20:]
    ]


@pytest.mark.parametrize("name", ["de", "tpe"])
def test_a_searcher_that_learns_beats_random_search(name):
    def best(search_name, seed):
        study = Study(SPACE, TuneConfig(search=search_name), START, seed)
        return min(curve.best_by() for *_, curve in search(study, range(100)))

    own, random = (np.median([best(each, seed) for seed in range(5)]) for each in (name, "random"))
    assert own < random / 2


@pytest.mark.parametrize("name", ["de", "random", "tpe", "grid"])
def test_a_small_space_is_used_up_without_a_repeat_even_with_no_results(name):
    space = Space({"a": Choices([1, 2, 3, 4]), "b": Range(1, 3, whole=True)})
    study = Study(space, TuneConfig(search=name), {}, seed=0)
    tried = [tuple(space.values(study.propose(number)).values()) for number in range(12)]
    assert sorted(tried) == [(a, b) for a in (1, 2, 3, 4) for b in (1, 2, 3)]
    assert study.propose(12) is None


def test_a_grid_takes_the_ends_and_the_middle_of_a_range():
    space = Space({"rate": Range(1e-4, 1e-2, log=True)})
    study = Study(space, TuneConfig(search="grid"), {}, seed=0)
    assert {space.values(study.propose(number))["rate"] for number in range(3)} == {1e-4, 1e-3, 1e-2}
    assert study.propose(3) is None


def test_asha_passes_the_best_third_and_only_at_its_rungs():
    rungs = Rungs(first=2)
    assert rungs.lets_pass(0, Curve([9], is_cut=True))
    verdicts = [
        rungs.lets_pass(n, Curve([9, loss], is_cut=True)) for n, loss in enumerate([5, 6, 4, 4.5, 5.5])
    ]
    assert verdicts == [True, False, True, True, False]
    assert rungs.lets_pass(1, Curve([9, 6, 6], is_cut=True))


def test_the_config_as_given_is_never_pruned():
    study = Study(SPACE, TuneConfig(first_rung=1), START, seed=0)
    assert [study.lets_pass(n, Curve([loss], is_cut=True)) for n, loss in [(1, 1), (2, 5), (0, 9)]] == [
        True,
        False,
        True,
    ]


def test_asha_counts_a_trial_once_and_a_converged_one_at_later_rungs():
    rungs = Rungs(first=1)
    for _ in range(5):
        rungs.record(0, Curve([9], is_cut=True))
    rungs.record(1, Curve([2, 1]))
    assert not rungs.lets_pass(2, Curve([3], is_cut=True))
    assert not rungs.lets_pass(3, Curve([1.5, 1.4, 1.3], is_cut=True))


@pytest.mark.parametrize(
    ("child", "replaces"),
    [
        (Curve([2.9], is_cut=True), True),  # at its one epoch it is ahead, though the holder went on to 1
        (Curve([3.1], is_cut=True), False),
        (Curve([2.0, 1.5]), False),
        (Curve([]), False),
    ],
)
def test_a_child_meets_the_holder_of_its_place_at_the_same_epoch(child, replaces):
    evolution = DifferentialEvolution(dimensions=1, size=4, seed=0)
    evolution.tell(0, np.array([0.1]), Curve([3, 2, 1]))
    evolution.tell(4, np.array([0.9]), child)
    assert evolution.population[0][0] == (0.9 if replaces else 0.1)


@pytest.mark.parametrize(
    "function", [optimize.rosen, lambda x: x @ x + 10 * (1 - np.cos(2 * np.pi * x)).sum()]
)
def test_the_core_is_as_good_as_scipys(function):
    def loss(point):
        return function(7 * point - 3)

    options = {"maxiter": 14, "tol": 0, "polish": False}
    peer = [optimize.differential_evolution(loss, [(0, 1)] * 4, rng=seed, **options).fun for seed in range(5)]
    assert np.median([minimise(loss, 4, 900, seed)[1] for seed in range(5)]) <= np.median(peer)


def test_the_core_shuns_nan():
    point, loss = minimise(lambda x: math.nan if x[0] < 0.5 else x[0], dimensions=2, evaluations=400)
    assert loss == point[0] == pytest.approx(0.5, abs=0.01)
