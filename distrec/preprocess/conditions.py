"""A row filter's conditions, as DuckDB SQL."""

import datetime

from distrec.config import Bounds, Condition
from distrec.preprocess.cells import as_category
from distrec.preprocess.sources import Column
from distrec.preprocess.sql import identifier, literal

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def column_for(name: str, source: str, condition: Condition, time: Column | None) -> Column:
    """How a cell is read for this condition. `time` is the table's own column of times."""
    if not isinstance(condition, Bounds):
        return Column(name, source, "categorical")
    if not condition.are_times:
        return Column(name, source, "numeric")
    return Column(name, source, "time", unit=time.unit if time and time.source == source else None)


def is_met(column: Column, condition: Condition) -> str:
    value = identifier(column.name)
    if not isinstance(condition, Bounds):
        wanted = ", ".join(as_category(literal(text)) for text in condition)
        return f"coalesce({value}, '') IN ({wanted})"
    bounds = ((">=", condition.min), ("<", condition.below))
    tests = [f"{value} {sign} {_number(bound)}" for sign, bound in bounds if bound is not None]
    return f"coalesce({' AND '.join(tests)} AND isfinite({value}), false)"


def _number(bound: float | datetime.datetime) -> str:
    if isinstance(bound, float):
        return f"'{bound!r}'::DOUBLE"
    return str((bound.replace(tzinfo=bound.tzinfo or datetime.UTC) - _EPOCH) // datetime.timedelta.resolution)
