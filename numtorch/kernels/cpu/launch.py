"""Prepare a kernel once, then launch it with one call of a built-in function."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable
from typing import Any

from numtorch.kernels.cpu import heap, libc, pool
from numtorch.kernels.jit import cpython, loader
from numtorch.kernels.jit.arguments import CELL_WORDS, Conversion, flatten
from numtorch.kernels.jit.lang import (
    WORDS,
    Static,
    address_of,
    as_pointer,
    call_address,
    float_bits,
    lesser,
    stack_words,
)
from numtorch.kernels.space import Launch

MAX_ARGUMENTS = 64
# Work below this many simple operations is not worth giving up the GIL for.
BRIEF = 20_000

# The words at the start of a prepared launch. One conversion per argument follows, then the kernel's own words.
KERNEL, BLOCKS, SCRATCH_BYTES, IS_BRIEF, ARGUMENT_COUNT, POOL, HEAP, CONVERSIONS = range(8)
_CELLS = Static(MAX_ARGUMENTS * CELL_WORDS)
_AS_INT, _AS_FLOAT = int(Conversion.INT), int(Conversion.FLOAT)


def _launch(prepared: int, argument_array: int, count: int) -> int:
    plan, objects, cells = (
        as_pointer(libc.PyBytes_AsString(prepared), WORDS),
        as_pointer(argument_array, WORDS),
        stack_words(_CELLS),
    )
    if count != plan[ARGUMENT_COUNT]:
        return libc.PyErr_BadArgument()
    for i in range(count):
        cell = cells + i * CELL_WORDS
        if plan[CONVERSIONS + i] == _AS_INT:
            cell[0] = libc.PyLong_AsLongLong(objects[i])
        elif plan[CONVERSIONS + i] == _AS_FLOAT:
            cell[0] = float_bits(libc.PyFloat_AsDouble(objects[i]))
        else:
            cell[0] = float_bits(libc.PyComplex_RealAsDouble(objects[i]))
            cell[1] = float_bits(libc.PyComplex_ImagAsDouble(objects[i]))
    if libc.PyErr_Occurred():
        return 0
    words, blocks, scratch_bytes = address_of(plan + CONVERSIONS + count), plan[BLOCKS], plan[SCRATCH_BYTES]
    threads = as_pointer(plan[POOL], WORDS)
    team = lesser(blocks, threads[pool.THREADS])
    scratch = 0
    if scratch_bytes:
        scratch = heap.take(as_pointer(plan[HEAP], WORDS), team * scratch_bytes)
        if not scratch:
            return libc.PyErr_NoMemory()
    if plan[IS_BRIEF]:
        status = call_address(plan[KERNEL], address_of(cells), words, 0, scratch)
    else:
        interpreter = libc.PyEval_SaveThread()
        status = pool.run(threads, team, plan[KERNEL], address_of(cells), words, blocks, scratch, scratch_bytes)
        libc.PyEval_RestoreThread(interpreter)
    if scratch:
        heap.give_back(scratch)
    return libc.PyLong_FromLongLong(status)


@functools.cache
def _launcher() -> Callable[[bytes], Launch]:
    heap.allocator()
    pool.load_worker()
    return cpython.builtin_factory(_launch, cpython.METH_FASTCALL)


def prepare(kernel: Callable[..., Any], *arguments: Any, blocks: int, work: int) -> Launch:
    """Compile `kernel` for these arguments (see `jit.arguments`) and return the function that launches it.

    The kernel is called once for each of `blocks`, on any thread and in any order. `work` is a rough count of the
    simple operations in all of them.
    """
    signature, conversions, words, scratch_bytes = flatten(arguments)
    if len(conversions) > MAX_ARGUMENTS:
        raise RuntimeError(f"a kernel takes at most {MAX_ARGUMENTS} operands, got {len(conversions)}")
    is_brief = blocks == 1 and work < BRIEF
    header = [
        loader.address(kernel, signature),
        blocks,
        scratch_bytes,
        is_brief,
        len(conversions),
        pool.STATE,
        heap.STATE,
    ]
    return _launcher()(array("q", [*header, *conversions, *words]).tobytes())
