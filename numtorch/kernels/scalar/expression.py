"""Typed scalar expressions.

A scalar body is an ordinary Python function of `Scalar`s. Running it once records what it computes. Nothing converts
implicitly: both sides of an operator have one dtype, and a Python number takes the dtype of the other side.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.dtypes import Category, DType, Number

# Ops on complex numbers, written in terms of their parts. Printers therefore see real types only.
COMPLEX_RULES: dict[str, Callable[..., Scalar]] = {}

_COMPARISONS = ("eq", "ne", "lt", "le")
_ON_BOOLS = {"add": "or", "mul": "and"}


class UnsupportedDType(NotImplementedError):
    """A scalar body used an op that its dtype does not have."""


def _binary(op: str, *, swap: bool = False) -> Callable[[Scalar, Scalar | Number], Scalar]:
    def method(self: Scalar, other: Scalar | Number) -> Scalar:
        return apply(op, other, self) if swap else apply(op, self, other)

    return method


class Scalar:
    """One value in an expression: `op` applied to `operands`. `detail` is a constant's value, or an op's setting."""

    __slots__ = ("op", "dtype", "operands", "detail")

    def __init__(self, op: str, dtype: DType, operands: tuple[Scalar, ...] = (), detail: Any = None) -> None:
        self.op = op
        self.dtype = dtype
        self.operands = operands
        self.detail = detail

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Scalar:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Any) -> Scalar:  # type: ignore[override]
        return apply("ne", self, other)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __invert__(self) -> Scalar:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a scalar body cannot branch on its values; use `where`")

    @property
    def real(self) -> Scalar:
        return self.operands[0] if self.dtype.is_complex else self

    @property
    def imag(self) -> Scalar:
        return self.operands[1] if self.dtype.is_complex else constant(0, self.dtype)

    @property
    def parts(self) -> tuple[Scalar, ...]:
        """The real values that make up this one."""
        return self.operands if self.dtype.is_complex else (self,)

    def conj(self) -> Scalar:
        return make_complex(self.real, -self.imag) if self.dtype.is_complex else self

    def to(self, dtype: DType) -> Scalar:
        """Convert the value, as a C cast does. A complex number loses its imaginary part."""
        if dtype is self.dtype:
            return self
        if dtype.is_complex:
            return make_complex(self.real.to(dtype.to_real()), self.imag.to(dtype.to_real()))
        if dtype is dtypes.bool:
            return self.to(dtypes.compute_dtype(self.dtype)) != 0
        if self.dtype.is_complex:
            return self.real.to(dtype)
        if (dtype in dtypes.HALVES or self.dtype in dtypes.HALVES) and dtypes.float32 not in (dtype, self.dtype):
            return self.to(dtypes.float32).to(dtype)
        if self.dtype.is_floating_point and dtype._category is Category.INTEGER and dtype.itemsize < 4:
            return self.to(dtypes.int32).to(dtype)  # so that -1.0 wraps to 255 on every processor
        return Scalar("cast", dtype, (self,))

    def view(self, dtype: DType) -> Scalar:
        """The same bits as another dtype of the same size."""
        return Scalar("bitcast", dtype, (self,))


def constant(value: Number, dtype: DType) -> Scalar:
    if dtype.is_complex:
        return make_complex(constant(value.real, dtype.to_real()), constant(value.imag, dtype.to_real()))
    if dtype in dtypes.HALVES:
        return constant(value, dtypes.float32).to(dtype)
    return Scalar("constant", dtype, detail=(bool, int, float)[dtype._category](value.real))


def make_complex(real: Scalar, imag: Scalar) -> Scalar:
    return Scalar("complex", real.dtype.to_complex(), (real, imag))


def unify(*values: Scalar | Number) -> tuple[Scalar, ...]:
    """Give Python numbers the dtype of the Scalars beside them, which must agree."""
    found = {value.dtype for value in values if isinstance(value, Scalar)}
    if len(found) != 1:
        raise TypeError(f"scalar operands need one dtype, got {sorted(map(str, found))}; convert with `.to`")
    (dtype,) = found
    return tuple(value if isinstance(value, Scalar) else constant(value, dtype) for value in values)


def apply(op: str, *values: Scalar | Number) -> Scalar:
    operands = unify(*values)
    dtype = operands[0].dtype
    if dtype.is_complex:
        if op not in COMPLEX_RULES:
            raise UnsupportedDType(op)
        return COMPLEX_RULES[op](*operands)
    if op in _COMPARISONS:
        return Scalar(op, dtypes.bool, operands)
    if (dtype is dtypes.bool and op in ("sub", "neg", "abs", "div", "shl", "shr")) or (
        dtype.is_floating_point and op in ("and", "or", "xor", "shl", "shr")
    ):
        raise UnsupportedDType(op)
    return Scalar(_ON_BOOLS.get(op, op) if dtype is dtypes.bool else op, dtype, operands)


def where(condition: Scalar, chosen: Scalar | Number, otherwise: Scalar | Number) -> Scalar:
    """Select per element. Both sides are computed."""
    chosen, otherwise = unify(chosen, otherwise)
    if chosen.dtype.is_complex:
        return make_complex(*(where(condition, a, b) for a, b in zip(chosen.parts, otherwise.parts, strict=True)))
    return Scalar("select", chosen.dtype, (condition, chosen, otherwise))


def require(condition: Scalar, value: Scalar) -> Scalar:
    """`value`; but the kernel reports failure if `condition` is false for any element."""
    return Scalar("require", value.dtype, (condition, value))


def rarely(condition: Scalar, function: str, arguments: tuple[Scalar, ...], usual: Scalar) -> Scalar:
    """The C library's `function` where `condition` holds, else `usual`. Costs a branch when it never does."""
    return Scalar("rarely", usual.dtype, (condition, *arguments, usual), function)
