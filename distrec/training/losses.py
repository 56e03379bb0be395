"""What a step minimizes: the sum, over one worker's targets, of each one's loss times its sample weight."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from distrec.config import Config
from distrec.data.batch import Targets
from distrec.data.schema import Schema
from distrec.evaluation.scorer import Encoded
from distrec.kernels.interface import Kernels
from distrec.models.ensemble import Ensemble, share_of
from distrec.models.model import Model
from distrec.models.ordinal import Ordinal
from distrec.training.logistic import logistic_loss
from distrec.training.sampled_softmax import compute_softmax_loss


class Loss:
    """`shared_item_count` is that of the sampled softmax, without padding."""

    def __init__(
        self,
        config: Config,
        schema: Schema,
        model: Model,
        dtype: torch.dtype,
        shared_item_count: int,
        kernels: Kernels,
    ) -> None:
        self._train = config.train
        self._schema = schema
        self._model = model
        self._dtype = dtype
        self._shared_item_count = shared_item_count
        self._kernels = kernels
        self.member_count = len(model.members) if isinstance(model, Ensemble) else 1
        """The number of models whose losses are added."""

    @property
    def untrained_loss(self) -> float:
        """An estimate of the largest loss per term of a model that has learned nothing."""
        is_softmax = self._train.loss == "softmax"
        return max(1.0, math.log1p(self._train.softmax_items) if is_softmax else self._train.margin)

    def __call__(self, queries: Encoded, items: Encoded, targets: Targets) -> Tensor:
        """`items` has the shared items of a sampled softmax, and then the K items of each target."""
        model = self._model
        if not isinstance(model, Ensemble):
            return self._compute_member_loss(model, None, queries, items, targets)
        losses = [
            self._compute_member_loss(
                member, output, share_of(queries, index), share_of(items, index), targets
            )
            for index, (member, output) in enumerate(zip(model.members, model.outputs, strict=True))
        ]
        return torch.stack(losses).sum()

    def _compute_member_loss(
        self, model: Model, output: Ordinal | None, queries: Encoded, items: Encoded, targets: Targets
    ) -> Tensor:
        labels = targets.labels
        shared_items = {}
        if self._shared_item_count:
            sections = {
                name: values.split([len(values) - len(labels), len(labels)]) for name, values in items.items()
            }
            shared_items = {name: shared for name, (shared, _) in sections.items()}
            items = {name: positives for name, (_, positives) in sections.items()}
        scores = model.score(
            queries, {name: values.unflatten(0, labels.shape) for name, values in items.items()}
        )
        if self._shared_item_count:
            target_scores = scores[:, 0].to(self._dtype)
            return compute_softmax_loss(
                model, queries, shared_items, self._shared_item_count, target_scores, targets, self._kernels
            )
        if self._train.loss != "hinge" and self._schema.task != "rating":
            return logistic_loss(scores, self._schema.base_logit, labels, targets.weights)
        scores = scores.to(self._dtype)
        if self._train.loss == "hinge":
            losses = (self._train.margin + scores[:, 1:] - scores[:, :1]).relu()
        elif output:
            losses = output.compute_losses(scores, labels)
        else:
            losses = functional.mse_loss(scores, labels, reduction="none")
        return (losses if targets.weights is None else losses * targets.weights[:, None]).sum()
