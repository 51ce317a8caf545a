"""Python to LLVM IR, through Numba's type inference and lowering.

Numba would optimise and assemble every function that it meets, for this machine. We stop it at unoptimised IR, so
that a kernel and its helpers go through LLVM once, together, for any target.
"""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import (
    bytecode,
    callconv,
    codegen,
    compiler,
    cpu,
    funcdesc,
    interpreter,
    ir_utils,
    lowering,
    ssa,
    targetconfig,
    typed_passes,
    typing,
)
from numba.core import ir as numba_ir
from numba.core.rewrites import static_getitem
from numba.core.typing import mathdecl, templates
from numba.cpython import mathimpl

from numtorch.kernels.jit import lang
from numtorch.kernels.jit.target import Target

TARGET: ContextVar[Target] = ContextVar("target")
_FLAGS = compiler.Flags()
_numbers = itertools.count()
_OVERLOADS = templates._OverloadFunctionTemplate, templates._OverloadAttributeTemplate
# Numba's own `int` and `float` would be compiled apart, by its whole pipeline, in every process.
_CONVERSIONS = {int: lang.as_int, float: lang.as_float}


class IRLibrary(codegen.CodeLibrary):
    """Collects a function's IR and notes what it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(context().codegen(), name)
        self.sources: list[str] = []
        self.callees: list[Any] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.sources.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def modules(self, seen: set[Any]) -> Iterator[llvm.ModuleRef]:
        """This library's modules and those of all that it calls."""
        yield from map(llvm.parse_assembly, self.sources)
        for callee in self.callees:
            if callee not in seen:
                seen.add(callee)
                # Numba compiles some of its own built-ins as libraries.
                yield from (
                    callee.modules(seen)
                    if isinstance(callee, IRLibrary)
                    else [callee._get_module_for_linking().clone()]
                )

    def finalize(self, *_: Any) -> None:
        raise NotImplementedError("an IRLibrary holds no machine code")

    get_function = get_llvm_str = get_asm_str = finalize


def _is_plain(template: type) -> bool:
    """A rule that `@overload` made would load all of Numba, and compile its function by the whole pipeline."""
    return template.__module__ != "numba.core.typing.arraydecl" and not issubclass(template, _OVERLOADS)


class _TypingContext(typing.BaseContext):
    """Numba's rules for numbers, tuples, pointers and `math`, without those for NumPy. Each call is resolved once."""

    def init(self) -> None:
        self._signatures: dict[Any, Any] = {}

    def refresh(self) -> None:
        if self._registries:
            return
        for module in ("builtins", "collections"):
            importlib.import_module(f"numba.core.typing.{module}")
        given, own = templates.builtin_registry, templates.Registry()
        own.functions, own.attributes = (list(filter(_is_plain, each)) for each in (given.functions, given.attributes))
        own.globals = [each for each in given.globals if all(map(_is_plain, getattr(each[1], "templates", ())))]
        self.install_registry(own)
        self.install_registry(mathdecl.registry)

    def resolve_value_type(self, value: Any) -> Any:
        return super().resolve_value_type(_CONVERSIONS.get(value, value) if isinstance(value, type) else value)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if isinstance(function, str):  # a constant subscript, perhaps a slice
            return super().resolve_function_type(function, arguments, keywords)
        key = function, tuple(arguments), tuple(dict(keywords).items()), TARGET.get()
        if key not in self._signatures:
            self._signatures[key] = super().resolve_function_type(function, arguments, keywords)
        return self._signatures[key]


class _TargetContext(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        for module in ("builtins", "iterators", "numbers", "rangeobj", "slicing", "tupleobj"):
            importlib.import_module(f"numba.cpython.{module}")
        self.install_registry(mathimpl.registry)

    def post_lowering(self, module: ir.Module, library: IRLibrary) -> None:
        """Kernels never use Numba's allocator, which would be linked here."""


@functools.cache
def context() -> Any:
    made = _TargetContext(_TypingContext())
    made.error_model = callconv.create_error_model("numpy", made)  # no exceptions: kernels return a status
    return made


class _Lower(lowering.Lower):
    """Kernels count no references and handle no exceptions, so most of Numba's work for each statement can go."""

    def lower_block(self, block: Any) -> None:
        self._cur_ir_block = block
        for statement in block.body:
            self.loc = statement.loc
            if type(statement) is numba_ir.Assign:
                name = statement.target.name
                self.storevar(self.lower_assign(self.typeof(name), statement), name)
            else:
                self.lower_inst(statement)


@functools.cache
def _numba_ir(function: Callable[..., Any]) -> tuple[Any, Any]:
    """In SSA form, to infer types on; and the same statements without phi nodes, to lower. Any types share them."""
    identity = bytecode.FunctionIdentity.from_function(function)
    state = compiler.StateDict(flags=_FLAGS, typemap=None, calltypes=None)
    state.func_ir = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
    for rewrite in (static_getitem.RewriteConstGetitems(state), static_getitem.RewriteConstSetitems(state)):
        for label, block in state.func_ir.blocks.items():
            if rewrite.match(state.func_ir, block, None, None):
                state.func_ir.blocks[label] = rewrite.apply()
    state.func_ir = copy.copy(with_phis := ssa.reconstruct_ssa(state.func_ir))
    with_phis._definitions = ir_utils.build_definitions(with_phis.blocks)
    return with_phis, typed_passes.PreLowerStripPhis()._strip_phi_nodes(state.func_ir)


class Lowered(NamedTuple):
    descriptor: Any
    signature: Any
    library: IRLibrary


def lower(function: Callable[..., Any], argument_types: tuple[Any, ...], *, inline: bool = True) -> Lowered:
    return _lower(function, argument_types, inline, TARGET.get())


@functools.cache
def _lower(function: Callable[..., Any], argument_types: tuple[Any, ...], inline: bool, target: Target) -> Lowered:
    """Three of the passes of Numba's pipeline. The rest serve features that kernels lack, and double the time."""
    (with_phis, without), library = _numba_ir(function), IRLibrary(function.__name__)
    with targetconfig.ConfigStack().enter(_FLAGS), context().push_code_library(library):
        variables, returned, calls, _ = typed_passes.type_inference_stage(
            context().typing_context, context(), with_phis, argument_types, None
        )
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            without,
            variables,
            returned,
            calls,
            lambda *_, **__: f"{function.__name__}.{next(_numbers)}",
            inline,
            False,
            (),
        )
        _Lower(context(), library, descriptor, without).lower()
    return Lowered(descriptor, typing.signature(returned, *argument_types), library)


def call_lowered(context: Any, builder: ir.IRBuilder, lowered: Lowered, arguments: list[ir.Value]) -> ir.Value:
    context.add_linking_libs([lowered.library])
    return context.call_internal_no_propagate(builder, lowered.descriptor, lowered.signature, arguments)[1]
