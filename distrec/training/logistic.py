"""The binary cross-entropy, in one pass forward and one backward.

On a CPU, torch takes eight operations for it, which add up to a tenth of a small step.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distrec.kernels.cpu.elements import Array, kernel, narrow, widen
from distrec.kernels.cpu.replay import launch
from distrec.models.fused import pays


def logistic_loss(scores: Tensor, shift: float, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Return the sum of the losses times their rows' `weights`, in the type of `labels`.

    `scores` and `labels` are [B, K], and the logits are `scores + shift`.
    """
    if pays(scores):
        return _Logistic.apply(scores, shift, labels, weights)
    logits = scores.to(labels.dtype)
    return functional.binary_cross_entropy_with_logits(
        logits + shift if shift else logits,
        labels,
        None if weights is None else weights[:, None],
        reduction="sum",
    )


class _Logistic(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor, shift: float, labels: Tensor, weights: Tensor | None) -> Tensor:
        loss, slopes = labels.new_empty(()), labels.new_empty(labels.shape)
        row_weights = labels.new_empty((0, 1)) if weights is None else weights[:, None]
        launch(_forward, scores, shift, labels, row_weights, loss.view(1, 1), slopes)
        context.slopes, context.dtype = slopes, scores.dtype
        return loss

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        result = torch.empty_like(context.slopes, dtype=context.dtype)
        launch(_backward, context.slopes, gradient.view(1, 1), result)
        return result, None, None, None


@kernel
def _forward(scores: Array, shift: float, labels: Array, weights: Array, loss: Array, slopes: Array) -> None:
    total = 0.0
    for b in range(len(scores)):
        weight = weights[b, 0] if len(weights) else 1.0
        for k in range(scores.shape[1]):
            logit = widen(scores[b, k]) + shift
            odds = math.exp(-abs(logit))  # of the less likely label, so that it cannot overflow
            total += weight * (max(logit, 0) - logit * labels[b, k] + math.log(1 + odds))
            slopes[b, k] = weight * ((1 if logit > 0 else odds) / (1 + odds) - labels[b, k])
    loss[0, 0] = total


@kernel
def _backward(slopes: Array, gradient: Array, result: Array) -> None:
    for b in range(len(slopes)):
        for k in range(slopes.shape[1]):
            result[b, k] = narrow(gradient[0, 0] * slopes[b, k], result)
