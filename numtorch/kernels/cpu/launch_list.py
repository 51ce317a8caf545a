"""Many prepared launches behind one call, so that Python's cost is paid once.

A launch list runs its launches in turn, each on all threads. In slabs it is the other way about: a thread runs all the
launches over some rows, which therefore stay in its cache.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.kernels.cpu import heap, libc, pool
from numtorch.kernels.cpu.launch import (
    ARGUMENT_COUNT,
    BLOCKS,
    CONVERSIONS,
    IS_BRIEF,
    KERNEL,
    MAX_ARGUMENTS,
    SCRATCH_BYTES,
    Prepared,
    prepare,
)
from numtorch.kernels.jit import cpython
from numtorch.kernels.jit.arguments import BLOCK, SLOT_WORDS, Addresses, Conversion, Scratch
from numtorch.kernels.jit.lang import (
    WORDS,
    Pointer,
    Static,
    address_of,
    as_pointer,
    call_address,
    lesser,
    routine,
    stack_words,
)
from numtorch.kernels.space import Launch, ceil_div, round_up

SCRATCH = -1  # the base that stands for a thread's own memory in slabs, and for a launch list's own
_FIRST_BASE = 2  # after zero, which numbers are counted from, and that one
_ARGUMENT_WORDS = 4  # base, offset, step, and a complex number's second word
_SLOTS, _BASES = Static(MAX_ARGUMENTS * SLOT_WORDS), Static(MAX_ARGUMENTS + _FIRST_BASE)
# The words at the start of a launch list. Each launch follows: the address of its plan, then its arguments.
_CALLS, _SCRATCH_BYTES, _IS_BRIEF, _POOL, _HEAP, _ERROR, _ATTRIBUTE, _OWN_BYTES, _HEADER = range(9)
_ADDRESS_ATTRIBUTE = "_ptr"


class Address(NamedTuple):
    """So many bytes after one of the addresses that the whole is called with, and `step` more for each slab."""

    base: int
    offset: int
    step: int = 0


class Call(NamedTuple):
    kernel: Prepared
    arguments: Sequence[Any]  # an `Address` or a number each


class LaunchFailed(Exception):
    """A kernel's check did not hold. The launches after it have not run."""


@routine
def _fill_slots(slots: Pointer, call: Pointer, bases: Pointer, slab: int) -> Pointer:
    """Returns the next call."""
    argument = call + 1
    for i in range(as_pointer(call[0], WORDS)[ARGUMENT_COUNT]):
        slots[i * SLOT_WORDS] = bases[argument[0]] + argument[1] + slab * argument[2]
        slots[i * SLOT_WORDS + 1] = argument[3]
        argument += _ARGUMENT_WORDS
    return argument


@routine
def _own_words(plan: Pointer) -> int:
    return address_of(plan + CONVERSIONS + plan[ARGUMENT_COUNT])


def _run_list(launch_list: int, object_array: int, count: int) -> int:
    words, objects = as_pointer(libc.PyByteArray_AsString(launch_list), WORDS), as_pointer(object_array, WORDS)
    threads, slots = as_pointer(words[_POOL], WORDS), stack_words(_SLOTS)
    most = threads[pool.THREADS]
    shared = most * words[_SCRATCH_BYTES]
    scratch = heap.take(as_pointer(words[_HEAP], WORDS), shared + words[_OWN_BYTES] + 8 * (count + _FIRST_BASE))
    if not scratch:
        return 0
    bases = as_pointer(scratch + shared + words[_OWN_BYTES], WORDS)
    bases[0], bases[1] = 0, scratch + shared
    for i in range(count):
        address = libc.PyObject_GetAttr(objects[i], words[_ATTRIBUTE])
        if not address:
            heap.give_back(scratch)
            return 0
        bases[_FIRST_BASE + i] = libc.PyLong_AsLongLong(address)
        libc.Py_DecRef(address)
    interpreter = 0 if words[_IS_BRIEF] else libc.PyEval_SaveThread()
    call, left, status = words + _HEADER, words[_CALLS], 0
    while left and not status:
        plan = as_pointer(call[0], WORDS)
        call, left = _fill_slots(slots, call, bases, 0), left - 1
        status = pool.run(
            threads, lesser(plan[BLOCKS], most), plan[KERNEL], address_of(slots), _own_words(plan), plan[BLOCKS],
            scratch, plan[SCRATCH_BYTES],
        )  # fmt: skip
    if interpreter:
        libc.PyEval_RestoreThread(interpreter)
    heap.give_back(scratch)
    if status:
        libc.PyErr_SetNone(words[_ERROR])
        return 0
    return libc.PyLong_FromLongLong(0)


def slabs(
    block: int, memory: Pointer, scratch: Pointer, calls: Pointer, count: int, each: int, total: int, given: int,
    addresses: int,
) -> int:  # fmt: skip
    slots, bases, status = stack_words(_SLOTS), stack_words(_BASES), 0
    bases[0], bases[1] = 0, address_of(memory)
    for i in range(given):
        bases[_FIRST_BASE + i] = as_pointer(addresses, WORDS)[i * SLOT_WORDS]
    for slab in range(block * each, lesser((block + 1) * each, total)):
        call = calls
        for _ in range(count):
            plan = as_pointer(call[0], WORDS)
            call = _fill_slots(slots, call, bases, slab)
            for part in range(plan[BLOCKS]):
                status |= call_address(plan[KERNEL], address_of(slots), _own_words(plan), part, address_of(scratch))
    return status


def number_words(value: Any, conversion: int) -> tuple[int, int]:
    """A number as a launch would put it in its slot."""
    if conversion == Conversion.INT:
        return struct.unpack("qq", struct.pack("qq", value, 0))
    return struct.unpack("qq", struct.pack("dd", value.real, value.imag))


def _encoded(calls: Sequence[Call]) -> list[int]:
    words = []
    for kernel, arguments in calls:
        words.append(kernel.address())
        for place, value in enumerate(arguments):
            if isinstance(value, Address):
                words += _FIRST_BASE + value.base, value.offset, value.step, 0
            else:
                first, second = number_words(value, kernel.word(CONVERSIONS + place))
                words += 0, first, 0, second
    return words


def _most_scratch(calls: Sequence[Call]) -> int:
    return max(call.kernel.word(SCRATCH_BYTES) for call in calls)


class _LaunchList(bytearray):
    kept: Sequence[Call]


@functools.cache
def _runner() -> Callable[[_LaunchList], Callable[..., int]]:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_ADDRESS_ATTRIBUTE))
    return cpython.builtin_factory(_run_list, cpython.METH_FASTCALL)


def plan_launch_list(calls: Sequence[Call], own_bytes: int = 0) -> Callable[..., int]:
    """Called with an object for each base, whose `_ptr` is its address. Raises `LaunchFailed`."""
    is_brief = all(call.kernel.word(IS_BRIEF) for call in calls)
    header = [len(calls), _most_scratch(calls), is_brief, pool.STATE, heap.STATE]
    header += id(LaunchFailed), id(_ADDRESS_ATTRIBUTE), own_bytes
    launch_list = _LaunchList(array("q", [*header, *_encoded(calls)]))
    launch_list.kept = calls
    return _runner()(launch_list)


def plan_slabs(calls: Sequence[Call], count: int, bases: int, scratch_bytes: int, writes: tuple[int, ...]) -> Launch:
    """The calls for each of `count` slabs. Launched with so many addresses."""
    each = ceil_div(count, round_up(min(count, 32), pool.get_num_threads()))
    launch: Any = prepare(
        slabs, BLOCK, Scratch(dtypes.uint8, scratch_bytes), Scratch(dtypes.uint8, _most_scratch(calls)),
        _encoded(calls), len(calls), each, count, bases, Addresses(bases),
        blocks=ceil_div(count, each), work=1 << 62, writes=writes,
    )  # fmt: skip
    launch.__self__.kept = calls
    return launch
