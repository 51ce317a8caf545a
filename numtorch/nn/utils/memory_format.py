"""Laying out the weights of convolutions, and no other tensors."""

from __future__ import annotations

from typing import Any

from numtorch.core import MemoryFormat
from numtorch.nn.modules.conv import Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d

__all__ = ["convert_conv2d_weight_memory_format", "convert_conv3d_weight_memory_format"]


def _convert(root: Any, memory_format: MemoryFormat, *kinds: type[Any]) -> Any:
    for module in root.modules():
        if isinstance(module, kinds):
            module.weight.data = module.weight.detach().clone(memory_format=memory_format)
    return root


def convert_conv2d_weight_memory_format(module: Any, memory_format: MemoryFormat) -> Any:
    """For each `Conv2d` and `ConvTranspose2d` in `module`, in place."""
    return _convert(module, memory_format, Conv2d, ConvTranspose2d)


def convert_conv3d_weight_memory_format(module: Any, memory_format: MemoryFormat) -> Any:
    """For each `Conv3d` and `ConvTranspose3d` in `module`, in place."""
    return _convert(module, memory_format, Conv3d, ConvTranspose3d)
