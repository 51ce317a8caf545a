"""Print a scalar Program as LLVM vector instructions, at any number of lanes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.scalar import Program, Scalar, maths, trace
from numtorch.kernels.scalar.expansions import EXPANSIONS, THROUGH_FLOAT64
from numtorch.kernels.scalar.program import Instruction

Parts = tuple[ir.Value, ...]  # one LLVM vector for a real value, two for a complex one

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
_FLOAT_TYPES = {dtypes.float16: ir.HalfType(), dtypes.float32: ir.FloatType(), dtypes.float64: ir.DoubleType()}
# The builder's method for floating-point, signed and unsigned operands.
_ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "neg": ("fneg", "neg", "neg"),
    "and": (None, "and_", "and_"),
    "or": (None, "or_", "or_"),
    "xor": (None, "xor", "xor"),
    "shl": (None, "shl", "shl"),
    "shr": (None, "ashr", "lshr"),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LLVM_FUNCTIONS = {"abs": "fabs"} | {
    op: op for op in ("fma", "fmuladd", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")
}


def element_type(dtype: DType) -> ir.Type:
    """The type of one lane in a register. bfloat16 travels as its bits."""
    if dtype is dtypes.bool:
        return I1
    return _FLOAT_TYPES.get(dtype.to_real()) or ir.IntType(8 * dtype.itemsize)


def mangle(type: ir.Type) -> str:
    return f"v{type.count}{mangle(type.element)}" if isinstance(type, ir.VectorType) else type.intrinsic_name


def call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    """Call an external function, declaring it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [value.type for value in arguments]), name)
    return builder.call(function, arguments)


def shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, picks: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))([I32(pick) for pick in picks]))


def gather(builder: ir.IRBuilder, elements: Sequence[ir.Value]) -> ir.Value:
    """A vector of these elements."""
    vector = ir.VectorType(elements[0].type, len(elements))(None)
    for lane, element in enumerate(elements):
        vector = builder.insert_element(vector, element, I32(lane))
    return vector


def repeat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """An element, or a one-lane vector, in every lane."""
    vector = value if isinstance(value.type, ir.VectorType) else gather(builder, [value])
    return vector if vector.type.count == lanes else shuffle(builder, vector, vector, [0] * lanes)


def counting(element: ir.Type, lanes: int) -> ir.Value:
    return ir.VectorType(element, lanes)([element(lane) for lane in range(lanes)])


def lanes_before(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    """A mask, for a count below 2**31."""
    clamped = builder.trunc(call(builder, "llvm.smax.i64", I64, [count, I64(0)]), I32)
    return builder.icmp_signed("<", counting(I32, lanes), repeat(builder, clamped, lanes))


def masked_load(builder: ir.IRBuilder, pointer: ir.Value, mask: ir.Value, rest: ir.Value) -> ir.Value:
    return call(builder, f"llvm.masked.load.{mangle(rest.type)}.p0", rest.type, [pointer, mask, rest])


def masked_store(builder: ir.IRBuilder, pointer: ir.Value, mask: ir.Value, value: ir.Value) -> None:
    call(builder, f"llvm.masked.store.{mangle(value.type)}.p0", ir.VoidType(), [value, pointer, mask])


traced = functools.cache(trace)


class Printer:
    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self.builder = builder
        self.lanes = lanes
        self.failed = I1(0)  # whether any `require` printed so far did not hold

    def print(self, program: Program, inputs: Sequence[Parts]) -> list[Parts]:
        values: list[ir.Value] = []
        for instruction in program.instructions:
            if instruction.op == "input":
                index, part = instruction.detail
                values.append(self._spread(inputs[index][part]))
            else:
                source = program.instructions[instruction.operands[0]].dtype if instruction.operands else None
                values.append(self._instruction(instruction, source, [values[i] for i in instruction.operands]))
        return [tuple(values[i] for i in parts) for parts in program.outputs]

    def _type(self, dtype: DType) -> ir.Type:
        return ir.VectorType(element_type(dtype), self.lanes)

    def _spread(self, value: ir.Value) -> ir.Value:
        return repeat(self.builder, value, self.lanes)

    def _instruction(self, instruction: Instruction, source: Any, operands: list[ir.Value]) -> ir.Value:
        builder, (op, dtype, _, detail) = self.builder, instruction
        result = self._type(dtype)
        if op == "constant":  # llvmlite repeats it in every lane
            return result(float(detail) if dtype.is_floating_point else _wrap(detail, element_type(dtype).width))
        if op in _ARITHMETIC:
            method = _ARITHMETIC[op][0 if dtype.is_floating_point else 1 if dtype.is_signed else 2]
            if op == "neg" and not dtype.is_floating_point:
                return builder.sub(result(None), operands[0])
            return getattr(builder, str(method))(*operands)
        if op in _COMPARISONS:
            if source.is_floating_point:
                return (builder.fcmp_unordered if op == "ne" else builder.fcmp_ordered)(_COMPARISONS[op], *operands)
            return (builder.icmp_signed if source.is_signed else builder.icmp_unsigned)(_COMPARISONS[op], *operands)
        if op == "select":
            return builder.select(*operands)
        if op == "cast":
            return self._cast(operands[0], source, dtype, result)
        if op == "bitcast":
            return builder.bitcast(operands[0], result)
        if op == "require":
            self.failed = builder.or_(self.failed, builder.not_(self._across("and", operands[0])))
            return operands[1]
        if op == "rarely":
            return self._rarely(detail, dtype, *operands)
        return operands[0] if op == "abs" and not dtype.is_signed else self._function(op, dtype, operands)

    def _function(self, op: str, dtype: DType, operands: Sequence[ir.Value]) -> ir.Value:
        builder, result = self.builder, self._type(dtype)
        if op == "abs" and not dtype.is_floating_point:
            return call(builder, f"llvm.abs.{mangle(result)}", result, [operands[0], I1(0)])
        if op in _LLVM_FUNCTIONS:
            return call(builder, f"llvm.{_LLVM_FUNCTIONS[op]}.{mangle(result)}", result, operands)
        if op in EXPANSIONS and (op not in THROUGH_FLOAT64 or dtype is dtypes.float32):
            return self._expand(EXPANSIONS[op], dtype, *operands)
        return self._c_library(op, dtype, operands)

    def _expand(self, body: Callable[..., Scalar], dtype: DType, *operands: ir.Value) -> ir.Value:
        return self.print(traced(body, (dtype,) * len(operands)), [(operand,) for operand in operands])[0][0]

    def _cast(self, value: ir.Value, source: DType, dtype: DType, result: ir.Type) -> ir.Value:
        if dtypes.bfloat16 in (source, dtype):
            return self._expand(
                maths.widen_bfloat16 if source is dtypes.bfloat16 else maths.round_to_bfloat16, source, value
            )
        widens = dtype.itemsize > source.itemsize or source is dtypes.bool
        if source.is_floating_point:
            to_integer = "fptoui" if dtype in (dtypes.uint32, dtypes.uint64) else "fptosi"
            method = ("fpext" if widens else "fptrunc") if dtype.is_floating_point else to_integer
        elif dtype.is_floating_point:
            method = "sitofp" if source.is_signed else "uitofp"
        else:
            method = ("sext" if source.is_signed else "zext") if widens else "trunc"
        return getattr(self.builder, method)(value, result)

    def _across(self, op: str, mask: ir.Value) -> ir.Value:
        return call(self.builder, f"llvm.vector.reduce.{op}.{mangle(mask.type)}", I1, [mask])

    def _c_library(self, name: str, dtype: DType, operands: Sequence[ir.Value]) -> ir.Value:
        builder, symbol = self.builder, name + "f" * (dtype is dtypes.float32)
        per_lane = ([builder.extract_element(value, I32(lane)) for value in operands] for lane in range(self.lanes))
        return gather(builder, [call(builder, symbol, element_type(dtype), arguments) for arguments in per_lane])

    def _rarely(self, name: str, dtype: DType, *operands: ir.Value) -> ir.Value:
        (condition, *arguments, usual), builder, before = operands, self.builder, self.builder.block
        with builder.if_then(self._across("or", condition), likely=False):
            mended = builder.select(condition, self._c_library(name, dtype, arguments), usual)
            rare = builder.block
        result = builder.phi(usual.type)
        result.add_incoming(usual, before)
        result.add_incoming(mended, rare)
        return result


def _wrap(value: int, bits: int) -> int:
    return int(value) & (2**bits - 1)
