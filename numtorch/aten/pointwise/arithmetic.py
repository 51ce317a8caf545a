"""Arithmetic on two or three operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from numtorch import dtypes
from numtorch.aten.define import batching, check_fits
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.decorators import composite, export, primitive, python_operator
from numtorch.aten.define.pointwise import (
    EITHER_A_NUMBER,
    FIRST,
    INEXACT,
    INT_TO_FLOAT,
    NO_WRAP,
    NUMERIC,
    REAL_NUMBERS,
    TENSOR_OR_NUMBER,
    Call,
    Coefficient,
    Mask,
    PointwiseKernel,
    in_place,
    pointwise,
    scalar_kernel,
    some_tensor,
    tensor_first,
    tensors_only,
)
from numtorch.autograd.saving_rules import AutogradWrapper
from numtorch.core import Out, Tag, overlap
from numtorch.core.batching import Call as BatchedCall
from numtorch.core.dispatcher import Kernel
from numtorch.core.entry_points import NUMBERS
from numtorch.core.interception import Audience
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


@export(audience=Audience.NOBODY)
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
    {"input": lambda grad: grad, "other": lambda grad, alpha: scaled(grad, alpha)},
    check=_check_add,
    operator="add",
    overloads="Tensor; Scalar(self, other: Number, alpha); out",
    older_forms="input alpha other",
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
    overloads="Tensor; Scalar(self, other: Number, alpha); out",
    older_forms="input alpha other",
)
def sub(input: Scalar, other: Scalar, *, alpha: Coefficient = 1) -> Scalar:  # type: ignore[assignment]
    """input - alpha * other"""
    return _add_scaled(input, -other, alpha)


@composite(method=False, tags={Tag.pointwise}, node=True, overloads="Scalar(self, other: Number, alpha); Tensor")
def rsub(input: Tensor, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """other - alpha * input"""
    return sub(other, input, alpha=alpha)


@pointwise(
    {"input": lambda grad, other: grad * conj(other), "other": lambda grad, input: grad * conj(input)},
    operator="mul",
    aliases=("multiply",),
    overloads="Tensor; Scalar(self, other: Number); out",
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
    name="div.Tensor",
    aliases=("true_divide",),
    overloads="Tensor; Scalar(self, other: Number); out",
)
def true_divide(input: Scalar, other: Scalar) -> Scalar:
    """input / other, in floating point."""
    return input / other


def _copying_divisors_of_numbers(below: Kernel) -> Kernel:
    """PyTorch's `1 / z` saves a reciprocal, which only it holds, so a program may then write to `z`."""
    return lambda input, other: below(input, other.clone() if type(input) in NUMBERS and other.requires_grad else other)


AutogradWrapper(true_divide._op, _copying_divisors_of_numbers)  # type: ignore[attr-defined]
python_operator("div", true_divide)
python_operator("rdiv", true_divide, reflected=True)
python_operator("idiv", true_divide.in_place)  # type: ignore[attr-defined]


@pointwise(
    {"input": zero_gradient, "other": zero_gradient},
    accepts=REAL_NUMBERS,
    operator="floordiv",
    node="DivBackward2",
    overloads="default; Scalar(self, other: Number)",
)
def floor_divide(input: Scalar, other: Scalar) -> Scalar:
    """input / other, rounded down. An integer divisor of zero raises."""
    return scalar.floor_divide(input, other)


@scalar_kernel(accepts=REAL_NUMBERS)
def _div(input: Scalar, other: Scalar, rounding_mode: str) -> Scalar:
    return (scalar.floor_divide if rounding_mode == "floor" else scalar.trunc_divide)(input, other)


_true_div = PointwiseKernel("div", true_divide.__wrapped__, INT_TO_FLOAT)  # type: ignore[attr-defined]


def _division_gradients(grad: Tensor, input: Any, other: Any, rounding_mode: str | None, needs: Any) -> Any:
    if rounding_mode:
        return zero_gradient(grad), zero_gradient(grad)
    return grad / conj(other), -grad * conj(input / other / other) if needs[1] else None


@pointwise(
    {("input", "other"): _division_gradients},
    name="div.Tensor_mode",
    overloads="Tensor_mode; Scalar_mode(self, other: Number, ...)",
    node="DivBackward2",
)
def _div_by_mode(input: Tensor | Number, other: Tensor | Number, *, rounding_mode: str | None) -> Call:
    if rounding_mode not in (None, "floor", "trunc"):
        raise RuntimeError(f"div(): rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")
    return (_div, input, other, rounding_mode) if rounding_mode else (_true_div, input, other)


@composite(aliases=("divide",), out=True, tags={Tag.pointwise})
def div(input: Tensor | Number, other: Tensor | Number, *, rounding_mode: str | None = None) -> Tensor:
    """input / other; rounded toward zero with "trunc", and down with "floor"."""
    if rounding_mode is None:
        return true_divide(input, other)
    return _div_by_mode(input, other, rounding_mode=rounding_mode)


@composite(aliases=("divide_",), tags={Tag.pointwise})
def div_(input: Tensor, other: Tensor | Number, *, rounding_mode: str | None = None) -> Tensor:
    """`div`, in place."""
    if rounding_mode is None:
        return in_place(true_divide)(input, other)
    return in_place(_div_by_mode)(input, other, rounding_mode=rounding_mode)


@pointwise(
    {"input": lambda grad: grad, "other": lambda grad, input, other: -grad * floor_divide(input, other)},
    accepts=REAL_NUMBERS,
    check=some_tensor,
    operator="mod",
    overloads=EITHER_A_NUMBER,
)
def remainder(input: Scalar, other: Scalar) -> Scalar:
    """The remainder of division, with the sign of `other`."""
    return scalar.remainder(input, other)


@pointwise(
    {"input": lambda grad: grad, "other": lambda grad, input, other: -grad * div(input, other, rounding_mode="trunc")},
    accepts=REAL_NUMBERS,
    check=tensor_first,
    overloads=TENSOR_OR_NUMBER,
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


@scalar_kernel(promotion=NO_WRAP, accepts=NUMERIC, check=some_tensor)
def _pow(input: Scalar, exponent: Scalar) -> Scalar:
    return scalar.power(input, exponent)


@scalar_kernel()
def _cheap_pow(input: Scalar, power: float) -> Scalar:
    return _CHEAP_POWERS[power](input)


@pointwise(
    {"input": _pow_base_gradient, "exponent": _pow_exponent_gradient},
    operator="pow",
    overloads="Tensor_Scalar(self, exponent: Number); Scalar(self: Number, exponent); Tensor_Tensor",
    node=lambda input, exponent: f"PowBackward{1 + (type(input) in NUMBERS)}" if isinstance(exponent, Tensor) else None,
    is_flat=True,
)
def pow(input: Tensor | Number, exponent: Tensor | Number) -> Call:
    """input ** exponent"""
    if isinstance(exponent, Tensor) or not isinstance(input, Tensor):
        return _pow, input, exponent
    category = input._spec.dtype._category
    if category < Category.FLOATING and isinstance(exponent, int) and exponent < 0:
        raise RuntimeError(f"pow(): integers to negative integer powers are not allowed, got exponent {exponent}")
    keeps_dtype = dtypes.OF_NUMBER[type(exponent)]._category <= category
    is_cheap = keeps_dtype and exponent in _CHEAP_POWERS and not isinstance(exponent, complex)
    return _cheap_pow if is_cheap else _pow, input, exponent


pow_ = in_place(pow)
in_place(floor_divide)._op.overloads = TENSOR_OR_NUMBER
pow_._op.overloads = "Scalar(self, exponent: Number); Tensor"


@composite(out=True, tags={Tag.pointwise})
def square(input: Tensor) -> Tensor:
    """input ** 2"""
    return pow(input, 2)


@composite(tags={Tag.pointwise}, function=True)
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
    name="where.self",
    overloads="self; ScalarSelf(condition, self: Number, other); ScalarOther(condition, self, other: Number); "
    "Scalar(condition, self: Number, other: Number)",
)
def _where(condition: Mask, input: Scalar, other: Scalar) -> Scalar:
    return scalar.where(condition, input, other)


@composite(method=False, out=Out.EXACT, overloads="default(condition)")
def where(condition: Tensor, input: Tensor | Number | None = None, other: Tensor | Number | None = None) -> Any:
    """`input` where `condition` holds, else `other`. With the condition alone, the indices at which it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return _where(condition, input, other)


@tensor_method_named("where")
def _where_method(self: Tensor, condition: Tensor, other: Tensor | Number) -> Tensor:
    """This tensor where `condition` holds, else `other`."""
    return _where(condition, self, other)


_masked_fill_options: Any = {"tags": {Tag.pointwise}, "overloads": "Scalar(self, mask, value: Number); Tensor"}
_MASKED_FILL = {"input": lambda grad, mask: where(mask, 0, grad), "value": lambda grad, mask: where(mask, grad, 0)}


@scalar_kernel(promotion=FIRST)
def _masked_fill(input: Scalar, mask: Mask, value: Scalar) -> Scalar:
    return scalar.where(mask, value, input)


def _check_fill(op: str, value: Tensor | Number, dtype: DType) -> None:
    check_fits(op, value, dtype)
    if isinstance(value, Tensor) and value.is_complex() and not dtype.is_complex and not value.is_meta:
        check_fits(op, value.item(), dtype)


@primitive(_MASKED_FILL, **_masked_fill_options)
def masked_fill(input: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    """`value` where `mask` holds, else `input`."""
    _check_fill("masked_fill", value, input._spec.dtype)
    return _masked_fill.functional(input, mask, value).contiguous()


@primitive(_MASKED_FILL, **_masked_fill_options)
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
    return _masked_fill.in_place(input, mask, value)


@pointwise(
    {
        "input": lambda grad: grad,
        "tensor1": lambda grad, tensor2, value: grad * conj(tensor2 * value),
        "tensor2": lambda grad, tensor1, value: grad * conj(tensor1 * value),
    },
    accepts=NUMERIC,
    older_forms="input value tensor1 tensor2",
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
    older_forms="input value tensor1 tensor2",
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
    overloads="Scalar(self, end, weight: Number); Tensor",
    is_linear=lambda input, end, weight: not isinstance(weight, Tensor),
)
def lerp(input: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    """input + weight * (end - input)"""
    return lerp_scalar(input, end, weight)


@batching_rule(masked_fill, masked_fill_)
def _batched_masked_fill(call: BatchedCall, input: Tensor, mask: Tensor, value: Any) -> Any:
    if not call.has(value) or value.ndim:
        return batching.pointwise(call, **call.arguments)
    filled = call.per_sample(where, mask, value.to(input.dtype), input)
    return call.all(input).copy_(filled) if call.op.is_in_place else filled
