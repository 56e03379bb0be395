"""Cold start, the options of a list, similar items, vectors, and metrics on new rows."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import pairs, prepared_lanes

import distrec
from distrec import InputError
from distrec.cli import main
from distrec.data.schema import Part


@pytest.fixture(scope="module")
def files(planted):
    return {name: pd.read_csv(planted[name]["path"]) for name in ("interactions", "users", "items")}


@pytest.fixture(scope="module")
def fusion(planted, tmp_path_factory):
    config = {"output": tmp_path_factory.mktemp("fusion"), "task": "ranking", "data": planted}
    return distrec.train(config, "model.name=fusion", "train.epochs=6", "train.batch_size=128", quiet=True)


def items_of(lists):
    return lists["item"].to_pylist()


def test_a_stranger_gets_the_popular_items_marked_as_such(ranking_run, planted):
    config = {"output": ranking_run.path, "task": "ranking", "data": planted, "model": {"name": "mf"}}
    counts = pd.Series([item for _, item in pairs(prepared_lanes(config), Part.TRAIN)]).value_counts()
    lists = ranking_run.recommend(["nobody", "1"], k=5).to_pandas()
    assert lists["source"].tolist() == ["popular"] * 5 + ["model"] * 5
    assert lists["score"][:5].tolist() == counts[lists["item"][:5]].tolist() == counts[:5].tolist()


def test_a_new_users_attributes_are_used(fusion, ranking_run, files):
    users = pd.DataFrame({"user": [901, 902, 903], "group": ["student", "retired", "unheard of"]})
    lists = fusion.recommend(users, k=20).to_pandas()
    assert lists.groupby("user")["source"].first().tolist() == ["attributes", "attributes", "popular"]
    rows = files["interactions"].merge(files["users"])
    students, retired = (lists.query("user == @user")["item"] for user in (901, 902))
    assert (
        rows.query("group == 'student'")["item"].isin(students).mean()
        > rows.query("group == 'student'")["item"].isin(retired).mean()
    )
    assert set(ranking_run.recommend(users)["source"].to_pylist()) == {"popular"}  # NeuMF takes no attributes
    assert fusion.recommend(files["users"].assign(age=np.nan)[:9]) == fusion.recommend(range(1, 10))


@pytest.mark.parametrize("model", ["ease", "sasrec"])
def test_a_given_history_gives_what_a_stored_one_does(config, files, model):
    run = distrec.train(
        config, "task=ranking", f"model.name={model}", "data.split={method: last}", quiet=True
    )
    own, stored = files["interactions"].query("user == 5"), run.recommend([5])
    given = run.recommend(history=own.assign(user="guest").sample(frac=1, random_state=0))
    assert (items_of(given), set(given["source"].to_pylist())) == (
        items_of(stored),
        {"history"},
    )
    assert run.recommend(history=own) == stored
    latest = items_of(stored)[0]
    later = run.recommend([5], history={"user": [5, 5, 6], "item": [latest, "unheard", "film-1"]}, k=200)
    assert len(later) == 120 - len(own) - 1
    assert latest not in items_of(later)


def test_allow_deny_and_keep_seen(ranking_run, files):
    everything = items_of(ranking_run.recommend([3], k=120, keep_seen=True))
    had = set(files["interactions"].query("user == 3")["item"])
    unseen = [item for item in everything if item not in had]
    assert (len(everything), items_of(ranking_run.recommend([3], k=120))) == (120, unseen)
    allow, deny = [*unseen[10:30], *had, "unheard"], {unseen[11]}
    assert items_of(ranking_run.recommend([3], k=3, allow=allow, deny=deny)) == [
        unseen[n] for n in (10, 12, 13)
    ]
    assert set(items_of(ranking_run.recommend([999], k=50, allow=allow, deny=had))) == set(unseen[10:30])
    assert not len(ranking_run.recommend([3, 999], allow=[]))
    with pytest.raises(TypeError, match="alow"):
        ranking_run.recommend(alow=[])


def test_a_new_item_scores_by_its_attributes_whenever_it_is_given(config, files, tmp_path):
    fresh = pd.DataFrame({"item": ["fresh-1", "fresh-2"], "genres": ["comedy", "horror|action"]})
    config["data"] = config["data"] | {
        "items": config["data"]["items"] | {"path": pd.concat([files["items"], fresh])}
    }
    run = distrec.train(config, "model.name=fm", quiet=True)
    later = fresh.assign(item=["later-1", "later-2"])
    lists = run.recommend([1], k=200, new_items=later).to_pandas().set_index("item")["score"]
    assert lists[later["item"]].tolist() == pytest.approx(lists[fresh["item"]].tolist())
    assert lists["later-1"] != lists["later-2"]
    bought = {"user": [1], "item": ["later-1"]}
    assert items_of(run.recommend(history=bought, new_items=later, allow=later["item"])) == ["later-2"]


def test_ids_come_back_exactly_from_every_verb(own_rows, tmp_path):
    ids = ["007", "7", str(2**53 + 1), str(2**53), str(2**70), "é", "e\u0301", "a,b", 'say "hi"', "<b>"]
    rows = pd.DataFrame({"user": ids, "item": ids})
    run = distrec.train(own_rows(rows.to_csv(index=False)), "model.name=mf", "train.epochs=1", quiet=True)
    for name in ("top.csv", "top.parquet"):
        distrec.recommend(run.path, out=(out := tmp_path / name), k=20, quiet=True)
        lists = pd.read_csv(out, dtype=str) if name == "top.csv" else pd.read_parquet(out)
        assert sorted(zip(lists["user"], lists["item"], strict=True)) == sorted(
            (u, i) for u in ids for i in ids if u != i
        )
    assert sorted(pq.read_table(run.export().users)["user"].to_pylist()) == sorted(ids)
    assert run.similar(ids, k=1)["item"].to_pylist() == ids


def test_large_integer_ids_stay_integers(own_rows):
    run = distrec.train(own_rows(f"user,item\n{2**53},{2**62}\n{2**53 + 1},{2**62 + 1}\n"), quiet=True)
    assert run.recommend().select(["user", "item"]).to_pydict() == {
        "user": [2**53, 2**53 + 1],
        "item": [2**62 + 1, 2**62],
    }


@pytest.mark.parametrize("model", ["fusion", "ials", "ease", "item_knn"])
def test_similar_items_share_genres(config, files, fusion, model):
    run = (
        fusion
        if model == "fusion"
        else distrec.train(config, "task=ranking", f"model.name={model}", quiet=True)
    )
    lists, genres = (
        run.similar(k=3).to_pandas(),
        files["items"].set_index("item")["genres"].str.split("|").map(set),
    )

    def overlap(others):
        return np.mean([bool(genres[a] & genres[b]) for a, b in zip(lists["item"], others, strict=True)])

    assert not (lists["item"] == lists["similar"]).any()
    assert overlap(lists["similar"]) > 1.3 * overlap(lists["similar"].sample(frac=1, random_state=0))
    assert items_of(run.similar(["film-7", "unheard"], k=2)) == ["film-7"] * 2


def test_similar_items_are_the_nearest_exported_vectors(ranking_run, tmp_path):
    export = ranking_run.export(tmp_path)
    items = pd.read_parquet(export.items).set_index("item")["vector"].map(lambda v: v / np.linalg.norm(v))
    nearest = items.map(lambda vector: vector @ items["film-3"]).nlargest(4)[1:]
    lists = ranking_run.similar(["film-3"], k=3)
    assert (export.metric, lists["similar"].to_pylist()) == ("cosine", nearest.index.tolist())
    assert lists["score"].to_pylist() == pytest.approx(nearest.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("mf", "rating"),
        ("gmf", "ranking"),
        ("fm", "rating"),
        ("svdpp", "ranking"),
        ("als", "rating"),
        ("sasrec", "ranking"),
    ],
)
def test_exported_vectors_multiply_to_the_scores(config, model, task):
    run = distrec.train(
        config, f"model.name={model}", f"task={task}", "data.split={method: last}", quiet=True
    )
    export, lists = run.export(), run.recommend([1, 2, 3]).to_pandas()
    users, items = (
        pd.read_parquet(file).set_index(side)["vector"]
        for side, file in (("user", export.users), ("item", export.items))
    )
    products = np.array(
        [users[user] @ items[item] for user, item in zip(lists["user"], lists["item"], strict=True)]
    )
    assert (export.metric, len(users), len(items)) == ("dot", 300, 120)
    assert (products.clip(1, 5) if task == "rating" else products) == pytest.approx(
        lists["score"].to_numpy(), abs=1e-4
    )


def test_a_model_without_vectors_says_so(own_rows):
    run = distrec.train(own_rows("user,item\n1,a\n"), quiet=True)
    for call, message in ((run.export, "has no vectors"), (run.similar, "does not compare items")):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(("task", "label"), [("rating", "rating"), ("click", "liked"), ("ranking", "rating")])
def test_evaluate_gives_the_test_metrics_for_the_test_rows_and_for_rows_it_never_saw(
    config, files, tmp_path, task, label
):
    rows = files["interactions"]
    is_test = (rows.index >= 5000) | (rows["user"] > 290) | (rows["item"] == "film-9")
    rows[~is_test].to_csv(train := tmp_path / "train.csv", index=False)
    rows[is_test].to_csv(test := tmp_path / "test.csv", index=False)
    own = (
        f"task={task}",
        f"data.interactions.label={label}",
        f"data.interactions.path={train}",
        "model.name=svdpp",
    )
    run = distrec.train(
        config, *own, f"data.split={{method: given, test: {test}, validation: 0.05}}", quiet=True
    )
    blind = distrec.train(
        config, *own, "data.split={test: 0, validation: 0.05}", f"output={tmp_path / 'b'}", quiet=True
    )
    expected = pytest.approx(run.metrics["test"] | {"seen_rows": 0})
    assert run.evaluate(test) == expected
    assert blind.evaluate(rows[is_test]) == expected
    assert f"unknown_{run.config.headline}" in run.metrics["test"]


def test_known_and_unknown_ids_are_judged_apart(own_rows, tmp_path):
    run = distrec.train(own_rows("user,item\n1,a\n2,a\n2,b\n3,a\n3,b\n3,c\n"), "eval.k=1", quiet=True)
    # User 1 is offered b, 2 c, and the strangers a. The last row is one that the run has.
    metrics = run.evaluate({"user": [1, 1, 2, 8, 9, 3], "item": ["b", "new", "c", "a", "b", "a"]})
    counts = {name: metrics[name] for name in ("rows", "seen_rows", "unknown_rows", "users")}
    assert counts == {"rows": 5, "seen_rows": 1, "unknown_rows": 3, "users": 4}
    assert [metrics[f"{group}hr@1"] for group in ("", "known_", "unknown_")] == pytest.approx(
        [3 / 4, 1, 1 / 3]
    )


def test_later_files_may_differ_from_the_config_as_overrides_say(own_rows, tmp_path):
    run = distrec.train(own_rows("user,item,rating\n1,a,4\n1,b,2\n", "rating"), quiet=True)
    (file := tmp_path / "later.csv").write_text("who,item,rating\n2,a,3\n2,b,oops\n")
    with pytest.raises(InputError, match=r"data\.bad_rows=skip"):
        distrec.load(run.path, "data.interactions.user=who").evaluate(file)
    with pytest.warns(UserWarning, match="were skipped: 1"):
        assert (
            distrec.load(run.path, "data.interactions.user=who", "data.bad_rows=skip").evaluate(file)["rows"]
            == 1
        )
    with pytest.raises(InputError, match=r"line 3: .* or remove it"):
        distrec.load(run.path, "data.bad_rows=skip").predict(file.write_text("user,item\n1,a\n,b\n") and file)
    with pytest.raises(InputError, match=r"model\.damping cannot change"):
        distrec.load(run.path, "model.damping=2")


def test_the_commands(ranking_run, planted, tmp_path, capsys):
    (deny := tmp_path / "deny.csv").write_text("item\nfilm-1\n")
    (rows := tmp_path / "rows.csv").write_text("user,item\n999,film-1\n")
    run, out = str(ranking_run.path), str(tmp_path / "out.csv")
    assert (
        main(["recommend", run, "--out", out, "--k", "200", "--deny", str(deny), "--keep-seen", "eval.k=5"])
        == 0
    )
    assert len(pd.read_csv(out)) == 300 * 119
    assert main(["similar", run, "--items", str(deny), "--out", out]) == 0
    assert list(pd.read_csv(out).columns) == ["item", "similar", "rank", "score"]
    assert main(["evaluate", run, str(rows), "--out", str(tmp_path / "m.json"), "eval.k=120"]) == 0
    assert json.loads((tmp_path / "m.json").read_text())["hr@120"] == 1
    assert main(["export", run, "--out", str(tmp_path / "vectors")]) == 0
    assert "no inner product" in capsys.readouterr().out


def test_clicks_without_ids_can_be_evaluated(own_rows):
    config = own_rows("clicked,site\n" + "1,a\n0,b\n" * 50, "click", label="clicked", categorical=["site"])
    run = distrec.train(config, "model.name=fm", "train.batch_size=8", "train.epochs=3", quiet=True)
    metrics = run.evaluate({"clicked": [1, 0, 0], "site": ["a", "b", "b"]})
    assert (metrics["rows"], metrics["unknown_rows"], metrics["auc"]) == (3, 0, 1)
