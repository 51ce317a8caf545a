"""The exception of `fullgraph=True`, where programs look for it."""

from numtorch.compiler import Unsupported

__all__ = ["Unsupported"]
