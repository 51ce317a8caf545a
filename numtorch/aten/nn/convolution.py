"""Convolution and transposed convolution, and the two gradients, which differentiate into each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import IMPLICIT, BackwardCall, Op, batching, composite, primitive
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.tuned import checked
from numtorch.aten.nn import convolution_im2col
from numtorch.aten.nn.convolution_terms import Convolution
from numtorch.aten.nn.windows import Window, per_dim, slide
from numtorch.aten.pointwise.arithmetic import conj
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.autograd import tangents
from numtorch.core import Dims, Tensor, allocate
from numtorch.core.batching import Call
from numtorch.core.formats import contiguous_format, in_format, suggested_format
from numtorch.core.shapes import Shape, as_ints
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned

_OP = "convolution"


def _check_operands(input: Spec, weight: Spec, bias: Spec | None, transposed: bool, groups: int) -> None:
    check_same_device(_OP, input, weight, bias)
    check_same_dtype(_OP, input, weight, bias)
    given = f"an input of shape {list(input.shape)} and a weight of shape {list(weight.shape)}"
    if not 3 <= weight.ndim <= 5 or input.ndim != weight.ndim:
        raise RuntimeError(f"{_OP}(): expected 3, 4 or 5 dimensions in both, got {given}")
    if groups < 1 or weight.shape[0] < groups or weight.shape[0] % groups:
        raise RuntimeError(f"{_OP}(): a weight of shape {list(weight.shape)} does not divide into {groups} groups")
    inputs, outputs = (weight.shape[1] * groups, weight.shape[0])[:: -1 if transposed else 1]
    if input.shape[1] != inputs:
        raise RuntimeError(f"{_OP}(): with groups={groups}, expected {inputs} input channels, got {given}")
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(f"{_OP}(): expected a bias of shape [{outputs}], got {list(bias.shape)}")
    if 0 in input.shape[1:] and (input.shape[0] or not input.shape[1]):
        raise RuntimeError(f"{_OP}(): only the batch may be empty, got {given}")
    if input.dtype is dtypes.bool:
        raise NotImplementedError(f"{_OP}() is not implemented for {input.dtype}")


def _result(shape: Shape, first: Spec, second: Spec) -> Spec:
    """A result has its channels last if either operand does."""
    chosen = suggested_format(first)
    return in_format(first.reshaped(shape), suggested_format(second) if chosen is contiguous_format else chosen)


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
) -> Convolution:
    _check_operands(input, weight, bias, transposed, groups)
    sizes, kernel, rank = input.shape[2:], weight.shape[2:], input.ndim - 2
    if not transposed:
        window = slide(_OP, sizes, kernel, stride, padding, dilation)
        result = _result((input.shape[0], weight.shape[0], *window.counts), input, weight)
        return Convolution(result, input, weight, window, groups)
    stride, dilation = per_dim(_OP, "stride", stride, rank, 1), per_dim(_OP, "dilation", dilation, rank, 1)
    padding, extra = per_dim(_OP, "padding", padding, rank, 0), per_dim(_OP, "output_padding", output_padding, rank, 0)
    if any(more >= max(step, gap) for more, step, gap in zip(extra, stride, dilation, strict=True)):
        raise RuntimeError(f"{_OP}(): output_padding {list(extra)} must be less than the stride or the dilation")
    window = Window(per_dim(_OP, "weight", kernel, rank, 1), stride, padding, dilation, sizes)
    sizes = tuple(reach - 2 * margin + more for reach, margin, more in zip(window.reach, padding, extra, strict=True))
    if min(sizes) < 1:
        raise RuntimeError(f"{_OP}(): padding {list(padding)} leaves a result of sizes {list(sizes)}")
    result = _result((input.shape[0], weight.shape[1] * groups, *sizes), input, weight)
    return Convolution(result, input, weight, window, groups, True)


def _forward(input: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    """A transposed convolution's output padding may leave room for more windows than it had."""
    result = convolution(input, weight, None, window.stride, window.padding, window.dilation, False, (0,), groups)
    return result if result._spec.shape[2:] == window.counts else result[(..., *map(slice, window.counts))]


def _adjoint(output: Tensor, weight: Tensor, shape: Shape, window: Window, groups: int) -> Tensor:
    if 0 in shape:
        return output.new_zeros(shape)
    extra = [
        size + 2 * margin - reach for size, margin, reach in zip(shape[2:], window.padding, window.reach, strict=True)
    ]
    return convolution(output, weight, None, window.stride, window.padding, window.dilation, True, extra, groups)


@planned
def _plan_weight(output: Spec, input: Spec, window: Window, groups: int) -> Convolution:
    weight = _result((output.shape[1], input.shape[1] // groups, *window.kernel), output, input)
    return Convolution(weight, input, weight, window, groups)


@checked(_plan_weight)
@primitive(
    {
        "output": lambda grad, input, window, groups: _forward(conj(input), grad, window, groups),
        "input": lambda grad, output, input_spec, window, groups: _adjoint(
            conj(output), grad, input_spec.shape, window, groups
        ),
    },
    node="ConvolutionBackwardBackward0",
    jvp=tangents.bilinear("output", "input"),
)
def _convolution_weight(output: Tensor, input: Tensor, window: Window, groups: int) -> Tensor:
    """The gradient of a convolution's weight, from that of its output. Nothing is conjugated."""
    result = allocate(_plan_weight(output._spec, input._spec, window, groups).result)
    return result if result.is_meta else convolution_im2col.fill_weight(result, output, input, window, groups)


@primitive(IMPLICIT, overloads="default(grad_output, input, ...)")
def convolution_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias_sizes: Dims | None, stride: Dims, padding: Dims,
    dilation: Dims, transposed: bool, output_padding: Dims, groups: int, output_mask: Sequence[bool],
) -> tuple[Any, Any, Any]:  # fmt: skip
    work = plan(input._spec, weight._spec, None, stride, padding, dilation, transposed, output_padding, groups)
    grad, window, by_input, by_weight = grad_output, work.window, None, None
    if (grad.shape, grad.dtype, grad.device) != (work.result.shape, input.dtype, input.device):
        raise RuntimeError(f"{_OP}(): expected a grad_output like {work.result}, got {grad._spec}")
    if output_mask[0]:
        filters = conj(weight)
        by_input = (
            _forward(grad, filters, window, groups)
            if transposed
            else _adjoint(grad, filters, input._spec.shape, window, groups)
        )
    if output_mask[1]:
        by_weight = _convolution_weight(*(grad, conj(input))[:: -1 if transposed else 1], window, groups)
    return by_input, by_weight, grad.sum((0, *range(2, grad.ndim))) if output_mask[2] else None


_gradients = BackwardCall("convolution_backward", bias_sizes="bias_spec and bias_spec.shape")


@checked(plan)
@primitive(
    {("input", "weight", "bias"): _gradients},
    method=False,
    overloads="default(input, ...)",
    jvp=tangents.bilinear("input", "weight", "bias"),
)
def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Dims, padding: Dims, dilation: Dims, transposed: bool,
    output_padding: Dims, groups: int,
) -> Tensor:  # fmt: skip
    """The cross-correlation of a batch with `weight` over 1 to 3 dimensions; or if `transposed`, its adjoint."""
    work = plan(input._spec, weight._spec, None, stride, padding, dilation, transposed, output_padding, groups)
    if input.is_meta:  # the products are divided by sizes, which may be symbols
        return allocate(work.result)
    return convolution_im2col.convolved(work, input, weight, bias)


def _of_no_channels(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """As in PyTorch, the result has no channels either. Channels of zeros stand in, for its sizes and its history."""
    spatial, groups = [0] * (2 * input.ndim - 4), settings[-1]
    padded = constant_pad_nd(input, [*spatial, 0, groups]), constant_pad_nd(weight, [*spatial, 0, 1])
    return convolution(*padded, bias, *settings)[:, :0].clone()


def _batched(op: str, rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    if input._spec.ndim == rank + 2:
        if not input._spec.shape[1] and weight.shape[1:2] == (0,) and not settings[3]:
            return _of_no_channels(input, weight, bias, *settings)
        return convolution(input, weight, bias, *settings)
    if input.ndim != rank + 1:
        raise RuntimeError(f"{op}(): expected {rank + 1} dimensions, or a batch of those, got {list(input.shape)}")
    return _batched(op, rank, input.unsqueeze(0), weight, bias, *settings).squeeze(0)


def _named_padding(
    op: str, input: Tensor, weight: Tensor, stride: Shape, padding: str, dilation: Shape
) -> tuple[Tensor, Shape]:
    """The input and the amounts for "same" or "valid". An odd amount's extra element goes at the end."""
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
    name, transposed_name, ones, zeros = f"conv{rank}d", f"conv_transpose{rank}d", (1,) * rank, (0,) * rank

    @composite(name=name, method=False, overloads="default(input, ...); padding(input, ...)")
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Dims = ones,
        padding: int | Dims | str = zeros,
        dilation: Dims = ones,
        groups: int = 1,
    ) -> Tensor:
        """The cross-correlation with `weight`, [out, in / groups, *kernel]. `padding` may be "same" or "valid"."""
        if isinstance(padding, str):
            input, padding = _named_padding(name, input, weight, stride, padding, dilation)
        return _batched(name, rank, input, weight, bias, stride, padding, dilation, False, zeros, groups)

    @composite(name=transposed_name, method=False, overloads=f"{'default' if rank == 1 else 'input'}(input, ...)")
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Dims = ones,
        padding: Dims = zeros,
        output_padding: Dims = zeros,
        groups: int = 1,
        dilation: Dims = ones,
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


def _as_groups(call: Call, images: Tensor) -> Tensor:
    """[samples, N, C, ...] as [N, samples * C, ...]"""
    return call.all(images).transpose(0, 1).flatten(1, 2)


@batching_rule(convolution)
def _batched_convolution(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Any:
    shape = plan(input._spec, weight._spec, None if bias is None else bias._spec, *settings.values()).result.shape
    if not call.size:
        return NotImplemented
    if call.has(weight):
        biases = None if bias is None else call.all(bias).flatten()
        changes = {"weight": batching.folded(call, weight), "bias": biases, "groups": settings["groups"] * call.size}
        return call.run(input=_as_groups(call, input), **changes).unflatten(1, (call.size, shape[1])).transpose(0, 1)
    result = call.run(input=batching.folded(call, input), bias=None if call.has(bias) else bias)
    result = batching.unfolded(call, result, shape[0])
    return result + call.all(bias).view(call.size, 1, -1, *[1] * (len(shape) - 2)) if call.has(bias) else result


@batching_rule(_convolution_weight)
def _batched_convolution_weight(call: Call, output: Tensor, input: Tensor, window: Window, groups: int) -> Any:
    if not call.size:
        return NotImplemented
    if not call.has(input) and groups == 1:
        weights = _convolution_weight(_as_groups(call, output), input, window, 1)
    else:
        weights = _convolution_weight(_as_groups(call, output), _as_groups(call, input), window, groups * call.size)
    return weights.unflatten(0, (call.size, output.shape[1]))
