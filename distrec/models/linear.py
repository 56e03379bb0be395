"""Matrix products, in the form that is fastest on the device.

On AMD's CPUs, torch's fp32 products go through MKL, which can have half the speed of oneDNN or OpenBLAS.
On a GPU, a product uses the fastest tensor core kernels only if its inner size is a multiple of 8.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from distrec.kernels.cpu.elements import Array, as_array
from distrec.kernels.cpu.processor import IS_AMD
from distrec.kernels.cpu.replay import record
from distrec.kernels.cpu.threads import NUMPY_BLAS

TENSOR_CORE_MULTIPLE = 8

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_ONEDNN_PAYS = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEWEST_PRODUCTS = 1 << 22  # beneath this, the detour outweighs its gain


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for matrices or stacks of them. Autograd does not see it."""
    if _gains_by_detour(left, right.shape[-1]):
        if _ONEDNN_PAYS and left.ndim == 2:
            # For a matrix with gaps between its rows, oneDNN falls back to a reference kernel.
            weight = right.T if right.is_contiguous() else right.T.contiguous()
            return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
        # With more threads, those of NumPy's BLAS and those of torch would spin against each other.
        if torch.get_num_threads() == 1:
            result = left.new_empty((*left.shape[:-1], right.shape[-1]))
            record(partial(_by_numpy, *map(as_array, (left, right, result))))
            return result
    return left @ right


def _by_numpy(left: Array, right: Array, result: Array) -> None:
    with NUMPY_BLAS.limit(limits=1), np.errstate(all="ignore"):
        np.matmul(left, right, out=result)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    padding = -weight.shape[1] % TENSOR_CORE_MULTIPLE
    if padding and inputs.is_cuda and inputs.dtype == torch.bfloat16:
        return functional.linear(
            functional.pad(inputs, (0, padding)), functional.pad(weight, (0, padding)), bias
        )
    if not _gains_by_detour(inputs, len(weight)):
        return functional.linear(inputs, weight, bias)
    if inputs.ndim == 2:  # a ReLU in place on a view would cost two copies in the backward pass
        return _Linear.apply(inputs, weight, bias)
    return _Linear.apply(inputs.flatten(end_dim=-2), weight, bias).unflatten(0, inputs.shape[:-1])


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        outputs = product(inputs, weight.T)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        (inputs, weight), (for_inputs, _, for_bias) = context.saved_tensors, context.needs_input_grad
        return (
            product(gradient, weight) if for_inputs else None,
            # The left factor is copied, so it is the narrower one.
            product(gradient.T, inputs) if len(weight) <= weight.shape[1] else product(inputs.T, gradient).T,
            gradient.sum(dim=0) if for_bias else None,
        )


def _gains_by_detour(left: Tensor, columns: int) -> bool:
    return (
        IS_AMD and left.is_cpu and left.dtype == torch.float32 and left.numel() * columns >= _FEWEST_PRODUCTS
    )
