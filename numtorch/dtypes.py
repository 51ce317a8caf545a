"""Scalar types, and PyTorch's rules for combining them."""

from __future__ import annotations

import builtins
import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

Number = builtins.bool | int | float | complex


class Category(enum.IntEnum):
    """Kinds of number. Each can represent the kinds before it."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3


class DType:
    """The type of a tensor's elements. There is one instance per type."""

    __slots__ = ("_name", "_category", "itemsize", "is_signed", "is_floating_point", "is_complex")
    _name: str
    _category: Category
    itemsize: int
    is_signed: builtins.bool
    is_floating_point: builtins.bool
    is_complex: builtins.bool

    def __init__(self, name: str, category: Category, itemsize: int, is_signed: builtins.bool = True) -> None:
        fields = name, category, itemsize, is_signed, category is Category.FLOATING, category is Category.COMPLEX
        for slot, value in zip(self.__slots__, fields, strict=True):
            object.__setattr__(self, slot, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"the attributes of {self} cannot be changed")

    def __repr__(self) -> str:
        return f"torch.{self._name}"

    def __reduce__(self) -> str:
        return self._name

    def to_real(self) -> DType:
        """The type of the real part."""
        return {complex32: float16, complex64: float32, complex128: float64}.get(self, self)

    def to_complex(self) -> DType:
        """The complex type whose parts can hold this floating-point type."""
        if self._category < Category.FLOATING or self in FLOAT8:
            raise RuntimeError(f"to_complex(): {self} has no complex counterpart")
        return {float16: complex32, float64: complex128}.get(self.to_real(), complex64)


bool = DType("bool", Category.BOOL, 1, is_signed=False)
uint8 = DType("uint8", Category.INTEGER, 1, is_signed=False)
uint16 = DType("uint16", Category.INTEGER, 2, is_signed=False)
uint32 = DType("uint32", Category.INTEGER, 4, is_signed=False)
uint64 = DType("uint64", Category.INTEGER, 8, is_signed=False)
int8 = DType("int8", Category.INTEGER, 1)
int16 = DType("int16", Category.INTEGER, 2)
int32 = DType("int32", Category.INTEGER, 4)
int64 = DType("int64", Category.INTEGER, 8)
float16 = DType("float16", Category.FLOATING, 2)
bfloat16 = DType("bfloat16", Category.FLOATING, 2)
float32 = DType("float32", Category.FLOATING, 4)
float64 = DType("float64", Category.FLOATING, 8)
complex32 = DType("complex32", Category.COMPLEX, 4)
complex64 = DType("complex64", Category.COMPLEX, 8)
complex128 = DType("complex128", Category.COMPLEX, 16)
float8_e4m3fn = DType("float8_e4m3fn", Category.FLOATING, 1)
float8_e5m2 = DType("float8_e5m2", Category.FLOATING, 1)
float8_e4m3fnuz = DType("float8_e4m3fnuz", Category.FLOATING, 1)
float8_e5m2fnuz = DType("float8_e5m2fnuz", Category.FLOATING, 1)
float8_e8m0fnu = DType("float8_e8m0fnu", Category.FLOATING, 1, is_signed=False)


class Float8Format(NamedTuple):
    mantissa: int  # in bits
    bias: int
    largest: int  # the code of the greatest finite value
    overflow: int  # the code that greater values get: that same one, infinity or NaN


FLOAT8 = {
    float8_e4m3fn: Float8Format(3, 7, 0x7E, 0x7E),
    float8_e5m2: Float8Format(2, 15, 0x7B, 0x7C),
    float8_e4m3fnuz: Float8Format(3, 8, 0x7F, 0x80),
    float8_e5m2fnuz: Float8Format(2, 16, 0x7F, 0x80),
    float8_e8m0fnu: Float8Format(0, 127, 0xFE, 0xFF),
}
NARROW = (complex32, *FLOAT8)  # these are for storing and converting, and most ops refuse them
WIDE_UNSIGNED = (uint16, uint32, uint64)
ALL = (  # but the narrow ones
    bool, uint8, *WIDE_UNSIGNED, int8, int16, int32, int64, float16, bfloat16, float32, float64, complex64, complex128,
)  # fmt: skip
BY_NAME = {dtype._name: dtype for dtype in (*ALL, *NARROW)}
HALVES = (float16, bfloat16)
# The type that holds a Python number without loss.
OF_NUMBER: dict[type, DType] = {builtins.bool: bool, int: int64, float: float64, complex: complex128}

_default = float32
ON_DEFAULT_CHANGE: list[Callable[[], None]] = []


def get_default_dtype() -> DType:
    """The dtype that Python floats and factory functions get."""
    return _default


def set_default_dtype(d: DType) -> None:
    """Set the dtype that Python floats and factory functions get."""
    global _default
    if not isinstance(d, DType) or d not in MANTISSA_BITS:
        raise TypeError(f"set_default_dtype(): expected a floating-point dtype of 16 bits or more, got {d!r}")
    _default = d
    for callback in ON_DEFAULT_CHANGE:
        callback()


def default_for(category: Category) -> DType:
    """The dtype that a Python number of this kind gets when nothing else decides."""
    return (bool, int64, _default, _default.to_complex())[category]


class LackingDType:
    """A dtype of PyTorch's that no tensor here can have."""

    def __init__(self, name: str, message: str) -> None:
        self.name, self.message = name, message

    def __repr__(self) -> str:
        return f"torch.{self.name}"


qint8 = LackingDType("qint8", "numtorch has no quantised tensors: qint8 is only for quantize_dynamic()")


def as_dtype(value: DType | type) -> DType:
    """A `dtype=` argument: a dtype, or the Python type that stands for one."""
    if isinstance(value, DType):
        return value
    if isinstance(value, type) and value in OF_NUMBER:
        return OF_NUMBER[value]
    if isinstance(value, LackingDType):
        raise NotImplementedError(value.message)
    raise TypeError(f"argument 'dtype' must be a dtype, not {type(value).__name__}")


def compute_dtype(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` runs in: halves are stored in 16 bits and computed in 32."""
    return float32 if dtype in HALVES else complex64 if dtype is complex32 else dtype


def promote_types(type1: DType, type2: DType) -> DType:
    """The smallest dtype that is no smaller, and of no lower kind, than either argument."""
    low, high = sorted((type1, type2), key=lambda dtype: (dtype._category, dtype.itemsize))
    is_unsigned = not high.is_floating_point and (low in WIDE_UNSIGNED or high in WIDE_UNSIGNED)
    if low is not high and (is_unsigned or low in FLOAT8 or high in FLOAT8):
        raise RuntimeError(f"{type1} and {type2} have no common dtype; convert one of them with to()")
    if high.is_complex and low.is_floating_point:
        return promote_types(high.to_real(), low).to_complex()
    if low is not high and (low._category, low.itemsize) == (high._category, high.itemsize):
        return float32 if high.is_floating_point else int16  # the two halves, or int8 with uint8
    return high


def can_cast(from_: DType, to: DType) -> builtins.bool:
    """Whether a result of one dtype may be stored in another: never into a lower kind."""
    return from_._category <= to._category


class Priority(enum.IntEnum):
    """How much an operand counts in promotion. A lower one matters only if its kind is higher."""

    NUMBER = 0
    ZERO_DIM = 1
    DIMENSIONED = 2


def common_dtype(operands: Iterable[tuple[DType, Priority]]) -> DType:
    """The dtype in which operands meet."""
    by_priority: dict[Priority, DType] = {}
    for dtype, priority in operands:
        if priority is Priority.NUMBER:
            dtype = default_for(dtype._category)
        by_priority[priority] = promote_types(by_priority.get(priority, dtype), dtype)
    result = bool
    for _, dtype in sorted(by_priority.items()):
        if dtype._category >= result._category:
            result = dtype
        elif dtype.is_floating_point:
            result = dtype.to_complex()
    return result


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and greatest value of an integer or bool dtype."""
    bits = 1 if dtype is bool else 8 * dtype.itemsize
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype.is_signed else (0, 2**bits - 1)


MANTISSA_BITS = {float16: 10, bfloat16: 7, float32: 23, float64: 52}


def exponent_bias(dtype: DType) -> int:
    return 2 ** (8 * dtype.itemsize - MANTISSA_BITS[dtype] - 2) - 1


class finfo:
    """The limits of a floating-point dtype."""

    def __init__(self, type: DType | type | None = None) -> None:
        real = as_dtype(type or _default).to_real()
        if not real.is_floating_point:
            raise TypeError(f"finfo() needs a floating-point dtype, got {real}; use iinfo")
        if real in FLOAT8:
            mantissa, bias, largest, _ = FLOAT8[real]
        else:
            mantissa, bias = MANTISSA_BITS[real], exponent_bias(real)
            largest = ((2 * bias + 1) << mantissa) - 1
        exponent, fraction = divmod(largest, 2**mantissa)
        self.dtype, self.bits = real._name, 8 * real.itemsize
        self.max = (1 + fraction / 2**mantissa) * 2.0 ** (exponent - bias)
        self.tiny = self.smallest_normal = 2.0 ** ((mantissa > 0) - bias)
        self.min = -self.max if real.is_signed else self.tiny
        self.eps = 0.125 if real is float8_e5m2fnuz else 2.0**-mantissa  # PyTorch gives half of that one's true step
        self.resolution = 10.0 ** -(mantissa * 3 // 10)

    def __repr__(self) -> str:
        names = ("resolution", "min", "max", "eps", "smallest_normal", "tiny")
        return f"finfo({', '.join(f'{name}={getattr(self, name):g}' for name in names)}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype."""

    def __init__(self, type: DType | type) -> None:
        dtype = as_dtype(type)
        if dtype._category is not Category.INTEGER:
            raise TypeError(f"iinfo() needs an integer dtype, got {dtype}")
        self.dtype = dtype._name
        self.bits = 8 * dtype.itemsize
        self.min, self.max = integer_range(dtype)

    def __repr__(self) -> str:
        return f"iinfo(min={self.min:g}, max={self.max:g}, dtype={self.dtype})"
