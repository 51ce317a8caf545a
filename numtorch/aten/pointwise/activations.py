"""Activation functions.

A gradient is one kernel: an op with a derivative of its own, or a formula that runs in tensor ops under `create_graph`.
"""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, export
from numtorch.aten.define.pointwise import FLOATS, INEXACT, INT_TO_FLOAT, REAL_NUMBERS, Coefficient, pointwise
from numtorch.aten.define.tuned import FUNCTIONAL
from numtorch.aten.pointwise import formulas
from numtorch.aten.pointwise.arithmetic import conj, zero_gradient
from numtorch.aten.pointwise.formulas import Value, at_most, exp, in_one_pass, where
from numtorch.core.tensor import Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_FUNCTIONAL: Any = {**FUNCTIONAL, "out": False}
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # from Klambauer and others, 2017
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise(
    {
        "gradient": lambda grad, output: _tanh_backward(grad, conj(output)),
        "output": lambda grad, gradient, output: -2 * conj(grad * output) * gradient,
    },
    in_place=False,
)
def _tanh_backward(gradient: Scalar, output: Scalar) -> Scalar:
    return gradient * (1 - output * output).conj()


@pointwise(lambda grad, result: _tanh_backward(grad, result), promotion=INT_TO_FLOAT)
def tanh(input: Scalar) -> Scalar:
    """The hyperbolic tangent, within 4 ulp."""
    return scalar.tanh(input)


@pointwise(
    {
        "gradient": lambda grad, output: _sigmoid_backward(grad, conj(output)),
        "output": lambda grad, gradient, output: conj(grad * (1 - 2 * output)) * gradient,
    },
    in_place=False,
)
def _sigmoid_backward(gradient: Scalar, output: Scalar) -> Scalar:
    return gradient * (output * (1 - output)).conj()


@pointwise(lambda grad, result: _sigmoid_backward(grad, result), promotion=INT_TO_FLOAT)
def sigmoid(input: Scalar) -> Scalar:
    """1 / (1 + exp(-input)), within 4 ulp."""
    return scalar.sigmoid(input)


@pointwise(
    {"gradient": lambda grad, output: _threshold_backward(grad, output), "output": zero_gradient}, in_place=False
)
def _threshold_backward(gradient: Scalar, output: Scalar) -> Scalar:
    return scalar.where(output <= 0, 0, gradient)


@pointwise(lambda grad, result: _threshold_backward(grad, result), accepts=REAL_NUMBERS, out=False)
def relu(input: Scalar) -> Scalar:
    """max(input, 0); NaN stays NaN."""
    return scalar.at_least(input, 0)


@pointwise(
    in_one_pass(lambda grad, input, negative_slope: where(input > 0, grad, grad * negative_slope)),
    accepts=FLOATS,
    **_FUNCTIONAL,
)
def leaky_relu(input: Scalar, negative_slope: Coefficient = 0.01) -> Scalar:  # type: ignore[assignment]
    """input where it is positive, else negative_slope * input."""
    return scalar.where(input > 0, input, input * negative_slope)


@pointwise(
    in_one_pass(lambda grad, input, min_val, max_val: where((input <= min_val) | (input >= max_val), 0, grad)),
    accepts=REAL_NUMBERS,
    **_FUNCTIONAL,
)
def hardtanh(input: Scalar, min_val: Coefficient = -1, max_val: Coefficient = 1) -> Scalar:  # type: ignore[assignment]
    """input, limited to [min_val, max_val]."""
    return scalar.at_most(scalar.at_least(input, min_val), max_val)


@pointwise(
    in_one_pass(lambda grad, input: where((input <= 0) | (input >= 6), 0, grad)),
    accepts=REAL_NUMBERS,
    node="HardtanhBackward0",
    **_FUNCTIONAL,
)
def relu6(input: Scalar) -> Scalar:
    """input, limited to [0, 6]."""
    return scalar.at_most(scalar.at_least(input, 0), 6)


@pointwise(
    in_one_pass(lambda grad, input, alpha: where(input > 0, grad, grad * alpha * exp(at_most(input, 0)))),
    accepts=FLOATS,
    **_FUNCTIONAL,
)
def elu(input: Scalar, alpha: Coefficient = 1.0) -> Scalar:  # type: ignore[assignment]
    """input where it is positive, else alpha * (exp(input) - 1)."""
    return scalar.where(input > 0, input, alpha * scalar.expm1(input))


def _softplus(x: Scalar) -> Scalar:
    return scalar.at_least(x, 0) + scalar.log1p(scalar.exp(-abs(x)))


@pointwise(
    in_one_pass(
        lambda grad, input, beta, threshold: where(
            input * beta > threshold, grad, grad * formulas.sigmoid(input * beta)
        )
    ),
    accepts=FLOATS,
    **FUNCTIONAL,
)
def softplus(input: Scalar, beta: Coefficient = 1.0, threshold: Coefficient = 20.0) -> Scalar:  # type: ignore[assignment]
    """log(1 + exp(beta * input)) / beta; input itself where beta * input exceeds `threshold`."""
    return scalar.where(input * beta > threshold, input, _softplus(input * beta) / beta)


def _mish_gradient(grad: Tensor, input: Tensor) -> Tensor:
    gate = tanh(softplus(input))
    return grad * (gate + input * sigmoid(input) * (1 - gate * gate))


@pointwise(_mish_gradient, accepts=FLOATS, **_FUNCTIONAL)
def mish(input: Scalar) -> Scalar:
    """input * tanh(softplus(input))"""
    return input * scalar.tanh(_softplus(input))


def _silu_curvature(grad: Tensor, gradient: Tensor, input: Tensor) -> Tensor:
    gate = sigmoid(input)
    return grad * gradient * gate * (1 - gate) * (2 + input * (1 - 2 * gate))


@pointwise({"gradient": lambda grad, input: _silu_backward(grad, input), "input": _silu_curvature}, in_place=False)
def _silu_backward(gradient: Scalar, input: Scalar) -> Scalar:
    gate = scalar.sigmoid(input)
    return gradient * gate * scalar.fma(input, 1 - gate, 1)


@pointwise(lambda grad, input: _silu_backward(grad, conj(input)), accepts=INEXACT, **_FUNCTIONAL)
def silu(input: Scalar) -> Scalar:
    """input * sigmoid(input)"""
    return input * scalar.sigmoid(input)


def _tanh_argument(x: Any) -> tuple[Any, Any]:
    """u(x) and u'(x), where the approximate GELU is x * (1 + tanh(u)) / 2, which is x * sigmoid(2u)."""
    return x * (_TANH_SCALE + _TANH_SCALE * _TANH_CUBIC * (x * x)), _TANH_SCALE + 3 * _TANH_SCALE * _TANH_CUBIC * (
        x * x
    )


def _gelu_curvature(grad: Tensor, gradient: Tensor, input: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return grad * gradient * (-0.5 * input * input).exp() * _NORMAL_PEAK * (2 - input * input)
    u, slope = _tanh_argument(input)
    gate, bend = sigmoid(2 * u), 6 * _TANH_SCALE * _TANH_CUBIC * input
    return grad * gradient * gate * (1 - gate) * (4 * slope + input * (4 * slope * slope * (1 - 2 * gate) + 2 * bend))


@pointwise(
    {"gradient": lambda grad, input, approximate: _gelu_backward(grad, input, approximate), "input": _gelu_curvature},
    in_place=False,
)
def _gelu_backward(gradient: Scalar, input: Scalar, approximate: str) -> Scalar:
    if approximate == "none":
        return gradient * scalar.fma(input * _NORMAL_PEAK, scalar.gaussian(input), scalar.normal_cdf(input))
    u, slope = _tanh_argument(input)
    gate = scalar.sigmoid(2 * u)
    return gradient * scalar.fma(gate * (1 - gate) * slope, 2 * input, gate)


@pointwise(lambda grad, input, approximate: _gelu_backward(grad, input, approximate), accepts=FLOATS, **FUNCTIONAL)
def gelu(input: Scalar, approximate: str = "none") -> Scalar:
    """input times the normal distribution function of input; or, with "tanh", the usual approximation of that."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu(): approximate must be 'none' or 'tanh', got {approximate!r}")
    return input * (scalar.normal_cdf(input) if approximate == "none" else scalar.sigmoid(2 * _tanh_argument(input)[0]))


@pointwise(
    in_one_pass(lambda grad, input, alpha: where(input > 0, grad, grad * exp(at_most(input, 0) / alpha))),
    accepts=FLOATS,
    **_FUNCTIONAL,
)
def _celu(input: Scalar, alpha: Coefficient) -> Scalar:
    return scalar.where(input > 0, input, alpha * scalar.expm1(input / alpha))


def _nonzero(alpha: float) -> float:
    if not alpha:
        raise RuntimeError("celu(): alpha must not be zero")
    return alpha


@composite(method=False)
def celu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """input where it is positive, else alpha * (exp(input / alpha) - 1)."""
    return _celu(input, _nonzero(alpha))


@composite(function=True, method=False)
def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`celu` in place."""
    return in_place(_celu)(input, _nonzero(alpha))


@pointwise(
    in_one_pass(lambda grad, input: grad * SELU_SCALE * where(input > 0, 1, SELU_ALPHA * exp(at_most(input, 0)))),
    accepts=FLOATS,
    node="EluBackward0",
    method=False,
    out=False,
)
def selu(input: Scalar) -> Scalar:
    """`elu`, scaled so that a standard normal input keeps its mean and variance."""
    return SELU_SCALE * scalar.where(input > 0, input, SELU_ALPHA * scalar.expm1(input))


@pointwise(
    in_one_pass(lambda grad, input, threshold: where(input <= threshold, 0, grad)), accepts=REAL_NUMBERS, method=False
)
def threshold(input: Scalar, threshold: Coefficient, value: Coefficient) -> Scalar:
    """`value` where the input is at most `threshold`, else the input."""
    return scalar.where(input <= threshold, value, input)


def _ramp(x: Scalar) -> Scalar:
    return scalar.at_most(scalar.at_least(x + 3, 0), 6) / 6


@pointwise(in_one_pass(lambda grad, input: where(abs(input) < 3, grad / 6, 0)), accepts=FLOATS, **_FUNCTIONAL)
def hardsigmoid(input: Scalar) -> Scalar:
    """input / 6 + 1 / 2, limited to [0, 1]."""
    return _ramp(input)


@pointwise(
    in_one_pass(lambda grad, input: where(input <= -3, 0, where(input < 3, grad * (input + 1.5) / 3, grad))),
    accepts=FLOATS,
    **_FUNCTIONAL,
)
def hardswish(input: Scalar) -> Scalar:
    """input * hardsigmoid(input)"""
    return input * _ramp(input)


@pointwise(
    in_one_pass(lambda grad, input: grad * formulas.sigmoid(-input)), accepts=FLOATS, in_place=False, **FUNCTIONAL
)
def log_sigmoid(input: Scalar) -> Scalar:
    """The logarithm of `sigmoid`, without its underflow."""
    return -_softplus(-input)


@in_one_pass
def _outside(grad: Value, input: Value, lambd: Value) -> Value:
    return where(abs(input) <= lambd, 0, grad)


@pointwise(_outside, accepts=FLOATS, in_place=False)
def hardshrink(input: Scalar, lambd: Coefficient = 0.5) -> Scalar:  # type: ignore[assignment]
    """Zero within `lambd` of zero, else the input."""
    return scalar.where(abs(input) <= lambd, 0, input)


@pointwise(_outside, accepts=FLOATS, in_place=False)
def _softshrink(input: Scalar, lambd: Coefficient) -> Scalar:
    return scalar.where(abs(input) <= lambd, 0, input - scalar.copysign(lambd, input))


@composite(out=True, **FUNCTIONAL)
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """The input, moved toward zero by `lambd` but not past it."""
    if lambd < 0 or (input.is_floating_point() and not lambd <= dtypes.finfo(input.dtype).max):
        raise RuntimeError(f"softshrink(): lambd must be between 0 and the greatest {input.dtype}, got {lambd}")
    return _softshrink(input, lambd)


def in_place(op: Any) -> Any:
    return op.in_place


relu_, selu_, threshold_ = (export(in_place(op)) for op in (relu, selu, threshold))
