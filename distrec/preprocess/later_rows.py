"""Reading the files and tables that are given to a finished run."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from distrec.errors import InputError
from distrec.preprocess.bad_rows import join_pieces
from distrec.preprocess.parser import account_for_the_rest
from distrec.preprocess.raw import is_parquet
from distrec.preprocess.reader import opened
from distrec.preprocess.sources import Table
from distrec.storage import Place


@dataclass(frozen=True)
class ReadRows:
    """The rows of files are mapped from the temporary folder, so they need not fit in memory."""

    typed: pa.Table
    given: pa.Table | None
    """Every column, as it was, if that was asked for."""
    is_text: bool
    """Whether `given` is all strings only because it came from a text file."""
    filtered: int = 0
    bad: int = 0
    bad_rows: Path | None = None
    """A temporary file that lists them."""


def read_rows(table: Table, rows: pa.Table | None = None, keep_given: bool = False) -> ReadRows:
    """Read `rows`, or else the table's files. To keep the given rows, the table must leave none out."""
    with tempfile.TemporaryDirectory(prefix="distrec-") as scratch:
        origins = table.files() if rows is None else [rows]
        pieces = [_read(origin, table, keep_given, Path(scratch, str(n))) for n, origin in enumerate(origins)]
        bad_rows = None
        if lists := [piece.bad_rows for piece in pieces if piece.bad_rows]:
            join_pieces(lists, bad_rows := Path(tempfile.mkdtemp(prefix="distrec-"), "bad-rows.csv"))
    try:
        typed = pa.concat_tables(piece.typed for piece in pieces)
        given = pa.concat_tables(piece.given for piece in pieces) if keep_given else None
    except pa.ArrowInvalid:
        raise InputError(
            f"{table.path}: its files have different columns. Give them one at a time."
        ) from None
    filtered, bad = sum(piece.filtered for piece in pieces), sum(piece.bad for piece in pieces)
    return ReadRows(typed, given, pieces[0].is_text, filtered, bad, bad_rows)


def _read(origin: Place | pa.Table, table: Table, keep_given: bool, bad_rows: Path) -> ReadRows:
    with opened(origin, table) as reader:
        is_text, names = bool(reader.local and not is_parquet(reader.local)), reader.raw.names
        cells = [f"c{index}" for index in range(len(names))] if keep_given and is_text else []
        batches = reader.connection.sql(reader.select(cells)).to_arrow_reader(1 << 16)
        both, width = _mapped(batches) if reader.local else batches.read_all(), len(reader.columns)
        filtered, bad = account_for_the_rest(reader, bad_rows)
        given = None
        if cells:
            given = both.select(range(width, both.num_columns)).rename_columns(names)
        elif keep_given and reader.local:  # by Arrow, since DuckDB has fewer types
            with pq.ParquetFile(reader.local) as file:
                given = _mapped(pa.RecordBatchReader.from_batches(file.schema_arrow, file.iter_batches()))
        elif keep_given:
            given = origin
        return ReadRows(both.select(range(width)), given, is_text, filtered, bad, bad_rows if bad else None)


def _mapped(batches: pa.RecordBatchReader) -> pa.Table:
    with tempfile.NamedTemporaryFile(prefix="distrec-") as file:
        with pa.ipc.new_stream(file.name, batches.schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        return pa.ipc.open_stream(pa.memory_map(file.name)).read_all()
