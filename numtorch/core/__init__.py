"""Tensors, and the machinery between an op and its kernel. No op is defined here.

The layers above import the commonest names from this package, and the rest from their modules.
"""

from numtorch.core.device import CPU, META, Device, DeviceLike, as_device
from numtorch.core.dispatch_keys import DispatchKey
from numtorch.core.formats import MemoryFormat
from numtorch.core.generator import Generator
from numtorch.core.iterator import Positions, Reduction, TensorIterator
from numtorch.core.schema import Dims, Sizes
from numtorch.core.shapes import Shape, Size, wrap_dim
from numtorch.core.spec import Spec, make_spec, planned
from numtorch.core.storage import Storage
from numtorch.core.tags import Out, Tag
from numtorch.core.tensor import Tensor, allocate, wrap
from numtorch.dtypes import DType, Number

__all__ = [
    "CPU", "META", "DType", "Device", "DeviceLike", "Dims", "DispatchKey", "Generator", "MemoryFormat", "Number", "Out",
    "Positions", "Reduction", "Shape", "Size", "Sizes", "Spec", "Storage", "Tag", "Tensor", "TensorIterator",
    "allocate", "as_device", "make_spec", "planned", "wrap", "wrap_dim",
]  # fmt: skip
