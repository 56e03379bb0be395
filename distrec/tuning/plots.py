"""A sweep's two pictures."""

import math
from collections.abc import Callable, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from distrec.config import Config
from distrec.search.space import Choices, Space
from distrec.storage import Place, atomic
from distrec.tuning.records import TrialRecord
from distrec.tuning.results import as_text

_STYLE = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
_COLOURS = {"pruned": "silver", "timed out": "tab:orange", "completed": "tab:blue"}
_COLUMNS = 4


def write_plots(folder: Place, records: Sequence[TrialRecord], space: Space, config: Config) -> None:
    scored = sorted((r for r in records if r.status in _COLOURS), key=lambda record: record.ended)
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figures = {
            "best-so-far": _best_so_far(scored, config),
            "parameters": _parameters(scored, space, config),
        }
        for name, figure in figures.items():
            with atomic(folder / f"{name}.png") as draft:
                figure.savefig(draft, dpi=120)


def _best_so_far(records: Sequence[TrialRecord], config: Config) -> Figure:
    figure = Figure((7, 4), layout="tight")
    axes, best = figure.subplots(), np.minimum.accumulate([record.curve.best_by() for record in records])
    axes.step([r.ended + 1 for r in records], config.sign * best, "k", where="post", label="best so far")
    _scatter(axes, records, lambda record: record.ended + 1, config)
    axes.set(xlabel="trials ended", ylabel=f"validation {config.headline}")
    axes.legend(frameon=False)
    return figure


def _parameters(records: Sequence[TrialRecord], space: Space, config: Config) -> Figure:
    columns, rows = min(len(space), _COLUMNS), math.ceil(len(space) / _COLUMNS)
    figure = Figure((0.7 + 3 * columns, 0.3 + 2.8 * rows), layout="constrained")
    for index, (key, dimension) in enumerate(space.dimensions.items()):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel=key)
        if isinstance(dimension, Choices):
            labels = [as_text(option) for option in dimension.options]
            axes.set_xticks(dimension.levels(), labels, parse_math=False)
            axes.set_xlim(0, 1)
            _scatter(axes, records, lambda record: dimension.unit(record.values[key]), config)  # noqa: B023
        else:
            if dimension.log:
                axes.set_xscale("log")
                axes.xaxis.set(
                    major_locator=LogLocator(subs=(1, 3)),
                    major_formatter="{x:g}",
                    minor_formatter=NullFormatter(),
                )
            _scatter(axes, records, lambda record: record.values[key], config)  # noqa: B023
        if not index % columns:
            axes.set_ylabel(f"validation {config.headline}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _scatter(
    axes: Axes, records: Sequence[TrialRecord], position: Callable[[TrialRecord], float], config: Config
) -> None:
    """The worst tenth are drawn at the edge, as triangles, or they would squeeze the rest into a line."""
    edge = float(np.quantile([record.curve.best_by() for record in records], 0.9, method="higher"))
    for status, colour in _COLOURS.items():
        for is_beyond, marker in ((False, "o"), (True, "^" if config.sign > 0 else "v")):
            if some := [r for r in records if r.status == status and (r.curve.best_by() > edge) == is_beyond]:
                scores = [config.sign * min(record.curve.best_by(), edge) for record in some]
                label = None if is_beyond else status
                axes.scatter([*map(position, some)], scores, 14, colour, marker=marker, label=label)
    best = min(records, key=lambda record: record.standing)
    axes.scatter(
        position(best), config.sign * best.curve.best_by(), 90, "tab:red", marker="*", label="winner"
    )
