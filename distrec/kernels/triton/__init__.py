"""Triton kernels. None uses atomics, so each gives the same bits in every run."""
