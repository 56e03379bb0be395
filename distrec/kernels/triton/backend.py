"""The module that implements `Kernels` for GPUs."""

from distrec.kernels.triton.embedding_bag import embedding_bag_forward
from distrec.kernels.triton.indexing import copy_ranges, deduplicate, match_ranges, remap_ids, sort_by_id
from distrec.kernels.triton.sampling import apply_id_dropout, draw_negatives
from distrec.kernels.triton.softmax import softmax_gradient
from distrec.kernels.triton.update import segment_sum, segment_sum_and_update, update_dense

__all__ = [
    "apply_id_dropout",
    "copy_ranges",
    "deduplicate",
    "draw_negatives",
    "embedding_bag_forward",
    "match_ranges",
    "remap_ids",
    "segment_sum",
    "segment_sum_and_update",
    "softmax_gradient",
    "sort_by_id",
    "update_dense",
]
