"""From a YAML file or a mapping, and overrides, to a checked config."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from distrec.config.credentials import without_passwords
from distrec.config.keys import SWEEP_SECTIONS
from distrec.config.migrations import (
    VERSION_KEY,
    get_config_version,
    migrate_config,
    validate_no_removed_keys,
)
from distrec.config.run import Config
from distrec.config.yaml_text import as_yaml
from distrec.errors import InputError

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]

# Keys beneath this one hold dots of their own, as in `data.spark.spark.master=local`.
_SPARK_PROPERTIES = "data.spark."


def load_config(config: ConfigLike, overrides: Iterable[str] = ()) -> Config:
    """Read `config`, apply `key=value` overrides in order, and check the result."""
    return validate(Config, given_values(config, overrides))


def given_values(config: ConfigLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Return the config, migrated to the current version and with `overrides` applied, but not validated."""
    if isinstance(config, Config):
        values = config.model_dump(exclude_unset=True)
    elif isinstance(config, Mapping):
        values = migrate_config(config, "The config")
    else:
        values = migrate_config(_read_file(Path(config)), os.fspath(config))
    for override in overrides:
        values = with_value(values, *_parse_override(override))
    validate_no_removed_keys(values)
    return values


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """The config of a single run: `config` with these, by dotted key, and checked again."""
    changed = config.model_dump(exclude_unset=True, exclude=SWEEP_SECTIONS)
    for key, value in values.items():
        changed = with_value(changed, key.split("."), value)
    return validate(Config, changed)


def validate[SectionT: BaseModel](
    section: type[SectionT], values: Mapping[str, Any], under: tuple[str, ...] = ()
) -> SectionT:
    """Check `values`, which stand at the key `under`, and name each key that is wrong."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(_explain(problem, under) for problem in error.errors())) from None


def dump_yaml(config: Config) -> str:
    """Return the YAML of a single run's config, with the format version."""
    values = config.model_dump(mode="json", exclude=SWEEP_SECTIONS)
    return as_yaml([{VERSION_KEY: get_config_version(), **values}])


def _read_file(path: Path) -> dict[str, Any]:
    try:
        values = YAML(typ="safe").load(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a YAML config.") from None
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a config. It needs the keys output, task, data and model.")
    return values


def _parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise InputError(f'"{override}" is not an override. Write key=value, as in train.epochs=5.')
    path = key.split(".", 2 if key.startswith(_SPARK_PROPERTIES) else -1)
    # Other text is left for its key's type to read, so that `007` and `::` stay as they were typed.
    if text != "null" and not text.startswith(("[", "{", '"', "'")):
        return path, text
    try:
        return path, YAML(typ="safe").load(text)
    except YAMLError:
        raise InputError(f"{key}: {text} is not valid YAML. Close its brackets and quotes.") from None


def with_value(values: object, path: list[str], value: Any) -> dict[str, Any]:
    """A copy of the nested `values`, with this one at `path`."""
    section = dict(values) if isinstance(values, Mapping) else {}
    key, *rest = path
    return section | {key: with_value(section.get(key), rest, value) if rest else value}


def _explain(problem: ErrorDetails, under: tuple[str, ...]) -> str:
    place = [*under, *problem["loc"]]
    match problem["type"]:
        case "unknown_key":
            place.append(problem["ctx"]["key"])
            message = problem["msg"]
        case "missing":
            message = "this key is required."
        case "value_error":
            message = f"{problem['ctx']['error']}."
        case _:
            message = f"{problem['msg']}, not {without_passwords(repr(problem['input']))}."
    return f"{'.'.join(map(str, place)) or 'config'}: {message}"
