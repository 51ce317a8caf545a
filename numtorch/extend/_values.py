"""What a user's pointwise function is given in the place of tensors: one element of each, as an expression."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.core.entry_points import as_number
from numtorch.dtypes import Category, DType
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_MOST_MULTIPLICATIONS = 16


def _power(base: Any, exponent: Any) -> Scalar:
    if isinstance(exponent, Scalar) or exponent not in range(-_MOST_MULTIPLICATIONS, _MOST_MULTIPLICATIONS + 1):
        return scalar.power(*scalar.expression.unify(base, exponent))
    product = (
        functools.reduce(operator.mul, [base] * abs(int(exponent))) if exponent else scalar.constant(1, base.dtype)
    )
    return _divide(1, product) if exponent < 0 else product


def _divide(a: Any, b: Any) -> Scalar:
    a, b = scalar.expression.unify(a, b)
    if a.dtype._category < Category.FLOATING:
        raise TypeError("a pointwise function divides integers with //")
    return a / b


def _clamp(input: Scalar, min: Any = None, max: Any = None) -> Scalar:
    """On a bound, the gradient is the input's."""
    input = input if min is None else scalar.maximum(*scalar.expression.unify(min, input))
    return input if max is None else scalar.minimum(*scalar.expression.unify(max, input))


def _softplus(x: Scalar) -> Scalar:
    return scalar.where(x > 0, x + scalar.log1p(scalar.exp(-x)), scalar.log1p(scalar.exp(x)))


def _unified(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return lambda *operands: function(*scalar.expression.unify(*operands))


_OPERATORS: dict[str, Callable[..., Scalar]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne")},
    **{"and": _unified(operator.and_), "or": _unified(operator.or_), "xor": _unified(operator.xor)},
    **{"truediv": _divide, "floordiv": _unified(scalar.floor_divide), "mod": _unified(scalar.remainder), "pow": _power},
    **{"neg": operator.neg, "pos": lambda x: x, "abs": abs, "invert": operator.invert},
}
# By the names of the tensor functions that they stand for.
FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **{
        name: getattr(scalar, name)
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "sigmoid")
    },
    **{name: getattr(scalar, name) for name in ("erf", "floor", "ceil", "trunc", "isnan", "isinf")},
    **{name: _unified(getattr(scalar, name)) for name in ("maximum", "minimum", "atan2", "hypot", "copysign", "fmod")},
    **{name: _OPERATORS[name] for name in ("abs", "neg", "add", "sub", "mul", "pow")},
    **{name: scalar.floating_function(name) for name in ("tan", "atan", "asin", "acos", "sinh", "cosh", "erfc")},
    "div": _divide,
    "round": scalar.rint,
    "clamp": _clamp,
    "clamp_min": lambda x, bound: _clamp(x, min=bound),
    "clamp_max": lambda x, bound: _clamp(x, max=bound),
    "silu": lambda x: x * scalar.sigmoid(x),
    "gelu": lambda x: 0.5 * x * scalar.floating_function("erfc")(x * -math.sqrt(0.5)),
    "softplus": _softplus,
    "log2": lambda x: scalar.log(x) * (1 / math.log(2)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: _divide(1, x),
    "rsqrt": lambda x: 1 / scalar.sqrt(x),
    "relu": lambda x: scalar.where(x <= 0, 0, x),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "conj": Scalar.conj,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
}


class Value:
    """It has Python's operators, and the functions in `FUNCTIONS`, as methods and through `__torch_function__`."""

    __slots__ = ("_scalar", "_common")

    def __init__(self, value: Scalar, common: DType) -> None:
        self._scalar, self._common = value, common

    def _apply(self, function: Callable[..., Scalar], *args: Any, **kwargs: Any) -> Value:
        """A bool or a real part joins arithmetic in the wider dtype beside it."""
        operands = [each._scalar if isinstance(each, Value) else _number(each) for each in (*args, *kwargs.values())]
        found = [each.dtype for each in operands if isinstance(each, Scalar)]
        found += (
            [self._common]
            * any(isinstance(x, int | float | complex) and type(x) is not bool for x in operands)
            * (set(found) == {dtypes.bool})
        )
        dtype = functools.reduce(dtypes.promote_types, found or [self._common])
        if any(
            isinstance(x, float | complex) and dtypes.OF_NUMBER[type(x)]._category > dtype._category for x in operands
        ):
            raise TypeError(f"a pointwise function that computes in {dtype} cannot use a constant of a wider kind")
        operands = [each.to(dtype) if isinstance(each, Scalar) else each for each in operands]
        return Value(
            function(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True))), self._common
        )

    def _where(self, input: Any, other: Any) -> Value:
        if self._scalar.dtype is not dtypes.bool:
            raise TypeError(f"where(): the condition must be a bool, not {self._scalar.dtype}")
        input = (
            input if isinstance(input, Value) else Value(scalar.constant(_number(input), self._common), self._common)
        )
        return self._apply(functools.partial(scalar.where, self._scalar), input, other)

    def where(self, condition: Value, other: Any) -> Value:
        return condition._where(self, other)

    real = property(lambda self: Value(self._scalar.real, self._common))
    imag = property(lambda self: Value(self._scalar.imag, self._common))

    def __getattr__(self, name: str) -> Any:
        if name not in FUNCTIONS:
            raise AttributeError(_unknown(name))
        return functools.partial(self._apply, FUNCTIONS[name], self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Value:
        name, kwargs = func.__name__, kwargs or {}
        if name == "where" and isinstance(args[0], Value):
            return args[0]._where(*args[1:], **kwargs)
        if name not in FUNCTIONS or (kwargs and name != "clamp"):
            raise TypeError(_unknown(name + "".join(f" with {key}=" for key in kwargs)))
        return next(x for x in (*args, *kwargs.values()) if isinstance(x, Value))._apply(
            FUNCTIONS[name], *args, **kwargs
        )

    def __bool__(self) -> bool:
        raise TypeError("a pointwise function cannot branch on an element: use torch.where, & and |")

    def __float__(self) -> float:
        raise TypeError("a pointwise function's elements are no Python numbers: use torch.exp, not math.exp")


def _number(value: Any) -> Any:
    if hasattr(value, "requires_grad"):
        raise TypeError("a pointwise function must get every tensor as an argument")
    return None if value is None else as_number(value)


def _unknown(name: str) -> str:
    return f"a pointwise function cannot use {name}. It has Python's operators, where, {', '.join(sorted(FUNCTIONS))}."


for _name, _function in _OPERATORS.items():
    setattr(Value, f"__{_name}__", lambda self, *other, f=_function: self._apply(f, self, *other))
    setattr(Value, f"__r{_name}__", lambda self, other, f=_function: self._apply(f, other, self))
