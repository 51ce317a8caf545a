"""The 8-bit floating-point formats, which no device computes in.

A scalar body may move, convert and compare such values. `lowered` rewrites its program to do that on their bytes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from numtorch.dtypes import FLOAT8, DType, float8_e5m2, float8_e8m0fnu, float16, float32, int16, int32, uint8
from numtorch.kernels.scalar import Program, Scalar, UnsupportedDType, at_most, constant, isnan, rint, trace, where
from numtorch.kernels.scalar.expression import make_complex

_MANTISSA, _BIAS = 23, 127  # of float32
_SIGN = 0x80  # a format that has no negative zero uses this code for NaN
_SIGNALLING_NAN, _QUIET_NAN = 0x7F800001, 0x7FF00000
_COMPARISONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {"eq": operator.eq, "ne": operator.ne}


def stored_as(dtype: DType) -> DType:
    return uint8 if dtype in FLOAT8 else dtype


def decoded(byte: Scalar, dtype: DType) -> Scalar:
    """The float32 that a byte stands for."""
    code, (mantissa, bias, _, _) = byte.to(int32), FLOAT8[dtype]
    if dtype is float8_e5m2:  # the upper half of a float16
        return (code << 8).to(int16).view(float16).to(float32)
    if dtype is float8_e8m0fnu:
        bits = where(code == 0, 1 << (_MANTISSA - 1), code << _MANTISSA)
        return where(code == 0xFF, _SIGNALLING_NAN, bits).view(float32)
    size, sign = code & 0x7F, (code & _SIGN) << 24
    subnormal = (size.to(float32) * 2.0 ** (1 - bias - mantissa)).view(int32)
    bits = where(size < 1 << mantissa, subnormal, (size << (_MANTISSA - mantissa)) + ((_BIAS - bias) << _MANTISSA))
    if FLOAT8[dtype].overflow == _SIGN:
        return where(code == _SIGN, _SIGNALLING_NAN, bits | sign).view(float32)
    return (where(size == 0x7F, _QUIET_NAN, bits) | sign).view(float32)


def encoded(value: Scalar, dtype: DType) -> Scalar:
    """The byte that is nearest to a float32. A tie goes to the even one, or up where there is no mantissa."""
    bits, (mantissa, bias, largest, overflow) = value.view(int32), FLOAT8[dtype]
    size, shift = bits & 0x7FFFFFFF, _MANTISSA - mantissa
    half = 1 << (shift - 1)
    if dtype is float8_e8m0fnu:
        return where(size == half, 0, (at_most(size, 0xFF << _MANTISSA) + half) >> shift).to(uint8)
    normal = (size - ((_BIAS - bias) << _MANTISSA) + (half - 1) + ((size >> shift) & 1)) >> shift
    is_subnormal = size < (_BIAS - bias + 1) << _MANTISSA
    steps = rint(where(is_subnormal, abs(value), 0) * 2.0 ** (bias + mantissa - 1)).to(int32)
    code, sign = where(is_subnormal, steps, where(normal > largest, overflow, normal)), (bits >> 24) & _SIGN
    if overflow == _SIGN:
        return where(code == 0, 0, code | sign).to(uint8)
    return (where(isnan(value), 0x7F, code) | sign).to(uint8)


def lowered(program: Program, input_dtypes: Sequence[DType]) -> Program:
    """The same program with uint8 in the place of each float8. Arithmetic that PyTorch lacks is unsupported."""
    instructions = program.instructions

    def body(*inputs: Scalar) -> tuple[Scalar, ...]:
        values: list[Scalar] = []

        def wide(place: int) -> Scalar:
            op, dtype, _, detail = instructions[place]
            if dtype not in FLOAT8:
                return values[place]
            return constant(float(detail), float32) if op == "constant" else decoded(values[place], dtype)

        for op, dtype, places, detail in instructions:
            operands, sources = tuple(values[place] for place in places), [instructions[place] for place in places]
            if op == "input":
                value = inputs[detail[0]].parts[detail[1]]
            elif op in ("select", "require") or not any(
                each in FLOAT8 for each in (dtype, *(s.dtype for s in sources))
            ):
                value = Scalar(op, stored_as(dtype), operands, detail)
            elif op == "constant":
                value = encoded(constant(float(detail), float32), dtype)
            elif op == "cast":
                value = encoded(wide(places[0]).to(float32), dtype) if dtype in FLOAT8 else wide(places[0]).to(dtype)
            elif op in _COMPARISONS:
                value = _COMPARISONS[op](*map(wide, places))
            elif op == "abs":
                value = encoded(abs(wide(places[0])), dtype)
            elif op == "mul" and all(source.op == "input" for source in sources):
                value = encoded(wide(places[0]) * wide(places[1]), dtype)
            else:
                raise UnsupportedDType(op)
            values.append(value)
        joined = ([values[place] for place in places] for places in program.outputs)
        return tuple(make_complex(*parts) if len(parts) == 2 else parts[0] for parts in joined)

    return trace(body, [stored_as(dtype) for dtype in input_dtypes])
