"""Arithmetic on two or three operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, export, python_operator
from numtorch.aten.define.overflow import check_fits
from numtorch.aten.define.pointwise import (
    FIRST,
    INEXACT,
    INT_TO_FLOAT,
    NO_WRAP,
    NUMERIC,
    REAL_NUMBERS,
    Coefficient,
    Mask,
    pointwise,
    some_tensor,
    tensor_first,
    tensors_only,
)
from numtorch.core import overlap
from numtorch.core.iterator import common_dtype, dtype_of
from numtorch.core.spec import Spec, check_same_dtype
from numtorch.core.tensor import Tensor, tensor_method_named
from numtorch.dtypes import Category, DType, Number
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar


def conj(value: Any) -> Any:
    """The conjugate of a tensor or a number; free for real ones."""
    if isinstance(value, Tensor):
        return value.conj() if value._spec.dtype.is_complex else value
    return value.conjugate()


def scaled(grad: Tensor, factor: Number) -> Tensor:
    return grad if factor == 1 else grad * factor.conjugate()


def zero_gradient(grad: Tensor) -> Tensor:
    """The derivative of a step function, and with respect to what is overwritten."""
    return grad.new_zeros(grad.shape)


def no_derivative(op: str) -> Callable[[Tensor], NoReturn]:
    """The formula of an op that records a node, as PyTorch's does, but cannot be differentiated."""

    def refuse(grad: Tensor) -> NoReturn:
        raise NotImplementedError(f"the derivative of {op} is not implemented")

    return refuse


def spec_or_type(value: Tensor | Number) -> Any:
    return value._spec if isinstance(value, Tensor) else type(value)


@export
def result_type(tensor1: Tensor | Number, tensor2: Tensor | Number) -> DType:
    """The dtype of arithmetic on these two."""
    return common_dtype([spec_or_type(tensor1), spec_or_type(tensor2)])


def _check_add(op: str, input: Spec | type, other: Spec | type, alpha: type) -> None:
    if alpha is bool and common_dtype([input, other]) is not dtypes.bool:
        raise RuntimeError(f"{op}(): 'alpha' may be a bool only if the result is")


def _check_sub(op: str, input: Spec | type, other: Spec | type, alpha: type) -> None:
    if dtypes.bool in map(dtype_of, (input, other, alpha)):
        raise NotImplementedError(f"{op}() does not take bools. Use `~mask` to invert a mask, and `^` to compare two.")


@pointwise(
    {"input": lambda grad: grad, "other": lambda grad, alpha: scaled(grad, alpha)}, check=_check_add, operator="add"
)
def add(input: Scalar, other: Scalar, *, alpha: Coefficient = 1) -> Scalar:  # type: ignore[assignment]
    """input + alpha * other"""
    return _add_scaled(input, other, alpha)


def _add_scaled(input: Scalar, other: Scalar, alpha: Scalar) -> Scalar:
    if input.dtype.is_complex:  # a complex product would turn an infinite part into NaN
        return input + scalar.where(alpha == 1, other, alpha * other)
    return scalar.fma(other, alpha, input)


@pointwise(
    {"input": lambda grad: grad, "other": lambda grad, alpha: scaled(grad, -alpha)},
    check=_check_sub,
    operator="sub",
    aliases=("subtract",),
)
def sub(input: Scalar, other: Scalar, *, alpha: Coefficient = 1) -> Scalar:  # type: ignore[assignment]
    """input - alpha * other"""
    return _add_scaled(input, -other, alpha)


@composite(method=False)
def rsub(input: Tensor, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """other - alpha * input"""
    return sub(other, input, alpha=alpha)


@pointwise(
    {"input": lambda grad, other: grad * conj(other), "other": lambda grad, input: grad * conj(input)},
    operator="mul",
    aliases=("multiply",),
)
def mul(input: Scalar, other: Scalar) -> Scalar:
    """input * other"""
    return input * other


@pointwise(
    {
        "input": lambda grad, other: grad / conj(other),
        "other": lambda grad, input, other: -grad * conj(input / other / other),
    },
    promotion=INT_TO_FLOAT,
    operator="truediv",
    node="DivBackward0",
)
def true_divide(input: Scalar, other: Scalar) -> Scalar:
    """input / other, in floating point."""
    return input / other


python_operator("div", true_divide)
python_operator("rdiv", true_divide, reflected=True)
python_operator("idiv", true_divide.in_place)  # type: ignore[attr-defined]


@pointwise(
    {"input": zero_gradient, "other": zero_gradient}, accepts=REAL_NUMBERS, operator="floordiv", node="DivBackward2"
)
def floor_divide(input: Scalar, other: Scalar) -> Scalar:
    """input / other, rounded down. An integer divisor of zero raises."""
    return scalar.floor_divide(input, other)


@pointwise({"input": zero_gradient, "other": zero_gradient}, accepts=REAL_NUMBERS, node="DivBackward2")
def _trunc_divide(input: Scalar, other: Scalar) -> Scalar:
    return scalar.trunc_divide(input, other)


def _division(rounding_mode: str | None) -> Any:
    divisions = {None: true_divide, "floor": floor_divide, "trunc": _trunc_divide}
    if rounding_mode not in divisions:
        raise RuntimeError(f"div(): rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")
    return divisions[rounding_mode]


@composite(aliases=("divide",), out=True)
def div(input: Tensor | Number, other: Tensor | Number, *, rounding_mode: str | None = None) -> Tensor:
    """input / other; rounded toward zero with "trunc", and down with "floor"."""
    return _division(rounding_mode)(input, other)


@composite(aliases=("divide_",))
def div_(input: Tensor, other: Tensor | Number, *, rounding_mode: str | None = None) -> Tensor:
    """`div`, in place."""
    return _division(rounding_mode).in_place(input, other)


@pointwise(
    {"input": lambda grad: grad, "other": lambda grad, input, other: -grad * floor_divide(input, other)},
    accepts=REAL_NUMBERS,
    check=some_tensor,
    operator="mod",
)
def remainder(input: Scalar, other: Scalar) -> Scalar:
    """The remainder of division, with the sign of `other`."""
    return scalar.remainder(input, other)


@pointwise(
    {"input": lambda grad: grad, "other": lambda grad, input, other: -grad * _trunc_divide(input, other)},
    accepts=REAL_NUMBERS,
    check=tensor_first,
)
def fmod(input: Scalar, other: Scalar) -> Scalar:
    """The remainder of division, with the sign of `input`."""
    return scalar.fmod(input, other)


# Exponents that need no call of the C library.
_CHEAP_POWERS = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    1: lambda x: x,
    0.5: scalar.sqrt,
    -0.5: lambda x: 1 / scalar.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _pow_base_gradient(grad: Tensor, input: Tensor, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor):
        return zero_gradient(grad) if exponent == 0 else grad * conj(exponent * pow(input, exponent - 1))
    exponent = exponent.to(grad.dtype)
    return where(exponent == 0, 0, grad * conj(exponent * pow(input, exponent - 1)))


def _pow_exponent_gradient(grad: Tensor, input: Any, exponent: Tensor, result: Tensor) -> Tensor:
    base = input.to(result.dtype) if isinstance(input, Tensor) else result.new_full((), input)
    return where((base == 0) & (exponent.real >= 0), 0, grad * conj(result * base.log()))


@pointwise(
    {"input": _pow_base_gradient, "exponent": _pow_exponent_gradient},
    promotion=NO_WRAP,
    accepts=NUMERIC,
    check=some_tensor,
    node="PowBackward1",
)
def _pow(input: Scalar, exponent: Scalar) -> Scalar:
    return scalar.power(input, exponent)


@pointwise(lambda grad, input, power: _pow_base_gradient(grad, input, power), node="PowBackward0")
def _cheap_pow(input: Scalar, power: float) -> Scalar:
    return _CHEAP_POWERS[power](input)


def _power(input: Tensor | Number, exponent: Tensor | Number) -> Any:
    if isinstance(exponent, Tensor) or not isinstance(input, Tensor):
        return _pow
    category = input._spec.dtype._category
    if category < Category.FLOATING and isinstance(exponent, int) and exponent < 0:
        raise RuntimeError(f"pow(): integers to negative integer powers are not allowed, got exponent {exponent}")
    keeps_dtype = dtypes.OF_NUMBER[type(exponent)]._category <= category
    return _cheap_pow if keeps_dtype and exponent in _CHEAP_POWERS and not isinstance(exponent, complex) else _pow


@composite(out=True)
def pow(input: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    """input ** exponent"""
    return _power(input, exponent)(input, exponent)


@composite()
def pow_(input: Tensor, exponent: Tensor | Number) -> Tensor:
    """`pow`, in place."""
    return _power(input, exponent).in_place(input, exponent)


python_operator("pow", pow)
python_operator("rpow", pow, reflected=True)
python_operator("ipow", pow_)


@composite(out=True)
def square(input: Tensor) -> Tensor:
    """input ** 2"""
    return pow(input, 2)


@composite()
def square_(input: Tensor) -> Tensor:
    """`square`, in place."""
    return pow_(input, 2)


@pointwise(
    {
        "input": lambda grad, condition: where(condition, grad, 0),
        "other": lambda grad, condition: where(condition, 0, grad),
    },
    promotion=NO_WRAP,
    in_place=False,
    node="WhereBackward0",
)
def _where(condition: Mask, input: Scalar, other: Scalar) -> Scalar:
    return scalar.where(condition, input, other)


@composite(method=False, out=True)
def where(condition: Tensor, input: Tensor | Number | None = None, other: Tensor | Number | None = None) -> Any:
    """`input` where `condition` holds, else `other`. With the condition alone, the indices at which it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return _where(condition, input, other)


@tensor_method_named("where")
def _where_method(self: Tensor, condition: Tensor, other: Tensor | Number) -> Tensor:
    """This tensor where `condition` holds, else `other`."""
    return _where(condition, self, other)


@pointwise(
    {"input": lambda grad, mask: where(mask, 0, grad), "value": lambda grad, mask: where(mask, grad, 0)},
    promotion=FIRST,
    node="MaskedFillBackward0",
)
def _masked_fill(input: Scalar, mask: Mask, value: Scalar) -> Scalar:
    return scalar.where(mask, value, input)


def _check_fill(op: str, value: Tensor | Number, dtype: DType) -> None:
    check_fits(op, value, dtype)
    if isinstance(value, Tensor) and value.is_complex() and not dtype.is_complex and not value.is_meta:
        check_fits(op, value.item(), dtype)


@composite()
def masked_fill(input: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    """`value` where `mask` holds, else `input`."""
    _check_fill("masked_fill", value, input._spec.dtype)
    return _masked_fill(input, mask, value).contiguous()


@composite()
def masked_fill_(input: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    """`masked_fill`, in place."""
    _check_fill("masked_fill_", value, input._spec.dtype)
    if input._spec.repeats:  # each location is filled once, if the mask holds at any of its repeats
        overlap.warn_of_repeats("masked_fill_")
        target, mask = input, mask.expand(input.shape)
        for dim in (dim for dim, stride in enumerate(input.stride()) if not stride):
            target, mask = target.narrow(dim, 0, 1), mask.any(dim, True)
        masked_fill_(target, mask, value)
        return input
    value = value.clone() if isinstance(value, Tensor) and overlap.shares_memory(input, value) else value
    return _masked_fill.in_place(input, mask, value)  # type: ignore[attr-defined]


@pointwise(
    {
        "input": lambda grad: grad,
        "tensor1": lambda grad, tensor2, value: grad * conj(tensor2 * value),
        "tensor2": lambda grad, tensor1, value: grad * conj(tensor1 * value),
    },
    accepts=NUMERIC,
)
def addcmul(input: Scalar, tensor1: Scalar, tensor2: Scalar, *, value: Coefficient = 1) -> Scalar:  # type: ignore[assignment]
    """input + value * tensor1 * tensor2"""
    return scalar.fma(value * tensor1, tensor2, input)


@pointwise(
    {
        "input": lambda grad: grad,
        "tensor1": lambda grad, tensor2, value: grad * conj(value / tensor2),
        "tensor2": lambda grad, tensor1, tensor2, value: -grad * conj(value * tensor1 / tensor2 / tensor2),
    },
    accepts=INEXACT,
)
def addcdiv(input: Scalar, tensor1: Scalar, tensor2: Scalar, *, value: Coefficient = 1) -> Scalar:  # type: ignore[assignment]
    """input + value * tensor1 / tensor2"""
    return input + value * tensor1 / tensor2


def _check_lerp(op: str, input: Spec, end: Spec, weight: Spec | type) -> None:
    tensors_only(op, input, end)
    check_same_dtype(op, input, end, weight if isinstance(weight, Spec) and weight.ndim else None)


def lerp_scalar(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    """Measured from the nearer end, so that weights 0 and 1 give the ends exactly."""
    near_start = abs(weight) < 0.5
    return scalar.fma(scalar.where(near_start, weight, weight - 1), end - start, scalar.where(near_start, start, end))


@pointwise(
    {
        "input": lambda grad, weight: grad * conj(1 - weight),
        "end": lambda grad, weight: grad * conj(weight),
        "weight": lambda grad, input, end: grad * conj(end - input),
    },
    accepts=INEXACT,
    check=_check_lerp,
)
def lerp(input: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    """input + weight * (end - input)"""
    return lerp_scalar(input, end, weight)
