"""Bad rows, filters and frames: every row is accounted for."""

import csv
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import pairs, prepared_lanes, summary_of

import distrec
from distrec import InputError
from distrec.data.schema import Part

MESSY = 'Export\nuser,item,rating\n1,"a\nb",4\n\n'
MESSY += '2,b\n2,c,five\n,c,3\n3,c,inf\n3,d,2,2\n3,"x"y,1\n  \n4,d,5\n4,d,1\n'
EVENTS = """user,item,kind,price,day,rating
1,a,view,5,2024-01-01,5
1,b,buy,15,2024-01-02,1
2,a,buy,,2024-01-03,4
NA,a,bot,7,2024-01-04,oops
2,c,1.0,20,2024-01-05,2
"""


def trained(lanes):
    return sorted(pairs(lanes, Part.TRAIN))


def listed(folder):
    with (folder / "bad-rows.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_first_bad_row_stops_the_run_and_the_rest_are_counted(own_rows):
    message = r"line 6: it has fewer than 3 columns\. Fix the row, or set data\.bad_rows=skip\. .* 5 more"
    with pytest.raises(InputError, match=message):
        prepared_lanes(own_rows(MESSY, "rating"))


def test_skipped_rows_are_counted_and_listed_with_their_lines(own_rows):
    run = distrec.train(config := own_rows(MESSY, "rating"), "data.bad_rows=skip", quiet=True)
    lanes = prepared_lanes(config, "data.bad_rows=skip")
    assert trained(lanes) == [(1, "a\nb"), (4, "d")]
    summary = summary_of(lanes)
    assert (summary.rows, summary.left_out["bad"], summary.left_out["repeat"]) == (9, 6, 1)
    lines, rows = MESSY.split("\n"), listed(run.path)
    assert [(row["place"], row["text"]) for row in rows] == [
        (f"line {n}", lines[n - 1]) for n in range(6, 12)
    ]
    assert rows[1]["problem"] == '"five" in column "rating" is not a number'


@pytest.mark.parametrize(
    "rows", ['1,"open,3\n2,2,2\n3,3,3\n', '1,"a,1\n2,2,2\n3,b",3\n', "item,user,rating\n1,2,3\n"]
)
def test_what_spoils_other_rows_is_never_skipped(own_rows, rows):
    with pytest.raises(InputError, match=r"line 3: .* Fix the row, or remove it"):
        prepared_lanes(own_rows("user,item,rating\n5,5,5\n" + rows, "rating"), "data.bad_rows=skip")


def test_bad_rows_of_json_and_parquet(own_rows, tmp_path):
    (folder := tmp_path / "json").mkdir()
    (folder / "a.jsonl").write_text(
        '{"user": 1, "item": 1, "rating": 1}\n\n{"user": 2, "ite\n{"user": 3, "item": 3}\n'
    )
    pq.write_table(pa.table({"user": [4, None], "item": [4, 5], "rating": [4.0, 5.0]}), folder / "b.parquet")
    lanes = prepared_lanes(own_rows("", "rating", path=folder), "data.bad_rows=skip")
    rows = listed(lanes.folder)
    assert (trained(lanes), [row["place"] for row in rows]) == (
        [(1, 1), (4, 4)],
        ["line 3", "line 4", "row 2"],
    )
    assert json.loads(rows[2]["text"]) == {"user": None, "item": 5, "rating": 5}


def test_of_an_id_twice_in_the_item_table_the_first_row_stays(own_rows, tmp_path):
    (items := tmp_path / "items.csv").write_text("id,name\na,First\n,Nothing\nb,Other\na,Second\n")
    table = f"data.items={{path: {items}, id: id, title: name}}"
    lanes = prepared_lanes(own_rows("user,item\n1,a\n"), table, "data.bad_rows=skip")
    assert lanes.features.items["title"].to_pylist() == [None, "First", "Other"]
    assert [row["text"] for row in listed(lanes.folder)] == [",Nothing", "a,Second"]
    assert (summary_of(lanes).rows, summary_of(lanes).bad_rows) == (1, 2)


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ("{keep: {kind: buy}}", [(1, "b"), (2, "a")]),
        ("{keep: {KIND: [view, 1]}}", [(1, "a"), (2, "c")]),
        ("{drop: {user: NA, price: null}}", [(1, "a"), (1, "b"), (2, "c")]),
        ("{keep: {price: {min: 10, below: 20}}}", [(1, "b")]),
        ("{keep: {day: {min: 2024-01-02}}, drop: {day: {min: 2024-01-04}}}", [(1, "b"), (2, "a")]),
        ("""{drop: {kind: [bot, "') OR true --"]}}""", [(1, "a"), (1, "b"), (2, "a"), (2, "c")]),
    ],
)
def test_a_filter_comes_before_the_checks(own_rows, rules, kept):
    lanes = prepared_lanes(own_rows(EVENTS, "rating"), f"data.filter={rules}")
    assert (trained(lanes), summary_of(lanes).left_out["filtered"]) == (kept, 5 - len(kept))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("{keep: {kind: Buy}}", "rejects every row"),
        ("{keep: {kinds: buy}}", 'Did you mean "kind"'),
        ("{keep: {kind: {min: 1}}}", 'line 2: "view" in column "kind" is not a number'),
        ("{keep: {price: {max: 1}}}", "unknown key"),
        ("{drop: {kind: bot}, min_label: 6}", "min_label leaves no rows"),
        ("{drop: {kind: bot}, min_user_rows: 3}", "leaves no rows"),
    ],
)
def test_a_wrong_filter_is_explained(own_rows, rules, message):
    with pytest.raises(InputError, match=message):
        prepared_lanes(own_rows(EVENTS, "rating"), f"data.filter={rules}")


def test_minimums_apply_until_all_have_enough_and_what_they_set_aside_is_still_had(own_rows):
    # Without its low rating, z has one row; without z, so has user 3; and then so has c.
    rows = ["1,a,5", "1,b,5", "2,a,5", "2,b,5", "2,c,5", "3,c,5", "3,z,5", "1,z,1", "4,a,1", "1,a,5"]
    config = own_rows("\n".join(["user,item,rating", *rows]), label="rating")
    config["data"]["filter"] = {"min_label": 4, "min_user_rows": 2, "min_item_rows": 2}
    lanes = prepared_lanes(config)
    assert trained(lanes) == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]
    assert summary_of(lanes).left_out == {"bad": 0, "filtered": 0, "low label": 2, "few rows": 3, "repeat": 1}
    lists = distrec.train(config, quiet=True).recommend().select(["user", "item", "source"]).to_pylist()
    assert [tuple(row.values()) for row in lists] == [
        (3, "a", "popular"),
        (3, "b", "popular"),
        (4, "b", "popular"),
    ]


def test_the_summary(own_rows):
    config = own_rows("user,item\n1,a\n1,b\n2,a\n2,b\n1,c\n3,a\n3,d\n3,d\n")
    summary = summary_of(prepared_lanes(config, "data.split={method: time, validation: 0.15, test: 0.3}"))
    assert summary.describe().splitlines() == [
        "8 rows: 4 for training, 1 for validation, 2 for test",
        "  Left out: 1 that repeat a pair",
        "  Trained: 2 users and 2 items, 0.000% sparse. Held out and unknown: 1 user and 2 items",
    ]


def test_a_column_may_be_in_the_folders_names(own_rows, tmp_path):
    rows = pa.table({"user": [1, 2, 3], "item": ["a/b", "c", "c"], "kind": ["buy", "buy", "view"]})
    pq.write_to_dataset(rows, tmp_path / "hive", partition_cols=["kind", "item"])
    lanes = prepared_lanes(own_rows("", path=tmp_path / "hive"), "data.filter.keep.kind=buy")
    assert trained(lanes) == [(1, "a/b"), (2, "c")]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_stand_for_files_and_resume_by_their_content(frame, tmp_path):
    rows = {"user": [2**60 + 1, 7, 7], "item": ["007", "7", "é"]}
    data = {
        "interactions": frame(rows),
        "items": {
            "path": frame({"id": ["7", "new"], "kind": ["x", "y"]}),
            "id": "id",
            "categorical": ["kind"],
        },
        "split": {"validation": 0, "test": 0},
        "engine": "duckdb",
    }
    config = {"output": tmp_path / "run", "task": "ranking", "data": data, "model": {"name": "popular"}}
    assert distrec.train(config, quiet=True).recommend([7])["item"].to_pylist() == ["007", "new"]
    data["interactions"] = frame(rows)
    assert distrec.train(config, quiet=True).recommend()["user"][-1].as_py() == 2**60 + 1
    data["interactions"] = frame(rows | {"user": [1, 2, 3]})
    with pytest.raises(InputError, match=r"differs: data\.interactions\.path"):
        distrec.train(config, quiet=True)
