"""The gradient of the sampled softmax. A tile fits the cache, so torch's separate passes are fast enough."""

import math

import torch
from torch import Tensor


def softmax_gradient(
    logits: Tensor, target_logits: Tensor, target_columns: Tensor, column_count: int, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits[torch.arange(len(logits)), target_columns] = -math.inf
    logits[:, column_count:] = -math.inf
    logits[:, 0] = target_logits
    probabilities = logits.softmax(dim=1)
    target_probabilities = probabilities[:, 0].to(target_logits.dtype, copy=True)
    probabilities[:, 0] = 0
    if weights is not None:
        probabilities *= weights[:, None]
    return target_probabilities, probabilities
