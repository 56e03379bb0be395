"""A config as values by dotted key."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from distrec.config.migrations import migrate_settings
from distrec.config.run import Config

Values = dict[str, Any]

# These decide where and how fast a run goes, but not what it computes.
_PLACEMENT_KEYS = (
    "output",
    "cluster.",
    "data.engine",
    "data.spark.",
    "data.cache",
    "train.checkpoint_seconds",
)
SWEEP_SECTIONS = {"tune", "compare"}


def values_of(config: Config) -> Values:
    """Of everything that a single run reads."""
    return dict(flat(config.model_dump(mode="json", exclude=SWEEP_SECTIONS)))


def settings_of(config: Config) -> Values:
    """Of everything that decides a single run's result."""
    return {key: value for key, value in values_of(config).items() if not is_about_placement(key)}


def is_about_placement(key: str) -> bool:
    return key.startswith(_PLACEMENT_KEYS)


def differences(stored: Values, new: Values, free: tuple[str, ...] = ()) -> list[str]:
    """Describe how `new` differs from the `stored` settings of any version, ignoring the keys in `free`."""
    old = migrate_settings(stored, new)
    return [
        f"{key} was {json.dumps(old.get(key))} and is now {json.dumps(new.get(key))}"
        for key in {**old, **new}
        if old.get(key) != new.get(key) and key not in free
    ]


def flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
