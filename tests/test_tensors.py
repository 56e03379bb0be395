"""Frank-Wolfe, the Tucker models and TCUP's preferences, against dense tensors."""

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from support import prepared_lanes

import distrec
from distrec.models.frank_wolfe import Completion
from distrec.models.tcup import preferences
from distrec.models.tensor import CategoryTensor, Unfolding
from distrec.models.tucker import Tucker, _preconditioned, descend, hosvd
from distrec.training.saved_model import open_model

SHAPE = 90, 80, 4
RANDOM = np.random.default_rng


def planted(ranks=(2, 2, 2)):
    random = RANDOM(0)
    factors = [np.linalg.qr(random.normal(size=pair)).Q for pair in zip(SHAPE, ranks, strict=True)]
    whole = dense(Tucker(*factors, random.normal(size=ranks)))
    return whole / whole.std()


def dense(point):
    return np.einsum("pqr,up,iq,cr->uic", point.core, *point[:3], optimize=True)


def unfolded(whole, mode):
    return np.moveaxis(whole, mode, 0).reshape(whole.shape[mode], -1)


def completion_of(whole, observed, bound):
    user, item, category = np.nonzero(observed)
    unfoldings = [
        Unfolding(user, item * SHAPE[2] + category, unfolded(whole, 0).shape),
        Unfolding(item, user * SHAPE[2] + category, unfolded(whole, 1).shape),
    ]
    return Completion(whole[observed], unfoldings, bound, RANDOM(0))


def completed(completion):
    by_user, by_item = (mode.scaled_left @ mode.right.T for mode in completion.modes)
    return by_user.reshape(SHAPE) + by_item.reshape(80, 90, 4).transpose(1, 0, 2)


@pytest.mark.parametrize("share_of_norm", [1, 0.3])
def test_frank_wolfe_recovers_a_planted_tensor_and_stays_inside_its_bound(share_of_norm):
    whole, observed = planted(), RANDOM(1).random(SHAPE) < 0.5
    bound = share_of_norm * min(np.linalg.norm(unfolded(whole, m), "nuc") / SHAPE[m] ** 0.5 for m in (0, 1))
    completion, errors = completion_of(whole, observed, bound), []
    for _ in range(10):
        completion.run(40, tolerance=0)
        errors.append(np.square(completion.residual).sum())
        assert (
            sum(np.linalg.norm(m.left * m.weights @ m.right.T, "nuc") for m in completion.modes)
            <= bound + 1e-9
        )
    assert (np.diff(errors) < 1e-9).all()
    np.testing.assert_allclose(completion.residual, (whole - completed(completion))[observed], atol=1e-9)
    unseen_error = (whole - completed(completion))[~observed].std()
    assert unseen_error < 0.05 if share_of_norm == 1 else 0.5 < unseen_error < 0.9
    assert sum(len(mode.weights) for mode in completion.modes) < 150  # of 400 steps


def test_a_step_goes_to_the_best_point_towards_the_leading_vertex():
    whole, observed = planted((1, 1, 1)), RANDOM(1).random(SHAPE) < 0.5
    gap = (completion := completion_of(whole, observed, bound=30)).step()
    vertices = []
    for mode in (0, 1):
        left, _, right = np.linalg.svd(unfolded(whole * observed, mode), full_matrices=False)
        vertex = 30 * SHAPE[mode] ** 0.5 * np.outer(left[:, 0], right[0])
        vertices.append(np.moveaxis(vertex.reshape(SHAPE[mode], SHAPE[1 - mode], -1), 0, mode))
    vertex = max(vertices, key=lambda vertex: (vertex * whole)[observed].sum())
    assert gap == pytest.approx((vertex * whole)[observed].sum())
    np.testing.assert_allclose(
        completed(completion), gap / np.square(vertex[observed]).sum() * vertex, atol=1e-4
    )


@pytest.fixture
def sparse():
    """A tensor, and its cells as an index into a dense one."""
    ratings = RANDOM(0).integers(1, 6, SHAPE[:2]) * (RANDOM(1).random(SHAPE[:2]) < 0.5)
    categories = RANDOM(2).random(SHAPE[1:]) < 0.6
    categories[:, 0] |= ~categories.any(axis=1)
    tensor = CategoryTensor(csr_array(ratings), csr_array(1.0 * categories))
    cells = tensor.by_user.rows, tensor.by_item.rows, tensor.by_category.rows
    whole = np.zeros(SHAPE)
    whole[cells] = tensor.values
    np.testing.assert_array_equal(whole, ratings[:, :, None] * categories)
    return tensor, cells, whole


def test_hosvd_projects_on_each_unfoldings_leading_vectors(sparse):
    tensor, _, whole = sparse
    bases = [
        np.linalg.svd(unfolded(whole, mode), full_matrices=False).U[:, :rank]
        for mode, rank in enumerate((3, 3, 2))
    ]
    expected = np.einsum("uic,ux,iy,cz->xyz", whole, *(basis @ basis.T for basis in bases), optimize=True)
    np.testing.assert_allclose(dense(hosvd(tensor, 3, 2, RANDOM(0))), expected, atol=1e-5)


def test_precons_direction_is_the_gradient_in_its_metric(sparse):
    tensor, cells, _ = sparse
    point = hosvd(tensor, 3, 2, RANDOM(0))
    parts = [torch.tensor(part.copy(), requires_grad=True) for part in point]
    (torch.einsum("up,iq,cr,pqr->uic", *parts)[cells] @ torch.tensor(tensor.values)).backward()
    gradient = point.gradient(tensor, tensor.values)
    for found, part in zip(gradient, parts, strict=True):
        np.testing.assert_allclose(found, part.grad, atol=1e-8)
    for mode, factor in enumerate(point[:3]):
        direction, core = _preconditioned(point, mode, gradient[mode]), unfolded(point.core, mode)
        np.testing.assert_allclose(factor.T @ direction, -direction.T @ factor, atol=1e-10)
        other = RANDOM(mode).normal(size=factor.shape)
        tangent = other - factor @ (factor.T @ other + other.T @ factor) / 2
        assert (direction @ core @ core.T * tangent).sum() == pytest.approx((gradient[mode] * tangent).sum())


def test_precon_recovers_a_planted_tensor():
    tensor = CategoryTensor(
        csr_array(1.0 * (RANDOM(1).random(SHAPE[:2]) < 0.5)), csr_array(np.ones(SHAPE[1:]))
    )
    tensor.values = (whole := planted())[tensor.by_user.rows, tensor.by_item.rows, tensor.by_category.rows]
    point = hosvd(tensor, 2, 2, RANDOM(0))
    for _ in range(150):
        point = descend(point, tensor)
    assert (dense(point) - whole).std() < 1e-3


def test_the_preferences_of_one_user():
    ratings, categories = csr_array([[5, 4, 0, 3]]), csr_array([[1.0, 1, 0], [1, 0, 0], [0, 0, 1], [1, 0, 0]])
    counts, deviations = preferences(CategoryTensor(ratings, categories))
    np.testing.assert_allclose(counts, [[1, 1 / 3, 0]])
    np.testing.assert_allclose(deviations, [[0, (5 + 5 * 4) / 6 - 4, 0]], atol=1e-12)


def test_tcups_score_is_the_rating_plus_the_weighted_preferences(config, tmp_path):
    def run(name, *overrides):
        return distrec.train(
            config, f"output={tmp_path / name}", "model={name: tcup, iterations: 10}", *overrides, quiet=True
        )

    tuned = run("tuned", "task=ranking")
    fixed = [
        run(str(n), "task=ranking", f"model.weights={w}") for n, w in enumerate(([0, 0], [1, 0], [0, 1]))
    ]
    pairs = {"user": np.repeat([1, 2, 3], 20), "item": [f"film-{item}" for item in range(20)] * 3}
    rating, joint, plain, by_count, by_rating = (
        each.predict(pairs)["prediction"].to_numpy() for each in (run("rating"), tuned, *fixed)
    )
    w_p, w_q = open_model(tuned.path / "model").scorer.model.preference_weights.tolist()
    np.testing.assert_allclose(
        (plain + prepared_lanes(config).schema.label.mean).clip(1, 5), rating, atol=1e-4
    )
    np.testing.assert_allclose(joint, plain + w_p * (by_count - plain) + w_q * (by_rating - plain), atol=1e-4)
    assert tuned.metrics["validation"]["f1@10"] > fixed[0].metrics["validation"]["f1@10"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.items=null", "needs the items' categories"),
        ("model.categories=genre", 'Did you mean "genres"'),
        ("data.interactions.label=null", "Set data.interactions.label"),
        ("data.split.validation=0", "model.weights"),
    ],
)
def test_what_tcup_lacks_is_named(config, override, message):
    with pytest.raises(distrec.InputError, match=message):
        distrec.train(config, "task=ranking", "model.name=tcup", override, quiet=True)
