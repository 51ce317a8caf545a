"""Activations that take more than one element or a number to compute."""

from __future__ import annotations

from numtorch.aten.define import FUNCTIONAL, RANDOM, composite, primitive, require_floating, widened
from numtorch.aten.define.pointwise import FLOATS, in_place, pointwise
from numtorch.aten.pointwise.activations import leaky_relu
from numtorch.core import Generator, Tensor, wrap_dim
from numtorch.core.spec import check_same_dtype
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar


@pointwise(
    {
        "input": lambda grad, input, weight: grad.where(input > 0, grad * weight),
        "weight": lambda grad, input: (grad * input).masked_fill(input > 0, 0),
    },
    accepts=FLOATS,
    in_place=False,
    out=False,
)
def _prelu_kernel(input: Scalar, weight: Scalar) -> Scalar:
    return scalar.where(input > 0, input, input * weight)


@composite()
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learnt slope: one for all channels, or one for each."""
    check_same_dtype("prelu", input._spec, weight._spec)
    if weight.ndim > 1 or weight.numel() not in (1, *input.shape[1:2]):
        raise RuntimeError(
            f"prelu(): expected one weight, or one for each channel of {list(input.shape)}, got {list(weight.shape)}"
        )
    return _prelu_kernel(input, weight.reshape([weight.numel() if dim == 1 else 1 for dim in range(input.ndim)]))


@primitive(**RANDOM)
def _rrelu_noise(input: Tensor, lower: float, upper: float, generator: Generator | None) -> Tensor:
    return input.new_empty(input.shape).uniform_(lower, upper, generator=generator).masked_fill_(input > 0, 1)


@composite(method=False, in_place="function", **RANDOM)
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """`leaky_relu` with a slope for each element, uniform between the bounds in training, and else their mean."""
    if not lower <= upper:
        raise RuntimeError(f"rrelu(): lower must not be above upper, got {lower} and {upper}")
    require_floating("rrelu", input._spec)
    if not training:
        return leaky_relu(input, (lower + upper) / 2)
    return _rrelu_noise(input, lower, upper, generator) * input


rrelu_ = in_place(rrelu)


@composite(**FUNCTIONAL, node=True)
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    require_floating("glu", input._spec)
    if not input.ndim or input.shape[wrap_dim("glu", dim, input.ndim)] % 2:
        raise RuntimeError(f"glu(): dimension {dim} of shape {list(input.shape)} cannot be halved")
    values, gates = widened(input).split([input.shape[dim] // 2] * 2, dim)
    return (values * gates.sigmoid()).to(input.dtype)
