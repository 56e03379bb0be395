"""Ratings as ordered levels (McCullagh 1980), which need not be evenly spaced in the users' minds."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from distrec.data.schema import MOST_LEVELS, Schema
from distrec.errors import InputError

# With these, a model whose scores leave 60% of the variance has about the slope, and the curvature, that
# squared error gives it. So one `l2` suits both.
_SHARPNESS = 2.0
_LOSS_SCALE = 1.2
_LOGISTIC_DEVIATION = 1.7


class Ordinal(nn.Module):
    """P(rating <= level k) = sigmoid(sharpness (cut_k - score)). The cuts start at the levels' quantiles."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        if schema.task != "rating" or len(schema.levels) < 2:
            raise InputError(
                f"model.output: ordinal is for ratings that take 2 to {MOST_LEVELS} values. Use linear."
            )
        values, counts = torch.tensor(schema.levels, dtype=torch.float64).T
        cuts = (counts.cumsum(dim=0)[:-1] / counts.sum()).logit() / _LOGISTIC_DEVIATION
        self._levels = nn.Buffer((values - schema.label.mean) / schema.label.std, persistent=False)
        self._first_cut, self._first_gaps = cuts[0].item(), nn.Buffer(cuts.diff(), persistent=False)
        self.changes = nn.Parameter(torch.zeros(len(cuts)))
        """To the first cut, and to the logarithm of each gap, so that the cuts stay in order."""

    def forward(self, scores: Tensor) -> Tensor:
        """The expected rating."""
        levels = self._levels.to(scores.dtype)
        exceeds = (_SHARPNESS * (scores[..., None] - self._cuts(scores))).sigmoid()
        return levels[0] + exceeds @ levels.diff()

    def compute_losses(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the negative log likelihood of each label's nearest level."""
        levels, cuts = self._levels.to(scores.dtype), self._cuts(scores)
        own = torch.bucketize(labels, (levels[1:] + levels[:-1]) / 2)
        far = cuts.new_full((1,), 100)  # for infinity, whose gradient would be NaN
        bounds = torch.cat([-far, cuts, far])
        above, below = _SHARPNESS * (bounds[own + 1] - scores), _SHARPNESS * (bounds[own] - scores)
        # sigmoid(a) - sigmoid(b), as a product that does not round to zero
        chances = (
            functional.logsigmoid(above) + functional.logsigmoid(-below) + (-(below - above).expm1()).log()
        )
        return -_LOSS_SCALE * chances

    def _cuts(self, like: Tensor) -> Tensor:
        changes = self.changes.to(like.dtype)
        gaps = self._first_gaps.to(like.dtype) * changes[1:].exp()
        return torch.cat([self._first_cut + changes[:1], gaps]).cumsum(dim=0)
