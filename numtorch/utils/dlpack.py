"""Share memory with any library that speaks DLPack."""

from numtorch.core.dlpack import DLDeviceType
from numtorch.ops.exchange import from_dlpack, to_dlpack

__all__ = ["DLDeviceType", "from_dlpack", "to_dlpack"]
