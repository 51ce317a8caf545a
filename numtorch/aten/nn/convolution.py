"""Convolution and transposed convolution, and the two gradients, which differentiate into each other."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import Op, composite, primitive
from numtorch.aten.nn import convolution_kernels as kernels
from numtorch.aten.nn.windows import Window, per_dim, slide
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape, as_ints
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.core.tensor import Tensor

_OP = "convolution"


def _conj(tensor: Tensor) -> Tensor:
    return tensor.conj() if tensor.is_complex() else tensor


def _check_operands(input: Spec, weight: Spec, bias: Spec | None, transposed: bool, groups: int) -> None:
    check_same_device(_OP, input, weight, bias)
    check_same_dtype(_OP, input, weight, bias)
    given = f"an input of shape {list(input.shape)} and a weight of shape {list(weight.shape)}"
    if not 3 <= weight.ndim <= 5 or input.ndim != weight.ndim:
        raise RuntimeError(f"{_OP}(): expected 3, 4 or 5 dimensions in both, got {given}")
    if groups < 1 or weight.shape[0] < groups or weight.shape[0] % groups:
        raise RuntimeError(f"{_OP}(): a weight of shape {list(weight.shape)} does not divide into {groups} groups")
    taken, made = (weight.shape[1] * groups, weight.shape[0])[:: -1 if transposed else 1]
    if input.shape[1] != taken:
        raise RuntimeError(f"{_OP}(): with groups={groups}, expected {taken} input channels, got {given}")
    if bias is not None and bias.shape != (made,):
        raise RuntimeError(f"{_OP}(): expected a bias of shape [{made}], got {list(bias.shape)}")
    if 0 in input.shape[1:] and (input.shape[0] or not input.shape[1]):
        raise RuntimeError(f"{_OP}(): only the batch may be empty, got {given}")
    if input.dtype is dtypes.bool:
        raise NotImplementedError(f"{_OP}() is not implemented for {input.dtype}")


@planned
def plan(
    input: Spec,
    weight: Spec,
    bias: Spec | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
) -> tuple[Window, Shape]:
    """The window, and the sizes that it slides over: the input's, or if transposed, the result's."""
    _check_operands(input, weight, bias, transposed, groups)
    sizes, kernel, rank = input.shape[2:], weight.shape[2:], input.ndim - 2
    if not transposed:
        return slide(_OP, sizes, kernel, stride, padding, dilation), sizes
    stride, dilation = per_dim(_OP, "stride", stride, rank, 1), per_dim(_OP, "dilation", dilation, rank, 1)
    padding, extra = per_dim(_OP, "padding", padding, rank, 0), per_dim(_OP, "output_padding", output_padding, rank, 0)
    if any(more >= max(step, gap) for more, step, gap in zip(extra, stride, dilation, strict=True)):
        raise RuntimeError(f"{_OP}(): output_padding {list(extra)} must be less than the stride or the dilation")
    window = Window(per_dim(_OP, "weight", kernel, rank, 1), stride, padding, dilation, sizes)
    sizes = tuple(reach - 2 * margin + more for reach, margin, more in zip(window.reach, padding, extra, strict=True))
    if min(sizes) < 1:
        raise RuntimeError(f"{_OP}(): padding {list(padding)} leaves a result of sizes {list(sizes)}")
    return window, sizes


def _input_gradient(grad: Tensor, weight: Tensor, input_spec: Spec, window: Window, groups: int) -> Tensor:
    return _convolution_transposed(grad, _conj(weight), None, input_spec.shape[2:], window, groups)


def _weight_gradient(grad: Tensor, input: Tensor, window: Window, groups: int) -> Tensor:
    return _convolution_weight(grad, _conj(input), window, groups)


def _bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum((0, *range(2, grad.ndim)))


@primitive(
    {
        "input": _input_gradient,
        "weight": _weight_gradient,
        "bias": _bias_gradient,
    }
)
def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    return kernels.maps_from(input, weight, bias, window, groups)


@primitive(
    {
        "input": lambda grad, weight, window, groups: _convolution(grad, _conj(weight), None, window, groups),
        "weight": lambda grad, input, window, groups: _convolution_weight(_conj(input), grad, window, groups),
        "bias": _bias_gradient,
    },
    node="ConvolutionBackward0",
)
def _convolution_transposed(
    input: Tensor, weight: Tensor, bias: Tensor | None, sizes: Dims, window: Window, groups: int
) -> Tensor:
    """Also the gradient of a convolution's input."""
    return kernels.images_from(input, weight, bias, sizes, window, groups)


@primitive(
    {
        "maps": lambda grad, input, window, groups: _convolution(_conj(input), grad, None, window, groups),
        "input": lambda grad, maps, input_spec, window, groups: _convolution_transposed(
            _conj(maps), grad, None, input_spec.shape[2:], window, groups
        ),
    },
    node="ConvolutionBackwardBackward0",
)
def _convolution_weight(maps: Tensor, input: Tensor, window: Window, groups: int) -> Tensor:
    """The gradient of a convolution's weight, from that of its result."""
    return kernels.weight_from(maps, input, window, groups)


@composite(method=False)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Dims,
    padding: Dims,
    dilation: Dims,
    transposed: bool,
    output_padding: Dims,
    groups: int,
) -> Tensor:
    """The cross-correlation of a batch with `weight` over 1 to 3 dimensions; or if `transposed`, its adjoint."""
    specs = input._spec, weight._spec, None if bias is None else bias._spec
    window, sizes = plan(*specs, stride, padding, dilation, transposed, output_padding, groups)
    if transposed:
        return _convolution_transposed(input, weight, bias, sizes, window, groups)
    return _convolution(input, weight, bias, window, groups)


def _batched(op: str, rank: int, input: Tensor, *arguments: Any) -> Tensor:
    if input.ndim not in (rank + 1, rank + 2):
        raise RuntimeError(f"{op}(): expected {rank + 1} dimensions, or a batch of those, got {list(input.shape)}")
    if input.ndim == rank + 2:
        return convolution(input, *arguments)
    return convolution(input.unsqueeze(0), *arguments).squeeze(0)


def _named_padding(
    op: str, input: Tensor, weight: Tensor, stride: Shape, padding: str, dilation: Shape
) -> tuple[Tensor, Shape]:
    """Where "same" needs an odd amount, the extra element goes at the end."""
    if padding not in ("same", "valid"):
        raise RuntimeError(f"{op}(): padding must be 'same', 'valid' or numbers, got {padding!r}")
    if padding == "valid" or weight.ndim < 3:
        return input, (0,)
    if set(stride) != {1}:
        raise RuntimeError(f"{op}(): padding='same' needs a stride of 1, got {list(stride)}")
    gaps = per_dim(op, "dilation", dilation, weight.ndim - 2, 1)
    totals = [gap * (taps - 1) for gap, taps in zip(gaps, weight.shape[2:], strict=True)]
    odd = [amount for total in reversed(totals) for amount in (0, total % 2)]
    return constant_pad_nd(input, odd) if any(odd) else input, as_ints(total // 2 for total in totals)


def _define(rank: int) -> tuple[Op, Op]:
    name, transposed_name = f"conv{rank}d", f"conv_transpose{rank}d"

    @composite(name=name, method=False)
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Dims = (1,),
        padding: int | Dims | str = 0,
        dilation: Dims = (1,),
        groups: int = 1,
    ) -> Tensor:
        """The cross-correlation with `weight`, [out, in / groups, *kernel]. `padding` may be "same" or "valid"."""
        if isinstance(padding, str):
            input, padding = _named_padding(name, input, weight, stride, padding, dilation)
        return _batched(name, rank, input, weight, bias, stride, padding, dilation, False, 0, groups)

    @composite(name=transposed_name, method=False)
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Dims = (1,),
        padding: Dims = (0,),
        output_padding: Dims = (0,),
        groups: int = 1,
        dilation: Dims = (1,),
    ) -> Tensor:
        """The adjoint of a convolution with `weight`, [in, out / groups, *kernel]. `output_padding` extends the end."""
        return _batched(
            transposed_name, rank, input, weight, bias, stride, padding, dilation, True, output_padding, groups
        )

    return conv, conv_transpose


(conv1d, conv_transpose1d), (conv2d, conv_transpose2d), (conv3d, conv_transpose3d) = map(_define, (1, 2, 3))


@composite(method=False)
def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` of [time, batch, in] with a weight of [kernel, in, out]."""
    return conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, 1, pad).permute(2, 0, 1).contiguous()
