"""The config format's version, and the one migration chain for everything that stores config keys.

The chain applies to config files, to the flat settings in `run.json` and `sweep.json`, to the model
options in `model.json`, and to the names of a comparison's entry directories.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from distrec.config.run import Config
from distrec.config.version_1_keys import TRAIN_KEYS
from distrec.errors import InputError
from distrec.storage import validate_format_version

VERSION_KEY = "version"

NO_DEFAULT = object()
"""What `get_implied_value` returns for a key that has no implied value. It equals no config value."""


@dataclass(frozen=True)
class KeyChange:
    """A change to the dotted `key`. A key is never reused after its removal."""

    key: str
    model_names: tuple[str, ...] = ()
    """The models that the change applies to. If empty, it applies to all."""

    def applies_to(self, model_name: object) -> bool:
        return not self.model_names or model_name in self.model_names


@dataclass(frozen=True, kw_only=True)
class AddedKey(KeyChange):
    """A new key. Declare it if it is a model option, or if its default changes the earlier behavior."""

    previous_value: Any
    """The value, in JSON types, that reproduces the behavior from before the key existed."""


@dataclass(frozen=True, kw_only=True)
class RemovedKey(KeyChange):
    upgrade_step: str
    """A sentence that tells the user what to do instead of setting the key."""
    stored_values: tuple[Any, ...] = ()
    """For a key that affected results: its former defaults, and any other values whose comparison entries
    remain valid. An entry's directory name is a hash that includes the value.
    """


MIGRATIONS: dict[int, list[KeyChange]] = {
    1: [
        RemovedKey(
            "cluster.resident",
            upgrade_step="Delete it: distrec selects the GPU training path automatically.",
        ),
    ],
}
"""For each version, the changes that convert it to the next version."""


def get_config_version() -> int:
    return max(MIGRATIONS) + 1


def iterate_changes(from_version: int = 1) -> Iterator[KeyChange]:
    for version in range(from_version, get_config_version()):
        yield from MIGRATIONS[version]


def migrate_config(raw_config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Convert a nested config to the current version, without the `version` key.

    A config with no `version` is version 1. Added keys get their previous values only in a config that
    has a version or that distrec stored; in any other, they keep their current defaults.
    """
    config = dict(raw_config)
    pins_behavior = VERSION_KEY in config or _is_stored_version_1_config(config)
    version = validate_format_version(config.pop(VERSION_KEY, 1), get_config_version(), source)
    for change in iterate_changes(version):
        if not change.applies_to(_get_model_name(config)):
            continue
        path = change.key.split(".")
        if isinstance(change, RemovedKey):
            config = _remove_key(config, path)
        elif isinstance(change, AddedKey) and pins_behavior:
            config = _set_default(config, path, change.previous_value)
    return config


def migrate_model_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a stored `model` section of any version to the current version."""
    return migrate_config({VERSION_KEY: 1, "model": dict(options)}, "model")["model"]


def migrate_settings(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Convert flat `stored` settings of any version, so that they can be compared with `current`.

    Removed keys are dropped, and each key that only `current` has gets its implied value.
    """
    # A sweep over models stores the options of its first model.
    model_name = stored.get("model.name") or stored.get("tune.space.model.name.choices", [None])[0]
    removed_keys = [change.key for change in list_removed_keys(model_name)]
    settings = {
        key: value
        for key, value in stored.items()
        if not any(f"{key}.".startswith(f"{removed_key}.") for removed_key in removed_keys)
    }
    for key in current:
        if key not in settings and (value := get_implied_value(key, model_name)) is not NO_DEFAULT:
            settings[key] = value
    return settings


def get_implied_value(key: str, model_name: object) -> Any:
    """Return the value of `key` for results that were stored before it existed, or `NO_DEFAULT`."""
    for change in iterate_changes():
        if isinstance(change, AddedKey) and change.key == key and change.applies_to(model_name):
            return change.previous_value
    return _get_field_default(Config, key.split("."))


def list_removed_keys(model_name: object) -> list[RemovedKey]:
    return [
        change
        for change in iterate_changes()
        if isinstance(change, RemovedKey) and change.applies_to(model_name)
    ]


def validate_no_removed_keys(config: Mapping[str, Any]) -> None:
    """Raise an error with the upgrade step if a migrated config, or an override, sets a removed key."""
    for change in list_removed_keys(_get_model_name(config)):
        if _has_key(config, change.key.split(".")):
            raise InputError(f"{change.key}: this key was removed. {change.upgrade_step}")


def _is_stored_version_1_config(config: Mapping[str, Any]) -> bool:
    """Version 1 wrote no `version`, but it wrote every key."""
    return all(_has_key(config, ["train", key]) for key in TRAIN_KEYS)


def _get_model_name(config: Mapping[str, Any]) -> object:
    model = config.get("model")
    return model.get("name") if isinstance(model, Mapping) else None


def _get_field_default(section: type[BaseModel], path: list[str]) -> Any:
    name, *remaining_path = path
    field = section.model_fields.get(name)
    if field is None:
        return NO_DEFAULT
    if not remaining_path:
        if field.is_required():
            return NO_DEFAULT
        return to_jsonable_python(field.get_default(call_default_factory=True))
    for annotation in (field.annotation, *get_args(field.annotation)):
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return _get_field_default(annotation, remaining_path)
    return NO_DEFAULT


def _has_key(section: object, path: list[str]) -> bool:
    name, *remaining_path = path
    if not isinstance(section, Mapping) or name not in section:
        return False
    return not remaining_path or _has_key(section[name], remaining_path)


def _remove_key(section: Mapping[str, Any], path: list[str]) -> dict[str, Any]:
    name, *remaining_path = path
    result = dict(section)
    if not remaining_path:
        result.pop(name, None)
    elif isinstance(result.get(name), Mapping):
        result[name] = _remove_key(result[name], remaining_path)
    return result


def _set_default(section: Mapping[str, Any], path: list[str], value: Any) -> dict[str, Any]:
    """Return a copy with `value` at `path`, unless the key is set or a section on the path is null."""
    name, *remaining_path = path
    result = dict(section)
    if not remaining_path:
        result.setdefault(name, value)
    elif isinstance(result.get(name, {}), Mapping):
        result[name] = _set_default(result.get(name, {}), remaining_path, value)
    return result
