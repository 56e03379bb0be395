"""Layers that keep the query's work apart from the item's for as long as they can."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from distrec.models import fused
from distrec.models.linear import Linear, linear


def dot(queries: Tensor, items: Tensor) -> Tensor:
    """queries [B, D], items [B or 1, K, D] -> [B, K]"""
    if len(items) == 1:
        return linear(queries, items.squeeze(0))
    return fused.own_dot(queries, items)


def dropout(values: Tensor, share: float) -> Tensor:
    """On a CPU, torch's own spends most of its time drawing a random number for each value. This gets four
    from each draw, so `share` counts in steps of 2^-16.
    """
    if not share:
        return values
    if not values.is_cpu:
        return torch.dropout(values, share, train=True)
    draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None)
    kept = draws.view(torch.int16)[: values.numel()].view(values.shape) >= int(share * (1 << 16)) - (1 << 15)
    return values * kept.view(torch.uint8).to(values.dtype).mul_(1 / (1 - share))


class SplitLinear(nn.Module):
    """W [q; i] + b, as the sum of a part from the query and a part from the item."""

    def __init__(self, query_width: int, item_width: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.query = Linear(query_width, width, bias=bias)
        self.item = Linear(item_width, width, bias=False)
        bound = (query_width + item_width) ** -0.5  # as if it were one layer
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)


class Tower(nn.Module):
    """h_{l+1} = relu(W_l h_l + c_l), from h_0 = [q; i]. The caller applies the two parts of `first`."""

    def __init__(self, query_width: int, item_width: int, layers: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.first = SplitLinear(query_width, item_width, layers[0])
        self.rest = nn.ModuleList(nn.Linear(*widths) for widths in pairwise(layers))
        self.dropout = dropout

    def forward(self, queries: Tensor, items: Tensor, out: nn.Linear | None = None) -> Tensor:
        """queries [B, H_1], items [B or 1, K, H_1] -> h_L [B, K, H_L]; or out(h_L), for an `out` 1 wide."""
        shape, share = (len(queries), items.shape[1]), self.dropout * self.training
        for layer in cast(Iterable[nn.Linear], self.rest):
            hidden = dropout(fused.relu_of_sum(queries, items), share).flatten(end_dim=1)
            # A bias is added as if it were the one query of all the pairs.
            queries, items = layer.bias[None], linear(hidden, layer.weight)[None]
        if out is None or share:
            hidden = dropout(fused.relu_of_sum(queries, items), share).view(*shape, queries.shape[1])
            return hidden if out is None else out(hidden)
        scores = fused.weighed_relu_of_sum(queries, items, out.weight).view(*shape, 1)
        return scores if out.bias is None else scores + out.bias
