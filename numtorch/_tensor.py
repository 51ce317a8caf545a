"""Where PyTorch defines `Tensor`."""

from numtorch.aten.tensor.subclasses import _convert
from numtorch.core import Tensor
from numtorch.serialization._rebuilding import from_type as _rebuild_from_type_v2

__all__ = ["Tensor", "_convert", "_rebuild_from_type_v2"]
