"""Teach Numba to call the `Native` functions of `lang`, and the operators of vectors and pointers."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import lower_builtin, typeof_impl

from numtorch.kernels.jit.intrinsics import PRIMITIVES, Resolved, apply_elementwise
from numtorch.kernels.jit.lang import Native
from numtorch.kernels.jit.llvm_printer import I32, I64, call
from numtorch.kernels.jit.lowering import call_lowered, lower
from numtorch.kernels.jit.numba_types import StaticType, VectorType

_C_TYPES = {
    "int": (types.int64, I64),
    "Address": (types.int64, I64),
    "CInt": (types.int32, I32),
    "float": (types.float64, ir.DoubleType()),
    "None": (types.none, ir.VoidType()),
}
_VECTOR_OPERATORS = ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift")
_VECTOR_TESTS = ("lt", "le", "gt", "ge", "eq", "ne")


def _call_routine(native: Native, arguments: tuple[Any, ...]) -> Resolved:
    lowered = lower(native.function, arguments, inline=native.kind == "routine")
    return lowered.signature.return_type, lambda context, builder, *values: call_lowered(
        context, builder, lowered, list(values)
    )


def _call_foreign(native: Native, arguments: tuple[Any, ...]) -> Resolved:
    declared = inspect.signature(native.function)
    wanted = [_C_TYPES[parameter.annotation][0] for parameter in declared.parameters.values()]
    result, llvm_result = _C_TYPES[declared.return_annotation]

    def emit(context: Any, builder: ir.IRBuilder, *values: ir.Value) -> Any:
        converted = [
            builder.ptrtoint(value, I64)
            if isinstance(given, types.CPointer)
            else context.cast(builder, value, given, to)
            for value, given, to in zip(values, arguments, wanted, strict=True)
        ]
        return call(builder, native.function.__name__, llvm_result, converted)

    return result, emit


def _unrolled(function: Any, *arguments: Any) -> Resolved:
    spread = [type(argument) is types.UniTuple for argument in arguments]
    (count,) = {len(argument) for argument in itertools.compress(arguments, spread)}
    each = tuple(
        argument.dtype if is_spread else argument for argument, is_spread in zip(arguments, spread, strict=True)
    )
    returned, emit_one = _resolve(function.typing_key, each)
    result = returned if returned == types.none else types.UniTuple(returned, count)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, *values: ir.Value) -> Any:
        columns = [
            cgutils.unpack_tuple(builder, value) if is_spread else [value] * count
            for value, is_spread in zip(values, spread, strict=True)
        ]
        results = [emit_one(context, builder, *given) for given in zip(*columns, strict=True)]
        return None if result == types.none else context.make_tuple(builder, result, results)

    return result, emit


def _fitted(function: Any, choices: Any, needed: Any, *arguments: Any) -> Resolved:
    sizes = range(1, choices.value + 1) if isinstance(choices.value, int) else choices.value
    forms = [(size, _resolve(function.typing_key, (StaticType(size), *arguments))[1]) for size in sizes]

    def emit(context: Any, builder: ir.IRBuilder, _: Any, static: Any, wanted: ir.Value, *values: ir.Value) -> None:
        done = builder.append_basic_block()
        for size, emit_one in forms[:-1]:
            with builder.if_then(builder.icmp_signed("<=", wanted, I64(size))):
                emit_one(context, builder, static, *values)
                builder.branch(done)
        forms[-1][1](context, builder, static, *values)
        builder.branch(done)
        builder.position_at_end(done)

    return types.none, emit


PRIMITIVES.update(unrolled=_unrolled, fitted=_fitted)


def _resolve(native: Native, arguments: tuple[Any, ...]) -> Resolved:
    if native.kind == "primitive":
        return PRIMITIVES[native.function.__name__](*arguments)
    if native.kind == "elementwise":
        return apply_elementwise(native.function, arguments)
    return (_call_foreign if native.kind == "foreign" else _call_routine)(native, arguments)


def _register(key: Any, resolve: Callable[[tuple[Any, ...]], Resolved | None], *patterns: tuple[Any, ...]) -> type:
    """Give `key` a type rule and a lowering, both from `resolve`. Returns the typing template."""

    def generic(self: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        arguments = tuple(map(types.unliteral, arguments))
        resolved = None if keywords else resolve(arguments)
        return resolved and templates.signature(resolved[0], *arguments)

    def lowering(context: Any, builder: ir.IRBuilder, signature: Any, values: tuple[ir.Value, ...]) -> ir.Value:
        resolved = resolve(signature.args)
        assert resolved is not None
        result = resolved[1](context, builder, *values)
        return context.get_dummy_value() if signature.return_type == types.none else result

    for pattern in patterns:
        lower_builtin(key, *pattern)(lowering)
    return type("Template", (templates.AbstractTemplate,), {"key": key, "generic": generic})


@functools.cache
def _function_type(native: Native) -> Any:
    return types.Function(_register(native, functools.partial(_resolve, native), (types.VarArg(types.Any),)))


typeof_impl.register(Native)(lambda native, _: _function_type(native))


def _overload(function: Any, resolve: Callable[[tuple[Any, ...]], Resolved | None], *patterns: tuple[Any, ...]) -> None:
    templates.infer_global(function, types.Function(_register(function, resolve, *patterns)))


def _on_vectors(function: Any, arguments: tuple[Any, ...]) -> Resolved | None:
    return apply_elementwise(function, arguments) if any(isinstance(a, VectorType) for a in arguments) else None


def _move_pointer(arguments: tuple[Any, ...]) -> Resolved | None:
    if isinstance(arguments[0], types.CPointer) and isinstance(arguments[1], types.Integer):
        return arguments[0], lambda context, builder, pointer, count: builder.gep(pointer, [count])
    return None


_EITHER_SIDE = ((VectorType, types.Any), (types.Number, VectorType))
for _name in (*_VECTOR_OPERATORS, *_VECTOR_TESTS):
    _function = getattr(operator, _name)
    _overload(_function, functools.partial(_on_vectors, _function), *_EITHER_SIDE)
    if _name in _VECTOR_OPERATORS:
        _overload(getattr(operator, "i" + _name.rstrip("_")), functools.partial(_on_vectors, _function), *_EITHER_SIDE)
for _function in (operator.neg, operator.invert, abs):
    _overload(_function, functools.partial(_on_vectors, _function), (VectorType,))
for _function in (operator.add, operator.iadd):
    _overload(_function, _move_pointer, (types.CPointer, types.Integer))
