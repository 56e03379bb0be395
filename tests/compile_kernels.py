"""Compile each variant of the Triton kernels to machine code, and print the kernels' names.

python tests/compile_kernels.py ARCHITECTURE    # as in 90 for sm_90
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from distrec.embeddings.optimizer import SparseOptimizer
from distrec.kernels.interface import BagGradients, JaggedTensor, Ranges, Segments
from distrec.kernels.triton import backend as kernels


def compile_launch(kernel, *arguments, grid, warmup, num_warps=4, **options):
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    constants = {name: value for name, value in values.items() if value is None or name.isupper()}
    types = {
        name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names
    }
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    assert triton.compile(ASTSource(kernel, types, constants), target, {"num_warps": num_warps}).asm["cubin"]
    print(kernel.fn.__name__)


JITFunction.run = compile_launch
ids, weights, starts = torch.zeros(4, dtype=torch.int32), torch.ones(4), torch.zeros(4, dtype=torch.int64)
hyperparameters = torch.zeros(10, dtype=torch.float64)
for bags, optimizer, dim, dtype in [
    (JaggedTensor(ids), SparseOptimizer("adagrad", 0.1, average_decay=0.9), 64, torch.bfloat16),
    (JaggedTensor(ids, None, weights), SparseOptimizer("adam", 0.1), 1, torch.float32),
    (JaggedTensor(ids, ids, weights), SparseOptimizer("adam", 0.1, average_decay=0.9), 48, torch.float64),
    (JaggedTensor(ids, ids), SparseOptimizer("sgd", 0.1), 128, torch.bfloat16),
    (JaggedTensor(ids), SparseOptimizer("adagrad", 0.1), 1000, torch.float32),
]:
    full_dtype = torch.promote_types(dtype, torch.float32)
    state = optimizer.create_state(torch.zeros(3, dim, dtype=full_dtype))
    pooled = torch.zeros(2, 2 * dim, dtype=dtype)
    segments = Segments(ids, ids, bags.weights)
    kernels.embedding_bag_forward(state["weights"], bags, pooled)
    kernels.embedding_bag_forward(pooled.view(-1, dim), bags, pooled)
    kernels.segment_sum(BagGradients(pooled), segments, pooled.view(-1, dim))
    gradients = BagGradients(pooled, pooled, weights.to(full_dtype))
    kernels.segment_sum_and_update(gradients, segments, state, hyperparameters)
    kernels.softmax_gradient(pooled, weights.to(full_dtype), starts, dim, weights.to(full_dtype))
for optimizer in (SparseOptimizer("adam", 0.1, average_decay=0.9), SparseOptimizer("sgd", 0.1)):
    kernels.update_dense(torch.zeros(1, 5000), optimizer.create_state(torch.zeros(1, 5000)), hyperparameters)
for ranges in (Ranges(ids, None, starts, ids), Ranges(starts, weights, starts, ids, weights, ids, ids)):
    kernels.copy_ranges(ranges, starts, ranges.ids, ranges.weights)
    kernels.match_ranges(ranges, ids)
for key in (7, 2**62):
    kernels.draw_negatives(key, starts, Ranges(ids, None, starts, ids), 100, 4)
    kernels.apply_id_dropout(key, starts, ids, 0.01)
