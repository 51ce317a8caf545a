"""What the primitives of `lang` compile to.

Each function here takes the Numba types of a call's arguments. It returns the result's type, and a function that
prints the LLVM instructions, given the arguments' values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from numba import types
from numba.core import cgutils

from numtorch import dtypes
from numtorch.kernels.jit.llvm_printer import I8, I32, I64, Printer, call, element_type, mangle, repeat, shuffle, traced
from numtorch.kernels.jit.lowering import TARGET
from numtorch.kernels.jit.numba_types import DTYPES, NUMBER_TYPES, StaticType, VectorType

Resolved = tuple[Any, Callable[..., Any]]
PRIMITIVES: dict[str, Callable[..., Resolved]] = {}
_ONE = StaticType(1)


def _primitive(function: Callable[..., Resolved]) -> Callable[..., Resolved]:
    PRIMITIVES[function.__name__] = function
    return function


def _vector_of(pointer: Any, width: Any) -> VectorType:
    dtype = DTYPES[pointer.dtype]
    return VectorType(
        dtype, width.value[1] if isinstance(width.value, tuple) else TARGET.get().lanes(dtype) * width.value
    )


def _vector_pointer(builder: Builder, pointer: ir.Value, lanes: int) -> ir.Value:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def _counting(element: ir.Type, lanes: int) -> ir.Value:
    return ir.VectorType(element, lanes)([element(lane) for lane in range(lanes)])


def _lanes_before(builder: Builder, count: ir.Value, lanes: int) -> ir.Value:
    """A mask, for a count below `lanes`."""
    clamped = builder.trunc(call(builder, "llvm.smax.i64", I64, [count, I64(0)]), I32)
    return builder.icmp_signed("<", _counting(I32, lanes), repeat(builder, clamped, lanes))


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
        builder, context.cast(builder, x, value, like.dtype), vector.lanes
    )


@_primitive
def lane_numbers(like: Any, width: Any = _ONE) -> Resolved:
    vector = _vector_of(like, width)
    return vector, lambda *_: _counting(element_type(vector.element), vector.lanes)


@_primitive
def load(pointer: Any, width: Any = _ONE) -> Resolved:
    vector = _vector_of(pointer, width)
    return vector, lambda _, builder, at, *__: builder.load(_vector_pointer(builder, at, vector.lanes), align=1)


@_primitive
def load_first(pointer: Any, count: Any, fill: Any, width: Any = _ONE) -> Resolved:
    vector = _vector_of(pointer, width)

    def emit(context: Any, builder: Builder, at: ir.Value, n: ir.Value, filler: ir.Value, *_: Any) -> ir.Value:
        source = _vector_pointer(builder, at, vector.lanes)
        rest = repeat(builder, context.cast(builder, filler, fill, pointer.dtype), vector.lanes)
        result = cgutils.alloca_once(builder, rest.type)
        with builder.if_else(builder.icmp_signed(">=", n, I64(vector.lanes)), likely=True) as (whole, ragged):
            with whole:
                builder.store(builder.load(source, align=1), result)
            with ragged:
                arguments = [source, _lanes_before(builder, n, vector.lanes), rest]
                builder.store(call(builder, f"llvm.masked.load.{mangle(rest.type)}.p0", rest.type, arguments), result)
        return builder.load(result)

    return vector, emit


def _check_element(pointer: Any, vector: VectorType) -> None:
    if DTYPES[pointer.dtype] is not vector.element:
        raise TypeError(f"cannot store a {vector} through a {pointer}")


@_primitive
def store(pointer: Any, vector: Any) -> Resolved:
    _check_element(pointer, vector)
    return types.none, lambda _, builder, at, value: builder.store(
        value, _vector_pointer(builder, at, vector.lanes), align=1
    )


@_primitive
def store_first(pointer: Any, count: Any, vector: Any) -> Resolved:
    _check_element(pointer, vector)

    def emit(_: Any, builder: Builder, at: ir.Value, n: ir.Value, value: ir.Value) -> None:
        target = _vector_pointer(builder, at, vector.lanes)
        with builder.if_else(builder.icmp_signed(">=", n, I64(vector.lanes)), likely=True) as (whole, ragged):
            with whole:
                builder.store(value, target, align=1)
            with ragged:
                arguments = [value, target, _lanes_before(builder, n, vector.lanes)]
                call(builder, f"llvm.masked.store.{mangle(value.type)}.p0", ir.VoidType(), arguments)

    return types.none, emit


@_primitive
def fold(combine: Any, vector: Any) -> Resolved:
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
def transpose_square(target: Any, target_stride: Any, source: Any, source_stride: Any) -> Resolved:
    size = _vector_of(source, _ONE).lanes

    def emit(_: Any, builder: Builder, to: ir.Value, to_stride: ir.Value, at: ir.Value, at_stride: ir.Value) -> None:
        def row(start: ir.Value, stride: ir.Value, index: int) -> ir.Value:
            return _vector_pointer(builder, builder.gep(start, [builder.mul(stride, I64(index))]), size)

        rows = [builder.load(row(at, at_stride, index), align=1) for index in range(size)]
        block = size // 2
        while block:  # swap the off-diagonal blocks, of ever smaller size
            for top in (index for index in range(size) if not index & block):
                pair = rows[top], rows[top + block]
                rows[top] = shuffle(builder, *pair, [size + i - block if i & block else i for i in range(size)])
                rows[top + block] = shuffle(builder, *pair, [size + i if i & block else i + block for i in range(size)])
            block //= 2
        for index, value in enumerate(rows):
            builder.store(value, row(to, to_stride, index), align=1)

    return types.none, emit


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
    return types.int64, lambda _, builder, __, *where: call(builder, body.symbol, I64, where)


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
