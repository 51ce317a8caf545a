"""Python to LLVM IR, through Numba's type inference and lowering.

Numba would optimise and assemble every function that it meets, for this machine. We stop it at unoptimised IR, so
that a kernel and its helpers go through LLVM once, together, for any target.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import codegen, compiler, registry
from numba.core.runtime import rtsys

from numtorch.kernels.jit.target import Target

TARGET: ContextVar[Target] = ContextVar("target")


class IRLibrary(codegen.CodeLibrary):
    """Collects a function's IR and notes what it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(registry.cpu_target.target_context.codegen(), name)
        self.sources: list[str] = []
        self.callees: list[Any] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.sources.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:  # kernels never use Numba's allocator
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


def lower(function: Callable[..., Any], argument_types: tuple[Any, ...], *, inline: bool = True) -> Any:
    """Numba's CompileResult for `function`, whose library is an IRLibrary."""
    return _lower(function, argument_types, inline, TARGET.get())


@functools.cache
def _lower(function: Callable[..., Any], argument_types: tuple[Any, ...], inline: bool, target: Target) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False
    flags.error_model = "numpy"  # no exceptions: kernels return a status
    flags.forceinline = inline
    cpu = registry.cpu_target
    library = IRLibrary(function.__name__)
    return compiler.compile_extra(
        cpu.typing_context, cpu.target_context, function, argument_types, None, flags, {}, library
    )


def call_lowered(context: Any, builder: ir.IRBuilder, lowered: Any, arguments: list[ir.Value]) -> ir.Value:
    context.add_linking_libs([lowered.library])
    return context.call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, arguments)[1]
