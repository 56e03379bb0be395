"""What the reports of a sweep and of a comparison show."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from distrec.report.charts import Series
from distrec.report.grid import Grid, as_number
from distrec.report.pages import write_comparison_report, write_sweep_report
from distrec.storage import Place
from distrec.tuning.comparison import Entry
from distrec.tuning.records import TrialRecord
from distrec.tuning.results import standings
from distrec.tuning.sweep import Sweep

_MOST_TRIAL_CURVES, _NAMED_TRIALS, _MOST_ENTRY_CURVES = 200, 3, 8


def report_sweep(sweep: Sweep, records: Sequence[TrialRecord]) -> None:
    config = sweep.plan.config
    ranked = sorted((record for record in records if record.curve.losses), key=lambda record: record.standing)
    curves = [
        Series(
            f"trial {record.number}", [config.sign * loss for loss in record.losses], place >= _NAMED_TRIALS
        )
        for place, record in enumerate(ranked[:_MOST_TRIAL_CURVES])
    ]
    table, seconds = standings(ranked, config), sum(record.seconds for record in records)
    trials = Grid(table.columns, table.rows, marked=[0])
    write_sweep_report(
        sweep.folder, config, sweep.best_run, trials, curves, count=len(records), seconds=seconds
    )


def report_comparison(folder: Place, grid: Grid, alike: Sequence[Entry], seed: int) -> None:
    """`alike` were scored as the first of them was, which is their best."""
    runs = {entry.label: entry.run(seed) for entry in alike[:_MOST_ENTRY_CURVES]}
    write_comparison_report(folder, alike[0].plan.config, grid, runs)


def comparison_grid(entries: Sequence[Mapping[str, Any]], headlines: Sequence[str]) -> Grid:
    """The rows of `comparison.parquet`. Of its metrics, only the headline ones and their usual partners."""
    partners = {"rmse": "mae", "logloss": "auc"} | {
        name: name.replace("ndcg", "hr") for name in headlines if "@" in name
    }
    metrics = [
        name for headline in headlines for name in (headline, partners[headline]) if name in entries[0]
    ]
    grid = [key for key in entries[0] if "." in key or key == "task"]
    times = [key for key in ("seconds", "tuning_seconds") if key in entries[0]]

    def cells(entry: Mapping[str, Any]) -> Iterator[str]:
        yield from ("" if entry[key] is None else str(entry[key]) for key in ("model", *grid))
        for name in metrics:
            yield " ± ".join(
                as_number(entry[key]) for key in (name, f"{name}_margin") if entry[key] is not None
            )
        p_value = "" if entry["p_value"] is None else f"{entry['p_value']:.2g}"
        yield "failed" if entry["failure"] else "best" if entry["best"] else p_value
        yield from ("" if entry[key] is None else f"{entry[key]:,.1f}" for key in times)

    best = [index for index, entry in enumerate(entries) if entry["best"]]
    return Grid(["model", *grid, *metrics, "p", *times], [list(cells(entry)) for entry in entries], best)
