"""Share memory with any library that speaks DLPack."""

from numtorch.aten.tensor.dlpack import from_dlpack, to_dlpack
from numtorch.core.dlpack import DLDeviceType

__all__ = ["DLDeviceType", "from_dlpack", "to_dlpack"]
