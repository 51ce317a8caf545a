"""Compile a kernel to object code: lower it, link it with its loop bodies, optimise, assemble.

A generated loop is the same for every op, so its IR is cached. With that at hand, a new op needs LLVM and not Numba.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from numtorch.kernels.jit import cache, forking, shipped
from numtorch.kernels.jit.arguments import Group, Leaf
from numtorch.kernels.jit.body import Body
from numtorch.kernels.jit.llvm_body import define_body
from numtorch.kernels.jit.loader import ENTRY, description
from numtorch.kernels.jit.target import Target


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, reloc="pic", codemodel="small"
    )


def _linked(modules: list[llvm.ModuleRef], target: Target) -> llvm.ModuleRef:
    for part in modules:
        part.triple, part.data_layout = target.triple, str(_machine(target).target_data)
    for part in modules[1:]:
        modules[0].link_in(part)
    return modules[0]


def _lowered(function: Callable[..., Any], signature: Group | None, target: Target) -> llvm.ModuleRef:
    from numtorch.kernels.jit import entry_point

    return _linked(entry_point.lowered_modules(function, signature, target), target)


@functools.lru_cache(256)
def _loop(function: Callable[..., Any], signature: Group, target: Target) -> bytes:
    """The bitcode of a kernel without its bodies."""
    described = description(function, signature)
    name = cache.key(described, target)
    if (bitcode := cache.read(name, cache.LOOP) or shipped.read(described, target, cache.LOOP)) is None:
        cache.write(name, bitcode := _lowered(function, signature, target).as_bitcode(), cache.LOOP)
    return bitcode


def _naming_bodies(node: Any, bodies: dict[str, Body]) -> Any:
    if isinstance(node, Group):
        return Group(node.type, tuple(_naming_bodies(member, bodies) for member in node.members))
    if node is None or node.source != "body":
        return Leaf("reference", int) if node and node.source == "reference" else node  # only a body reads the number
    bodies[name := f"body{len(bodies)}"] = node.type
    return Leaf("body", name)


def _with_bodies(function: Callable[..., Any], signature: Group | None, target: Target) -> llvm.ModuleRef:
    bodies: dict[str, Body] = {}
    named, printed = _naming_bodies(signature, bodies), ir.Module()
    if not bodies:
        return _lowered(function, signature, target)
    for name, body in bodies.items():
        define_body(printed, name, body)
    return _linked([llvm.parse_bitcode(_loop(function, named, target)), llvm.parse_assembly(str(printed))], target)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Compilers make many objects that live on, and each full collection would walk the whole program's."""
    with forking.lock:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


def _optimised_module(function: Callable[..., Any], signature: Group | None, target: Target) -> llvm.ModuleRef:
    module, machine = _with_bodies(function, signature, target), _machine(target)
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


@_compiling()
def compile_object(function: Callable[..., Any], signature: Group | None, target: Target) -> bytes:
    """Object code for a kernel. With no signature, for a C function whose parameters are all 64-bit integers."""
    return _machine(target).emit_object(_optimised_module(function, signature, target))


@_compiling()
def compile_assembly(function: Callable[..., Any], signature: Group | None, target: Target) -> str:
    """The same code as `compile_object`, to read."""
    return _machine(target).emit_assembly(_optimised_module(function, signature, target))
