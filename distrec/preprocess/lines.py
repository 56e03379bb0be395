"""Finding rows in a text file again. Blank lines, quoted line breaks and rejects set rows and lines apart."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Reject:
    """Text that the scan gave no row for."""

    start: int
    """In bytes."""
    cause: str | None
    """None, if it is only blank."""
    spoils_others: bool


@dataclass(frozen=True)
class Record:
    line: int
    text: str
    origin: int | Reject
    """The number of its row in the scan, from 1; or why it has none."""


@dataclass(frozen=True)
class Lines:
    copy: Path
    skipped: int = 0
    separator: str = ""
    quote: str = ""
    escape: str | None = None
    blanks_are_rows: bool = False
    """As they are in a file of one column."""

    def records(self, rejects: Iterable[Reject]) -> Iterator[Record]:
        rejected, rows = {reject.start: reject for reject in rejects}, itertools.count(1)
        opening, offset = (self.separator + self.quote).encode(), 0
        with self.copy.open("rb") as file:
            lines = enumerate(file, 1)
            for number, line in lines:
                parts, reject = [line], rejected.get(offset)
                may_be_open = self.quote and (opening in line or line.startswith(self.quote.encode()))
                is_open = may_be_open and number > self.skipped and not reject and self._has_odd_quotes(line)
                while is_open and (following := next(lines, None)):
                    parts.append(following[1])
                    is_open = not self._has_odd_quotes(following[1])
                offset += sum(map(len, parts))
                if number > self.skipped and (reject or self.blanks_are_rows or line.strip()):
                    yield Record(number, b"".join(parts).decode().rstrip("\n"), reject or next(rows))

    def _has_odd_quotes(self, line: bytes) -> bool:
        if self.escape and self.escape != self.quote:
            escape = self.escape.encode()
            line = line.replace(2 * escape, b"").replace(escape + self.quote.encode(), b"")
        return line.count(self.quote.encode()) % 2 == 1
