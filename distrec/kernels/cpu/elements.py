"""Tensors of bf16, fp32 or fp64 inside Numba kernels."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import overload
from numpy.typing import NDArray
from torch import Tensor

type Array = NDArray[Any]

_KEPT = "_distrec_array"

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


def as_array(tensor: Tensor) -> Array:
    """NumPy has no bf16, so its bits go as uint16: the upper half of a float32."""
    if (kept := tensor.__dict__.get(_KEPT)) is not None:
        return kept
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.uint16).numpy()
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()


def as_rows(tensor: Tensor) -> Array:
    """All axes but the last as one. There may be gaps between the rows, but none within one."""
    if (kept := tensor.__dict__.get(_KEPT)) is not None:
        return kept
    rows = tensor if tensor.ndim == 2 else tensor.flatten(end_dim=-2)
    return as_array(rows if rows.stride(1) == 1 else rows.contiguous())


def lasting(tensor: Tensor) -> Tensor:
    """Keep its array with it, as a step would spend longer converting its tables than on some of them.

    It must have at most two axes and no gaps within a row, and never be given other memory.
    """
    if tensor.is_cpu:
        tensor.__dict__[_KEPT] = as_array(tensor)
    return tensor


def widen(element: Any) -> Any:
    """An element of such an array, as a float. Only for use in kernels."""


def narrow(value: Any, target: Array) -> Any:
    """A float, as an element of such an array `target`. Only for use in kernels."""


@overload(widen, strict=False)
def _compile_widen(element: Any) -> Any:
    if element == types.uint16:
        return lambda element: np.uint32(np.uint32(element) << 16).view(np.float32)
    return lambda element: element


@overload(narrow, strict=False)
def _compile_narrow(value: Any, target: Any) -> Any:
    if target.dtype == types.uint16:
        return lambda value, target: np.uint16(np.uint32(np.float32(value).view(np.uint32) + 0x8000) >> 16)
    return lambda value, target: value


def as_optional_array(tensor: Tensor | None, dtype: type[np.generic], ndim: int = 1) -> Array:
    """Return `tensor` as an array, or an empty array for None, so that one compiled kernel serves both."""
    return _get_empty_array(np.dtype(dtype), ndim) if tensor is None else as_array(tensor)


@cache
def _get_empty_array(dtype: np.dtype[Any], ndim: int) -> Array:
    return np.empty((0,) * ndim, dtype)
