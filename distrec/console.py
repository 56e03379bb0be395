"""What appears in the terminal. Progress goes to standard error, and results to standard output."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from distrec.progress import Event, Note, Observer, Standings, ignore
from distrec.report.grid import Grid, as_number


def _console(stderr: bool = False) -> Console:
    # Paths and ids may hold brackets and colons, which must stay text.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _Display(Progress):
    standings: Standings | None = None

    def get_renderables(self) -> Iterator[RenderableType]:
        if self.standings:
            yield _as_much_as_fits(self.standings, self.console)
        yield from super().get_renderables()


@contextmanager
def progress_display(quiet: bool = False) -> Iterator[Observer]:
    """Notes as lines; and, in a terminal, the standings and a bar for the present activity."""
    if quiet:
        yield ignore
        return
    console = _console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    is_live = console.is_terminal or console.is_jupyter
    with _Display(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not is_live
    ) as bars:

        def observe(event: Event) -> None:
            if isinstance(event, Note):
                console.print(event.text)
                return
            if isinstance(event, Standings):
                bars.standings = event
                return
            if [task.description for task in bars.tasks] != [event.activity]:
                for task_id in bars.task_ids:
                    bars.remove_task(task_id)
                bars.add_task(event.activity, total=event.total)
            bars.update(bars.task_ids[0], completed=event.done)

        yield observe


def print_metrics(columns: Mapping[str, Mapping[str, float | int]]) -> None:
    """A row for each metric, and a column for each of `columns`."""
    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    rows = [[name, *(as_number(metrics.get(name)) for metrics in columns.values())] for name in names]
    _print_whole(_table(["", *columns], rows))


def print_grid(grid: Grid) -> None:
    _print_whole(_table(grid.columns, grid.rows))


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(columns[0], *(Column(title, justify="right") for title in columns[1:]), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    return table


def _print_whole(table: Table) -> None:
    """To fit a narrow terminal or a pipe, Rich would cut digits off."""
    console = _console()
    console.width = _width(table, console)
    console.print(table)


def _as_much_as_fits(standings: Standings, console: Console) -> Table:
    """Whole columns go, from the right, and no digits."""
    for count in range(len(standings.columns), 0, -1):
        table = _table(standings.columns[:count], [row[:count] for row in standings.rows])
        if _width(table, console) <= console.width:
            break
    return table


def _width(table: Table, console: Console) -> int:
    return console.measure(table, options=console.options.update_width(1 << 16)).maximum
