"""Where PyTorch defines `Tensor`."""

from numtorch.aten.tensor.subclasses import _convert
from numtorch.core import Tensor

__all__ = ["Tensor", "_convert"]
