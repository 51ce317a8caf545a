"""Padding. The amounts are two for each dimension, from the last one back; or one for all sides."""

from __future__ import annotations

from numtorch.core import Tensor
from numtorch.nn import functional as F
from numtorch.nn.modules._layer import Sizes
from numtorch.nn.modules.module import Module
from numtorch.nn.modules.utils import _ntuple


class _PadNd(Module):
    _rank: int
    _mode: str

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = _ntuple(2 * self._rank)(padding)

    def forward(self, input: Tensor) -> Tensor:
        if self._mode == "circular" and input.ndim - self._rank not in (1, 2):
            raise ValueError(f"{self._get_name()}(): cannot take an input of shape {list(input.shape)}")
        return F.pad(input, self.padding, self._mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, "constant", self.value)

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class _ZeroPadNd(_ConstantPadNd):
    extra_repr = _PadNd.extra_repr

    def __init__(self, padding: Sizes) -> None:
        super().__init__(padding, 0.0)


class _ReflectionPadNd(_PadNd):
    _mode = "reflect"


class _ReplicationPadNd(_PadNd):
    _mode = "replicate"


class _CircularPadNd(_PadNd):
    _mode = "circular"


class ConstantPad1d(_ConstantPadNd):
    """Puts `value` around sequences."""

    _rank = 1


class ConstantPad2d(_ConstantPadNd):
    """Puts `value` around images."""

    _rank = 2


class ConstantPad3d(_ConstantPadNd):
    """Puts `value` around volumes."""

    _rank = 3


class ZeroPad1d(_ZeroPadNd, ConstantPad1d):
    """Puts zeros around sequences."""


class ZeroPad2d(_ZeroPadNd, ConstantPad2d):
    """Puts zeros around images."""


class ZeroPad3d(_ZeroPadNd, ConstantPad3d):
    """Puts zeros around volumes."""


class ReflectionPad1d(_ReflectionPadNd):
    """Mirrors the edges of sequences."""

    _rank = 1


class ReflectionPad2d(_ReflectionPadNd):
    """Mirrors the edges of images."""

    _rank = 2


class ReflectionPad3d(_ReflectionPadNd):
    """Mirrors the edges of volumes."""

    _rank = 3


class ReplicationPad1d(_ReplicationPadNd):
    """Repeats the edges of sequences."""

    _rank = 1


class ReplicationPad2d(_ReplicationPadNd):
    """Repeats the edges of images."""

    _rank = 2


class ReplicationPad3d(_ReplicationPadNd):
    """Repeats the edges of volumes."""

    _rank = 3


class CircularPad1d(_CircularPadNd):
    """Wraps around the edges of sequences."""

    _rank = 1


class CircularPad2d(_CircularPadNd):
    """Wraps around the edges of images."""

    _rank = 2


class CircularPad3d(_CircularPadNd):
    """Wraps around the edges of volumes."""

    _rank = 3
