"""Numba kernels, and their support for SIMD, bf16, threads and replay."""
