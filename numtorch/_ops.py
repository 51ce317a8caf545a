"""The classes of the members of `ops`."""

from numtorch.core.overloads import OpNamespace as _OpNamespace
from numtorch.core.overloads import OpOverload, OpOverloadPacket

OperatorBase = OpOverload
__all__ = ["OpOverload", "OpOverloadPacket", "OperatorBase", "_OpNamespace"]
