"""Names for annotations."""

from typing import TypeAlias

from numtorch.core import Size
from numtorch.core.device import Device as _device
from numtorch.dtypes import DType as _dtype

__all__ = ["Device", "Number", "_dtype"]

Number: TypeAlias = int | float | bool
Device: TypeAlias = _device | str | int | None
_size: TypeAlias = Size | list[int] | tuple[int, ...]
