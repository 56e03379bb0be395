"""The metrics of ratings and of clicks, added up a block at a time."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch

from distrec.data.features import has_unknown_id
from distrec.data.schema import Part, Schema
from distrec.distributed import Communicator
from distrec.evaluation.auc import AreaUnderCurve
from distrec.evaluation.metrics import GROUPS, Metrics
from distrec.evaluation.scorer import Scores, as_predictions

type RowScorer = Callable[[pa.RecordBatch, Part], Scores]


def score_as_mean(rows: pa.RecordBatch, known: Part) -> Scores:
    """The trivial baseline."""
    return np.zeros(len(rows))


class PointwiseMeasure:
    """For at most `rows` on this worker. If `apart`, also for those with known and with unknown ids."""

    def __init__(
        self, schema: Schema, score: RowScorer, rows: int, apart: bool, communicator: Communicator
    ) -> None:
        self._schema, self._score, self._apart, self._communicator = schema, score, apart, communicator
        self._sums = np.zeros((len(GROUPS), 3))  # rows, losses, absolute errors
        groups = (GROUPS if apart else GROUPS[:1]) if schema.task == "click" else ()
        self._areas = [AreaUnderCurve(rows, communicator) for _ in groups]

    def add(self, block: pa.RecordBatch, known: Part) -> Scores:
        """Returns each row's squared error, or log loss."""
        scores, labels = self._score(block, known), block["label"].to_numpy()
        errors = np.abs(as_predictions(self._schema, scores) - labels)
        if self._schema.task == "click":
            logits = scores + self._schema.base_logit
            losses = np.logaddexp(0, np.where(labels == 1, -logits, logits))
        else:
            losses = np.square(errors)
        is_unknown = has_unknown_id(self._schema, block)
        for index, members in enumerate((np.ones_like(is_unknown), ~is_unknown, is_unknown)):
            self._sums[index] += len(losses[members]), losses[members].sum(), errors[members].sum()
            if index < len(self._areas):
                self._areas[index].add(scores[members], labels[members] == 1)
        return losses

    def result(self) -> Metrics:
        """Collective."""
        sums = self._communicator.all_reduce(torch.from_numpy(self._sums)).tolist()
        metrics: Metrics = {"rows": int(sums[0][0]), "unknown_rows": int(sums[2][0])}
        for index, prefix in enumerate(GROUPS if self._apart and metrics["unknown_rows"] else GROUPS[:1]):
            count, loss, absolute = sums[index]
            if count and self._schema.task == "rating":
                metrics |= {f"{prefix}rmse": (loss / count) ** 0.5, f"{prefix}mae": absolute / count}
            elif count:
                auc = self._areas[index].result()
                metrics |= ({} if auc is None else {f"{prefix}auc": auc}) | {f"{prefix}logloss": loss / count}
        return metrics
