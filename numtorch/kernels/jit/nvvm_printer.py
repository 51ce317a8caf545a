"""Print a scalar Program for one GPU thread, in NVVM's dialect of LLVM 7. Halves travel as their bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels import scalar
from numtorch.kernels.jit.llvm_printer import I1, I8, I32, I64, Printer, call, element_type, gather
from numtorch.kernels.jit.staging import GLOBAL, SHARED
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.scalar.program import Instruction

_ALL_LANES, _BY_INDEX, _LAST_LANE = I32(-1), I32(0), I32(31)
# Functions that libdevice lacks. For the rest it uses the GPU's special function units, as the polynomials could not.
_EXPANSIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "sigmoid": lambda x: 1 / (1 + scalar.exp(-x)),
    "normal_cdf": lambda x: scalar.fma(scalar.erf(x * math.sqrt(0.5)), 0.5, 0.5),
    "gaussian": lambda x: scalar.exp(x * x * -0.5),
}
_LIBDEVICE_NAMES = {"abs": "fabs", "fmuladd": "fma"}


def _integer_abs(x: Scalar) -> Scalar:
    return scalar.where(x < 0, -x, x)


def register_type(dtype: DType) -> ir.Type:
    return ir.IntType(16) if dtype in dtypes.HALVES else element_type(dtype)


class NVVMPrinter(Printer):
    """The ops of `staging` are its methods named `_print_<op>`."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        super().__init__(builder, 1)

    def _type(self, dtype: DType) -> ir.Type:
        return register_type(dtype)

    def _spread(self, value: ir.Value) -> ir.Value:
        return value

    def _instruction(self, instruction: Instruction, source: Any, operands: list[ir.Value]) -> ir.Value:
        op, dtype, _, detail = instruction
        if own := getattr(self, "_print_" + op, None):
            return own(self._type(dtype), detail, *operands)
        if op == "neg" and dtype.is_floating_point:
            return self.builder.fsub(self._type(dtype)(-0.0), operands[0])
        return super()._instruction(instruction, source, operands)

    def _function(self, op: str, dtype: DType, operands: Sequence[ir.Value]) -> ir.Value:
        if op in _EXPANSIONS:
            return self._expand(_EXPANSIONS[op], dtype, operands[0])
        if op == "abs" and not dtype.is_floating_point:
            return self._expand(_integer_abs, dtype, operands[0])
        name = f"__nv_{_LIBDEVICE_NAMES.get(op, op)}{'f' * (dtype is dtypes.float32)}"
        return call(self.builder, name, self._type(dtype), operands)

    def _cast(self, value: ir.Value, source: DType, dtype: DType, result: ir.Type) -> ir.Value:
        if dtypes.float16 in (source, dtype):
            return call(
                self.builder, "__nv_half2float" if source.itemsize == 2 else "__nv_float2half_rn", result, [value]
            )
        return super()._cast(value, source, dtype, result)

    def _pointer(self, address: ir.Value, pointee: ir.Type, space: int = GLOBAL) -> ir.Value:
        return self.builder.inttoptr(address, pointee.as_pointer(space))

    def _print_require(self, type: ir.Type, _: Any, condition: ir.Value, value: ir.Value) -> ir.Value:
        return value  # the loop has reported it: see `Program.apply`

    def _print_small_quotient(self, type: ir.Type, _: Any, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.udiv(a, b)

    def _print_unsigned_shift(self, type: ir.Type, _: Any, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.lshr(a, b)

    def _print_high_product(self, type: ir.Type, _: Any, a: ir.Value, b: ir.Value) -> ir.Value:
        return call(self.builder, "__nv_umulhi", type, [a, b])

    def _print_register(self, type: ir.Type, name: str) -> ir.Value:
        return call(self.builder, f"llvm.nvvm.read.ptx.sreg.{name}", type, [])

    def _print_barrier(self, type: ir.Type, _: Any) -> ir.Value:
        return call(self.builder, "llvm.nvvm.barrier0", ir.VoidType(), [])

    def _print_shuffle(self, type: ir.Type, _: Any, value: ir.Value, lane: ir.Value) -> ir.Value:
        arguments = [_ALL_LANES, _BY_INDEX, value, lane, _LAST_LANE]
        pair = call(self.builder, "llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([I32, I1]), arguments)
        return self.builder.extract_value(pair, 0)

    def _print_shared(self, type: ir.Type, detail: tuple[int, int]) -> ir.Value:
        module, contents = self.builder.module, ir.ArrayType(I8, detail[1])
        variable = ir.GlobalVariable(module, contents, module.get_unique_name("shared"), SHARED)
        variable.linkage, variable.align, variable.initializer = "internal", 16, contents(ir.Undefined)
        return self.builder.ptrtoint(variable, I64)

    def _print_load(self, part: ir.Type, detail: tuple[int, int, int], address: ir.Value) -> ir.Value:
        _, count, space = detail
        word, words, size = _access(part, count)
        return self.builder.load(
            self._pointer(address, word if words == 1 else ir.VectorType(word, words), space), align=size
        )

    def _print_element(self, part: ir.Type, number: int, whole: ir.Value) -> ir.Value:
        builder, word = self.builder, getattr(whole.type, "element", whole.type)
        place, shift = divmod(number * _bits(part), _bits(word))
        value = whole if word is whole.type else builder.extract_element(whole, I32(place))
        return value if word == part else builder.trunc(builder.lshr(value, word(shift)), part)

    def _print_store(self, _: Any, detail: Any, address: ir.Value, condition: ir.Value, *parts: ir.Value) -> None:
        builder, (word, count, size) = self.builder, _access(parts[0].type, len(parts))
        words = list(parts[:: len(parts) // count])
        for number, part in enumerate(parts if count < len(parts) else ()):
            place, shift = divmod(number * _bits(part.type), _bits(word))
            wide = builder.zext(part, word)
            words[place] = builder.or_(words[place], builder.shl(wide, word(shift))) if shift else wide
        value = words[0] if count == 1 else gather(builder, words)
        with builder.if_then(condition):
            builder.store(value, self._pointer(address, value.type, detail[1]), align=size)

    def _print_atomic_add(self, type: ir.Type, _: Any, address: ir.Value, value: ir.Value) -> ir.Value:
        pointer = self._pointer(address, type)
        if isinstance(type, ir.IntType):
            return self.builder.atomic_rmw("add", pointer, value, "monotonic")
        name = f"llvm.nvvm.atomic.load.add.{type.intrinsic_name}.p1{type.intrinsic_name}"
        return call(self.builder, name, type, [pointer, value])

    def _print_compare_and_swap(self, type: ir.Type, _: Any, address: ir.Value, *values: ir.Value) -> ir.Value:
        pair = self.builder.cmpxchg(self._pointer(address, type), *values, "monotonic", "monotonic")
        return self.builder.extract_value(pair, 0)


def _bits(type: ir.Type) -> int:
    return int(type.intrinsic_name[1:])


def _access(part: ir.Type, count: int) -> tuple[ir.Type, int, int]:
    """The type of the words in which so many parts travel, how many there are, and their bytes.

    PTX has no vectors of 8 or 16, and NVVM would split the access of a vector that is cast to one.
    """
    bits = count * _bits(part)
    word = part if count == 1 or _bits(part) >= 32 else ir.IntType(min(bits, 32))
    return word, bits // _bits(word), bits // 8
