import json

import numpy as np
import pyarrow as pa
import pytest
from support import files_of, pairs, pairs_by_part, prepared_lanes, summary_of

import distrec
from distrec import InputError
from distrec.data.schema import Part


def labels(lanes):
    return sorted(pa.Table.from_batches(lanes.rows(Part.TRAIN))["label"].to_pylist())


def test_last_goes_by_time_then_file_order_and_leaves_each_user_a_row(own_rows):
    # 2^24 + 1 and 2^24 are the same float32.
    text = "user,item,t\n1,a,16777217\n1,b,16777216\n1,c,5\n1,d,16777216\n2,a,1\n3,b,1\n3,a,1\n"
    lanes = prepared_lanes(own_rows(text, time="t"), "data.split={method: last}")
    assert pairs_by_part(lanes) == [
        [(1, "b"), (1, "c"), (2, "a"), (3, "b")],
        [(1, "d")],
        [(1, "a"), (3, "a")],
    ]


def test_last_takes_a_share_of_each_users_rows(own_rows):
    text = "user,item\n" + "".join(f"1,{item}\n" for item in range(10))
    lanes = prepared_lanes(own_rows(text), "data.split={method: last, validation: 0.1, test: 0.3}")
    assert [[item for _, item in part] for part in pairs_by_part(lanes)] == [
        [0, 1, 2, 3, 4, 5],
        [6],
        [7, 8, 9],
    ]


def test_time_cuts_exactly_even_among_ties_and_outliers(own_rows):
    times = np.random.default_rng(0).integers(1_700_000_000, 1_700_000_006, size=200)
    times[:2] = 0, 9_000_000_000
    text = "user,item,t\n" + "".join(f"1,{item},{time}\n" for item, time in enumerate(times))
    lanes = prepared_lanes(own_rows(text, time="t"), "data.split={method: time, validation: 0.2, test: 0.25}")
    expected = np.split(np.argsort(times, kind="stable"), [110, 150])
    assert [[item for _, item in part] for part in pairs_by_part(lanes)] == [
        sorted(part) for part in expected
    ]


def test_random_depends_on_the_pair_alone(own_rows):
    lines = [f"{user},{item}\n" for user in range(100) for item in range(50)]
    split = "data.split={method: random, validation: 0.1, test: 0.2}"
    parts = pairs_by_part(prepared_lanes(own_rows("user,item\n" + "".join(lines)), split))
    assert [len(part) for part in parts] == pytest.approx([3500, 500, 1000], abs=130)  # 4 sigma
    assert len(set().union(*parts)) == 5000
    shuffled = own_rows("user,item\n" + "".join(reversed(lines)))
    assert pairs_by_part(prepared_lanes(shuffled, split, "seed=1")) == parts
    assert pairs_by_part(prepared_lanes(shuffled, split, "data.split.seed=1")) != parts


def test_repeated_pairs(own_rows):
    text = "user,item,rating,t,place\n1,a,1,30,x\n1,b,2,20,x\n1,a,3,10,y\n"
    last_stays = prepared_lanes(own_rows(text, "rating", time="t"))
    assert (labels(last_stays), summary_of(last_stays).left_out["repeat"]) == ([1, 2], 1)
    assert labels(prepared_lanes(own_rows(text, "rating", time="t", categorical=["place"]))) == [1, 2, 3]
    assert pairs(prepared_lanes(own_rows(text, "ranking", time="t")), Part.TRAIN) == [(1, "a"), (1, "b")]


def test_a_file_that_is_parsed_in_parallel_keeps_its_order(own_rows):
    items = np.random.default_rng(0).permutation(1_000_000).tolist()
    text = "user,item,rating,t,kind,price\n" + "".join(f"1,{item},4,1700000000,a,1.5\n" for item in items)
    config = own_rows(text, "rating", time="t", categorical=["kind"], numeric=["price"])
    assert np.array_equal([item for _, item in pairs(prepared_lanes(config), Part.TRAIN)], items)
    predicted = distrec.train(config, quiet=True).predict(config["data"]["interactions"]["path"])
    assert np.array_equal(predicted["item"], items)


def test_a_folder_is_read_in_name_order_without_its_markers(own_rows, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    (folder / "b.csv").write_text("item,user\nx,1\n")
    (folder / "a.csv").write_text("user,item\n1,y\n1,z\n")
    (folder / "_SUCCESS").touch()
    assert pairs(prepared_lanes(own_rows("", path=folder)), Part.TRAIN) == [(1, "y"), (1, "z"), (1, "x")]


@pytest.mark.parametrize(
    "ids",
    [[2**24, 2**24 + 1, 2**31, 2**53, 2**53 + 1, -5], ["007", "7", "é"], [str(2**63), "1"], ["1.0", "1"]],
)
def test_ids_come_back_exactly(own_rows, ids):
    lanes = prepared_lanes(own_rows("user,item\n" + "".join(f"{id},{id}\n" for id in ids)))
    assert sorted(pairs(lanes, Part.TRAIN)) == sorted(zip(ids, ids, strict=True))


def test_attributes_follow_their_ids(own_rows, tmp_path):
    (items := tmp_path / "items.csv").write_text("id,tags,price\nnew,y|z,9\nb,y|x,30\na,,10\n")
    config = own_rows("user,item\n1,a\n1,b\n1,c\n")
    config["data"]["items"] = {"path": items, "id": "id", "multi": {"tags": "|"}, "numeric": ["price"]}
    features = prepared_lanes(config).features
    assert features.vocabulary("item").values.to_pylist() == ["a", "b", "c", "new"]
    assert features.schema.catalogue == 4

    ids, tags, price = features.item_inputs(list(features.schema.fields.values()), np.arange(1, 5)).values()
    assert ids.ids.tolist() == [1, 2, 3, 0]
    assert (tags.sizes.tolist(), tags.ids.tolist(), tags.weights.tolist()) == (
        [0, 2, 0, 2],
        [2, 1, 2, 0],
        [0.5] * 4,
    )
    assert price.ids.tolist() == [1, 1, 0, 1]
    assert price.weights.tolist() == pytest.approx([-1, 1, 1, -1.1])


@pytest.mark.parametrize(
    ("text", "message"),
    [("id\na\na\n", 'line 3: "a" is in column "id" already'), ("id\nA\n", "no id in column")],
)
def test_an_item_table_that_cannot_be_joined_is_refused(own_rows, tmp_path, text, message):
    (items := tmp_path / "items.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        prepared_lanes(own_rows("user,item\n1,a\n"), f"data.items.path={items}", "data.items.id=id")


def test_ids_that_are_spelt_differently_in_the_test_file_are_refused(own_rows, tmp_path):
    (test := tmp_path / "test.csv").write_text(
        "user,item\n" + "".join(f"{user}.0,b\n" for user in range(1, 20))
    )
    config = own_rows("user,item\n" + "".join(f"{user},a\n" for user in range(1, 20)))
    with pytest.raises(InputError, match=r'spells its ids differently .* "1\.0" for "1"'):
        prepared_lanes(config, f"data.split={{method: given, test: {test}}}")


@pytest.mark.parametrize("task", ["rating", "ranking"])
@pytest.mark.parametrize("context", [[], ["speed"]])
def test_a_test_file_that_is_still_in_the_interactions_is_refused(own_rows, task, context):
    config = own_rows("user,item,rating,speed\n1,a,1,\n1,b,1,2\n", task, numeric=context)
    given = f"data.split={{method: given, test: {config['data']['interactions']['path']}}}"
    with pytest.raises(InputError, match="2 of its 2 pairs are in the interactions too"):
        prepared_lanes(config, given)


def test_prepared_data_is_reused_until_a_file_or_a_setting_changes(own_rows):
    config = own_rows("user,item\n1,a\n")
    first = distrec.prepare(config, quiet=True)
    written = (first / "manifest.json").stat().st_mtime_ns
    assert distrec.prepare(config, "model.name=mf", "seed=3", "data.engine=auto", quiet=True) == first
    assert (first / "manifest.json").stat().st_mtime_ns == written
    assert distrec.prepare(config, "data.split.method=last", quiet=True) != first
    config["data"]["interactions"]["path"].write_text("user,item\n1,b\n")
    assert pairs(prepared_lanes(config), Part.TRAIN) == [(1, "b")]


def test_a_failed_preparation_leaves_nothing(own_rows):
    config = own_rows("user,item\n1,\n")
    with pytest.raises(InputError):
        distrec.prepare(config, quiet=True)
    assert not any(files_of(config["output"]).values())


def test_a_newer_format_is_refused(own_rows):
    config = own_rows("user,item\n1,a\n")
    manifest = distrec.prepare(config, quiet=True) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        prepared_lanes(config)
