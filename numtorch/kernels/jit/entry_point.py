"""Lower a kernel through Numba, and give it a C entry point."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from numtorch.kernels.jit import calls as calls  # registers `lang` with Numba
from numtorch.kernels.jit import lowering
from numtorch.kernels.jit.arguments import SLOT_WORDS, Group, Leaf
from numtorch.kernels.jit.llvm_printer import I64
from numtorch.kernels.jit.loader import ENTRY
from numtorch.kernels.jit.lowering import TARGET, IRLibrary, call_lowered, lower
from numtorch.kernels.jit.numba_types import NUMBER_TYPES, BodyType, StaticType
from numtorch.kernels.jit.target import Target


class _Unpacker:
    """Builds a kernel's arguments in its entry point, `int64 entry(slots, words, block, scratch)`."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder
        slots, words, self.block, self.scratch = builder.function.args
        self.slots, self.words = (builder.inttoptr(address, I64.as_pointer()) for address in (slots, words))
        self.slot_offsets, self.word_offsets = itertools.count(0, SLOT_WORDS), itertools.count()

    def unpack(self, node: Leaf | Group) -> tuple[Any, ir.Value]:
        """The Numba type and LLVM value of one parameter."""
        context, builder = self.context, self.builder
        if isinstance(node, Group):
            members = [self.unpack(member) for member in node.members]
            group = types.BaseTuple.from_types([kind for kind, _ in members], node.type)
            return group, context.make_tuple(builder, group, [value for _, value in members])
        if node.source == "body":
            return BodyType(node.type), context.get_dummy_value()
        if node.source == "static":
            return StaticType(node.type), context.get_dummy_value()
        if node.source in ("block", "fixed"):
            return types.int64, self.block if node.source == "block" else I64(node.type)
        if node.source in ("passed", "reference"):
            slot = builder.gep(self.slots, [I64(next(self.slot_offsets))])
        else:
            slot = builder.gep(self.words, [I64(next(self.word_offsets))])
        if node.source == "reference":
            return types.int64, builder.ptrtoint(slot, I64)
        word = builder.load(slot)
        if node.source == "table":
            return types.CPointer(types.int64), builder.gep(self.words, [word])
        if node.type in (int, float):
            return (types.int64, word) if node.type is int else (types.float64, builder.bitcast(word, ir.DoubleType()))
        pointer = types.CPointer(NUMBER_TYPES[node.type])
        address = builder.add(self.scratch, word) if node.source == "scratch" else word
        return pointer, builder.inttoptr(address, context.get_value_type(pointer))


def _lower_with_entry(function: Callable[..., Any], signature: Group | None) -> IRLibrary:
    context, library = lowering.context(), IRLibrary(ENTRY)
    module = library.create_ir_module(ENTRY)
    arity = 4 if signature else function.__code__.co_argcount
    entry = ir.Function(module, ir.FunctionType(I64, [I64] * arity), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    if signature:
        unpacker = _Unpacker(context, builder)
        arguments = [unpacker.unpack(member) for member in signature.members]
    else:
        arguments = [(types.int64, value) for value in entry.args]
    lowered = lower(function, tuple(kind for kind, _ in arguments))
    with context.push_code_library(library):
        result = call_lowered(context, builder, lowered, [value for _, value in arguments])
    returned = lowered.signature.return_type
    builder.ret(I64(0) if returned == types.none else context.cast(builder, result, returned, types.int64))
    library.add_ir_module(module)
    return library


@global_compiler_lock
def lowered_modules(function: Callable[..., Any], signature: Group | None, target: Target) -> list[llvm.ModuleRef]:
    """Unoptimised. In the signature, a loop body is the name of a function that is defined elsewhere."""
    TARGET.set(target)
    lowering.context().refresh()
    return list(_lower_with_entry(function, signature).modules(set()))
