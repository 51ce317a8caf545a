"""Convolutions, and their transposes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.core import Tensor
from numtorch.nn import functional as F
from numtorch.nn import init
from numtorch.nn.modules._layer import Layer, Sizes, new_parameter
from numtorch.nn.modules.lazy import LazyModuleMixin
from numtorch.nn.modules.utils import _ntuple, _reverse_repeat_tuple
from numtorch.nn.parameter import UninitializedParameter, is_lazy

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(Layer):
    """Sizes are tuples by now. The weight and the bias start uniform within 1 / sqrt(fan-in) of zero."""

    _rank: int
    _convolve: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        padding: Any,
        dilation: tuple[int, ...],
        transposed: bool,
        output_padding: tuple[int, ...],
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = self._get_name()
        if padding_mode not in _PADDING_MODES[: 1 if transposed else None]:
            raise ValueError(f"{name}(): there is no padding_mode {padding_mode!r}")
        if isinstance(padding, str) and padding not in ("valid", "same")[: 2 if set(stride) == {1} else 1]:
            raise ValueError(f"{name}(): padding must be sizes, 'valid', or at a stride of 1 'same'; got {padding!r}")
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel_size
        self.stride, self.padding, self.dilation, self.transposed = stride, padding, dilation, transposed
        self.output_padding, self.groups, self.padding_mode = output_padding, groups, padding_mode
        self._reversed_padding_repeated_twice = self._padding_by_side()
        self.weight = new_parameter(self._weight_shape(), device, dtype)
        self.register_parameter("bias", new_parameter(out_channels, device, dtype, bias))
        self.reset_parameters()

    def _padding_by_side(self) -> Sequence[int]:
        if not isinstance(self.padding, str):
            return _reverse_repeat_tuple(self.padding, 2)
        totals = [d * (k - 1) * (self.padding == "same") for d, k in zip(self.dilation, self.kernel_size, strict=True)]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

    def _weight_shape(self) -> tuple[int, ...]:
        if self.groups <= 0 or self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{self._get_name()}(): {self.in_channels} and {self.out_channels} channels do not both divide "
                f"into {self.groups} groups"
            )
        first, second = (self.in_channels, self.out_channels)[:: 1 if self.transposed else -1]
        return first, second // self.groups, *self.kernel_size

    def reset_parameters(self) -> None:
        init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None and (fan_in := math.prod(self.weight.shape[1:])):
            init.uniform_(self.bias, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))

    def extra_repr(self) -> str:
        zeros, ones = (0,) * len(self.kernel_size), (1,) * len(self.kernel_size)
        changed = self._changed(padding=zeros, dilation=ones, output_padding=zeros, groups=1)
        changed += ["bias=False"] * (self.bias is None) + self._changed(padding_mode="zeros")
        return ", ".join(
            [f"{self.in_channels}, {self.out_channels}", *self._settings("kernel_size", "stride"), *changed]
        )


class _Conv(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        each = _ntuple(self._rank)
        window = each(kernel_size), each(stride), padding if isinstance(padding, str) else each(padding), each(dilation)
        super().__init__(in_channels, out_channels, *window, False, each(0), groups, bias, padding_mode, device, dtype)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return self._convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTransposeNd(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        each = _ntuple(self._rank)
        window = each(kernel_size), each(stride), each(padding), each(dilation)
        super().__init__(
            in_channels, out_channels, *window, True, each(output_padding), groups, bias, padding_mode, device, dtype
        )

    def _output_padding(
        self,
        input: Tensor,
        output_size: Sequence[int] | None,
        stride: Sequence[int],
        padding: Sequence[int],
        kernel_size: Sequence[int],
        num_spatial_dims: int,
        dilation: Sequence[int] | None = None,
    ) -> Sequence[int]:
        """That which gives `output_size`. Other packages' subclasses call this."""
        if output_size is None:
            return self.output_padding
        rank = num_spatial_dims
        dims = zip(input.shape[-rank:], stride, padding, dilation or (1,) * rank, kernel_size, strict=True)
        least = [(size - 1) * hop - 2 * pad + step * (kernel - 1) + 1 for size, hop, pad, step, kernel in dims]
        extra = [wanted - size for wanted, size in zip(output_size[-rank:], least, strict=False)]
        if len(output_size) not in (rank, input.ndim) or not all(map(range.__contains__, map(range, stride), extra)):
            raise ValueError(
                f"{self._get_name()}(): output_size {list(output_size)} must be from {least} to less than a stride more"
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, self._rank, self.dilation
        )
        return self._convolve(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


_ConvTransposeMixin = _ConvTransposeNd  # its older name


class _LazyConvXdMixin(LazyModuleMixin):
    def _defer(self: Any, bias: bool, device: Any, dtype: Any) -> None:
        self.weight = UninitializedParameter(device=device, dtype=dtype)
        self.bias = UninitializedParameter(device=device, dtype=dtype) if bias else None

    def reset_parameters(self: Any) -> None:
        if self.in_channels and not is_lazy(self.weight):
            _ConvNd.reset_parameters(self)

    def initialize_parameters(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> None:
        if input.ndim - self._rank not in (1, 2):
            raise RuntimeError(f"{self._get_name()}(): cannot take an input of shape {list(input.shape)}")
        self.in_channels = input.shape[-self._rank - 1]
        self._materialize(weight=self._weight_shape(), bias=self.out_channels)


class _LazyConv(_LazyConvXdMixin, _Conv):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(0, out_channels, kernel_size, stride, padding, dilation, groups, False, padding_mode)
        self._defer(bias, device, dtype)


class _LazyConvTranspose(_LazyConvXdMixin, _ConvTransposeNd):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            0, out_channels, kernel_size, stride, padding, output_padding, groups, False, dilation, padding_mode
        )
        self._defer(bias, device, dtype)


class Conv1d(_Conv):
    """Slides filters over sequences."""

    _rank, _convolve = 1, staticmethod(F.conv1d)


class Conv2d(_Conv):
    """Slides filters over images."""

    _rank, _convolve = 2, staticmethod(F.conv2d)


class Conv3d(_Conv):
    """Slides filters over volumes."""

    _rank, _convolve = 3, staticmethod(F.conv3d)


class ConvTranspose1d(_ConvTransposeNd):
    """The adjoint of a convolution over sequences."""

    _rank, _convolve = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTransposeNd):
    """The adjoint of a convolution over images."""

    _rank, _convolve = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTransposeNd):
    """The adjoint of a convolution over volumes."""

    _rank, _convolve = 3, staticmethod(F.conv_transpose3d)


class LazyConv1d(_LazyConv, Conv1d):
    """Takes `in_channels` from its first batch of sequences."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyConv, Conv2d):
    """Takes `in_channels` from its first batch of images."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyConv, Conv3d):
    """Takes `in_channels` from its first batch of volumes."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyConvTranspose, ConvTranspose1d):
    """Takes `in_channels` from its first batch of sequences."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyConvTranspose, ConvTranspose2d):
    """Takes `in_channels` from its first batch of images."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyConvTranspose, ConvTranspose3d):
    """Takes `in_channels` from its first batch of volumes."""

    cls_to_become = ConvTranspose3d
