"""The config as the cluster will read it, and the paths in it that a cluster could not see."""

import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath

from distrec.config import Config
from distrec.config.keys import flat
from distrec.config.yaml_text import as_yaml
from distrec.errors import InputError
from distrec.storage import S3Path, locate

_PATH_KEYS = (
    *("output", "data.root", "data.cache", "data.split.test", "train.warm_start", "eval.candidates"),
    *(f"data.{table}.path" for table in ("interactions", "users", "items")),
)


def remote_yaml(config: Config, engine: str | None = None, **cluster: object) -> str:
    """It joins the Ray that it is started in, and has these changes to its `cluster` section."""
    values = config.model_dump(mode="json", exclude_unset=True, exclude={"cluster": {"kubernetes"}})
    values["cluster"] = values.get("cluster", {}) | {"address": "auto", **cluster}
    values["data"] |= {"engine": engine} if engine else {}
    return as_yaml([values])


def refuse_unseen_paths(config: Config, shared: str | None, remedy: str) -> None:
    """Every path must be on S3, or in the folder `shared`."""
    for key, path in _paths(config):
        is_shared = shared and PurePosixPath(posixpath.normpath(path)).is_relative_to(shared)
        if not (is_shared or isinstance(locate(path), S3Path)):
            raise InputError(f"{key}: the cluster cannot see {path}. {remedy}")


def _paths(config: Config) -> Iterator[tuple[str, str]]:
    choices = {
        key: dimension.choices or [] for key, dimension in config.tune.space.items()
    } | config.compare.grid
    given = [*flat(config.model_dump(exclude={"tune", "compare"}))]
    for key, options in choices.items():
        given += [pair for option in options for pair in flat({key: option})]
    for key, value in given:
        is_a_fold = key == "data.split.test" and config.data.dataset and "/" not in str(value)
        if (
            key in _PATH_KEYS
            and isinstance(value, str)
            and (key, value) != ("eval.candidates", "all")
            and not is_a_fold
        ):
            yield key, value
