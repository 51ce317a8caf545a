"""What a user's pointwise function is given in the place of tensors: one element of each.

What it does with them is recorded for no particular dtype, with its numbers set apart, and evaluated for each dtype.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.core.entry_points import as_number
from numtorch.dtypes import Category, DType
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_MULTIPLIED = range(-16, 17)  # the exponents of the powers that are worked out as products


def _power(base: Any, exponent: Any) -> Scalar:
    if isinstance(exponent, Scalar) or exponent not in _MULTIPLIED:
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


class _Number(NamedTuple):
    """Which of the expression's numbers."""

    place: int
    kind: type


class _Fixed(NamedTuple):
    """A constant that decides what code is made."""

    text: str  # because 1 == 1.0 == True
    value: Any


class _Step(NamedTuple):
    function: Callable[..., Scalar]
    operands: tuple[Any, ...]  # an int stands for an input, or past those for an earlier step
    names: tuple[str, ...]  # of the last operands


Form = tuple[tuple[_Step, ...], Any]  # the steps, and the operand that is the result


def _where(condition: Scalar, input: Any, other: Any) -> Scalar:
    if condition.dtype is not dtypes.bool:
        raise TypeError(f"where(): the condition must be a bool, not {condition.dtype}")
    return scalar.where(condition, input, other)


def _even_at_a_tie(extreme: Callable[..., Scalar], a: Any, b: Any) -> Scalar:
    """For a gradient, of which each side then gets half."""
    a, b = scalar.expression.unify(a, b)
    return scalar.where(a == b, a * 0.5 + b * 0.5, extreme(a, b)) if a.dtype.is_floating_point else extreme(a, b)


def _evaluated(step: _Step, operands: list[Any], common: DType) -> Scalar:
    """A bool or a real part joins arithmetic in the wider dtype beside it."""
    condition = [operands.pop(0)] if step.function is _where else []
    if condition and not isinstance(operands[0], Scalar):
        operands[0] = scalar.constant(operands[0], common)
    found = [each.dtype for each in operands if isinstance(each, Scalar)]
    if set(found) == {dtypes.bool} and any(type(each) in (int, float, complex) for each in operands):
        found.append(common)
    dtype = functools.reduce(dtypes.promote_types, found or [common])
    if any(isinstance(x, float | complex) and dtypes.OF_NUMBER[type(x)]._category > dtype._category for x in operands):
        raise TypeError(f"a pointwise function that computes in {dtype} cannot use a constant of a wider kind")
    operands = [*condition, *(each.to(dtype) if isinstance(each, Scalar) else each for each in operands)]
    count = len(operands) - len(step.names)
    return step.function(*operands[:count], **dict(zip(step.names, operands[count:], strict=True)))


def evaluate(form: Form, elements: Sequence[Scalar], numbers: Sequence[Any], splits_ties: bool) -> Scalar:
    values, common = list(elements), elements[0].dtype

    def value_of(operand: Any) -> Any:
        if type(operand) is int:
            return values[operand]
        return operand.value if type(operand) is _Fixed else numbers[operand.place]

    for step in form[0]:
        if splits_ties and step.function in (FUNCTIONS["maximum"], FUNCTIONS["minimum"]):
            step = step._replace(function=functools.partial(_even_at_a_tie, step.function))
        values.append(_evaluated(step, [*map(value_of, step.operands)], common))
    result = value_of(form[1])
    return result if isinstance(result, Scalar) else scalar.constant(result, common)


class _Recording:
    def __init__(self, arity: int) -> None:
        self._arity = arity
        self.steps: list[_Step] = []
        self.numbers: list[Any] = []

    def operand(self, value: Any, is_exponent: bool = False) -> Any:
        if isinstance(value, Value):
            return value._place
        number = _number(value)
        is_huge = type(number) is int and abs(number) >= 2**63
        if type(number) not in (int, float) or is_huge or (is_exponent and number in _MULTIPLIED):
            return _Fixed(repr(number), number)
        self.numbers.append(number)
        return _Number(len(self.numbers) - 1, type(number))

    def add(self, function: Callable[..., Scalar], *args: Any, **kwargs: Any) -> Value:
        given = enumerate((*args, *kwargs.values()))
        operands = tuple(self.operand(each, function is _power and place == 1) for place, each in given)
        self.steps.append(_Step(function, operands, tuple(kwargs)))
        return Value(self, self._arity + len(self.steps) - 1)


def record(name: str, function: Callable[..., Any], arity: int, settings: dict[str, Any]) -> tuple[Form, list[Any]]:
    recording = _Recording(arity)
    result = function(*(Value(recording, place) for place in range(arity)), **settings)
    if not isinstance(result, Value | int | float | complex):
        raise TypeError(f"{name}(): a pointwise function must return one value, not {type(result).__name__}")
    return (tuple(recording.steps), recording.operand(result)), recording.numbers


class Value:
    """It has Python's operators, and the functions in `FUNCTIONS`, as methods and through `__torch_function__`."""

    __slots__ = ("_recording", "_place")

    def __init__(self, recording: _Recording, place: int) -> None:
        self._recording, self._place = recording, place

    def _apply(self, function: Callable[..., Scalar], *args: Any, **kwargs: Any) -> Value:
        return self._recording.add(function, *args, **kwargs)

    def _where(self, input: Any, other: Any) -> Value:
        return self._apply(_where, self, input, other)

    def where(self, condition: Value, other: Any) -> Value:
        return condition._where(self, other)

    real = property(lambda self: self._apply(FUNCTIONS["real"], self))
    imag = property(lambda self: self._apply(FUNCTIONS["imag"], self))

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
