from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import pytrec_eval
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import pairs, prepared_lanes

import distrec
from distrec.config import load_config
from distrec.data.bags import Bags, offsets_of
from distrec.data.schema import UNKNOWN, Part
from distrec.distributed import SingleProcess
from distrec.evaluation import block_sizes, top_k
from distrec.evaluation.best_so_far import Heaps, SortedLists
from distrec.evaluation.evaluator import Evaluator
from distrec.evaluation.metrics import ranked_lists
from distrec.models.ncf import NeuMF
from distrec.training.saved_model import open_model

ITEMS = [f"film-{item}" for item in range(120)]


def evaluate(run, part, *overrides):
    config = load_config(run.path / "config.yaml", overrides)
    return Evaluator(config, prepared_lanes(config), SingleProcess()).evaluate(
        open_model(run.path / "model"), part
    )


def by_user(lanes, *parts):
    items = defaultdict(set)
    for part in parts:
        for user, item in pairs(lanes, part):
            items[user].add(item)
    return items


@pytest.mark.parametrize("part", [Part.VALIDATION, Part.TEST])
@pytest.mark.parametrize("k", [1, 3, 10, 500])
def test_ranking_metrics_equal_trec_evals(ranking_run, part, k):
    lanes = prepared_lanes(ranking_run.path / "config.yaml")
    relevant, seen = by_user(lanes, part), by_user(lanes, *list(Part)[:part])
    asked = [{"user": user, "item": item} for user in relevant for item in ITEMS if item not in seen[user]]
    scores = ranking_run.predict({key: [row[key] for row in asked] for key in ("user", "item")}).to_pandas()
    best = scores.sort_values("prediction", ascending=False).groupby("user").head(k)
    # trec_eval holds scores in single precision, so it is given the order.
    lists = {
        str(user): {item: -float(n) for n, item in enumerate(rows["item"])}
        for user, rows in best.groupby("user")
    }

    names = {"hr": "success", "ndcg": "ndcg_cut", "map": "map_cut", "precision": "P", "recall": "recall"}
    judged = {str(user): dict.fromkeys(items, 1) for user, items in relevant.items()}
    measures = {f"{measure}.{k}" for measure in names.values()} | {"recip_rank"}
    results = list(pytrec_eval.RelevanceEvaluator(judged, measures).evaluate(lists).values())
    columns = {
        name: np.array([result[f"{measure}_{k}"] for result in results]) for name, measure in names.items()
    }
    columns["mrr"] = np.array([result["recip_rank"] for result in results])
    precision, recall = columns["precision"], columns["recall"]
    columns["f1"] = 2 * precision * recall / np.maximum(precision + recall, 1e-300)

    listed = best.groupby("user")["item"].agg(set)
    wrong = np.array([len(listed[user] - relevant[user]) for user in relevant])
    missed = np.array([len(relevant[user] - listed[user]) for user in relevant])
    columns["fpr"] = wrong / [len(ITEMS) - len(seen[user] | relevant[user]) for user in relevant]
    columns["accuracy"] = 1 - (wrong + missed) / [len(ITEMS) - len(seen[user]) for user in relevant]

    metrics = evaluate(ranking_run, part, f"eval.k=[{k},2]")
    for name, values in columns.items():
        assert metrics[f"{name}@{k}"] == pytest.approx(values.mean(), abs=1e-12), name
    assert metrics[f"coverage@{k}"] == best["item"].nunique() / len(ITEMS)
    assert (metrics["rows"], metrics["users"]) == (sum(map(len, relevant.values())), len(relevant))


@pytest.mark.parametrize("candidates", ["all", 50])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_a_constant_scorer_gets_nothing(config, monkeypatch, candidates, precision, value):
    run = distrec.train(
        config, "task=ranking", "model.name=neumf", f"train.precision={precision}", quiet=True
    )
    score = NeuMF.score
    monkeypatch.setattr(NeuMF, "score", lambda *arguments: torch.full_like(score(*arguments), value))
    assert evaluate(run, Part.TEST, f"eval.candidates={candidates}")["hr@10"] == 0


def test_sampling_every_item_is_the_full_catalogue(ranking_run):
    assert evaluate(ranking_run, Part.TEST, "eval.candidates=1000") == pytest.approx(
        ranking_run.metrics["test"]
    )
    assert (
        evaluate(ranking_run, Part.TEST, "eval.candidates=20")["hr@10"] > ranking_run.metrics["test"]["hr@10"]
    )


def test_the_size_of_the_blocks_changes_nothing(ranking_run, monkeypatch):
    sizes = replace(
        block_sizes.CPU_BLOCK_SIZES, max_search_queries=70, max_tile_elements=4000, max_tile_scores=1000
    )
    monkeypatch.setattr(block_sizes, "CPU_BLOCK_SIZES", sizes)
    monkeypatch.setattr(top_k, "_ITEMS_AT_A_TIME", 50)
    assert evaluate(ranking_run, Part.TEST) == pytest.approx(ranking_run.metrics["test"])


def test_scores_that_bf16_cannot_tell_apart_still_rank_exactly(config, monkeypatch):
    run = distrec.train(config, "task=ranking", "model.name=neumf", "train.precision=bf16", quiet=True)
    expected, score = run.recommend(k=3)["item"].to_pylist(), NeuMF.score

    def far_from_zero(*arguments):
        scores = score(*arguments)
        return (scores if scores.dtype == torch.bfloat16 else scores.double()) + 256

    monkeypatch.setattr(NeuMF, "score", far_from_zero)
    assert distrec.load(run.path).recommend(k=3)["item"].to_pylist() == expected


@pytest.fixture
def tiny(own_rows, tmp_path):
    """Popularity is a > b > c > d. Users 1 and 2 hold out c; user 3, an unknown item; user 9 is unknown."""
    config = own_rows("user,item\n1,a\n2,a\n3,a\n4,a\n2,b\n3,b\n4,b\n3,c\n4,c\n4,d\n")
    (test := tmp_path / "test.csv").write_text("user,item\n1,c\n2,c\n3,new\n9,a\n")
    config["data"]["split"] = {"method": "given", "test": test, "validation": 0}
    return config | {"eval": {"k": [1, 2]}}


def test_held_out_rows_with_unknown_ids_are_counted(tiny):
    metrics = distrec.train(tiny, quiet=True).metrics
    assert metrics["validation"] == {"rows": 0}
    expected = {"rows": 4, "unknown_rows": 2, "users": 4, "hr@1": 2 / 4, "hr@2": 3 / 4, "mrr@2": 2.5 / 4}
    assert metrics["test"].items() >= expected.items()


def test_a_held_out_item_that_the_user_already_has_is_a_miss(tiny):
    tiny["data"]["split"]["test"].write_text("user,item\n1,a\n2,c\n")
    assert distrec.train(tiny, quiet=True).metrics["test"]["hr@2"] == 1 / 2


def test_given_candidates_are_the_only_rivals_and_an_item_is_not_its_own(tiny, tmp_path):
    (rivals := tmp_path / "rivals.csv").write_text("user,item\n1,c\n1,d\n2,a\n2,a\n3,d\n9,unheard\n4,a\n")
    metrics = distrec.train(tiny, f"eval.candidates={rivals}", quiet=True).metrics["test"]
    assert (metrics["hr@1"], metrics["hr@2"]) == (2 / 4, 3 / 4)


def test_a_test_user_without_candidates_is_refused(tiny, tmp_path):
    (rivals := tmp_path / "rivals.csv").write_text("user,item\n1,d\n2,d\n3,d\n")
    with pytest.raises(distrec.InputError, match='no row for the test user "9"'):
        distrec.train(tiny, f"eval.candidates={rivals}", quiet=True)


def test_rating_errors(own_rows, tmp_path):
    (test := tmp_path / "test.csv").write_text("user,item,rating\n2,a,1\n2,new,4\n")
    given = f"data.split={{method: given, validation: 0, test: {test}}}"
    run = distrec.train(
        own_rows("user,item,rating\n1,a,4\n1,b,2\n", "rating"), given, "model.damping=1", quiet=True
    )
    errors = np.array([3.5 - 1, 3 - 4])
    expected = {
        "rows": 2,
        "unknown_rows": 2,
        "rmse": np.sqrt(np.mean(errors**2)),
        "mae": np.abs(errors).mean(),
    }
    expected |= {f"unknown_{name}": expected[name] for name in ("rmse", "mae")}
    assert run.metrics["test"] == pytest.approx(expected)


@given(
    arrays(np.float32, (4, 9), elements=st.sampled_from([-1, 0, 0.5, np.nan, np.inf, -np.inf])),
    arrays(bool, (4, 9)),
    st.integers(1, 9),
)
def test_both_devices_keep_the_best_and_of_equals_the_earliest(scores, is_excluded, k):
    excluded = Bags.of(is_excluded.nonzero()[1] + 1, offsets_of(is_excluded.sum(axis=1)))
    counted = np.where(is_excluded, -np.inf, np.where(np.isnan(scores), np.inf, scores))
    order = np.argsort(-counted, kind="stable")[:, :k]
    expected = np.where(np.take_along_axis(counted, order, axis=1) > -np.inf, order + 1, UNKNOWN)
    for best in (Heaps(excluded, k), SortedLists(excluded, k, "cpu")):
        for left in (0, 5):
            for top in (0, 3):
                best.add(torch.tensor(scores[top : top + 3, left : left + 5]), top, 1 + left)
        assert np.sort(best.result()[0]).tolist() == np.sort(expected).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("k", [1, 3, 20, 400])
@pytest.mark.parametrize("distinct_score_count", [2, 30, 10_000])
def test_gpu_top_k_equals_a_stable_sort_on_wide_tiles(dtype, k, distinct_score_count):
    random = np.random.default_rng(0)
    scores = torch.from_numpy(random.integers(distinct_score_count, size=(40, 1000)) - 1.0).to(dtype)
    for value in (np.nan, np.inf, -np.inf):
        scores[torch.from_numpy(random.random(scores.shape) < 0.0005)] = value
    scores[::4, ::333] = (
        20_000  # includes the first cell of each tile, which other tiles' exclusions overwrite
    )
    is_excluded = random.random(scores.shape) < random.random((40, 1))
    is_excluded[1] = True
    is_excluded[2] = False
    excluded = Bags.of(is_excluded.nonzero()[1] + 1, offsets_of(is_excluded.sum(axis=1)))

    best = SortedLists(excluded, k, torch.device("cpu"))
    for top in range(0, 40, 4):
        for left in range(0, 1000, 333):
            best.add(scores[top : top + 4, left : left + 333].clone(), top, 1 + left)

    keys = np.where(is_excluded, -np.inf, np.where(scores.isnan(), np.inf, scores.double()))
    order = np.argsort(-keys, kind="stable")[:, :k]
    expected_scores = np.take_along_axis(keys, order, axis=1)
    items, best_scores = best.result()
    np.testing.assert_array_equal(items, np.where(expected_scores > -np.inf, order + 1, UNKNOWN))
    np.testing.assert_array_equal(best_scores, expected_scores)


def test_gpu_top_k_reads_nothing_from_the_device():
    """A tensor on the meta device has no values to read."""
    best = SortedLists(Bags.of(np.array([3, 700])), 5, torch.device("meta"))
    best.add(torch.empty(2, 500, device="meta"), 0, 1)


@pytest.mark.parametrize("min_shortlist_elements", [0, 1 << 21])
def test_gpu_search_path_gives_the_cpu_results(config, monkeypatch, min_shortlist_elements):
    run = distrec.train(config, "task=ranking", "model.name=neumf", "train.precision=bf16", quiet=True)
    expected_items = run.recommend(k=5)["item"]
    sizes = replace(block_sizes.GPU_BLOCK_SIZES, min_shortlist_elements=min_shortlist_elements)
    monkeypatch.setattr(block_sizes, "CPU_BLOCK_SIZES", sizes)
    monkeypatch.setattr(top_k, "Heaps", lambda excluded, k: SortedLists(excluded, k, torch.device("cpu")))
    assert distrec.load(run.path).recommend(k=5)["item"] == expected_items
    assert evaluate(run, Part.TEST) == pytest.approx(run.metrics["test"], abs=1e-12)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([-np.inf, 0, 1, np.inf, np.nan]), st.booleans())),
    st.integers(1, 6),
)
def test_ranked_lists_put_relevant_items_behind_ties_and_nan(scored_pairs, k):
    users, scores, is_relevant = (
        np.array([pair[column] for pair in scored_pairs], dtype)
        for column, dtype in enumerate((np.int64, np.float64, bool))
    )
    lists, hits = ranked_lists(3, users, np.arange(1, len(users) + 1), scores, is_relevant, k)
    keys = np.where(np.isnan(scores), -np.inf, -scores)
    for user in range(3):
        eligible = np.flatnonzero((users == user) & ~(is_relevant & np.isnan(scores)))
        expected = sorted(eligible, key=lambda index: (keys[index], is_relevant[index]))[:k]
        padding = k - len(expected)
        assert lists[user].tolist() == [index + 1 for index in expected] + [UNKNOWN] * padding
        assert hits[user].tolist() == [is_relevant[index] for index in expected] + [False] * padding
