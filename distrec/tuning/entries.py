"""The entries of a comparison: each model at each point of the grid."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from distrec.config import Config, Task, Values, settings_of, with_values
from distrec.config.keys import flat
from distrec.errors import InputError
from distrec.models.registry import model_class, model_config, with_model_defaults
from distrec.models.solver import Solver
from distrec.progress import Observer, ignore
from distrec.storage import Place
from distrec.tuning.comparison import Entry
from distrec.tuning.entry_names import find_entry_directory
from distrec.tuning.planning import (
    Prepare,
    dimensions_of,
    dimensions_to_tune,
    plan_sweep,
    refuse_keys,
    space_of,
)
from distrec.tuning.results import as_text

_MOST_ENTRIES = 1000


def plan_entries(config: Config, folder: Place, prepare: Prepare, observe: Observer = ignore) -> list[Entry]:
    """An entry's folder is named by what it computes. So a comparison can grow, and never mixes results."""
    compare, entries = config.compare, dict[str, Entry]()
    for model, values, own in _checked_points(config):
        settings = _settings_read(own)
        dimensions = dimensions_of(own) if compare.tune else {}
        dimensions = {
            key: dimension
            for key, dimension in dimensions.items()
            if key not in values and (key in settings or key.startswith("data."))
        }
        plan = plan_sweep(own, dimensions, prepare, observe)
        input_digests = [file.sha256 for file in plan.inputs]
        directory = find_entry_directory(folder, settings, input_digests, plan.tune if dimensions else None)
        entries.setdefault(directory.name, Entry(model, values, plan, directory))
    return list(entries.values())


def check_for(verb: str, config: Config) -> None:
    """Refuse all that `train`, `tune` or `compare` would refuse without seeing the data."""
    if verb == "compare":
        _checked_points(config)
    elif verb == "tune":
        space_of(config, dimensions_to_tune(config))
    else:
        with_model_defaults(config)


def _checked_points(config: Config) -> list[tuple[str, Values, Config]]:
    """All are checked before any data is prepared."""
    compare = config.compare
    for key in ("seed", "model.name"):
        if key in compare.grid or (compare.tune and key in config.tune.space):
            raise InputError(
                f"compare: {key} cannot be in the grid or the space. Use compare.seeds and compare.models."
            )
    points = list(_points(config))
    if compare.tune:
        refuse_keys("tune.space", list(config.tune.space), [own for _, _, own in points])
    return points


def _points(config: Config) -> Iterator[tuple[str, Values, Config]]:
    """A label for the model, the grid's values, and the config. A model skips what it lacks."""
    grid, sections = config.compare.grid, config.compare.models or [config.model]
    if (count := len(sections) * math.prod(map(len, grid.values()))) > _MOST_ENTRIES:
        raise InputError(
            f"compare: the models and the grid make {count:,} entries, and the most is {_MOST_ENTRIES:,}."
        )
    models = [(section, _with_model(config, section)) for section in sections]
    if "task" in grid and not (models := [pair for pair in models if _tasks(pair[1], grid)]):
        raise InputError("compare.grid.task: none of the models does any of these.")
    refuse_keys("compare.grid", list(grid), [_for_its_task(base, grid) for _, base in models])
    for point in product(*grid.values()):
        for section, base in models:
            given = dict(zip(grid, point, strict=True))
            if "task" in grid and given["task"] not in _tasks(base, grid):
                continue
            known = _settings_read(_for_its_task(base, grid))
            values = {key: value for key, value in given.items() if key in known or key.startswith("data.")}
            own = with_values(base, values).model_copy(update={"tune": config.tune})
            with_model_defaults(own)
            yield _label(section) if config.compare.models else section["name"], values, own


def _with_model(config: Config, section: Mapping[str, Any]) -> Config:
    """A model that is also the config's own has its options from there too."""
    options = {key: value for key, value in section.items() if key not in ("label", "train")}
    shared = config.model if options.get("name") == config.model.get("name") else {}
    return with_values(config, {"model": shared | options, **dict(flat({"train": section.get("train", {})}))})


def _label(section: Mapping[str, Any]) -> str:
    options = ", ".join(f"{key}={as_text(value)}" for key, value in flat(section) if key != "name")
    return str(section.get("label") or section["name"] + (f"({options})" if options else ""))


def _settings_read(config: Config) -> Values:
    settings = settings_of(with_model_defaults(config))
    is_solver = issubclass(model_class(settings["model.name"]), Solver)
    return {key: value for key, value in settings.items() if not (is_solver and key.startswith("train."))}


def _tasks(config: Config, grid: Mapping[str, list[Any]]) -> list[Task]:
    """Those of the grid that its model does."""
    return [task for task in grid.get("task", ()) if task in model_config(config.model).TASKS]


def _for_its_task(config: Config, grid: Mapping[str, list[Any]]) -> Config:
    return with_values(config, {"task": _tasks(config, grid)[0]}) if "task" in grid else config
