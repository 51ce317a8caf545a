"""What the primitives of `lang` compile to.

Each function here takes the Numba types of a call's arguments. It returns the result's type, and a function that
prints the LLVM instructions, given the arguments' values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from numba import types
from numba.core import cgutils
from numba.extending import lower_cast

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.jit import byte_products
from numtorch.kernels.jit.llvm_printer import (
    I8,
    I32,
    I64,
    Printer,
    call,
    counting,
    element_type,
    lanes_before,
    masked_load,
    masked_store,
    repeat,
    shuffle,
    traced,
)
from numtorch.kernels.jit.lowering import TARGET
from numtorch.kernels.jit.numba_types import DTYPES, NUMBER_TYPES, HalfType, StaticType, VectorType
from numtorch.kernels.scalar import Program, Scalar, fma, trace

Resolved = tuple[Any, Callable[..., Any]]
PRIMITIVES: dict[str, Callable[..., Resolved]] = {}
_ONE, _ZERO = StaticType(1), I64(0)


def _primitive(function: Callable[..., Resolved]) -> Callable[..., Resolved]:
    PRIMITIVES[function.__name__] = function
    return function


def _vector_of(pointer: Any, width: Any) -> VectorType:
    dtype = dtypes.compute_dtype(DTYPES[pointer.dtype])
    return VectorType(
        dtype, width.value[1] if isinstance(width.value, tuple) else TARGET.get().lanes(dtype) * width.value
    )


def _vector_pointer(builder: Builder, pointer: ir.Value, lanes: int) -> ir.Value:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


@functools.cache
def _conversion(source: DType, target: DType) -> Program:
    return trace(lambda value: value.to(target), [source])


def _converted(builder: Builder, value: ir.Value, source: DType, target: DType) -> ir.Value:
    return Printer(builder, value.type.count).print(_conversion(source, target), [(value,)])[0][0]


def _converted_number(builder: Builder, value: ir.Value, source: DType, target: DType) -> ir.Value:
    return builder.extract_element(_converted(builder, repeat(builder, value, 1), source, target), I32(0))


@lower_cast(HalfType, types.Float)
def _from_half(context: Any, builder: Builder, half: HalfType, to: Any, value: ir.Value) -> ir.Value:
    return context.cast(builder, _converted_number(builder, value, half.element, dtypes.float32), types.float32, to)


@lower_cast(types.Number, HalfType)
def _to_half(context: Any, builder: Builder, given: Any, half: HalfType, value: ir.Value) -> ir.Value:
    return _converted_number(builder, context.cast(builder, value, given, types.float32), dtypes.float32, half.element)


def apply_elementwise(body: Callable[..., Any], arguments: tuple[Any, ...]) -> Resolved:
    """Plain numbers take the dtype of the last vector among the arguments that is not a mask."""
    vectors = [argument for argument in arguments if isinstance(argument, VectorType)]
    dtype = ([dtypes.bool] + [vector.element for vector in vectors if vector.element is not dtypes.bool])[-1]
    program = traced(body, tuple(a.element if isinstance(a, VectorType) else dtype for a in arguments))
    result = VectorType(program.output_dtypes[0], max(vector.lanes for vector in vectors))

    def emit(context: Any, builder: Builder, *values: ir.Value) -> ir.Value:
        inputs = [
            (value if isinstance(given, VectorType) else context.cast(builder, value, given, NUMBER_TYPES[dtype]),)
            for given, value in zip(arguments, values, strict=True)
        ]
        return Printer(builder, result.lanes).print(program, inputs)[0][0]

    return result, emit


# Vectors


@_primitive
def lanes(pointer: Any, width: Any = _ONE) -> Resolved:
    return types.int64, lambda *_: I64(_vector_of(pointer, width).lanes)


@_primitive
def splat(value: Any, like: Any, width: Any = _ONE) -> Resolved:
    vector = _vector_of(like, width)
    return vector, lambda context, builder, x, *_: repeat(
        builder, context.cast(builder, x, value, NUMBER_TYPES[vector.element]), vector.lanes
    )


@_primitive
def lane_numbers(like: Any, width: Any = _ONE) -> Resolved:
    vector = _vector_of(like, width)
    return vector, lambda *_: counting(element_type(vector.element), vector.lanes)


@_primitive
def load(pointer: Any, width: Any = _ONE) -> Resolved:
    vector, stored = _vector_of(pointer, width), DTYPES[pointer.dtype]
    return vector, lambda _, builder, at, *__: _converted(
        builder, builder.load(_vector_pointer(builder, at, vector.lanes), align=1), stored, vector.element
    )


@_primitive
def load_masked(pointer: Any, count: Any, fill: Any, width: Any = _ONE) -> Resolved:
    (vector, emit_fill), stored = splat(fill, pointer, width), DTYPES[pointer.dtype]

    def emit(context: Any, builder: Builder, at: ir.Value, n: ir.Value, filler: ir.Value, *_: Any) -> ir.Value:
        rest = _converted(builder, emit_fill(context, builder, filler), vector.element, stored)
        source, mask = _vector_pointer(builder, at, vector.lanes), lanes_before(builder, n, vector.lanes)
        return _converted(builder, masked_load(builder, source, mask, rest), stored, vector.element)

    return vector, emit


def _if_whole(builder: Builder, count: ir.Value, vector: VectorType) -> Any:
    return builder.if_else(builder.icmp_signed(">=", count, I64(vector.lanes)), likely=True)


@_primitive
def load_first(pointer: Any, count: Any, fill: Any, width: Any = _ONE) -> Resolved:
    (vector, emit_whole), (_, emit_ragged) = load(pointer, width), load_masked(pointer, count, fill, width)

    def emit(context: Any, builder: Builder, at: ir.Value, n: ir.Value, filler: ir.Value, *_: Any) -> ir.Value:
        result = cgutils.alloca_once(builder, context.get_value_type(vector))
        with _if_whole(builder, n, vector) as (whole, ragged):
            with whole:
                builder.store(emit_whole(context, builder, at), result)
            with ragged:
                builder.store(emit_ragged(context, builder, at, n, filler), result)
        return builder.load(result)

    return vector, emit


def _stored_dtype(pointer: Any, vector: VectorType) -> DType:
    if _vector_of(pointer, _ONE).element is not vector.element:
        raise TypeError(f"cannot store a {vector} through a {pointer}")
    return DTYPES[pointer.dtype]


@_primitive
def store(pointer: Any, vector: Any) -> Resolved:
    stored = _stored_dtype(pointer, vector)
    return types.none, lambda _, builder, at, value: builder.store(
        _converted(builder, value, vector.element, stored), _vector_pointer(builder, at, vector.lanes), align=1
    )


@_primitive
def store_masked(pointer: Any, count: Any, vector: Any) -> Resolved:
    stored = _stored_dtype(pointer, vector)

    def emit(_: Any, builder: Builder, at: ir.Value, n: ir.Value, value: ir.Value) -> None:
        target, mask = _vector_pointer(builder, at, vector.lanes), lanes_before(builder, n, vector.lanes)
        masked_store(builder, target, mask, _converted(builder, value, vector.element, stored))

    return types.none, emit


@_primitive
def store_first(pointer: Any, count: Any, vector: Any) -> Resolved:
    emit_whole, emit_ragged = store(pointer, vector)[1], store_masked(pointer, count, vector)[1]

    def emit(context: Any, builder: Builder, at: ir.Value, n: ir.Value, value: ir.Value) -> None:
        with _if_whole(builder, n, vector) as (whole, ragged):
            with whole:
                emit_whole(context, builder, at, value)
            with ragged:
                emit_ragged(context, builder, at, n, value)

    return types.none, emit


def _fold_tuple(combine: Any, vectors: Any) -> Resolved:
    emit_pair = apply_elementwise(combine.typing_key.function, (vectors.dtype, vectors.dtype))[1]

    def emit(context: Any, builder: Builder, _: Any, given: ir.Value) -> ir.Value:
        values = cgutils.unpack_tuple(builder, given)
        while len(values) > 1:
            values = [*values[2:], emit_pair(context, builder, *values[:2])]
        return values[0]

    return vectors.dtype, emit


@_primitive
def fold(combine: Any, vector: Any) -> Resolved:
    if isinstance(vector, types.UniTuple):
        return _fold_tuple(combine, vector)
    program = traced(combine.typing_key.function, (vector.element, vector.element))

    def emit(_: Any, builder: Builder, __: Any, value: ir.Value) -> ir.Value:
        while half := value.type.count // 2:
            halves = [(shuffle(builder, value, value, range(start, start + half)),) for start in (0, half)]
            value = Printer(builder, half).print(program, halves)[0][0]
        return value

    return VectorType(vector.element, 1), emit


@_primitive
def first(vector: Any) -> Resolved:
    return NUMBER_TYPES[vector.element], lambda _, builder, value: builder.extract_element(value, I32(0))


@_primitive
def mask_bits(mask: Any) -> Resolved:
    return types.int64, lambda _, builder, value: builder.zext(builder.bitcast(value, ir.IntType(mask.lanes)), I64)


@_primitive
def lowest_bit(bits: Any) -> Resolved:
    return types.int64, lambda _, builder, value: builder.cttz(value, ir.IntType(1)(1))


def _add_bfloat16_pairs(a: Scalar, b: Scalar, total: Scalar) -> Scalar:
    for first_half, second_half in ((a << 16, b << 16), (a & -0x10000, b & -0x10000)):
        total = fma(first_half.view(dtypes.float32), second_half.view(dtypes.float32), total)
    return total


@_primitive
def multiply_add(a: Any, b: Any, total: Any) -> Resolved:
    if b.element is total.element:
        return apply_elementwise(fma, (a, b, total))

    def emit(_: Any, builder: Builder, pair: ir.Value, pairs: ir.Value, sums: ir.Value) -> ir.Value:
        if not TARGET.get().multiplies_bfloat16_pairs:
            program = traced(_add_bfloat16_pairs, (b.element, b.element, total.element))
            return Printer(builder, total.lanes).print(program, [(pair,), (pairs,), (sums,)])[0][0]
        as_halves = ir.VectorType(_BFloat(), 2 * total.lanes)
        factors = [builder.bitcast(each, as_halves) for each in (pairs, repeat(builder, pair, total.lanes))]
        name = "aarch64.neon.bfdot.v4f32.v8bf16" if total.lanes == 4 else "x86.avx512bf16.dpbf16ps.512"
        return call(builder, f"llvm.{name}", sums.type, [sums, *factors])

    return total, emit


class _BFloat(ir.Type):
    """LLVM has this type, and llvmlite lacks it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _dot(total: Any, are_nibbles: bool) -> Resolved:
    return total, lambda _, builder, unsigned, signed, sums: byte_products.add(
        builder,
        TARGET.get(),
        repeat(builder, unsigned, total.lanes),
        repeat(builder, signed, total.lanes),
        sums,
        are_nibbles,
    )


@_primitive
def dot_bytes(unsigned: Any, signed: Any, total: Any) -> Resolved:
    return _dot(total, False)


@_primitive
def dot_nibbles(unsigned: Any, signed: Any, total: Any) -> Resolved:
    return _dot(total, True)


@_primitive
def transposed(rows: Any) -> Resolved:
    size = len(rows)

    def emit(context: Any, builder: Builder, given: ir.Value) -> ir.Value:
        values, block = cgutils.unpack_tuple(builder, given), size // 2
        while block:  # swap the off-diagonal blocks, of ever smaller size
            for top in (index for index in range(size) if not index & block):
                pair = values[top], values[top + block]
                values[top] = shuffle(builder, *pair, [size + i - block if i & block else i for i in range(size)])
                values[top + block] = shuffle(
                    builder, *pair, [size + i if i & block else i + block for i in range(size)]
                )
            block //= 2
        return context.make_tuple(builder, rows, values)

    return rows, emit


def _shuffled_pair(vector: Any, order: list[int]) -> Resolved:
    result, halves = types.UniTuple(vector, 2), (order[: vector.lanes], order[vector.lanes :])
    return result, lambda context, builder, a, b: context.make_tuple(
        builder, result, [shuffle(builder, a, b, half) for half in halves]
    )


@_primitive
def interleaved(evens: Any, odds: Any) -> Resolved:
    return _shuffled_pair(evens, [i // 2 + i % 2 * evens.lanes for i in range(2 * evens.lanes)])


@_primitive
def deinterleaved(low: Any, high: Any) -> Resolved:
    return _shuffled_pair(low, [*range(0, 2 * low.lanes, 2), *range(1, 2 * low.lanes, 2)])


def _weighted_sum(factors: tuple[float, ...], values: tuple[Scalar, ...]) -> Scalar:
    (factor, total), *rest = sorted(
        (each for each in zip(factors, values, strict=True) if each[0]), key=lambda each: each[0] != 1
    )
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else total - value if factor == -1 else fma(value, factor, total)
    return total


@_primitive
def combinations(matrix: Any, vectors: Any) -> Resolved:
    vector, result = vectors.dtype, types.UniTuple(vectors.dtype, len(matrix.value))

    def emit(context: Any, builder: Builder, _: Any, given: ir.Value) -> ir.Value:
        inputs = [(value,) for value in cgutils.unpack_tuple(builder, given)]
        program = trace(
            lambda *values: tuple(_weighted_sum(row, values) for row in matrix.value), [vector.element] * len(inputs)
        )
        return context.make_tuple(
            builder, result, [each for (each,) in Printer(builder, vector.lanes).print(program, inputs)]
        )

    return result, emit


def _numbers(count: int) -> Resolved:
    result = types.UniTuple(types.int64, count)
    return result, lambda context, builder, _: context.make_tuple(builder, result, list(map(I64, range(count))))


@_primitive
def numbers(count: Any) -> Resolved:
    if isinstance(count, types.UniTuple):
        return _numbers(len(count))
    return _numbers(count.value if isinstance(count.value, int) else len(count.value[0]))


@_primitive
def zipped(tuples: Any) -> Resolved:
    row = types.UniTuple(tuples.dtype.dtype, len(tuples))
    result = types.UniTuple(row, len(tuples.dtype))

    def emit(context: Any, builder: Builder, given: ir.Value) -> ir.Value:
        columns = [cgutils.unpack_tuple(builder, each) for each in cgutils.unpack_tuple(builder, given)]
        return context.make_tuple(
            builder, result, [context.make_tuple(builder, row, each) for each in zip(*columns, strict=True)]
        )

    return result, emit


@_primitive
def lane_indices(like: Any) -> Resolved:
    return _numbers(_vector_of(like, _ONE).lanes)


@_primitive
def prefetch(pointer: Any) -> Resolved:
    for_reading, keep_close, as_data = I32(0), I32(3), I32(1)
    return types.none, lambda _, builder, at: call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        [builder.bitcast(at, I8.as_pointer()), for_reading, keep_close, as_data],
    )


# Generated loops


@_primitive
def run(body: Any, *_: Any) -> Resolved:
    return types.int64, lambda _, builder, __, at, steps, index, stop=_ZERO: call(
        builder, body.symbol, I64, [at, steps, index, stop]
    )


@_primitive
def lane_count(body: Any) -> Resolved:
    return types.int64, lambda _, builder, __: call(builder, body.symbol + ".lanes", I64, [])


@_primitive
def advance(at: Any, strides: Any, count: Any) -> Resolved:
    def emit(context: Any, builder: Builder, addresses: ir.Value, distances: ir.Value, times: ir.Value) -> ir.Value:
        moved = []
        for i, address in enumerate(cgutils.unpack_tuple(builder, addresses)):
            in_memory = isinstance(strides, types.CPointer)
            stride = (
                builder.load(builder.gep(distances, [I64(i)])) if in_memory else builder.extract_value(distances, i)
            )
            moved.append(builder.add(address, builder.mul(stride, times)))
        return context.make_tuple(builder, at, moved)

    return at, emit


# Memory and threads


@_primitive
def as_pointer(address: Any, dtype: Any) -> Resolved:
    result = types.CPointer(NUMBER_TYPES[dtype.value])
    return result, lambda context, builder, value, _: builder.inttoptr(value, context.get_value_type(result))


@_primitive
def address_of(pointer: Any) -> Resolved:
    return types.int64, lambda _, builder, value: builder.ptrtoint(value, I64)


@_primitive
def stack_words(count: Any) -> Resolved:
    def emit(_: Any, builder: Builder, __: Any) -> ir.Value:
        with builder.goto_entry_block():
            return builder.alloca(I64, size=count.value)

    return types.CPointer(types.int64), emit


@_primitive
def as_int(value: Any) -> Resolved:
    return types.int64, lambda context, builder, number: context.cast(builder, number, value, types.int64)


@_primitive
def as_float(value: Any) -> Resolved:
    return types.float64, lambda context, builder, number: context.cast(builder, number, value, types.float64)


@_primitive
def float_bits(value: Any) -> Resolved:
    return types.int64, lambda _, builder, number: builder.bitcast(number, I64)


@_primitive
def call_address(function: Any, *arguments: Any) -> Resolved:
    pointer = ir.FunctionType(I64, [I64] * len(arguments)).as_pointer()
    return types.int64, lambda _, builder, address, *values: builder.call(builder.inttoptr(address, pointer), values)


@_primitive
def atomic_load(pointer: Any) -> Resolved:
    return types.int64, lambda _, builder, at: builder.load_atomic(at, "seq_cst", 8)


@_primitive
def atomic_add(pointer: Any, value: Any) -> Resolved:
    return types.int64, lambda _, builder, at, amount: builder.atomic_rmw("add", at, amount, "seq_cst")


@_primitive
def atomic_swap(pointer: Any, value: Any) -> Resolved:
    return types.int64, lambda _, builder, at, new: builder.atomic_rmw("xchg", at, new, "seq_cst")


@_primitive
def pause() -> Resolved:
    # On Arm, `yield` is free and so does not slow a spin; `isb` does.
    name, arguments = (
        ("llvm.x86.sse2.pause", []) if TARGET.get().triple.startswith("x86") else ("llvm.aarch64.isb", [I32(15)])
    )
    return types.none, lambda _, builder: call(builder, name, ir.VoidType(), arguments)
