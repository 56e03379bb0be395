"""The exact area under the ROC curve, over scores that are spread over workers."""

import tempfile

import numpy as np
import torch
from numpy.typing import NDArray

from distrec.distributed import Communicator
from distrec.evaluation.scorer import Scores

_SHARED_AT_A_TIME = 1 << 20


class AreaUnderCurve:
    """The share of (click, other) pairs that are in order. A tie is half of one, and NaN is out of order.

    Each worker sorts the scores of its own other rows, and counts those beneath every worker's clicks. The
    `rows` scores are in a mapped file, the others from its front and the clicks from its back.
    """

    def __init__(self, rows: int, communicator: Communicator) -> None:
        with tempfile.TemporaryFile() as file:
            for start in range(0, rows + 1, _SHARED_AT_A_TIME):
                # Written out, since a full disk beneath a mapped hole would kill the process.
                file.write(bytes(8 * min(_SHARED_AT_A_TIME, rows + 1 - start)))
            self._scores = np.memmap(file, np.float64, shape=rows + 1)[:rows]
        self._communicator, self._others_end, self._clicks_start = communicator, 0, rows

    def add(self, scores: Scores, clicked: NDArray[np.bool_]) -> None:
        scores = np.where(np.isnan(scores), np.where(clicked, -np.inf, np.inf), scores)
        clicks, others = scores[clicked], scores[~clicked]
        self._scores[self._others_end : self._others_end + len(others)] = others
        self._scores[self._clicks_start - len(clicks) : self._clicks_start] = clicks
        self._others_end += len(others)
        self._clicks_start -= len(clicks)

    def result(self) -> float | None:
        """Collective. None unless there are rows of both kinds."""
        communicator, workers = self._communicator, self._communicator.world_size
        others, clicks = self._scores[: self._others_end], self._scores[self._clicks_start :]
        others.sort()
        clicks.sort()  # neighbouring searches then touch the same pages
        counts, size, halves = communicator.all_gather(len(clicks)), max(1, _SHARED_AT_A_TIME // workers), 0
        for start in range(0, max(counts), size):
            own = torch.from_numpy(np.tile(clicks[start : start + size], workers))
            sizes = np.clip(np.array(counts) - start, 0, size).tolist()
            everyones = communicator.all_to_all(own, [sizes[communicator.rank]] * workers, sizes).numpy()
            halves += sum(int(others.searchsorted(everyones, side).sum()) for side in ("left", "right"))
        pairs = sum(counts) * sum(communicator.all_gather(len(others)))
        return sum(communicator.all_gather(halves)) / (2 * pairs) if pairs else None
