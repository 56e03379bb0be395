"""The sampled softmax loss, computed a tile of queries at a time."""

from typing import Any

import torch
from torch import Tensor

from distrec.data.batch import Targets
from distrec.evaluation.scorer import Encoded
from distrec.kernels.interface import Kernels
from distrec.models.model import Model

CPU_TILE_SIZE = 1 << 20
GPU_TILE_SIZE = 1 << 28
"""In elements of the scores and of the model's hidden layers."""

_MIN_TILE_HEIGHT = 256  # With fewer queries, adding up the items' gradients would outweigh the products.


def compute_softmax_loss(
    model: Model,
    queries: Encoded,
    shared_items: Encoded,
    shared_item_count: int,
    target_scores: Tensor,
    targets: Targets,
    kernels: Kernels,
) -> Tensor:
    """Return the cross-entropy of each of `target_scores` against its query's scores for the shared items.

    The scores [B, S] never exist whole: each tile is differentiated as soon as it is computed. Shared item 0
    is the unknown item, and those from `shared_item_count` on are padding. Neither competes.
    """
    assert targets.shared_indices is not None
    items = {name: values.detach().requires_grad_() for name, values in shared_items.items()}
    shared_inputs = [*items.values(), *model.parameters()]
    tile_size = CPU_TILE_SIZE if target_scores.is_cpu else GPU_TILE_SIZE
    height = max(
        1, _MIN_TILE_HEIGHT // model.pair_width, tile_size // (len(shared_inputs[0]) * model.pair_width)
    )
    probabilities = torch.empty_like(target_scores)
    query_gradients = [torch.zeros_like(values) for values in queries.values()]
    shared_gradients: dict[int, Tensor] = {}

    for start in range(0, len(target_scores), height):
        tile = slice(start, start + height)
        tile_queries = {name: values[tile].detach().requires_grad_() for name, values in queries.items()}
        scores = model.score(tile_queries, {name: values[None] for name, values in items.items()})
        probabilities[tile], score_gradients = kernels.softmax_gradient(
            scores.data,
            target_scores.detach()[tile],
            targets.shared_indices[tile],
            shared_item_count,
            None if targets.weights is None else targets.weights[tile],
        )
        inputs = [*tile_queries.values(), *shared_inputs]
        gradients = torch.autograd.grad(scores, inputs, score_gradients, allow_unused=True)
        for total, gradient in zip(query_gradients, gradients, strict=False):
            if gradient is not None:
                total[tile] = gradient
        for index, gradient in enumerate(gradients[len(queries) :]):
            if gradient is None:
                continue
            if index in shared_gradients:
                shared_gradients[index] += gradient
            else:
                shared_gradients[index] = gradient.to(target_scores.dtype, copy=True)

    losses = -probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()
    target_gradients = probabilities - 1
    if targets.weights is not None:
        losses *= targets.weights
        target_gradients *= targets.weights
    shared_sources = [*shared_items.values(), *model.parameters()]
    return _AttachGradients.apply(
        losses.sum(),
        [target_gradients, *query_gradients, *shared_gradients.values()],
        target_scores,
        *queries.values(),
        *(shared_sources[index] for index in shared_gradients),
    )


class _AttachGradients(torch.autograd.Function):
    """Returns `loss`, whose gradients with respect to `sources` are already known."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *sources: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * loss_gradient for gradient in context.gradients)
