"""What the columns of a file hold, from its first rows, when nothing is known of it yet."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from distrec.config import TextFormat
from distrec.errors import InputError
from distrec.preprocess import times
from distrec.preprocess.cells import as_number, as_text, as_truth
from distrec.preprocess.delimited import HEADER_SEARCH_LINES, MAX_LINE_BYTES, decoded, split_lines
from distrec.preprocess.raw import TEXT_COPY, RawRows, is_json, is_parquet, open_file, open_json, open_text
from distrec.preprocess.reader import unreadable_explained
from distrec.preprocess.sources import Column, Table
from distrec.preprocess.sql import Connection, connect, literal
from distrec.storage import Place, fetched

_MOST_CHARACTERS = 1 << 25
_MOST_ROWS = 1_000_000
_ROWS_FOR_KINDS = 2000
_UNDECODABLE = "\ufffd"


@dataclass(frozen=True)
class ColumnProfile:
    name: str
    distinct: int
    missing: float
    """The share of the rows. The next four are shares of the cells that are not missing."""
    numbers: float
    fractions: float
    dates: float
    lists: float
    low: float | None
    high: float | None
    """Of the numbers, with true as 1 and false as 0."""
    length: float


@dataclass(frozen=True)
class Profile:
    columns: list[ColumnProfile]
    rows: int
    is_whole: bool
    """Whether those are all of its rows."""
    has_header: bool = True
    """If not, the columns have made-up names."""
    separator: str | None = None
    """If it has to be stated."""
    is_decodable: bool = True
    has_escapes: bool = False
    """Whether a backslash stands before some quote."""


def profile(path: str, encoding: str) -> Profile:
    table = Table("data.interactions", path, TextFormat(encoding=encoding), (), encoding_option="--encoding")
    file, *others = table.files()
    with (
        tempfile.TemporaryDirectory(prefix="distrec-") as folder,
        connect(scratch := Path(folder)) as connection,
        unreadable_explained(file, scratch),
        fetched(file, scratch) as local,
    ):
        found = Profile([], 0, is_whole=not others)
        if is_parquet(file) or ".json" in local.suffixes[-2:]:
            raw = open_file(connection, file, local, table, scratch)
        else:
            raw, found = _open_start(connection, file, local, table, scratch / TEXT_COPY, found)
        is_data = raw.text.is_data() if raw.text else "true"
        [(rows,)] = connection.execute(
            f"CREATE TABLE sample AS FROM {raw.relation} WHERE {is_data} LIMIT {_MOST_ROWS}"
        ).fetchall()
        if not rows:
            raise InputError(f"{file} has no rows.")
        columns = [
            _describe(connection, raw, index, table)
            for index, name in enumerate(raw.names)
            if name or not found.has_header
        ]
    return replace(found, columns=columns, rows=rows, is_whole=found.is_whole and rows < _MOST_ROWS)


def _open_start(
    connection: Connection, file: Place, local: Path, table: Table, copy: Path, found: Profile
) -> tuple[RawRows, Profile]:
    """A stray byte is no reason not to guess. Training will refuse it, and name the key."""
    with decoded(file, local, table, errors="replace") as text:
        start, rest = text.read(_MOST_CHARACTERS) + text.readline(MAX_LINE_BYTES), text.read(1)
    if "\0" in start[:1000]:
        raise InputError(
            f"{file} is not {table.text_format.encoding} text. Set --encoding, such as utf-16; or unpack it."
        )
    copy.write_text(start, encoding="utf-8")
    found = replace(found, is_whole=found.is_whole and not rest, is_decodable=_UNDECODABLE not in start)
    if is_json(file):
        return open_json(connection, file, copy, is_lenient=True), found

    lines = [
        line + "\n"
        for line in start.split("\n", 4 * HEADER_SEARCH_LINES)[: 4 * HEADER_SEARCH_LINES]
        if line.strip(" \t,;")
    ]
    if not lines:
        raise InputError(f"{file} is empty.")
    separator, stated, width = _find_separator(connection, file, lines[len(lines) // 2 :], copy)
    text_format = table.text_format.model_copy(update={"separator": separator})
    # A title above the header fills few of the columns.
    rows = (
        split_lines(connection, file, [line], text_format, copy)[1] for line in lines[:HEADER_SEARCH_LINES]
    )
    first = next((row for row in rows if len(row) >= width and sum(map(bool, row)) >= max(2, width / 2)), [])
    if _is_header(first, lines, separator):
        if _UNDECODABLE in "".join(first):
            raise InputError(f"{file} is not {text_format.encoding} text. Set --encoding, such as cp1252.")
        table = replace(table, columns=tuple(Column(name, name, "text") for name in first if name))
    else:
        text_format = text_format.model_copy(update={"columns": [f"column{n}" for n in range(1, width + 1)]})
    found = replace(
        found,
        has_escapes='\\"' in start,
        has_header=not text_format.columns,
        separator=separator if stated else None,
    )
    return open_text(connection, file, copy, replace(table, text_format=text_format)), found


def _find_separator(
    connection: Connection, file: Place, lines: list[str], copy: Path
) -> tuple[str, bool, int]:
    """The separator, whether a config has to state it, and the number of columns."""
    for given in ("::", None, " "):
        if given and not all(given in line for line in lines):
            continue
        separator, values = split_lines(connection, file, lines, TextFormat(separator=given), copy)
        if len(values) > 1:
            return separator, bool(given), len(values)
    raise InputError(
        f"{file} seems to have one column. Its separator should be a comma, a tab, a semicolon, | or ::."
    )


def _is_header(first: list[str], lines: list[str], separator: str) -> bool:
    """A header has no numbers or dates, and its words do not come again; unless in a copy of it."""
    if not first or any(re.fullmatch(r"[-+]?\d[\d.,:/ TZ+-]*(UTC)?", value) for value in first):
        return False
    rows = [[value.strip(' "\n\ufeff') for value in line.split(separator)] for line in lines]
    cells = {
        cell for row in rows if row != first and len(row) == len(first) for cell in enumerate(row) if cell[1]
    }
    return cells.isdisjoint(enumerate(first))


def _describe(connection: Connection, raw: RawRows, index: int, table: Table) -> ColumnProfile:
    cell, cell_type = f"c{index}", raw.types[index]
    markers = ", ".join(map(literal, table.text_format.missing))
    cells = f"SELECT {as_text(cell, cell_type)} AS text FROM sample"
    [(distinct, missing)] = connection.execute(
        f"SELECT count(DISTINCT text), avg((text IS NULL OR text IN ({markers}))::INTEGER) FROM ({cells})"
    ).fetchall()
    number = f"coalesce({as_number('text', 'TEXT')}, {as_truth('text')})"
    dates = ", ".join(times.from_text("text", order) for order in ("dmy", "mdy"))
    [(numbers, fractions, is_date, lists, low, high, length)] = connection.execute(
        f"""SELECT avg((number IS NOT NULL)::INTEGER), avg((number <> trunc(number))::INTEGER),
            avg((number IS NULL AND coalesce({dates}) IS NOT NULL)::INTEGER),
            avg(contains(text, '|')::INTEGER), min(number), max(number), avg(length(text))
        FROM (SELECT text, {number} AS number FROM (
            FROM (FROM ({cells}) WHERE text NOT IN ({markers}))
            USING SAMPLE {_ROWS_FOR_KINDS} ROWS (reservoir, 0)))"""
    ).fetchall()
    lists = 1 if cell_type.endswith("]") else lists
    return ColumnProfile(
        raw.names[index],
        distinct,
        missing,
        numbers or 0,
        fractions or 0,
        is_date or 0,
        lists or 0,
        low,
        high,
        length or 0,
    )
