"""Rows that cannot be used: the message that stops at one, and the file that lists them all."""

import csv
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from distrec.errors import InputError
from distrec.preprocess.sources import Table
from distrec.storage import Place, atomic, fetched


@dataclass(frozen=True)
class BadRow:
    file: str
    place: str
    """Such as "line 7", or "row 7" in a file without lines."""
    problem: str
    text: str
    spoils_others: bool = False

    def refuse(self, table: Table, others: int = 0) -> NoReturn:
        can_skip = table.bad_rows == "stop" and not self.spoils_others
        remedy = f"Fix the row, or {'set data.bad_rows=skip' if can_skip else 'remove it'}."
        more = f" The file has {others:,} more bad {'row' if others == 1 else 'rows'}." if others else ""
        raise InputError(f"{self.file}, {self.place}: {self.problem}. {remedy}{more}")


def set_down(rows: Iterable[BadRow], table: Table, piece: Place) -> int:
    """Write them as a piece of the list, and count them; unless the table or one of them forbids skipping."""
    count = 0
    with atomic(piece) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for row in rows:
            if table.bad_rows != "skip" or row.spoils_others:
                row.refuse(table)
            writer.writerow((row.file, row.place, row.problem, row.text))
            count += 1
    return count


def join_pieces(pieces: Sequence[Place], target: Place) -> None:
    with atomic(target) as draft, draft.open("wb") as joined:
        joined.write(b"file,place,problem,text\r\n")
        for piece in pieces:
            with fetched(piece) as local, local.open("rb") as content:
                shutil.copyfileobj(content, joined)
