"""The public sets that `data.dataset` names: where they come from, and what their files hold."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distrec.config import DataConfig, validate
from distrec.errors import DistrecError, InputError
from distrec.storage import Place, locate

_MOVIELENS = "https://files.grouplens.org/datasets/movielens"
_RATING = {"user": "user", "item": "item", "label": "rating"}
_TIMED_RATING = _RATING | {"time": "timestamp", "columns": ["user", "item", "rating", "timestamp"]}
_MOVIE = {"id": "item", "title": "title", "categorical": ["year"], "multi": {"genres": "|"}}
_PERSON = {"id": "user", "categorical": ["gender", "age_group", "occupation", "region"]}
_DAT = {"separator": "::", "quote": ""}
_YEAR = {"year": r"regexp_extract({title}, '.*\((\d\d\d\d)\)', 1)"}
_REGION = {"region": "left({zip}, 1)"}

_ML_100K_GENRES = [
    "unknown", "action", "adventure", "animation", "children", "comedy", "crime", "documentary", "drama",
    "fantasy", "noir", "horror", "musical", "mystery", "romance", "scifi", "thriller", "war", "western",
]  # fmt: skip
_ML_100K_GENRE_LIST = ", ".join(f"if({{{genre}}} = '1', '{genre}', NULL)" for genre in _ML_100K_GENRES)


@dataclass(frozen=True)
class Dataset:
    url: str
    checksum: str | None
    """Of the archive."""
    tables: Mapping[str, Mapping[str, Any]]
    """Sections of `data`, with paths from the set's folder."""
    derived: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By side, columns that are computed from the files' own."""
    ratings_sha256: str | None = None
    """Of the ratings file, where the archive has no published checksum."""


def _csv_movielens(name: str, checksum: str) -> Dataset:
    ratings = {"user": "userId", "item": "movieId", "label": "rating", "time": "timestamp"}
    tables: dict[str, Mapping[str, Any]] = {
        "interactions": {"path": "ratings.csv", **ratings},
        "items": {"path": "movies.csv", **_MOVIE, "id": "movieId"},
    }
    return Dataset(f"{_MOVIELENS}/{name}.zip", checksum, tables, {"item": _YEAR})


_DAT_RATINGS = {"path": "ratings.dat", "separator": "::", **_TIMED_RATING}
_DAT_MOVIES = {"path": "movies.dat", **_DAT, **_MOVIE, "columns": ["item", "title", "genres"]}

DATASETS = {
    "ml-100k": Dataset(
        f"{_MOVIELENS}/ml-100k.zip",
        "md5:0e33842e24a9c977be4e0107933c0723",
        {
            "interactions": {"path": "u.data", "separator": "\t", **_TIMED_RATING},
            "users": {
                "path": "u.user",
                "separator": "|",
                "columns": ["user", "age", "gender", "occupation", "zip"],
                **_PERSON,
            },
            "items": {
                "path": "u.item",
                "separator": "|",
                "encoding": "latin-1",
                "columns": ["item", "title", "released", "video", "url", *_ML_100K_GENRES],
                **_MOVIE,
            },
        },
        {
            "user": _REGION | {"age_group": "try_cast({age} AS INTEGER) // 5 * 5"},
            "item": _YEAR | {"genres": f"concat_ws('|', {_ML_100K_GENRE_LIST})"},
        },
    ),
    "ml-1m": Dataset(
        f"{_MOVIELENS}/ml-1m.zip",
        "md5:c4d9eecfca2ab87c1945afe126590906",
        {
            "interactions": _DAT_RATINGS,
            "users": {
                "path": "users.dat",
                "columns": ["user", "gender", "age_group", "occupation", "zip"],
                **_DAT,
                **_PERSON,
            },
            "items": _DAT_MOVIES | {"encoding": "latin-1"},
        },
        {"user": _REGION, "item": _YEAR},
    ),
    "ml-10m": Dataset(
        f"{_MOVIELENS}/ml-10m.zip",
        "md5:ce571fd55effeba0271552578f2648bd",
        {"interactions": _DAT_RATINGS, "items": _DAT_MOVIES},
        {"item": _YEAR},
    ),
    "ml-20m": _csv_movielens("ml-20m", "md5:cd245b17a1ae2cc31bb14903e1204af3"),
    "ml-32m": _csv_movielens("ml-32m", "md5:d472be332d4daa821edc399621853b57"),
    "ml-latest-small": _csv_movielens(
        "ml-latest-small", "sha256:696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436"
    ),
    "filmtrust": Dataset(
        "https://guoguibing.github.io/librec/datasets/filmtrust.zip",
        None,
        {
            "interactions": {
                "path": "ratings.txt",
                "separator": " ",
                "columns": ["user", "item", "rating"],
                **_RATING,
            }
        },
        ratings_sha256="241167424e24d588e8871d68641e94ead98d5b3a4f0db01ef3181a74ad35e7a1",
    ),
}


def expand(data: DataConfig) -> tuple[DataConfig, Mapping[str, Mapping[str, str]]]:
    """`data` with its named set spelt out as files, and that set's derived columns."""
    if not data.dataset:
        return data, {}
    dataset = DATASETS[data.dataset]
    root = locate(data.root) if data.root else download(data.dataset, dataset)
    root = root / data.dataset if (root / data.dataset).is_dir() else root
    if not (ratings := root / dataset.tables["interactions"]["path"]).exists():
        raise InputError(
            f"data.root: there is no {ratings}. Give the folder that holds {data.dataset}'s files."
        )
    derived = {side: columns for side, columns in dataset.derived.items() if not getattr(data, f"{side}s")}
    return spelt_out(data, root), derived


def spelt_out(data: DataConfig, root: Place) -> DataConfig:
    """With the tables of its named set, if it has one, whose files would be in `root`."""
    if not data.dataset:
        return data
    sections, split = DATASETS[data.dataset].tables, data.split.model_dump()
    tables = {key: {**table, "path": str(root / table["path"])} for key, table in sections.items()}
    if data.dataset == "ml-100k" and split["method"] == "given":
        # The publisher's folds come in pairs, such as u1.base and u1.test.
        test = split["test"] or "u1.test"
        split["test"] = test if locate(test).exists() else str(root / test)
        tables["interactions"]["path"] = str(root / f"{Path(test).stem}.base")
    own = data.model_dump(exclude={"dataset", "root"}, exclude_none=True)
    return validate(DataConfig, tables | own | {"split": split}, under=("data",))


def download(name: str, dataset: Dataset) -> Path:
    """The set's folder in the user's cache; it is fetched and checked the first time."""
    import pooch

    cache = pooch.create(pooch.os_cache("distrec"), base_url="", env="DISTREC_DOWNLOADS").abspath
    pooch.get_logger().setLevel("WARNING")
    remedy = f"Download {dataset.url} yourself, unpack it, and set data.root."
    try:
        files = pooch.retrieve(dataset.url, dataset.checksum, f"{name}.zip", cache, processor=pooch.Unzip())
    except (OSError, ValueError) as error:
        raise DistrecError(f"{name} could not be fetched: {error}\n{remedy}") from None
    ratings = next(file for file in map(Path, files) if file.name == dataset.tables["interactions"]["path"])
    if dataset.ratings_sha256 and hashlib.sha256(ratings.read_bytes()).hexdigest() != dataset.ratings_sha256:
        raise DistrecError(f"{ratings} does not have the published checksum. {remedy}")
    return ratings.parent
