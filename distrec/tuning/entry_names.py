"""The directory names of a comparison's entries, which stay the same when config keys come and go.

A name hashes the entry's settings as version 1 would have listed them. A newer key is part of the hash
only if its value differs from the implied one, and a removed key is restored from its migration.
"""

import hashlib
from collections.abc import Sequence
from itertools import product
from typing import Any

from pydantic_core import to_json

from distrec.config import TuneConfig, Values
from distrec.config.migrations import get_implied_value, list_removed_keys
from distrec.config.version_1_keys import list_version_1_keys
from distrec.storage import Place


def find_entry_directory(
    entries_directory: Place, settings: Values, input_digests: Sequence[str], tune: TuneConfig | None
) -> Place:
    """Return the entry's existing directory, or the one to create. `tune` is None if it is not tuned."""
    model_name = settings["model.name"]
    # A run's seed is in its own directory name, but a sweep depends on the config's seed.
    sweep = [_describe_search(tune), settings["seed"]] if tune else None
    directories = []
    for removed_settings in _list_removed_settings(settings):
        hashed_settings = _normalize_settings(settings | removed_settings | {"seed": None})
        digest = hashlib.sha256(to_json([hashed_settings, input_digests, sweep])).hexdigest()
        directories.append(entries_directory / f"{model_name}-{digest[:10]}")
    if len(directories) == 1:
        return directories[0]
    return next((directory for directory in directories if directory.exists()), directories[0])


def _list_removed_settings(settings: Values) -> list[Values]:
    """Return each combination of values that the removed keys may have had in a stored entry."""
    # A solver has no `train` settings, and an unused optional section has no keys.
    sections = {key.rpartition(".")[0] for key in settings}
    choices = {
        change.key: change.stored_values
        for change in list_removed_keys(settings["model.name"])
        if change.stored_values and change.key.rpartition(".")[0] in sections
    }
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _normalize_settings(settings: Values) -> Values:
    """Return version 1's keys in their order, then the newer keys without their implied value, sorted."""
    model_name = settings["model.name"]
    normalized: Values = {}
    for version_1_key in list_version_1_keys(model_name):
        normalized |= {key: value for key, value in settings.items() if _is_same_key(key, version_1_key)}
    for key in sorted(settings.keys() - normalized.keys()):
        if settings[key] != get_implied_value(key, model_name):
            normalized[key] = settings[key]
    return normalized


def _is_same_key(key: str, version_1_key: str) -> bool:
    if version_1_key.endswith(".*"):
        return f"{key}.".startswith(version_1_key.removesuffix("*"))
    return key == version_1_key


def _describe_search(tune: TuneConfig) -> dict[str, Any]:
    """Return what determines the trials. The budget is not included, so that it can be raised."""
    space = {
        key: {"range": dimension.range, "log": dimension.log, "choices": dimension.choices}
        for key, dimension in tune.space.items()
    }
    return {"space": space, "search": tune.search, "scheduler": tune.scheduler, "first_rung": tune.first_rung}
