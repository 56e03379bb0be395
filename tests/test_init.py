import gzip
import io

import pandas as pd
import pytest
from ruamel.yaml import YAML
from support import prepared_lanes, summary_of

import distrec
from distrec import InputError
from distrec.cli import main

RATINGS = pd.DataFrame(
    {
        "Customer ID": [n // 5 for n in range(60)],
        "productCode": [f"p{n * 7 % 23}" for n in range(60)],
        "Stars": [1 + n * 3 % 9 / 2 for n in range(60)],
        "When": pd.date_range("2024-01-01", periods=60).strftime("%d/%m/%Y"),
    }
)
ROLES = {"user": "Customer ID", "item": "productCode", "label": "Stars", "time": "When"}


def guess(path, **options):
    return YAML(typ="safe").load(io.StringIO(distrec.init(path, **options)))


def roles(config):
    return {key: value for key, value in config["data"]["interactions"].items() if key in ROLES}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", RATINGS.to_csv(index=False).encode()),
        ("a.csv", RATINGS.to_csv().encode("utf-8-sig")),
        (
            "a.csv",
            RATINGS[RATINGS.columns[::-1]]
            .to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
            .encode(),
        ),
        ("a.csv", b"Ratings of 2024,,,\n\n" + RATINGS.to_csv(index=False).encode()),
        ("a.tsv.gz", gzip.compress(RATINGS.to_csv(index=False, sep="\t").encode())),
        ("a.jsonl", RATINGS.to_json(orient="records", lines=True).encode()),
        ("it's: #1.parquet", RATINGS.to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_finds_the_roles_and_its_config_reads_every_row(tmp_path, name, content):
    (file := tmp_path / name).write_bytes(content)
    config = guess(file)
    assert (config["task"], roles(config)) == ("rating", ROLES)
    assert (
        sum(summary_of(prepared_lanes(config, f"output={tmp_path / 'run'}", "data.engine=duckdb")).parts)
        == 60
    )


@pytest.mark.parametrize("separator", [",", "::", " "])
def test_without_a_header_the_places_tell(tmp_path, separator):
    rows = (separator.join(map(str, (n // 5, n * 7 % 23, 1 + n % 5, 1_700_000_000 + n))) for n in range(60))
    (file := tmp_path / "a.dat").write_text("\n".join(rows))
    config = guess(file)
    assert config["data"]["interactions"]["columns"] == ["user", "item", "label", "time"]
    assert (
        sum(summary_of(prepared_lanes(config, f"output={tmp_path / 'run'}", "data.engine=duckdb")).parts)
        == 60
    )


@pytest.mark.parametrize(
    ("columns", "task", "expected"),
    [
        (
            {"user_id": None, "session_id": 1, "item_id": 2},
            "ranking",
            {"user": "session_id", "item": "item_id"},
        ),
        (
            {"item_name": 1, "user_age": 2, "user": 3, "item_id": 4, "quantity": 5},
            "ranking",
            {"user": "user", "item": "item_id"},
        ),
        (
            {"user": 1, "ad_id": 2, "is_clicked": 0},
            "click",
            {"user": "user", "item": "ad_id", "label": "is_clicked"},
        ),
        ({"Kunde": 1, "Ware": 2, "Note": 3}, "rating", {"user": "Kunde", "item": "Ware", "label": "Note"}),
        ({"a": 1, 'no\n"x": #': 2}, "ranking", {"user": "a", "item": 'no\n"x": #'}),
    ],
)
def test_guesses(tmp_path, columns, task, expected):
    rows = {
        name: [None if seed is None else n % (2 + 3 * seed) for n in range(50)]
        for name, seed in columns.items()
    }
    pd.DataFrame(rows).to_parquet(file := tmp_path / "a.parquet")
    assert ((config := guess(file))["task"], roles(config)) == (task, expected)


def test_tables_of_attributes(planted):
    config = guess(
        planted["interactions"]["path"],
        items=planted["items"]["path"],
        users=planted["users"]["path"],
        task="click",
    )
    assert config["data"]["interactions"]["label"] == "liked"
    for table in ("items", "users"):
        assert config["data"][table] == planted[table] | {"path": str(planted[table]["path"])}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"user,item\n", "has no rows"),
        (b"1\n2\n", "one column"),
        ("a,b\n1,2\n".encode("utf-16"), "--encoding"),
    ],
)
def test_what_cannot_be_guessed_is_explained(tmp_path, content, message):
    (file := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        distrec.init(file)


@pytest.mark.parametrize(
    ("name", "rows", "edits"),
    [
        ("bx-semicolon-quoted-headerless.csv", 39_268, ["encoding", "escape"]),
        ("depaulmovie-ratings.txt", 5_043, ["categorical"]),
        ("diginetica-item-views.csv", 12_391, []),
        ("ml-small-ratings.parquet", 100_836, []),
        ("rees46-events-2019-Oct.csv", 5_019, []),
    ],
)
def test_files_from_the_wild_take_three_commands(
    public_data, tmp_path, monkeypatch, capsys, name, rows, edits
):
    monkeypatch.chdir(tmp_path)
    assert main(["init", str(public_data / "wild" / name)]) == 0
    text = capsys.readouterr().out
    for key in edits:
        text = text.replace(f"    # {key}:", f"    {key}:")
    (config := tmp_path / "my.yaml").write_text(text)
    assert main(["train", str(config), "train.epochs=2", "data.engine=duckdb"]) == 0
    [run] = (tmp_path / "runs").iterdir()
    assert main(["recommend", str(run), "--out", "top.csv"]) == 0
    summary, lists = summary_of(prepared_lanes(config)), pd.read_csv("top.csv", dtype=str)
    assert (summary.rows, summary.bad_rows) == (rows, 0)
    assert lists.groupby("user").size().median() == 10


def test_a_bad_rating_does_not_change_the_task(tmp_path):
    (file := tmp_path / "a.csv").write_text("user,thing,rating\n1,a,4\n2,b,#N/A\n3,c,5\n")
    assert guess(file)["task"] == "rating"
    assert distrec.init(file).count("a guess by its place") == 1
