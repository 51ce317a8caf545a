"""The gradients of a convolution, without running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numtorch.aten.nn import convolution as _convolution
from numtorch.aten.nn.windows import Window
from numtorch.core.shapes import as_ints
from numtorch.core.spec import Spec, check_same_device, check_same_dtype
from numtorch.core.tensor import Tensor

_Size = int | Sequence[int]


def _window(rank: int, input: Spec, weight: Spec, grad_output: Tensor, groups: int, *settings: _Size) -> Window:
    op = f"conv{rank}d gradient"
    stride, padding, dilation = (as_ints(each if isinstance(each, Sequence) else [each]) for each in settings)
    window, _ = _convolution.plan(input, weight, None, stride, padding, dilation, False, (0,), groups)
    check_same_device(op, input, grad_output._spec)
    check_same_dtype(op, input, grad_output._spec)
    shape = (input.shape[0], weight.shape[0], *window.counts)
    if grad_output.shape != shape:
        raise RuntimeError(f"{op}: expected a grad_output of shape {list(shape)}, got {list(grad_output.shape)}")
    return window


def _define(rank: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def by_input(
        input_size: Sequence[int],
        weight: Tensor,
        grad_output: Tensor,
        stride: _Size = 1,
        padding: _Size = 0,
        dilation: _Size = 1,
        groups: int = 1,
    ) -> Tensor:
        """The gradient of a convolution's input, which has the shape `input_size`."""
        input = weight._spec.reshaped(as_ints(input_size))
        window = _window(rank, input, weight._spec, grad_output, groups, stride, padding, dilation)
        return _convolution._input_gradient(grad_output, weight, input, window, groups)

    def by_weight(
        input: Tensor,
        weight_size: Sequence[int],
        grad_output: Tensor,
        stride: _Size = 1,
        padding: _Size = 0,
        dilation: _Size = 1,
        groups: int = 1,
    ) -> Tensor:
        """The gradient of a convolution's weight, which has the shape `weight_size`."""
        weight = input._spec.reshaped(as_ints(weight_size))
        window = _window(rank, input._spec, weight, grad_output, groups, stride, padding, dilation)
        return _convolution._weight_gradient(grad_output, input, window, groups)

    by_input.__name__ = by_input.__qualname__ = f"conv{rank}d_input"
    by_weight.__name__ = by_weight.__qualname__ = f"conv{rank}d_weight"
    return by_input, by_weight


(conv1d_input, conv1d_weight), (conv2d_input, conv2d_weight), (conv3d_input, conv3d_weight) = map(_define, (1, 2, 3))
