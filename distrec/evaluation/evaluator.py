"""The metrics of a held-out part. Each worker scores the rows of its own lanes, a block at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from distrec.config import Config
from distrec.data.bags import Indices, first_of_each
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part
from distrec.distributed import Communicator
from distrec.evaluation.block_sizes import get_block_sizes
from distrec.evaluation.metrics import Metrics
from distrec.evaluation.pointwise import PointwiseMeasure, RowScorer, score_as_mean
from distrec.evaluation.popularity import Popularity
from distrec.evaluation.ranking import Ranker, RankingMeasure
from distrec.evaluation.recommender import Recommender
from distrec.evaluation.top_k import CatalogueSearch
from distrec.randomness import make_key

type Pause = Callable[[], None]

# A candidates file was made for the test rows, so validation draws its own.
_VALIDATION_CANDIDATES = 100


class Evaluator:
    """Everything here is collective."""

    def __init__(self, config: Config, lanes: PartitionedDataset, communicator: Communicator) -> None:
        self._config, self._lanes, self._communicator = config, lanes, communicator
        self._by_lane = np.zeros((2, lanes.schema.lanes))

    @cached_property
    def popularity(self) -> Popularity:
        return Popularity.of(self._lanes, self._communicator)

    def evaluate(self, search: CatalogueSearch | None, part: Part, pause: Pause = lambda: None) -> Metrics:
        """Histories and exclusions come from the parts before `part`. With no `search`, it judges the trivial
        baseline: the mean label, or the popular items.

        Every worker calls `pause` before each block, the same number of times.
        """
        self._by_lane[:] = 0
        if not self._lanes.manifest.rows(part):
            return {"rows": 0}
        if self._config.task == "ranking":
            return self._ranking(
                Recommender(search, self.popularity) if search else self.popularity, part, pause
            )
        return self._pointwise(search.scorer.score_rows if search else score_as_mean, part, pause)

    def by_lane(self) -> NDArray[np.float64]:
        """Of the last evaluation, [2, lanes]: the count of rows or users, and their summed squared error,
        log loss or NDCG. Lanes share no user, so they are independent samples.
        """
        return self._communicator.all_reduce(torch.from_numpy(self._by_lane.copy())).numpy()

    def _tally(self, lanes: Indices, values: NDArray[np.float64]) -> None:
        self._by_lane += [np.bincount(lanes, each, self._lanes.schema.lanes) for each in (None, values)]

    def _pointwise(self, score: RowScorer, part: Part, pause: Pause) -> Metrics:
        count = sum(map(len, self._lanes.rows(part)))
        measure = PointwiseMeasure(self._lanes.schema, score, count, part == Part.TEST, self._communicator)
        block_size = get_block_sizes(self._communicator.device).max_rows
        for block, lanes in self._blocks(part, range(0, count, block_size), pause):
            self._tally(lanes, measure.add(block, Part(part - 1)))
        return measure.result()

    def _ranking(self, ranker: Ranker, part: Part, pause: Pause) -> Metrics:
        options, key = self._config.eval, make_key(self._config.data.split.seed, "candidates", part.key)
        sample = _VALIDATION_CANDIDATES if options.candidates_file else options.sample
        measure = RankingMeasure(
            ranker, self._lanes.features, options.k, sample, key, part == Part.TEST, self._communicator
        )
        for block, lanes in self._blocks(part, self._user_starts(part, measure.users_at_a_time), pause):
            firsts = first_of_each(block["user"].to_numpy())
            self._tally(lanes[firsts], measure.add(block, firsts, Part(part - 1)))
        return measure.result()

    def _user_starts(self, part: Part, users_at_a_time: int) -> Iterator[int]:
        """The first row of every so-manyth user, counting through this worker's lanes."""
        rows = users = 0
        for lane in self._lanes.rows(part):
            firsts = first_of_each(lane["user"].to_numpy())
            yield from (rows + firsts[-users % users_at_a_time :: users_at_a_time]).tolist()
            rows, users = rows + len(lane), users + len(firsts)

    def _blocks(
        self, part: Part, starts: Iterable[int], pause: Pause
    ) -> Iterator[tuple[pa.RecordBatch, Indices]]:
        """With the lane of each row."""
        by_lane = self._lanes.rows(part)
        rows, lane_ends = pa.Table.from_batches(by_lane), np.cumsum([len(lane) for lane in by_lane])
        for start, stop in self._communicator.in_step(pairwise([*starts, len(rows)]), (0, 0)):
            pause()
            lanes = np.array(self._lanes.owned)[lane_ends.searchsorted(np.arange(start, stop), "right")]
            yield pa.concat_batches([by_lane[0][:0], *rows[start:stop].to_batches()]), lanes
