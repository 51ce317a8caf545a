"""The gradients of a convolution, without running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numtorch.aten.nn.convolution import convolution_backward
from numtorch.core import Tensor

_Size = int | Sequence[int]


def _gradient(place: int, input: Tensor, weight: Tensor, grad_output: Tensor, groups: int, *settings: _Size) -> Tensor:
    mask = [place == 0, place == 1, False]
    return convolution_backward(grad_output, input, weight, None, *settings, False, 0, groups, mask)[place]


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
        input = weight.new_empty(()).expand(input_size)
        return _gradient(0, input, weight, grad_output, groups, stride, padding, dilation)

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
        weight = input.new_empty(()).expand(weight_size)
        return _gradient(1, input, weight, grad_output, groups, stride, padding, dilation)

    by_input.__name__ = by_input.__qualname__ = f"conv{rank}d_input"
    by_weight.__name__ = by_weight.__qualname__ = f"conv{rank}d_weight"
    return by_input, by_weight


(conv1d_input, conv1d_weight), (conv2d_input, conv2d_weight), (conv3d_input, conv3d_weight) = map(_define, (1, 2, 3))
