import dataclasses
import functools
import hashlib
import http.server
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import prepared_lanes, summary_of

import distrec
from distrec import DistrecError, InputError
from distrec.data.schema import Part
from distrec.preprocess.datasets import DATASETS

CONF = Path(__file__).parents[1] / "conf"


def named(name, tmp_path, root=None):
    data = {"dataset": name, "root": root, "engine": "duckdb"}
    return {"output": tmp_path / "run", "task": "rating", "data": data, "model": {"name": "fusion"}}


def attribute(lanes, column, item):
    field = next(field for field in lanes.schema.fields.values() if field.column == column)
    code = lanes.features.vocabulary("item").encode(lanes.features.vocabulary("item").values.take([0]))
    assert lanes.features.vocabulary("item").decode(code).to_pylist() == [item]
    bags = lanes.features.item_inputs([field], code.astype(np.int64))[field.name]
    return lanes.features.vocabulary(field.name).decode(bags.ids).to_pylist()


@pytest.mark.parametrize(
    ("name", "rows", "repeats"),
    [
        ("ml-100k", 100_000, 0),
        ("ml-1m", 1_000_209, 0),
        ("ml-latest-small", 100_836, 0),
        ("filmtrust", 35_494, 3),
    ],
)
def test_every_row_of_a_public_set_is_accounted_for(public_data, tmp_path, name, rows, repeats):
    lanes = prepared_lanes(named(name, tmp_path, public_data / name))
    assert (sum(map(lanes.manifest.rows, Part)), summary_of(lanes).left_out["repeat"]) == (rows, repeats)
    if name != "filmtrust":
        assert attribute(lanes, "year", item=1) == ["1995"]
        assert "animation" in [genre.lower() for genre in attribute(lanes, "genres", item=1)]


@pytest.mark.parametrize(
    ("name", "ratings", "movies"),
    [
        ("ml-10m", "1::5::3.5::838985046\n", '5::"A" Café, The (1998)::Musical|Drama\n'),
        (
            "ml-20m",
            "userId,movieId,rating,timestamp\n1,5,3.5,9\n",
            'movieId,title,genres\n5,"A, B (1998)",Drama\n',
        ),
        (
            "ml-32m",
            "userId,movieId,rating,timestamp\n1,5,3.5,9\n",
            "movieId,title,genres\n5,(1) A (1998) ,Drama\n",
        ),
    ],
)
def test_the_large_sets_on_rows_in_their_format(tmp_path, name, ratings, movies):
    for table, text in (("interactions", ratings), ("items", movies)):
        (tmp_path / DATASETS[name].tables[table]["path"]).write_text(text)
    lanes = prepared_lanes(named(name, tmp_path, tmp_path), "data.split={validation: 0, test: 0}")
    assert attribute(lanes, "year", item=5) == ["1998"]


@pytest.mark.parametrize(
    ("file", "rows", "options"),
    [
        (
            "bx-semicolon-quoted-headerless.csv",
            39_268,
            {"columns": ["user", "item", "rating"], "encoding": "latin-1", "escape": "\\"},
        ),
        ("depaulmovie-ratings.txt", 5043, {"user": "userid", "item": "itemid", "categorical": ["Time"]}),
        ("diginetica-item-views.csv", 12_391, {"user": "session_id", "item": "item_id", "time": "eventdate"}),
        ("rees46-events-2019-Oct.csv", 5019, {"user": "user_id", "item": "product_id", "time": "event_time"}),
    ],
)
def test_every_row_of_a_practitioners_file_is_accounted_for(public_data, own_rows, file, rows, options):
    lanes = prepared_lanes(own_rows("", path=public_data / "wild" / file, **options))
    assert lanes.manifest.rows(Part.TRAIN) + summary_of(lanes).left_out["repeat"] == rows


def test_a_wrong_root_is_named(tmp_path):
    with pytest.raises(InputError, match=r"data\.root: there is no .*ratings\.dat"):
        prepared_lanes(named("ml-1m", tmp_path, tmp_path))


@pytest.fixture
def served_archive(tmp_path, monkeypatch):
    """A stand-in for the publisher, on loopback."""
    with zipfile.ZipFile(archive := tmp_path / "set.zip", "w") as files:
        files.writestr("inner/ratings.txt", "".join(f"{user} 1 2.5\n" for user in range(20)))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("DISTREC_DOWNLOADS", str(tmp_path / "downloads"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/set.zip"
        checksum = f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}"
        yield dataclasses.replace(DATASETS["filmtrust"], url=url, checksum=checksum, ratings_sha256=None)
        server.shutdown()


def test_a_set_is_fetched_once(served_archive, tmp_path, monkeypatch):
    monkeypatch.setitem(DATASETS, "filmtrust", served_archive)
    first = prepared_lanes(named("filmtrust", tmp_path))
    (tmp_path / "set.zip").unlink()
    assert prepared_lanes(named("filmtrust", tmp_path)).folder == first.folder
    assert sum(map(first.manifest.rows, Part)) == 20


@pytest.mark.parametrize("wrong", [{"checksum": "md5:" + "0" * 32}, {"ratings_sha256": "0" * 64}])
def test_a_wrong_checksum_is_refused(served_archive, tmp_path, monkeypatch, wrong):
    monkeypatch.setitem(DATASETS, "filmtrust", dataclasses.replace(served_archive, **wrong))
    with pytest.raises(DistrecError, match=r"set data\.root"):
        prepared_lanes(named("filmtrust", tmp_path))


def test_default_fusion_on_ml_100k(public_data, tmp_path):
    root = f"data.root={public_data / 'ml-100k'}"
    run = distrec.train(
        CONF / "ml-100k/fusion.yaml", root, f"output={tmp_path}", "data.engine=duckdb", quiet=True
    )
    assert run.metrics["test"]["rows"] == 20_000
    assert run.metrics["test"]["rmse"] <= 0.920


def test_popularity_on_the_ncf_split_has_its_published_score(public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(public_data)
    overrides = f"output={tmp_path}", "model.name=popular", "data.split.validation=0", "data.engine=duckdb"
    test = distrec.train(CONF / "ncf/neumf.yaml", *overrides, quiet=True).metrics["test"]
    assert (test["rows"], test["hr@10"], test["ndcg@10"]) == pytest.approx((6040, 0.453, 0.254), abs=0.005)
