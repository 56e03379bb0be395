"""The module that implements `Kernels` for CPUs."""

from distrec.kernels.cpu.embedding_bag import embedding_bag_forward
from distrec.kernels.cpu.indexing import copy_ranges, deduplicate, match_ranges, remap_ids, sort_by_id
from distrec.kernels.cpu.sampling import apply_id_dropout, draw_negatives
from distrec.kernels.cpu.softmax import softmax_gradient
from distrec.kernels.cpu.update import segment_sum, segment_sum_and_update, update_dense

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
