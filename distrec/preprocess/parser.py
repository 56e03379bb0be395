"""The one parser: a user's file to typed rows. Under Spark it runs in the executors, a file to a task."""

from dataclasses import dataclass
from pathlib import Path

from distrec.preprocess.bad_rows import set_down
from distrec.preprocess.cells import FLOAT_TYPE, INTEGER_TYPE
from distrec.preprocess.reader import Reader, opened
from distrec.preprocess.sources import Column, Table
from distrec.preprocess.sql import exact_path, identifier, literal
from distrec.storage import FileDigest, Place, atomic, sha256_of

DRAWS = 1_000_000
"""The `draw` of a row is a hash of its user and item, or else of its position, below this."""

ROW_BITS = 40
"""Of a row's position. Those above number its file."""


@dataclass(frozen=True)
class ParseTask:
    table: Table
    file: Place
    file_number: int
    target: Place
    bad_rows: Place
    """Where to list them, if there are any."""
    draw_seed: int | None = None


@dataclass(frozen=True)
class Parsed:
    file: FileDigest
    rows: int
    filtered: int
    bad: int
    ids: frozenset[str]
    """The id columns that the file has."""
    text_ids: frozenset[str]
    """Those that cannot be int64 without losing something."""


def parse(task: ParseTask) -> Parsed:
    """Write the table's columns to Parquet, in order. `file_start` plus a row's index is its position."""
    with atomic(task.target) as draft, opened(task.file, task.table, draft.parent) as reader:
        ids = [column for column in reader.columns if column.kind == "id"]
        extra = [f"{task.file_number << ROW_BITS}::BIGINT AS file_start"]
        if task.draw_seed is not None and len(ids) == 2:
            pair = f'concat_ws(chr(31), {task.draw_seed}, "user", item)'
            extra.append(f"(md5_number_lower({pair}) % {DRAWS})::INTEGER AS draw")
        [(rows,)] = reader.connection.execute(f"COPY ({reader.select(extra)}) TO {literal(draft)}").fetchall()
        filtered, bad = account_for_the_rest(reader, task.bad_rows)
        text_ids = [column.name for column in ids if not _holds_integers(reader, column, draft)]
        assert reader.local
        file = FileDigest(
            name=str(task.file), size=reader.local.stat().st_size, sha256=sha256_of(reader.local)
        )
    return Parsed(file, rows, filtered, bad, frozenset(column.name for column in ids), frozenset(text_ids))


def account_for_the_rest(reader: Reader, bad_rows: Place) -> tuple[int, int]:
    """After its good rows: how many were filtered, and how many bad. Those are listed, or refused."""
    filtered, bad = reader.count_left_out()
    if bad and reader.table.bad_rows != "skip":
        reader.refuse_bad_rows()
    return filtered, bad and set_down(reader.bad_rows(), reader.table, bad_rows)


def _holds_integers(reader: Reader, column: Column, parsed: Path) -> bool:
    _, cell_type = reader.cell(column.source)
    if not (cell_type == "TEXT" or INTEGER_TYPE.fullmatch(cell_type) or FLOAT_TYPE.fullmatch(cell_type)):
        return False
    name = identifier(column.name)
    return not reader.connection.execute(
        f"""SELECT 1 FROM read_parquet({exact_path(parsed)}, hive_partitioning = false)
        WHERE try_cast({name} AS BIGINT)::VARCHAR IS DISTINCT FROM {name} LIMIT 1"""
    ).fetchall()
