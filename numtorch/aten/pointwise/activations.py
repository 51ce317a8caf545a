"""Activation functions. Each gradient is one kernel, and so an op, under ATen's name."""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import FUNCTIONAL
from numtorch.aten.define.pointwise import (
    FLOATS,
    INEXACT,
    INT_TO_FLOAT,
    REAL_NUMBERS,
    Call,
    Coefficient,
    PointwiseKernel,
    in_place,
    pointwise,
    pointwise_backward,
    scalar_kernel,
)
from numtorch.aten.pointwise import formulas
from numtorch.aten.pointwise.arithmetic import conj, zero_gradient
from numtorch.aten.pointwise.formulas import at_most, exp, where
from numtorch.core import Number, Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_OF_FLOATS: Any = {"accepts": FLOATS, "out": False, **FUNCTIONAL}
_OF_REALS: Any = _OF_FLOATS | {"accepts": REAL_NUMBERS}
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # from Klambauer and others, 2017
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise_backward(
    {
        "grad_output": lambda grad, output: tanh_backward(grad, conj(output)),
        "output": lambda grad, grad_output, output: -2 * conj(grad * output) * grad_output,
    }
)
def tanh_backward(grad_output: Scalar, output: Scalar) -> Scalar:
    return grad_output * (1 - output * output).conj()


@pointwise(lambda grad, result: tanh_backward(grad, result), promotion=INT_TO_FLOAT)
def tanh(input: Scalar) -> Scalar:
    """The hyperbolic tangent, within 4 ulp."""
    return scalar.tanh(input)


@pointwise_backward(
    {
        "grad_output": lambda grad, output: sigmoid_backward(grad, conj(output)),
        "output": lambda grad, grad_output, output: conj(grad * (1 - 2 * output)) * grad_output,
    }
)
def sigmoid_backward(grad_output: Scalar, output: Scalar) -> Scalar:
    return grad_output * (output * (1 - output)).conj()


@pointwise(lambda grad, result: sigmoid_backward(grad, result), promotion=INT_TO_FLOAT)
def sigmoid(input: Scalar) -> Scalar:
    """1 / (1 + exp(-input)), within 4 ulp."""
    return scalar.sigmoid(input)


@pointwise_backward(
    {"grad_output": lambda grad, input, threshold: threshold_backward(grad, input, threshold), "input": zero_gradient}
)
def threshold_backward(grad_output: Scalar, input: Scalar, threshold: Coefficient) -> Scalar:
    return scalar.where(input <= threshold, 0, grad_output)


@pointwise(lambda grad, result: threshold_backward(grad, result, 0), accepts=REAL_NUMBERS, out=False)
def relu(input: Scalar) -> Scalar:
    """max(input, 0); NaN stays NaN."""
    return scalar.at_least(input, 0)


@pointwise_backward()
def leaky_relu_backward(
    grad_output: Scalar, input: Scalar, negative_slope: Coefficient, self_is_result: bool
) -> Scalar:
    return where(input > 0, grad_output, grad_output * negative_slope)


@pointwise(lambda grad, input, negative_slope: leaky_relu_backward(grad, input, negative_slope, False), **_OF_FLOATS)
def leaky_relu(input: Scalar, negative_slope: Coefficient = 0.01) -> Scalar:  # type: ignore[assignment]
    """input where it is positive, else negative_slope * input."""
    return scalar.where(input > 0, input, input * negative_slope)


@pointwise_backward()
def hardtanh_backward(grad_output: Scalar, input: Scalar, min_val: Coefficient, max_val: Coefficient) -> Scalar:
    return where((input <= min_val) | (input >= max_val), 0, grad_output)


@pointwise(lambda grad, input, min_val, max_val: hardtanh_backward(grad, input, min_val, max_val), **_OF_REALS)
def hardtanh(input: Scalar, min_val: Coefficient = -1, max_val: Coefficient = 1) -> Scalar:  # type: ignore[assignment]
    """input, limited to [min_val, max_val]."""
    return scalar.at_most(scalar.at_least(input, min_val), max_val)


@pointwise_backward()
def elu_backward(
    grad_output: Scalar, alpha: Coefficient, scale: Coefficient, input_scale: Coefficient, is_result: bool,
    self_or_result: Scalar,
) -> Scalar:  # fmt: skip
    x = self_or_result
    below = x + alpha * scale if is_result else alpha * scale * exp(at_most(x, 0) * input_scale)
    return grad_output * where(x > 0, scale, below * input_scale)


@pointwise(
    lambda grad, input, alpha, scale, input_scale: elu_backward(grad, alpha, scale, input_scale, False, input),
    **_OF_FLOATS,
)
def elu(input: Scalar, alpha: Coefficient = 1, scale: Coefficient = 1, input_scale: Coefficient = 1) -> Scalar:  # type: ignore[assignment]
    """scale * input where that is positive, else scale * alpha * (exp(input * input_scale) - 1)."""
    return scale * scalar.where(input > 0, input, alpha * scalar.expm1(input * input_scale))


def _softplus(x: Scalar) -> Scalar:
    return scalar.at_least(x, 0) + scalar.log1p(scalar.exp(-abs(x)))


@pointwise_backward()
def softplus_backward(grad_output: Scalar, input: Scalar, beta: Coefficient, threshold: Coefficient) -> Scalar:
    return where(input * beta > threshold, grad_output, grad_output * formulas.sigmoid(input * beta))


@pointwise(
    lambda grad, input, beta, threshold: softplus_backward(grad, input, beta, threshold),
    accepts=FLOATS,
    in_place=False,
    **FUNCTIONAL,
)
def softplus(input: Scalar, beta: Coefficient = 1.0, threshold: Coefficient = 20.0) -> Scalar:  # type: ignore[assignment]
    """log(1 + exp(beta * input)) / beta; input itself where beta * input exceeds `threshold`."""
    return scalar.where(input * beta > threshold, input, _softplus(input * beta) / beta)


def _mish_gradient(grad: Tensor, input: Tensor) -> Tensor:
    gate = tanh(softplus(input))
    return grad * (gate + input * sigmoid(input) * (1 - gate * gate))


@pointwise(_mish_gradient, **_OF_FLOATS)
def mish(input: Scalar) -> Scalar:
    """input * tanh(softplus(input))"""
    return input * scalar.tanh(_softplus(input))


def _silu_curvature(grad: Tensor, grad_output: Tensor, input: Tensor) -> Tensor:
    gate = sigmoid(input)
    return grad * grad_output * gate * (1 - gate) * (2 + input * (1 - 2 * gate))


@pointwise_backward({"grad_output": lambda grad, input: silu_backward(grad, input), "input": _silu_curvature})
def silu_backward(grad_output: Scalar, input: Scalar) -> Scalar:
    gate = scalar.sigmoid(input)
    return grad_output * gate * scalar.fma(input, 1 - gate, 1)


@pointwise(lambda grad, input: silu_backward(grad, conj(input)), accepts=INEXACT, out=False, **FUNCTIONAL)
def silu(input: Scalar) -> Scalar:
    """input * sigmoid(input)"""
    return input * scalar.sigmoid(input)


def _tanh_argument(x: Any) -> tuple[Any, Any]:
    """u(x) and u'(x), where the approximate GELU is x * (1 + tanh(u)) / 2, which is x * sigmoid(2u)."""
    cubic = _TANH_SCALE * _TANH_CUBIC
    return x * (_TANH_SCALE + cubic * (x * x)), _TANH_SCALE + 3 * cubic * (x * x)


def _gelu_curvature(grad: Tensor, grad_output: Tensor, input: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return grad * grad_output * (-0.5 * input * input).exp() * _NORMAL_PEAK * (2 - input * input)
    u, slope = _tanh_argument(input)
    gate, bend = sigmoid(2 * u), 6 * _TANH_SCALE * _TANH_CUBIC * input
    return (
        grad * grad_output * gate * (1 - gate) * (4 * slope + input * (4 * slope * slope * (1 - 2 * gate) + 2 * bend))
    )


@pointwise_backward(
    {
        "grad_output": lambda grad, input, approximate: gelu_backward(grad, input, approximate=approximate),
        "input": _gelu_curvature,
    }
)
def gelu_backward(grad_output: Scalar, input: Scalar, *, approximate: str = "none") -> Scalar:
    if approximate == "none":
        return grad_output * scalar.fma(input * _NORMAL_PEAK, scalar.gaussian(input), scalar.normal_cdf(input))
    u, slope = _tanh_argument(input)
    gate = scalar.sigmoid(2 * u)
    return grad_output * scalar.fma(gate * (1 - gate) * slope, 2 * input, gate)


@pointwise(
    lambda grad, input, approximate: gelu_backward(grad, input, approximate=approximate),
    accepts=FLOATS,
    overloads="default(self, *, approximate)",
    **FUNCTIONAL,
)
def gelu(input: Scalar, approximate: str = "none") -> Scalar:
    """input times the normal distribution function of input; or, with "tanh", the usual approximation of that."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu(): approximate must be 'none' or 'tanh', got {approximate!r}")
    return input * (scalar.normal_cdf(input) if approximate == "none" else scalar.sigmoid(2 * _tanh_argument(input)[0]))


_elu = PointwiseKernel("elu", elu.__wrapped__, accepts=FLOATS)  # type: ignore[attr-defined]


@pointwise(lambda grad, input, alpha: elu_backward(grad, alpha, 1, 1 / alpha, False, input), method=False, out=False)
def celu(input: Tensor, alpha: Number = 1.0) -> Call:
    """input where it is positive, else alpha * (exp(input / alpha) - 1)."""
    if not alpha:
        raise RuntimeError("celu(): alpha must not be zero")
    return _elu, input, alpha, 1, 1 / alpha


@pointwise(
    lambda grad, input: elu_backward(grad, SELU_ALPHA, SELU_SCALE, 1, False, input),
    node="EluBackward0",
    method=False,
    out=False,
)
def selu(input: Tensor) -> Call:
    """`elu`, scaled so that a standard normal input keeps its mean and variance."""
    return _elu, input, SELU_ALPHA, SELU_SCALE, 1


@pointwise(
    lambda grad, input, threshold: threshold_backward(grad, input, threshold), accepts=REAL_NUMBERS, method=False
)
def threshold(input: Scalar, threshold: Coefficient, value: Coefficient) -> Scalar:
    """`value` where the input is at most `threshold`, else the input."""
    return scalar.where(input <= threshold, value, input)


def _ramp(x: Scalar) -> Scalar:
    return scalar.at_most(scalar.at_least(x + 3, 0), 6) / 6


@pointwise_backward()
def hardsigmoid_backward(grad_output: Scalar, input: Scalar) -> Scalar:
    return where(abs(input) < 3, grad_output / 6, 0)


@pointwise(lambda grad, input: hardsigmoid_backward(grad, input), **_OF_FLOATS)
def hardsigmoid(input: Scalar) -> Scalar:
    """input / 6 + 1 / 2, limited to [0, 1]."""
    return _ramp(input)


@pointwise_backward()
def hardswish_backward(grad_output: Scalar, input: Scalar) -> Scalar:
    return where(input <= -3, 0, where(input < 3, grad_output * (input + 1.5) / 3, grad_output))


@pointwise(lambda grad, input: hardswish_backward(grad, input), **_OF_FLOATS)
def hardswish(input: Scalar) -> Scalar:
    """input * hardsigmoid(input)"""
    return input * _ramp(input)


@pointwise(
    lambda grad, input: softplus_backward(grad, input, -1, math.inf), accepts=FLOATS, in_place=False, **FUNCTIONAL
)
def log_sigmoid(input: Scalar) -> Scalar:
    """The logarithm of `sigmoid`, without its underflow."""
    return -_softplus(-input)


@pointwise_backward()
def softshrink_backward(grad_output: Scalar, input: Scalar, lambd: Coefficient) -> Scalar:
    return where(abs(input) <= lambd, 0, grad_output)


@pointwise(lambda grad, input, lambd: softshrink_backward(grad, input, lambd), accepts=FLOATS, in_place=False)
def hardshrink(input: Scalar, lambd: Coefficient = 0.5) -> Scalar:  # type: ignore[assignment]
    """Zero within `lambd` of zero, else the input."""
    return scalar.where(abs(input) <= lambd, 0, input)


@scalar_kernel(accepts=FLOATS)
def _softshrink(input: Scalar, lambd: Coefficient) -> Scalar:
    return scalar.where(abs(input) <= lambd, 0, input - scalar.copysign(lambd, input))


@pointwise(lambda grad, input, lambd: softshrink_backward(grad, input, lambd), in_place=False, **FUNCTIONAL)
def softshrink(input: Tensor, lambd: Number = 0.5) -> Call:
    """The input, moved toward zero by `lambd` but not past it."""
    if lambd.real < 0 or (input.is_floating_point() and not lambd.real <= dtypes.finfo(input.dtype).max):
        raise RuntimeError(f"softshrink(): lambd must be between 0 and the greatest {input.dtype}, got {lambd}")
    return _softshrink, input, lambd


relu_, selu_, celu_, threshold_ = map(in_place, (relu, selu, celu, threshold))
