"""`tune` and `compare`, from the config to the files that they leave."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from distrec.cluster.launch import run_on_ray
from distrec.cluster.messages import Mission
from distrec.config import Config, Values, dump_yaml, settings_of
from distrec.config.keys import flat
from distrec.control import go_on
from distrec.data.dataset import PartitionedDataset
from distrec.data.layout import Manifest
from distrec.data.schema import Part
from distrec.errors import DistrecError, InputError
from distrec.inference.run import Run
from distrec.pipeline import cache_of, refuse_what_this_machine_lacks, summary
from distrec.preprocess.prepare import prepare_data
from distrec.preprocess.recipe import Recipe
from distrec.progress import Note, Observer, Working, ignore
from distrec.report.grid import Grid
from distrec.run_folder import Owner, RunFolder
from distrec.storage import Place, atomic, locate, storage_errors_explained, write_text
from distrec.tuning.comparison import Comparison, ComparisonIdentity, Entry
from distrec.tuning.entries import plan_entries
from distrec.tuning.plan import Plan
from distrec.tuning.planning import Prepare, dimensions_to_tune, plan_sweep
from distrec.tuning.records import Ledger, SweepIdentity
from distrec.tuning.reports import comparison_grid, report_comparison, report_sweep
from distrec.tuning.results import trials_table
from distrec.tuning.sweep import Sweep
from distrec.tuning.work import Agenda, Assignment


@dataclass(frozen=True)
class SweepResult:
    path: Place
    trials: pa.Table
    """As in `trials.parquet`."""
    values: Values
    """The winner's, for the keys of the space."""
    best: Run


@dataclass(frozen=True)
class ComparisonResult:
    path: Place
    table: pa.Table
    """As in `comparison.parquet`: a row for each model at each point of the grid."""
    runs: pa.Table
    """As in `runs.parquet`."""
    grid: Grid
    """The main columns of `table`, as text."""


@storage_errors_explained()
def tune(config: Config, observe: Observer) -> SweepResult:
    """Start the sweep, go on with it, or find it finished."""
    dimensions = dimensions_to_tune(config)
    with _opened(config, observe) as (folder, log, prepare):
        plan = plan_sweep(config, dimensions, prepare, observe)
        sweep = Sweep(plan, folder, _claim(plan, folder, observe))
        try:
            _work_through(sweep, config, log, observe)
        except BaseException:
            with suppress(OSError):  # what has ended so far is worth a look
                _write_parquet(folder / "trials.parquet", trials_table(Ledger(folder).read(), plan.config))
            raise
        return _conclude(sweep, observe)


@storage_errors_explained()
def compare(config: Config, observe: Observer) -> ComparisonResult:
    """Runs that an earlier command has finished are not made again."""
    from distrec.tuning.summary import summarise

    seeds = config.compare.seeds
    seeds = [*range(config.seed, config.seed + seeds)] if isinstance(seeds, int) else [*dict.fromkeys(seeds)]
    with _opened(config, observe) as (folder, log, prepare):
        entries = plan_entries(config, folder / "entries", prepare, observe)
        if not all(Manifest.load(entry.plan.variants[0].prepared).rows(Part.TEST) for entry in entries):
            raise InputError("data.split.test: models are compared on these rows, and there are none.")
        owner = ComparisonIdentity(settings={}).claim(folder)
        for entry in entries:
            _reopen(entry)
        _work_through(Comparison(entries, seeds, owner), config, log, observe)
        table, runs, alike = summarise(entries, seeds)
        _write_parquet(folder / "comparison.parquet", table)
        _write_parquet(folder / "runs.parquet", runs)
        if not alike:
            raise DistrecError(f"Every entry failed. The first: {table['failure'][0]}")
        grid = comparison_grid(
            table.to_pylist(), [*dict.fromkeys(entry.plan.config.headline for entry in entries)]
        )
        report_comparison(folder, grid, alike, seeds[0])
    return ComparisonResult(folder, table, runs, grid)


@contextmanager
def _opened(config: Config, observe: Observer) -> Iterator[tuple[Place, Path, Prepare]]:
    """The locked output, its log, and a function that prepares the data of any config for it."""
    refuse_what_this_machine_lacks(config.cluster.model_copy(update={"workers": config.tune.workers or 1}))
    root, known = RunFolder(locate(config.output)), dict[str, Place]()
    with root.locked(observe) as log:

        def prepare(own: Config) -> tuple[Place, Place | None]:
            whole = (recipe := Recipe.of(own)).for_refit(own)
            return follow(recipe, own), follow(whole, own) if whole else None

        def follow(recipe: Recipe, own: Config) -> Place:
            if recipe.fingerprint not in known:
                known[recipe.fingerprint] = prepare_data(recipe, own.data, cache_of(own, root), log, observe)
                observe(Note(summary(PartitionedDataset(known[recipe.fingerprint]))))
            return known[recipe.fingerprint]

        yield root.path, log, prepare


def _claim(plan: Plan, folder: Place, observe: Observer) -> Owner:
    """Trials that have succeeded must be of the same sweep. Without any, it may start afresh."""
    fixed = {
        key: value for key, value in settings_of(plan.config).items() if key not in plan.space.dimensions
    }
    search = plan.tune.model_dump(
        mode="json", include={"space", "search", "scheduler", "first_rung"}, exclude_none=True
    )
    # A point means something only with its dimensions in their order.
    settings = fixed | dict(flat(search, "tune.")) | {"the order of tune.space": list(plan.space.dimensions)}
    identity, ledger = SweepIdentity(settings=settings, inputs=plan.inputs), Ledger(folder)
    if SweepIdentity.is_in(folder):
        if changes := identity.changes_since(SweepIdentity.load(folder)):
            if ledger.has_results():
                raise InputError(
                    f"{folder} holds a sweep that differs: {'; '.join(changes)}. "
                    "Set another output, or delete that folder."
                )
            ledger.clear()
        ledger.clear_if_all_failed()
        if ended := sum(record.status != "running" for record in ledger.read()):
            observe(Note(f"Going on from {ended:,} trials"))
    return identity.claim(folder)


def _reopen(entry: Entry) -> None:
    (ledger := Ledger(entry.folder)).clear_if_all_failed()
    if (trials := len(ledger.read())) > (entry.plan.tune.most_trials or trials):
        raise InputError(
            f"tune.trials: {entry.label} has had {trials:,} already, and all must have the same budget. "
            "Allow that many, or set another output."
        )


def _work_through(agenda: Agenda, config: Config, log: Path, observe: Observer) -> None:
    # A private Ray has a CPU for each of these workers, even if they then have to share cores.
    workers = max(footprint.workers for footprint in agenda.footprints) * (config.tune.parallel or 1)
    cluster = config.cluster.model_copy(update={"workers": workers})
    assignment = Assignment(agenda, cluster, config.tune.parallel)
    # Looking for work starts none: the first piece is only recorded as begun, and so is found again.
    if next(agenda.work(ignore), False) is not False:
        run_on_ray(Mission(cluster, "distrec.tuning.ray_tune:work_through", assignment), log, observe, go_on)


def _conclude(sweep: Sweep, observe: Observer) -> SweepResult:
    observe(Working("Drawing the plots"))
    from distrec.tuning.plots import write_plots  # Matplotlib is slow to import

    folder, plan, records = sweep.folder, sweep.plan, Ledger(sweep.folder).read()
    table, values = (
        trials_table(records, plan.config),
        min(records, key=lambda record: record.standing).values,
    )
    _write_parquet(folder / "trials.parquet", table)
    write_text(
        folder / "best.yaml", dump_yaml(plan.variant(values).job(values, sweep.best_run, sweep.owner).config)
    )
    write_plots(folder / "plots", records, plan.space, plan.config)
    report_sweep(sweep, records)
    return SweepResult(folder, table, values, Run(sweep.best_run.path))


def _write_parquet(file: Place, table: pa.Table) -> None:
    with atomic(file) as draft:
        pq.write_table(table, draft)
