"""The pooled lookup of embeddings."""

import numpy as np
from torch import Tensor

from distrec.kernels.cpu.elements import Array, as_array, as_optional_array, kernel
from distrec.kernels.cpu.simd import PREFETCH_DISTANCE, RUN, load, prefetch, store, zeros
from distrec.kernels.interface import PADDING, JaggedTensor


def embedding_bag_forward(table: Tensor, bags: JaggedTensor, output: Tensor) -> None:
    _embedding_bag_forward(
        as_array(table),
        as_array(bags.ids),
        as_optional_array(bags.offsets, np.int32),
        as_optional_array(bags.weights, np.float32),
        as_array(output).reshape(-1, table.shape[1]),
    )


@kernel
def _embedding_bag_forward(table: Array, ids: Array, offsets: Array, weights: Array, output: Array) -> None:
    for bag in range(len(output)):
        start = np.int64(offsets[bag]) if len(offsets) else bag
        end = np.int64(offsets[bag + 1]) if len(offsets) else bag + 1
        if start + PREFETCH_DISTANCE < len(ids):
            prefetch(table, ids[start + PREFETCH_DISTANCE])
        for column in range(0, table.shape[1], RUN):
            pooled = zeros(table)
            for entry in range(np.uint64(start), np.uint64(end)):
                if ids[entry] != PADDING:
                    weight = weights[entry] if len(weights) else np.float32(1)
                    pooled += weight * load(table, ids[entry], column)
            store(output, bag, column, pooled)
