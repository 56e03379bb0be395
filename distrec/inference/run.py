"""A finished run, and what can be asked of it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TypedDict, Unpack, cast

import numpy as np
import pyarrow as pa
import torch

from distrec.config import Config
from distrec.data.features import codes
from distrec.data.schema import UNKNOWN
from distrec.distributed.gpu import validate_gpu
from distrec.errors import InputError
from distrec.evaluation.metrics import Metrics
from distrec.evaluation.recommender import Recommender
from distrec.inference.audience import Audience
from distrec.inference.device import is_gpu_requested, validate_gpu_support
from distrec.inference.frames import FilePath, TableLike
from distrec.inference.lists import Lister, Order, Terms
from distrec.inference.predictions import with_predictions
from distrec.inference.reading import Reading
from distrec.inference.shelf import Shelf
from distrec.inference.similar import similar_items
from distrec.inference.vectors import Export, Vectors
from distrec.models.model import Model
from distrec.progress import Note, Observer, Working, ignore
from distrec.run_folder import RunFolder, RunMetrics
from distrec.storage import locate, storage_errors_explained
from distrec.training.saved_model import open_model, open_popularity


class ListOptions(TypedDict, total=False):
    """Users and items are lists of ids, or files or tables with that column."""

    history: TableLike
    """Rows of user and item, and perhaps time: what users have done that the run has not seen."""
    allow: TableLike
    """Only these items."""
    deny: TableLike
    """None of these."""
    new_items: TableLike
    """More items, in the form of the run's item table."""
    keep_seen: bool
    """Recommend what the user already has, too."""


class Run:
    """Results are Arrow tables: `.to_pandas()` and `polars.from_arrow` convert them.

    `overrides` and `encoding` describe the files that will be given to it. `observe` hears of progress.
    It scores on the CPU, unless `overrides` set cluster.gpus=1.
    """

    @storage_errors_explained()
    def __init__(
        self,
        path: FilePath,
        overrides: Sequence[str] = (),
        encoding: str = "utf-8",
        observe: Observer = ignore,
    ) -> None:
        self._folder = RunFolder(locate(path))
        if not self._folder.is_finished:
            is_begun = self._folder.log.exists()
            remedy = "Run distrec train again to finish it." if is_begun else "Give a run's output folder."
            raise InputError(f"{path} is not a finished run. {remedy}")
        self.path, self._observe = self._folder.path, observe
        self.metrics: RunMetrics = self._folder.metrics()
        try:
            device = torch.device("cpu")
            if is_gpu_requested(overrides):
                validate_gpu_support(self._folder.model)
                device = validate_gpu()
            self._search = open_model(self._folder.model, device)
            self._scorer, self._features = self._search.scorer, self._search.scorer.features
            self._popularity = (
                open_popularity(self._folder.model) if self._features.schema.has("user", "item") else None
            )
        except FileNotFoundError as error:
            raise InputError(f"{path} is not whole: {error}. Copy the run again.") from None
        self._model, self._reading = (
            cast(Model, self._scorer.model),
            Reading(self._folder, self._features, overrides, encoding),
        )
        if any(override.startswith("cluster") for override in overrides):
            _ = self.config  # not every method reads it, and a misspelled cluster.gpus must be an error

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def device(self) -> torch.device:
        """The device that computes the scores."""
        return self._scorer.device

    @property
    def config(self) -> Config:
        return self._reading.config

    @cached_property
    def recommender(self) -> Recommender:
        if not self._popularity:
            raise InputError("This run's data lacks user or item ids, so it cannot recommend. Use predict.")
        return Recommender(self._search, self._popularity)

    @storage_errors_explained()
    def recommend(
        self, users: TableLike | None = None, k: int = 10, **options: Unpack[ListOptions]
    ) -> pa.Table:
        """The k best items that each user does not have: the columns user, item, rank, score and source.

        `users` may have attributes too. By default they are those of the `history`, or else all who are
        known. Context is taken as unknown.
        """
        return pa.concat_tables(self.lists(self.order(users, k, **options)))

    @storage_errors_explained()
    def order(self, users: TableLike | None, k: int, **options: Unpack[ListOptions]) -> Order:
        """What `recommend` is asked for, read and checked."""
        if unknown := options.keys() - ListOptions.__annotations__.keys():
            raise TypeError(f"recommend() got an unexpected keyword argument {min(unknown)!r}")
        size, readers = (
            self.recommender.queries_at_a_time(_checked(k)),
            (self._features, self._reading, self._observe),
        )
        shelf = Shelf.of(*readers, options.get("allow"), options.get("deny"), options.get("new_items"))
        audience = Audience.of(*readers, users, options.get("history"), shelf)
        if count := np.count_nonzero(codes(audience.rows, "user") == UNKNOWN):
            self._observe(Note(f"{count:,} of {len(audience):,} user ids are new to this run"))
        return Order(audience, Terms(k, shelf, options.get("keep_seen", False)), size)

    def lists(self, order: Order) -> Iterator[pa.Table]:
        """A piece at a time."""
        lister = Lister(self.recommender, order.terms)
        for number, piece in enumerate(order.pieces()):
            self._observe(Working("Recommending", number * order.piece_size, len(order.audience)))
            yield lister(piece)

    @storage_errors_explained()
    def similar(self, items: TableLike | None = None, k: int = 10) -> pa.Table:
        """The k items most like each of these, or of all: the columns item, similar, rank and score."""
        return pa.concat_tables(self.similar_in_pieces(items, k))

    def similar_in_pieces(self, items: TableLike | None, k: int) -> Iterator[pa.Table]:
        scorer = self.recommender.scorer
        ids = None if items is None else self._reading.ids("item", items, self._observe)["item"]
        return similar_items(scorer, self._model, ids, _checked(k), self._observe)

    @storage_errors_explained()
    def predict(self, rows: TableLike) -> pa.Table:
        """`rows`, a file or table with the user, item and context columns, in order, with `prediction`."""
        return pa.concat_tables(self.predict_in_pieces(rows))

    def predict_in_pieces(self, rows: TableLike, keep_text: bool = False) -> Iterator[pa.Table]:
        return with_predictions(self._scorer, self._reading, rows, keep_text, self._observe)

    @storage_errors_explained()
    def evaluate(self, rows: TableLike) -> Metrics:
        """The task's metrics on these interactions, with all that the run knows as history."""
        from distrec.inference.assessment import assess  # Narwhals is slow to import

        recommender = self.recommender if self._features.schema.task == "ranking" else None
        return assess(self._scorer, recommender, self._reading, rows, self._observe)

    @storage_errors_explained()
    def export(self, folder: FilePath | None = None) -> Export:
        """Write the users' and the items' vectors as Parquet; by default, to the run's `vectors`."""
        vectors = Vectors(self.recommender.scorer, self._model)
        return vectors.export(self.path / "vectors" if folder is None else locate(folder), self._observe)


def _checked(k: int) -> int:
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k must be a whole number, at least 1, not {k}.")
    return k
