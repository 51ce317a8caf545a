"""Kernels in a few lines of Python. This package is numtorch's own: PyTorch has nothing like it."""

from numtorch.extend._array_op import array_op
from numtorch.extend._pointwise import pointwise

__all__ = ["array_op", "pointwise"]
