"""Sequences as a model gets them: the items of all, one after another."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from distrec.models.layers import dropout

# cuDNN's attention is left out, because it compiles a kernel for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Packing:
    """Maps `token_count` packed tokens to and from [B, length]. Tokens from `offsets[-1]` on are padding."""

    def __init__(self, offsets: Tensor, token_count: int, length: int, pads_left: bool) -> None:
        self.ends = offsets[1:]
        self.lengths = offsets.diff()
        self._length = length
        self._pads_left = pads_left
        tokens = torch.arange(token_count, device=offsets.device)
        sequences = torch.searchsorted(self.ends, tokens, right=True)
        # A padding token has the sequence index B, and all of those share one cell after the last sequence.
        self._cell_count = len(self.ends) * length
        token_ends = functional.pad(self.ends, (0, 1))[sequences]
        self._right_aligned_cells = ((sequences + 1) * length + tokens - token_ends).clamp(
            max=self._cell_count
        )
        left_aligned_cells = (sequences * length + tokens - offsets[sequences]).clamp(max=self._cell_count)
        self._cells = self._right_aligned_cells if pads_left else left_aligned_cells

    @property
    def is_item(self) -> Tensor:
        """[B, length]"""
        columns = torch.arange(self._length, device=self.ends.device)
        return (columns.flip(0) if self._pads_left else columns) < self.lengths[:, None]

    def pad(self, packed: Tensor) -> Tensor:
        """[T, D] -> [B, length, D], with zeros as padding."""
        padded = packed.new_zeros(self._cell_count + 1, packed.shape[1]).index_copy_(0, self._cells, packed)
        return padded[:-1].unflatten(0, (len(self.ends), self._length))

    def pack(self, padded: Tensor) -> Tensor:
        """[B, length, D] -> [T, D]"""
        return self._select(padded, self._cells)

    def get_position_embeddings(self, embeddings: Tensor) -> Tensor:
        """[length, D] -> [T, D]. The latest item of each sequence gets the last embedding.

        Going through [B, length, D] makes the backward pass a plain sum, which is deterministic on a GPU.
        """
        return self._select(embeddings.expand(len(self.ends), -1, -1), self._right_aligned_cells)

    def _select(self, padded: Tensor, cells: Tensor) -> Tensor:
        """A padding token repeats the last cell. Its gradient is zero, so that changes no sum."""
        return padded.flatten(end_dim=1).index_select(0, cells.clamp(max=self._cell_count - 1))


def attend_causally(projections: Tensor, dropout_probability: float) -> Tensor:
    """From the queries, keys and values [B, L, 3, heads, D], return the attention output [B, L, heads, D]."""
    attend = attend_with_products if projections.is_cpu else attend_with_fused_kernel
    return attend(projections, dropout_probability)


def attend_with_fused_kernel(projections: Tensor, dropout_probability: float) -> Tensor:
    queries, keys, values = (part.transpose(1, 2) for part in projections.unbind(2))
    with sdpa_kernel(_ATTENTION_BACKENDS):
        output = functional.scaled_dot_product_attention(
            queries, keys, values, dropout_p=dropout_probability, is_causal=True
        )
    return output.transpose(1, 2)


def attend_with_products(projections: Tensor, dropout_probability: float) -> Tensor:
    """On a CPU, torch's attention with dropout is not fused, and its random numbers are slow."""
    queries, keys, values = projections.permute(2, 0, 3, 1, 4).flatten(1, 2)  # each [B * heads, L, D]
    length = projections.shape[1]
    mask = projections.new_full((length, length), -torch.inf).triu_(1)
    weights = torch.baddbmm(mask, queries, keys.mT, alpha=keys.shape[-1] ** -0.5).softmax(dim=-1)
    output = dropout(weights, dropout_probability) @ values
    return output.unflatten(0, (len(projections), projections.shape[3])).transpose(1, 2)
