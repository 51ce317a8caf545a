"""Prepare a kernel once, then launch it with one call of a built-in function."""

from __future__ import annotations

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable
from typing import Any

from numtorch.kernels import recording
from numtorch.kernels.cpu import heap, libc, pool
from numtorch.kernels.jit import cpython, loader
from numtorch.kernels.jit.arguments import SLOT_WORDS, Conversion, Group, flatten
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
from numtorch.kernels.traced import Traced, value_of

MAX_ARGUMENTS = 64
# Work below this many simple operations is not worth giving up the GIL for.
BRIEF = 20_000

# The words at the start of a prepared launch. One conversion per argument follows, then the kernel's own words.
KERNEL, BLOCKS, SCRATCH_BYTES, IS_BRIEF, ARGUMENT_COUNT, POOL, HEAP, CONVERSIONS = range(8)
_SLOTS = Static(MAX_ARGUMENTS * SLOT_WORDS)
_AS_INT, _AS_FLOAT, _AS_COMPLEX = map(int, Conversion)  # a greater conversion is the place of a word to overwrite


def _launch(prepared: int, argument_array: int, count: int) -> int:
    plan, objects, slots = (
        as_pointer(libc.PyByteArray_AsString(prepared), WORDS),
        as_pointer(argument_array, WORDS),
        stack_words(_SLOTS),
    )
    if count != plan[ARGUMENT_COUNT]:
        return libc.PyErr_BadArgument()
    if not plan[KERNEL] or as_pointer(plan[HEAP], WORDS)[heap.RECORDER]:
        outcome = libc.PyObject_Vectorcall(prepared, argument_array, count, 0)
        if not outcome or not libc.PyObject_IsTrue(outcome):
            return outcome
        libc.Py_DecRef(outcome)
    for i in range(count):
        slot = slots + i * SLOT_WORDS
        if plan[CONVERSIONS + i] == _AS_INT:
            slot[0] = libc.PyLong_AsLongLong(objects[i])
        elif plan[CONVERSIONS + i] == _AS_FLOAT:
            slot[0] = float_bits(libc.PyFloat_AsDouble(objects[i]))
        elif plan[CONVERSIONS + i] > _AS_COMPLEX:
            plan[plan[CONVERSIONS + i]] = libc.PyLong_AsLongLong(objects[i])
        else:
            slot[0] = float_bits(libc.PyComplex_RealAsDouble(objects[i]))
            slot[1] = float_bits(libc.PyComplex_ImagAsDouble(objects[i]))
    if libc.PyErr_Occurred():
        return 0
    words, blocks, scratch_bytes = address_of(plan + CONVERSIONS + count), plan[BLOCKS], plan[SCRATCH_BYTES]
    threads = as_pointer(plan[POOL], WORDS)
    team = lesser(blocks, threads[pool.THREADS])
    scratch = 0
    if scratch_bytes:
        scratch = heap.take(as_pointer(plan[HEAP], WORDS), team * scratch_bytes)
        if not scratch:
            return 0
    if plan[IS_BRIEF]:
        status = call_address(plan[KERNEL], address_of(slots), words, 0, scratch)
    else:
        interpreter = libc.PyEval_SaveThread()
        status = pool.run(threads, team, plan[KERNEL], address_of(slots), words, blocks, scratch, scratch_bytes)
        libc.PyEval_RestoreThread(interpreter)
    if scratch:
        heap.give_back(scratch)
    return libc.PyLong_FromLongLong(status)


class Prepared(bytearray):
    """The words of a launch. One that was prepared during a recording gets its machine code when that is needed."""

    name: str
    writes: tuple[int, ...] | None
    meaning: Any = None
    code: tuple[Callable[..., Any], Group]
    kept: Any = None  # other launches, to which its words point
    words: list[Any] | None = None  # as they were given, if some are traced

    def word(self, place: int) -> int:
        return ctypes.c_int64.from_buffer(self, 8 * place).value

    def address(self) -> int:
        """Of its words, ready to run."""
        if not self.word(KERNEL):
            ctypes.c_int64.from_buffer(self, 8 * KERNEL).value = loader.address(*self.code)
        return ctypes.addressof(ctypes.c_int64.from_buffer(self))

    def __call__(self, *arguments: Any) -> int:
        """The launcher's slow way. Returns whether the launch is still to run."""
        if (recorder := recording.local.recorder) is None:
            self.address()
            return 1
        recorder.launch(self, arguments)
        return 0


def filled_kind(like: Prepared, describe: Callable[..., Any]) -> type[Prepared]:
    """The class of the launches that a plan's template makes. `describe` gives their meaning from their `sizes`."""
    shared = {"name": like.name, "writes": like.writes, "code": like.code, "__slots__": ("sizes",)}
    return type("Filled", (Prepared,), shared | {"meaning": property(lambda self: describe(*self.sizes))})


def _bind(definition: int, prepared: int) -> int:
    return libc.PyCFunction_NewEx(libc.PyLong_AsLongLong(definition), prepared, 0)


@functools.cache
def binder() -> Callable[[Prepared], Launch]:
    """A built-in that makes the built-in which runs a prepared launch."""
    heap.allocator()
    pool.load_worker()
    return cpython.builtin_factory(_bind, cpython.METH_O)(cpython.definition(_launch, cpython.METH_FASTCALL))


def prepare(
    kernel: Callable[..., Any], *arguments: Any, blocks: int, work: int, writes: tuple[int, ...] | None = None
) -> Launch:
    """Compile `kernel` for these arguments (see `jit.arguments`) and return the function that launches it.

    The kernel is called once for each of `blocks`, on any thread and in any order. `work` is a rough count of the
    simple operations in all of them. `writes` has the places of the launch's arguments that it may write through:
    unless it is told, the compiler assumes all.
    """
    signature, conversions, words, scratch_bytes = flatten(arguments)
    if len(conversions) > MAX_ARGUMENTS:
        raise RuntimeError(f"a kernel takes at most {MAX_ARGUMENTS} operands, got {len(conversions)}")
    is_brief = blocks == 1 and work < BRIEF
    header = [0, blocks, scratch_bytes, is_brief, len(conversions), pool.STATE, heap.STATE]
    words = [*header, *conversions, *words]
    values = list(map(value_of, words))
    prepared = Prepared(struct.pack("".join("qd"[isinstance(each, float)] for each in values), *values))
    prepared.words = words if any(isinstance(each, Traced) for each in words) else None
    prepared.name, prepared.writes, prepared.code = kernel.__name__, writes, (kernel, signature)
    recording.count_prepared(len(prepared))
    if recording.local.recorder is None:
        prepared.address()
    return binder()(prepared)


def with_last_word_passed(launch: Launch) -> Launch | None:
    """A copy that takes the kernel's last word as one more argument. None unless the GIL is held while it runs."""
    prepared = getattr(launch, "__self__", None)
    if not isinstance(prepared, Prepared) or not prepared.word(IS_BRIEF):
        return None
    words, count = array("q", bytes(prepared)), prepared.word(ARGUMENT_COUNT)
    words[ARGUMENT_COUNT] += 1
    words.insert(CONVERSIONS + count, len(words))
    copy = Prepared(words)
    vars(copy).update(vars(prepared))
    return binder()(copy) if count < MAX_ARGUMENTS else None
