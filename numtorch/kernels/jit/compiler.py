"""Compile a kernel to object code: lower it, give it a C entry point, optimise, assemble."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import registry
from numba.core.compiler_lock import global_compiler_lock

from numtorch.kernels.jit import calls as calls  # registers `lang` with Numba
from numtorch.kernels.jit.arguments import SLOT_WORDS, Group, Leaf
from numtorch.kernels.jit.llvm_body import define_body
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
        self.body_numbers = itertools.count()

    def unpack(self, node: Leaf | Group) -> tuple[Any, ir.Value]:
        """The Numba type and LLVM value of one parameter."""
        context, builder = self.context, self.builder
        if isinstance(node, Group):
            members = [self.unpack(member) for member in node.members]
            group = types.BaseTuple.from_types([kind for kind, _ in members], node.type)
            return group, context.make_tuple(builder, group, [value for _, value in members])
        if node.source == "body":
            symbol = f"body{next(self.body_numbers)}"
            define_body(builder.module, symbol, node.type)
            return BodyType(symbol), context.get_dummy_value()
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
    context, library = registry.cpu_target.target_context, IRLibrary(ENTRY)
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


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, reloc="pic", codemodel="small"
    )


def _optimised_module(function: Callable[..., Any], signature: Group | None, target: Target) -> llvm.ModuleRef:
    TARGET.set(target)
    machine = _machine(target)
    registry.cpu_target.typing_context.refresh()
    registry.cpu_target.target_context.refresh()
    modules = list(_lower_with_entry(function, signature).modules(set()))
    for part in modules:
        part.triple, part.data_layout = target.triple, str(machine.target_data)
    module = modules[0]
    for part in modules[1:]:
        module.link_in(part)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != ENTRY and not symbol.is_declaration and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels state their vectors and unrolling themselves.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@global_compiler_lock
def compile_object(function: Callable[..., Any], signature: Group | None, target: Target) -> bytes:
    """Object code for a kernel. With no signature, for a C function whose parameters are all 64-bit integers."""
    return _machine(target).emit_object(_optimised_module(function, signature, target))


@global_compiler_lock
def compile_assembly(function: Callable[..., Any], signature: Group | None, target: Target) -> str:
    """The same code as `compile_object`, to read."""
    return _machine(target).emit_assembly(_optimised_module(function, signature, target))
