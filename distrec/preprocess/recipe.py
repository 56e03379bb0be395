"""Everything that decides the content of a prepared folder, and so whether one can be reused."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from distrec.config import Config, Filter, Split, Task
from distrec.data.layout import Manifest
from distrec.data.schema import Field, Side
from distrec.errors import InputError
from distrec.preprocess import version_1_fingerprint as version_1
from distrec.preprocess.datasets import expand
from distrec.preprocess.earlier import Earlier
from distrec.preprocess.sources import (
    Column,
    Table,
    attributes_table,
    feature_fields,
    interactions_table,
    time_fields,
)
from distrec.storage import FileDigest, Place, sha256_of, stamp

ID_SIDES: tuple[Side, Side] = ("user", "item")


@dataclass(frozen=True)
class Recipe:
    task: Task
    split: Split
    min_count: int
    tables: dict[str, Table]
    """By role: "interactions", and any of "test", "candidates", "user" and "item"."""
    features: list[Field]
    filter: Filter
    earlier: Earlier | None

    @classmethod
    def of(cls, config: Config) -> Self:
        data, derived = expand(config.data)
        assert data.interactions, "a named set has been spelt out"
        interactions = replace(
            interactions_table(data.interactions, config.task, data.time_fields), filter=data.filter
        )
        tables = {"interactions": interactions}
        features = feature_fields(data.interactions, "context") + time_fields(
            data.interactions, data.time_fields
        )
        if data.split.method == "given":
            if not isinstance(data.split.test, str):
                raise InputError("data.split.test: method=given needs the file of test rows.")
            tables["test"] = interactions.at(data.split.test)
        if config.task == "ranking" and config.eval.candidates_file:
            tables["candidates"] = interactions.at(config.eval.candidates_file, only=ID_SIDES)
        for side, source in zip(ID_SIDES, (data.users, data.items), strict=True):
            if source:
                tables[side] = attributes_table(source, side, derived.get(side, {}))
                features += feature_fields(source, side)
        tables = {role: replace(table, bad_rows=data.bad_rows) for role, table in tables.items()}
        earlier = Earlier.of(config, features) if config.train.warm_start else None
        return cls(config.task, data.split, data.min_count, tables, features, data.filter, earlier)

    def for_refit(self, config: Config) -> Recipe | None:
        """If `config` asks for one: the same test rows, and all others for training."""
        if not (config.train.refit and self.split.validation):
            return None
        return replace(self, split=self.split.model_copy(update={"validation": 0.0}))

    @property
    def has_one_row_a_pair(self) -> bool:
        has_context = any(not field.of_time for field in self.fields("context"))
        return self.task == "ranking" or (self.task == "rating" and not has_context)

    @property
    def replay(self) -> float:
        """A history does not keep the context of its rows, nor the items that were not clicked."""
        can_replay = self.task != "click" and not self.fields("context")
        return self.earlier.replay if self.earlier and can_replay else 0

    def fields(self, side: str) -> list[Field]:
        return [field for field in self.features if field.side == side]

    @cached_property
    def files(self) -> dict[str, list[Place]]:
        """By role. They are listed once, so a file that arrives meanwhile is no part of this recipe."""
        return {role: table.files() for role, table in self.tables.items()}

    @cached_property
    def description(self) -> dict[str, Any]:
        """Every setting that affects the prepared data, and each input file's path, size and mtime.

        Its keys are a stored format. Add a key only for values that change the earlier behavior, so that
        existing fingerprints stay valid.
        """
        return {
            "format": Manifest.VERSION,
            "task": self.task,
            "split": _describe_model(self.split, version_1.SPLIT_KEYS, exclude={"test"}),
            "test_size": self.split.test_size,
            "min_count": self.min_count,
            "features": [_describe_model(field, version_1.FIELD_KEYS) for field in self.features],
            "filter": _describe_model(self.filter, version_1.FILTER_KEYS),
            "base_run": self.earlier.describe() if self.earlier else None,
            "tables": [_describe_table(role, table, self.files[role]) for role, table in self.tables.items()],
        }

    @cached_property
    def fingerprint(self) -> str:
        """The hash of `description` as canonical JSON. It does not depend on the engine."""
        text = json.dumps(to_jsonable_python(self.description), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def find_prepared_directory(self, cache: Place) -> Place | None:
        """Return the complete prepared data for this recipe in `cache`, from any release, or None."""
        for fingerprint in (self.fingerprint, version_1.compute_version_1_fingerprint(self.description)):
            if fingerprint and Manifest.is_in(cache / fingerprint):
                return cache / fingerprint
        return None

    def changes_since(self, inputs: Mapping[str, list[FileDigest]]) -> list[str]:
        """How the files differ from earlier `inputs`. Being touched or copied is no change."""
        changes = []
        for role, earlier in inputs.items():
            files = self.files[role]
            if len(files) != len(earlier):
                odd = min(set(map(str, files)) ^ {file.name for file in earlier})
                changes.append(f"{odd} {'is new' if odd in map(str, files) else 'is gone'}")
                continue
            pairs = zip(files, earlier, strict=True)
            changed = (new for new, old in pairs if stamp(new)[0] != old.size or sha256_of(new) != old.sha256)
            changes += [f"{file} has changed" for file in islice(changed, 1)]
        return changes


def _describe_model(
    model: BaseModel, version_1_keys: tuple[str, ...], exclude: set[str] | None = None
) -> dict[str, Any]:
    """Return the fields by stored name, omitting those that are newer than version 1 and at their default."""
    values = model.model_dump(by_alias=True, exclude=exclude)
    non_defaults = model.model_dump(by_alias=True, exclude_defaults=True)
    return {key: value for key, value in values.items() if key in version_1_keys or key in non_defaults}


def _describe_table(role: str, table: Table, files: list[Place]) -> dict[str, Any]:
    return {
        "role": role,
        "text_format": _describe_model(table.text_format, version_1.TEXT_FORMAT_KEYS),
        "columns": [_describe_column(column) for column in table.columns],
        "derived": dict(table.derived),
        "bad_rows": table.bad_rows,
        "files": [(str(file.resolve() if isinstance(file, Path) else file), *stamp(file)) for file in files],
    }


def _describe_column(column: Column) -> dict[str, Any]:
    return {
        "name": column.name,
        "source": column.source,
        "kind": column.kind,
        "separator": column.separator,
        "unit": column.unit,
        "optional": column.optional,
        "alias": column.alias,
        "of_time": column.of_time,
    }
