"""The fingerprint under which release 0.1.0 stored prepared data, so that existing caches are reused.

That release hashed the `repr()` of Python objects. This module reproduces the text from a recipe's
description, so it does not depend on the current class and attribute names. It is frozen.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

RECIPE_KEYS = (
    "format",
    "task",
    "split",
    "test_size",
    "min_count",
    "features",
    "filter",
    "base_run",
    "tables",
)
SPLIT_KEYS = ("method", "validation", "seed")
FIELD_KEYS = ("name", "side", "kind", "column", "rows", "hashed", "separator", "scale", "of_time", "is_rated")
FILTER_KEYS = ("keep", "drop", "min_label", "min_user_rows", "min_item_rows")
BOUNDS_KEYS = ("min", "below")
TABLE_KEYS = ("role", "text_format", "columns", "derived", "bad_rows", "files")
TEXT_FORMAT_KEYS = ("separator", "columns", "quote", "escape", "encoding", "missing", "date_order")
COLUMN_KEYS = ("name", "source", "kind", "separator", "unit", "optional", "alias", "of_time")


class _UnsupportedRecipeError(Exception):
    """The recipe uses a setting that version 1 did not have."""


class _Verbatim(str):
    """Text that is its own `repr()`."""

    def __repr__(self) -> str:
        return str(self)


def compute_version_1_fingerprint(description: Mapping[str, Any]) -> str | None:
    """Return the fingerprint for `Recipe.description`, or None if version 1 could not prepare it."""
    try:
        identity = _build_identity(description)
    except _UnsupportedRecipeError:
        return None
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _build_identity(description: Mapping[str, Any]) -> list[object]:
    recipe = _order_keys(description, RECIPE_KEYS)
    identity: list[object] = [
        1,
        recipe["task"],
        _order_keys(recipe["split"], SPLIT_KEYS),
        recipe["test_size"],
        recipe["min_count"],
        [_format_object("Field", field, FIELD_KEYS) for field in recipe["features"]],
        _format_filter(recipe["filter"]),
    ]
    if base_run := recipe["base_run"]:
        base_run = _order_keys(base_run, ("directory", "replay", "files"))
        identity += [base_run["directory"], base_run["replay"], *map(tuple, base_run["files"])]
    return identity + [_format_table(_order_keys(table, TABLE_KEYS)) for table in recipe["tables"]]


def _format_table(table: Mapping[str, Any]) -> tuple[object, ...]:
    return (
        table["role"],
        _format_object("TextFormat", table["text_format"], TEXT_FORMAT_KEYS),
        tuple(_format_object("Column", column, COLUMN_KEYS) for column in table["columns"]),
        table["derived"],
        table["bad_rows"],
        [(_format_path(path), size, mtime_ns) for path, size, mtime_ns in table["files"]],
    )


def _format_filter(row_filter: Mapping[str, Any]) -> _Verbatim:
    values = dict(row_filter)
    for key in ("keep", "drop"):
        values[key] = {
            column: _format_object("Bounds", condition, BOUNDS_KEYS)
            if isinstance(condition, dict)
            else condition
            for column, condition in row_filter[key].items()
        }
    return _format_object("Filter", values, FILTER_KEYS)


def _format_path(path: str) -> _Verbatim:
    if path.startswith("s3://"):
        return _Verbatim(f"S3Path(key={path.removeprefix('s3://')!r})")
    return _Verbatim(f"PosixPath({path!r})")


def _format_object(class_name: str, values: Mapping[str, Any], keys: tuple[str, ...]) -> _Verbatim:
    arguments = ", ".join(f"{key}={value!r}" for key, value in _order_keys(values, keys).items())
    return _Verbatim(f"{class_name}({arguments})")


def _order_keys(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    if values.keys() != set(keys):
        raise _UnsupportedRecipeError
    return {key: values[key] for key in keys}
