"""Which part each row belongs to. Written once, for both engines.

Only integer arithmetic decides a row's fate, since the engines round floats differently.
"""

from collections.abc import Sequence

import narwhals as nw

from distrec.config import Split
from distrec.data.schema import Part
from distrec.preprocess.engine import Frame, count_rows
from distrec.preprocess.parser import DRAWS
from distrec.randomness import make_key

_HISTOGRAM_BUCKETS = 1 << 14
_PRIME = 2**31 - 1


def order_columns(columns: Sequence[str]) -> list[str]:
    """Rows are in time order, and equal times keep file order."""
    return [column for column in ("time", "position") if column in columns]


def assign_parts(rows: Frame, split: Split) -> Frame:
    """Add the column `part`."""
    match split.method:
        case "random" | "given":
            rows = rows if "draw" in rows.columns else _with_draws(rows, split.seed)
            rows = rows.rename({"draw": "part"})
            in_test = nw.col("part") < _in_draws(split.test_size)
            held_out = nw.col("part") < _in_draws(split.test_size) + _in_draws(split.validation)
            return _with_parts(rows, in_test, held_out)
        case "last":
            return _split_last(rows, split)
        case "time":
            total = count_rows(rows)
            test = round(total * split.test_size)
            held_out_rows = min(test + round(total * split.validation), total - 1)
            return _with_parts(rows, _is_latest(rows, test, total), _is_latest(rows, held_out_rows, total))


def _with_draws(rows: Frame, seed: int) -> Frame:
    """For rows with no pair to hash. Squaring mixes where a linear step would not, and stays inside int64."""
    draw = nw.col("draw")
    rows = rows.with_columns(draw=nw.col("position") % _PRIME)
    for round_number in range(3):
        rows = rows.with_columns(
            draw=(draw * (draw + 69069) + make_key(seed, round_number) % _PRIME) % _PRIME
        )
    return rows.with_columns(draw=draw % DRAWS)


def with_part(rows: Frame, part: Part) -> Frame:
    return rows.with_columns(part=_as_column(part))


def _with_parts(rows: Frame, in_test: nw.Expr, held_out: nw.Expr) -> Frame:
    not_test = nw.when(held_out).then(_as_column(Part.VALIDATION)).otherwise(_as_column(Part.TRAIN))
    return rows.with_columns(part=nw.when(in_test).then(_as_column(Part.TEST)).otherwise(not_test))


def _as_column(part: Part) -> nw.Expr:
    return nw.lit(int(part), nw.Int8)


def _in_draws(share: float) -> int:
    return round(share * DRAWS)


def _split_last(rows: Frame, split: Split) -> Frame:
    """Each user's latest rows are held out, but never their first."""
    order = order_columns(rows.columns)
    rows = rows.with_columns(
        number=nw.col("position").cum_count().over("user", order_by=order).cast(nw.Int64),
        total=nw.len().over("user").cast(nw.Int64),
    )

    def size(amount: float) -> nw.Expr:
        return (
            nw.lit(int(amount))
            if amount >= 1
            else (nw.col("total") * _in_draws(amount) + DRAWS // 2) // DRAWS
        )

    def among_last(count: nw.Expr) -> nw.Expr:
        return (nw.col("number") > 1) & (nw.col("number") > nw.col("total") - count)

    test = size(split.test_size)
    return _with_parts(rows, among_last(test), among_last(test + size(split.validation))).drop(
        "number", "total"
    )


def _is_latest(rows: Frame, count: int, total: int) -> nw.Expr:
    """Whether a row is among the latest `count`, found without sorting the rows."""
    if count <= 0:
        return nw.lit(False)
    rank, later, tied = total - count, nw.lit(False), nw.lit(True)
    for column in order_columns(rows.columns):
        value, rank = _value_at(rows, column, rank)
        rows = rows.filter(nw.col(column) == value)
        later, tied = later | (tied & (nw.col(column) > value)), tied & (nw.col(column) == value)
    return later | tied


def _value_at(rows: Frame, column: str, rank: int) -> tuple[int, int]:
    """The `rank`-th smallest value, from 0, and that row's rank among its equals; by repeated histograms."""
    value = nw.col(column)
    extremes = {"low": value.min(), "high": value.max()}
    low, high = rows.select(**extremes).collect().row(0)
    while low < high:
        # Rounding may move an edge, but the buckets stay in order and report their own bounds.
        bucket = ((value - low).cast(nw.Float64) * (_HISTOGRAM_BUCKETS / (high - low))).floor()
        within = rows.filter(value.is_between(low, high)).with_columns(bucket=bucket)
        histogram = within.group_by("bucket").agg(**extremes, count=nw.len()).collect().sort("low")
        for low, high, count in histogram.select("low", "high", "count").iter_rows():  # noqa: B007
            if rank < count:
                break
            rank -= count
    return low, rank
