"""From a config to a plan. Every mistake that can be seen beforehand is refused here, before any trial."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

from distrec.cluster.launch import create_temporary_log, run_on_ray
from distrec.cluster.messages import Mission
from distrec.config import (
    ClusterConfig,
    Config,
    Dimension,
    TuneConfig,
    Values,
    settings_of,
    validate,
    values_of,
    with_values,
)
from distrec.config.keys import flat, is_about_placement
from distrec.control import go_on
from distrec.data.dataset import PartitionedDataset
from distrec.data.layout import Manifest
from distrec.data.schema import Part
from distrec.embeddings.planner import TABLES_SHARE, Demand, make_plan
from distrec.errors import InputError, suggest
from distrec.models.registry import build_model, model_config, with_model_defaults
from distrec.models.solver import Solver
from distrec.progress import Observer, ignore
from distrec.search.space import Choices, Range, Space
from distrec.storage import Place
from distrec.training.planning import demands_here, memory_here, refuse_unless_solver_fits
from distrec.tuning.plan import Plan, Variant, is_structural, is_yardstick
from distrec.tuning.work import Footprint

type Prepare = Callable[[Config], tuple[Place, Place | None]]
"""Gives the prepared data, and that of any refit."""

_MOST_VARIANTS = 64
_LARGEST_GRID = 1_000_000

# A comparison plans a sweep for each entry, and connecting to Ray takes seconds.
_gpu_memory_by_address: dict[str, int] = {}


def resolved(config: Config, values: Values) -> Config:
    return with_model_defaults(with_values(config, values))


def refuse_keys(section: str, keys: Sequence[str], configs: Sequence[Config]) -> None:
    """Unless each is a setting of at least one of `configs`."""
    known = dict.fromkeys(key for config in configs for key in settings_of(with_model_defaults(config)))
    for key in keys:
        if is_about_placement(key):
            raise InputError(f"{section}.{key}: this key does not change a run's result. Leave it out.")
        if key not in known and not is_structural(key):
            raise InputError(f"{section}.{key}: unknown key. {suggest(key, known)}")


def dimensions_of(config: Config) -> Mapping[str, Dimension]:
    """The user's space. Else the model's own, less the keys that the user has given a value."""
    if config.tune.space:
        return config.tune.space
    pinned = dict(flat(config.model_dump(exclude_unset=True)))
    if with_model_defaults(config).train.loss == "softmax":
        pinned["train.negatives"] = None  # it has none
    default = model_config(config.model).search_space(config.task)
    return validate(TuneConfig, {"space": {key: v for key, v in default.items() if key not in pinned}}).space


def dimensions_to_tune(config: Config) -> Mapping[str, Dimension]:
    if not (dimensions := dimensions_of(config)):
        raise InputError(
            "tune.space: the config sets every key that this model tunes by default. Give a space."
        )
    return dimensions


def space_of(config: Config, dimensions: Mapping[str, Dimension]) -> Space:
    """Checked against the config."""
    for key in dimensions:
        if is_yardstick(key):
            raise InputError(
                f"tune.space.{key}: trials that differ in this cannot be compared. Use compare.grid for it."
            )
    if dimensions and not config.train.epochs:
        raise InputError("train.epochs: a trial needs at least one.")
    bases = [with_values(config, structure) for structure in _structures(dimensions)]
    refuse_keys("tune.space", list(dimensions), bases)
    space = Space({key: _dimension(key, dimension, bases) for key, dimension in dimensions.items()})
    if (
        config.tune.search == "grid"
        and math.prod(len(d.levels()) for d in space.dimensions.values()) > _LARGEST_GRID
    ):
        raise InputError(f"tune.space: a grid has at most {_LARGEST_GRID:,} points. Use another tune.search.")
    return space


def plan_sweep(
    config: Config, dimensions: Mapping[str, Dimension], prepare: Prepare, observe: Observer = ignore
) -> Plan:
    """With no `dimensions`, it is the plan of `config` alone."""
    space, variants = space_of(config, dimensions), []
    for structure in _structures(dimensions):
        prepared, refit_on = prepare(base := with_model_defaults(with_values(config, structure)))
        if dimensions and not Manifest.load(prepared).rows(Part.VALIDATION):
            raise InputError("data.split.validation: trials are picked on these rows, and there are none.")
        footprint = _footprint(base, config.tune, space, PartitionedDataset(prepared), observe)
        variants.append(Variant(base, prepared, footprint, structure, refit_on))
    start = values_of(variants[0].config) | dict(flat(config.model_dump(mode="json", exclude_unset=True)))
    return Plan(config.tune.model_copy(update={"space": dimensions}), space, variants, start)


def _structures(dimensions: Mapping[str, Dimension]) -> list[Values]:
    choices = {key: dimension.choices for key, dimension in dimensions.items() if is_structural(key)}
    if ranged := [key for key, values in choices.items() if not values]:
        raise InputError(
            f"tune.space.{ranged[0]}: each value needs its own data or defaults, so give a list of choices."
        )
    options = [values for values in choices.values() if values]
    if (count := math.prod(map(len, options))) > _MOST_VARIANTS:
        raise InputError(
            f"tune.space: {', '.join(choices)} have {count:,} combinations, and the most is {_MOST_VARIANTS}."
        )
    return [dict(zip(choices, values, strict=True)) for values in product(*options)]


def _dimension(key: str, given: Dimension, bases: Sequence[Config]) -> Choices | Range:
    """Its choices and its ends must be values that the key takes."""
    if is_structural(key):
        return Choices(_distinct(given.choices or []))
    base = next(base for base in bases if key in values_of(with_model_defaults(base)))

    def checked(value: Any) -> Any:
        try:
            return values_of(resolved(base, {key: value}))[key]
        except InputError as error:
            raise InputError(f"tune.space.{error}") from None

    if not (bounds := given.range or given.log):
        return Choices(_distinct([checked(value) for value in given.choices or []]))
    low, high = map(checked, bounds)
    if isinstance(low, bool) or not isinstance(low, int | float):
        raise InputError(f"tune.space.{key}: this key is not a number, so give a list of choices.")
    return Range(low, high, log=bool(given.log), whole=isinstance(low, int))


def _distinct(values: Sequence[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _footprint(
    config: Config, tune: TuneConfig, space: Space, lanes: PartitionedDataset, observe: Observer
) -> Footprint:
    """For the trial with the largest tables."""
    cluster, known, schema = config.cluster, values_of(config), lanes.schema

    def demands(values: Values) -> list[Demand]:
        trial = resolved(config, values)
        return demands_here(build_model(model_config(trial.model), schema), trial.train)

    def size(values: Values) -> int:
        return sum(demand.size for demand in demands(values))

    if isinstance(model := build_model(model_config(config.model), schema), Solver):
        if not cluster.address:
            refuse_unless_solver_fits(config, model, lanes)
        return Footprint(1, cluster.cpus or 1, 0, model.bytes_needed(lanes))
    free = {
        key: d.extremes() for key, d in space.dimensions.items() if key in known and not is_structural(key)
    }
    by_size = {key: sorted(values, key=lambda value: size({key: value})) for key, values in free.items()}
    largest = max(1, size({key: values[-1] for key, values in by_size.items()}))

    if cluster.address and cluster.gpus and not cluster.memory:
        room = TABLES_SHARE * _fetch_gpu_memory(cluster.address, observe)
    else:
        room = TABLES_SHARE * memory_here(cluster, 1)
    workers = tune.workers or min(math.ceil(largest / room), cluster.workers)
    if workers > schema.lanes:
        raise InputError(f"tune.workers: this data has {schema.lanes} lanes, so use at most that many.")
    if cluster.memory or not cluster.address:  # a trial that does not fit fails, but some must
        smallest = demands({key: values[0] for key, values in by_size.items()})
        make_plan(smallest, workers, memory_here(cluster, workers), cluster.placement)
    sharing = max(1, min(tune.per_gpu, int(room / largest))) if workers == 1 else 1
    # Ray counts a GPU in ten-thousandths.
    return Footprint(
        workers, cluster.cpus or 1, math.floor(1e4 * cluster.gpus / sharing) / 1e4, largest // workers
    )


def _fetch_gpu_memory(address: str, observe: Observer) -> int:
    """Return the bytes of the smallest GPU of the cluster at `address`. This node may have no GPU."""
    if address not in _gpu_memory_by_address:
        function = "distrec.cluster.gpu_memory:send_gpu_memory"
        mission = Mission(ClusterConfig(address=address), function, None, "Reading the GPU memory")
        outputs: list[int] = []
        with create_temporary_log() as log:
            run_on_ray(mission, log, observe, go_on, outputs.append)
        [_gpu_memory_by_address[address]] = outputs
    return _gpu_memory_by_address[address]
