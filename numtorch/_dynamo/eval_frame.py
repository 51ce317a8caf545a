"""Where libraries look for the class of a compiled module."""

from numtorch.compiler import OptimizedModule

__all__ = ["OptimizedModule"]
