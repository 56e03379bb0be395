"""`distrec init`: a first config for a file that nothing is known of."""

import os

from distrec.config import Task, TextFormat, validate
from distrec.preprocess.profiling import profile
from distrec.starter.guesses import guess_attributes, guess_interactions
from distrec.starter.writing import Described, write_config

_Path = str | os.PathLike[str]


def init(
    file: _Path,
    items: _Path | None = None,
    users: _Path | None = None,
    task: Task | None = None,
    encoding: str = "utf-8",
) -> str:
    """A commented YAML config for these interactions, with guesses of their columns, the task and a model."""
    encoding = validate(TextFormat, {"encoding": encoding}).encoding
    found = profile(path := os.fspath(file), encoding)
    task, roles = guess_interactions(path, found, task)
    tables = {"interactions": Described(path, found, roles)}
    for side, given in (("user", users), ("item", items)):
        if given is not None:
            found = profile(path := os.fspath(given), encoding)
            tables[f"{side}s"] = Described(
                path, found, guess_attributes(found, side, roles.columns.get(side))
            )
    return write_config(task, tables, encoding)
