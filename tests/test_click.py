"""The click task, data without ids, rare values and hashing."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import history, on_workers, prepared_lanes

import distrec
from distrec import InputError
from distrec.data.hashing import hash_codes
from distrec.data.schema import UNKNOWN, Part
from distrec.distributed import SingleProcess
from distrec.evaluation import auc
from distrec.synthetic import Clicks, Ratings, write_log


def literal_auc(scores, clicked):
    clicks, others = scores[clicked][:, None], scores[~clicked]
    return ((clicks > others) + 0.5 * (clicks == others)).mean() if len(clicks) and len(others) else None


def own_auc(communicator, scores, clicked):
    area = auc.AreaUnderCurve(len(scores), communicator)
    for half in (slice(0, 3), slice(3, None)):
        area.add(scores[half], clicked[half])
    return area.result()


@given(st.lists(st.tuples(st.sampled_from([-1.0, 0.0, 1e-300, 2.5, np.nan]), st.booleans())))
def test_auc_is_the_share_of_ordered_pairs(rows):
    scores, clicked = np.array([row[0] for row in rows]), np.array([row[1] for row in rows], bool)
    assert own_auc(SingleProcess(), scores, clicked) == pytest.approx(literal_auc(scores, clicked))


def auc_of_share(communicator, scores, clicked, owners):
    auc._SHARED_AT_A_TIME = 60
    return own_auc(communicator, scores[owners == communicator.rank], clicked[owners == communicator.rank])


def test_auc_is_exact_across_workers_that_see_different_things():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=500).round(1)
    clicked = rng.random(500) < 0.3 + 0.2 * np.tanh(scores)
    owners = np.where(scores > 0.5, 0, 2)  # one worker has no rows
    assert (
        on_workers(3, auc_of_share, scores, clicked, owners)
        == [pytest.approx(literal_auc(scores, clicked))] * 3
    )


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    config = write_log(Clicks(categorical=4, numeric=3, values=60), folder / "log", 20_000)
    config["data"] |= {"cache": folder / "prepared", "engine": "duckdb"}
    return config | {"train": {"epochs": 3, "batch_size": 128}}


@pytest.mark.parametrize(
    "model", ["{name: dlrm}", "{name: dlrm, interaction: dcn}", "{name: fusion}", "{name: fm}"]
)
def test_data_without_ids_trains_and_its_predictions_give_its_metrics(log, tmp_path, model):
    rows = pd.read_parquet(log["data"]["interactions"]["path"])
    rows[:18_000].to_csv(train := tmp_path / "train.csv", index=False)
    rows[18_000:].to_csv(test := tmp_path / "test.csv", index=False)
    files = f"data.interactions.path={train}", f"data.split={{method: given, test: {test}}}"
    run = distrec.train(log, f"output={tmp_path / 'run'}", f"model={model}", *files, quiet=True)

    chances = run.predict(rows[18_000:].drop(columns="label"))["prediction"].to_numpy()
    clicked = rows["label"][18_000:].to_numpy() == 1
    expected = {
        "auc": literal_auc(chances, clicked),
        "logloss": -np.log(np.where(clicked, chances, 1 - chances)).mean(),
    }
    assert run.metrics["test"] == pytest.approx(expected | {"rows": 2000, "unknown_rows": 0}, abs=1e-5)
    assert expected["auc"] > 0.75
    with pytest.raises(InputError, match="cannot recommend"):
        run.recommend()


def test_rows_without_ids_are_split_and_spread_evenly(log, tmp_path):
    def lanes(seed):
        return np.array(
            prepared_lanes(log, f"output={tmp_path}", f"data.split.seed={seed}").manifest.lane_rows
        )

    assert lanes(0).sum(axis=0) == pytest.approx([17_000, 1000, 2000], abs=200)  # 4 sigma
    assert 15 < lanes(0)[:, Part.TEST].min() < lanes(0)[:, Part.TEST].max() < 70
    assert (lanes(0) != lanes(1)).any()


def test_criteos_own_file(public_data, tmp_path):
    numeric, categorical = [f"I{n}" for n in range(13)], [f"C{n}" for n in range(26)]
    columns = {"columns": ["label", *numeric, *categorical], "numeric": numeric, "categorical": categorical}
    interactions = {"path": public_data / "criteo/train_10k.tsv.gz", "label": "label", **columns}
    config = {
        "output": tmp_path,
        "task": "click",
        "data": {"interactions": interactions},
        "model": {"name": "dlrm"},
    }
    run = distrec.train(config, quiet=True)
    assert run.metrics["test"]["auc"] > 0.68
    assert len(run.predict(interactions["path"])) == 10_000


@pytest.mark.parametrize("only", ["user", "item"])
@pytest.mark.parametrize("model", ["{name: fusion}", "{name: dlrm, interaction: dcn}"])
def test_one_id_is_enough(own_rows, only, model):
    config = own_rows(f"{only},label\n" + "a,1\nb,0\n" * 200, "click", label="label")
    run = distrec.train(config, f"model={model}", "train={batch_size: 16, epochs: 5}", quiet=True)
    assert run.predict({only: ["a", "b"]})["prediction"].to_pylist() == pytest.approx([1, 0], abs=0.2)


def test_every_row_counts_and_a_history_holds_only_clicks(own_rows):
    text = "user,item,label\n1,a,true\n1,a,0\n1,b,FALSE\n1,c,1.0\n2,b,0\n"
    run = distrec.train(own_rows(text, "click", label="label"), "model.damping=1", quiet=True)
    assert run.recommend([1])["item"].to_pylist() == ["b"]
    chances = run.predict({"user": [1, 1, 1], "item": ["a", "b", "new"]})["prediction"].to_pylist()
    assert chances == pytest.approx([1.4 / 3, 0.4 / 3, 0.4])


@pytest.mark.parametrize("time", [None, "day"])
def test_a_history_does_not_give_the_label_away(own_rows, time):
    """The labels are noise, and the file has its clicks first. Only the history is left to learn from."""
    rng = np.random.default_rng(0)
    rows = {"user": rng.integers(50, size=20_000), "item": rng.integers(400, size=20_000)}
    rows |= {"day": rng.integers(5, size=20_000), "label": np.arange(20_000) < 10_000}
    text = pd.DataFrame(rows).drop_duplicates(["user", "item"], keep=False).to_csv()
    overrides = "model={name: dnn, dim: 4}", "train={epochs: 8, batch_size: 64, l2: 0}"
    run = distrec.train(own_rows(text, "click", label="label", time=time), *overrides, quiet=True)
    assert history(run.path)[-1]["loss"] > 0.5


def test_a_training_row_has_the_clicks_from_before_its_time(own_rows):
    text = "user,item,t,label\n1,a,1,1\n1,b,2,1\n1,c,2,0\n1,d,3,0\n1,a,4,1\n2,a,4,1\n"
    lanes = prepared_lanes(own_rows(text, "click", label="label", time="t"))
    rows = pa.concat_batches(lanes.rows(Part.TRAIN))
    bags = lanes.features.query_inputs([lanes.schema.history_field()], rows, Part.TRAIN)["history"]
    assert [bags.slice(row, row + 1).ids.tolist() for row in range(6)] == [[], [1], [1], [1, 2], [2], []]


def test_the_baseline_on_data_without_ids_is_the_share_of_clicks(own_rows):
    run = distrec.train(
        own_rows("kind,label\na,1\nb,0\nb,0\nb,0\n", "click", label="label", categorical=["kind"]), quiet=True
    )
    assert run.predict({"kind": ["a", "c"]})["prediction"].to_pylist() == pytest.approx([0.25, 0.25])


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("user,label\n1,0\n1,4\n", "seed=0", 'line 3: "4" in column "label" is not 0 or 1'),
        ("user,label\n1,1\n2,1\n", "seed=0", "every training row has 1"),
        ("kind,label\n1,1\n2,0\n", "seed=0", "nothing to predict from"),
        ("item,label\n1,1\n2,0\n", "data.split={method: last}", "needs the column of user ids"),
        ("item,label\n1,1\n2,0\n", "data.interactions.user=who", 'no column "who"'),
        ("item,label\n1,1\n2,0\n", "model.name=mf", "this model needs user ids"),
        ("item,label\n1,1\n2,0\n", "model.name=dlrm", "dot needs two fields"),
    ],
)
def test_mistakes_are_explained(own_rows, text, override, message):
    with pytest.raises(InputError, match=message):
        distrec.train(own_rows(text, "click", label="label"), override, quiet=True)


def test_rare_values_share_the_unknown_row_and_rare_ids_stay_known(own_rows, tmp_path):
    (items := tmp_path / "items.csv").write_text("id,tags\na,x\nb,x|y\nc,y|z\n")
    config = own_rows("user,item,place\n1,b,home\n2,b,home\n2,a,work\n3,c,\n", categorical=["place"])
    config["data"] |= {"min_count": 2, "items": {"path": items, "id": "id", "multi": {"tags": "|"}}}
    features = prepared_lanes(config).features
    trained = {
        field.column: features.vocabulary(name).values[: field.rows - 1].to_pylist()
        for name, field in features.schema.fields.items()
    }
    assert trained == {"user": [2], "item": ["b"], "tags": ["x", "y"], "place": ["home"]}
    run = distrec.train(config, quiet=True)
    assert run.recommend([3])["item"].to_pylist() == ["b", "a"]


def test_rare_items_are_negatives_too(own_rows):
    """Or the row that they share would be trained on positives alone, and they would lead every list."""
    text = "user,item\n" + "".join(f"{user},rare-{user}\n{user},common-{user % 3}\n" for user in range(150))
    overrides = "data.min_count=2", "model.name=mf", "train={batch_size: 32, epochs: 10}"
    run = distrec.train(own_rows(text), *overrides, quiet=True)
    assert run.recommend(["stranger"], k=1)["item"][0].as_py().startswith("common")


def test_hashing_is_stable_and_even():
    values = pa.array(["skipped", "a", "é", "68fd1e64", "", None])[1:]
    assert hash_codes(values, 1000).tolist() == [931, 577, 354, UNKNOWN, UNKNOWN]
    counts = np.bincount(hash_codes(pa.array(range(100_000)).cast(pa.string()), 101))
    assert (counts[0], counts[1:].tolist()) == (0, pytest.approx([1000] * 100, abs=130))


def test_hashed_columns_have_a_fixed_height_and_no_vocabulary(log, tmp_path):
    run = distrec.train(
        log, f"output={tmp_path}", "data.interactions.hash_rows={c0: 1000, c1: 7}", quiet=True
    )
    fields = {field.column: field for field in prepared_lanes(run.path / "config.yaml").schema.context}
    assert [fields[name].rows for name in ("c0", "c1", "c2")] == [1000, 7, 61]
    assert not (run.path / f"model/features/vocabularies/{fields['c0'].name}.arrow").exists()
    assert run.metrics["test"]["auc"] > 0.72
    with pytest.raises(InputError, match='hash_rows names "n0"'):
        distrec.prepare(log, f"output={tmp_path}", "data.interactions.hash_rows={n0: 10}")


def test_only_a_long_tailed_number_is_taken_by_its_logarithm(own_rows):
    rng = np.random.default_rng(0)
    columns = {"bell": rng.normal(50, 10, 5000), "tail": np.exp(2 * rng.normal(size=5000))}
    frame = pd.DataFrame({"user": 1, "item": 1, "rating": 1, **columns})
    bell, tail = prepared_lanes(own_rows(frame.to_csv(), "rating", numeric=list(columns))).schema.context
    assert (bell.scale.logarithmic, tail.scale.logarithmic) == (False, True)
    assert tail.scale.mean == pytest.approx(np.log1p(columns["tail"]).mean())


def test_generated_ratings_are_skewed_and_can_be_learnt(tmp_path):
    config = write_log(Ratings(users=300, items=200), tmp_path / "log", 30_000)
    rows = pd.read_parquet(tmp_path / "log")
    assert (rows["item"] < 2).mean() > 0.2
    run = distrec.train(
        config, f"output={tmp_path / 'run'}", "train={epochs: 10, batch_size: 256}", quiet=True
    )
    assert run.metrics["test"]["rmse"] < 0.8 * rows["rating"].std()
