"""Compile, cache and load kernels: the only way to Numba's compiler.

`lowering`, `intrinsics` and `compiler` import Numba, and are themselves imported only on a cache miss.
"""
