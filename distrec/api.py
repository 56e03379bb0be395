"""The verbs, for Python. The command line calls the same ones."""

from typing import Unpack

from distrec import pipeline
from distrec.config import ConfigLike
from distrec.console import progress_display
from distrec.in_memory import load_with_frames
from distrec.inference.device import is_gpu_requested
from distrec.inference.frames import FilePath, TableLike, is_csv, write_tables
from distrec.inference.run import ListOptions, Run
from distrec.serving import write_lists
from distrec.storage import Place, storage_errors_explained
from distrec.tuning import pipeline as tuning
from distrec.tuning.pipeline import ComparisonResult, SweepResult

__all__ = [
    "ComparisonResult",
    "Run",
    "SweepResult",
    "compare",
    "load",
    "predict",
    "prepare",
    "recommend",
    "similar",
    "train",
    "tune",
]


def prepare(config: ConfigLike, *overrides: str, quiet: bool = False) -> Place:
    """Turn the raw files into shards, unless they are there already, and return their folder.

    `config` is the path of a YAML file, or a mapping like one, in which a pandas, Polars, Arrow or Spark
    frame may stand for a file. `overrides` are `key=value`.
    """
    with progress_display(quiet) as observe:
        return pipeline.prepare(load_with_frames(config, overrides), observe)


def train(config: ConfigLike, *overrides: str, quiet: bool = False) -> Run:
    """Prepare if needed, train and evaluate. Called again, it resumes."""
    with progress_display(quiet) as observe:
        return Run(pipeline.train(load_with_frames(config, overrides), observe).path)


def tune(config: ConfigLike, *overrides: str, quiet: bool = False) -> SweepResult:
    """Search for the best values on validation, and save the winner as a run. Called again, it goes on."""
    with progress_display(quiet) as observe:
        return tuning.tune(load_with_frames(config, overrides), observe)


def compare(config: ConfigLike, *overrides: str, quiet: bool = False) -> ComparisonResult:
    """Train several models with several seeds on the same splits. Called again, it goes on."""
    with progress_display(quiet) as observe:
        return tuning.compare(load_with_frames(config, overrides), observe)


def load(run: FilePath, *overrides: str, encoding: str = "utf-8") -> Run:
    """Open a finished run. `overrides` and `encoding` describe the files that will be given to it.

    With the override cluster.gpus=1, it scores on this machine's GPU.
    """
    return Run(run, overrides, encoding)


@storage_errors_explained()
def recommend(
    run: FilePath,
    *overrides: str,
    out: FilePath,
    users: TableLike | None = None,
    k: int = 10,
    encoding: str = "utf-8",
    quiet: bool = False,
    **options: Unpack[ListOptions],
) -> int:
    """Like `Run.recommend`, but streamed to a Parquet or CSV file, and on the run's cluster if the work is
    large or the overrides name one. Returns the number of rows.
    """
    with progress_display(quiet) as observe:
        insists = any(text.startswith("cluster") for text in overrides)
        uses_gpu = is_gpu_requested(overrides)
        # The GPUs may be on Ray workers, so this process reads the inputs without one.
        opened = Run(run, [*overrides, "cluster.gpus=0"] if uses_gpu else overrides, encoding, observe)
        return write_lists(opened, opened.order(users, k, **options), out, insists, uses_gpu, observe)


@storage_errors_explained()
def similar(
    run: FilePath,
    *overrides: str,
    out: FilePath,
    items: TableLike | None = None,
    k: int = 10,
    encoding: str = "utf-8",
    quiet: bool = False,
) -> int:
    """Like `Run.similar`, but streamed to a file. Returns the number of rows."""
    with progress_display(quiet) as observe:
        return write_tables(out, Run(run, overrides, encoding, observe).similar_in_pieces(items, k))


@storage_errors_explained()
def predict(
    run: FilePath,
    rows: TableLike,
    *overrides: str,
    out: FilePath,
    encoding: str = "utf-8",
    quiet: bool = False,
) -> int:
    """Like `Run.predict`, but streamed to a file. Returns the number of rows."""
    with progress_display(quiet) as observe:
        return write_tables(out, Run(run, overrides, encoding, observe).predict_in_pieces(rows, is_csv(out)))
