"""The caching allocator behind CPU tensors and kernel scratch.

Fresh memory costs a page fault per page, which is more than most kernels spend on it, so freed blocks wait on a free
list per size class. Beyond the first `ALWAYS_KEPT` bytes, the oldest go back to the system:

- before a fresh block would take the heap past the most that was ever live. A loop that then asks for those sizes
  again earns an allowance of up to half as much, so that it settles down;
- when the idle limit is reached;
- when they have been idle for a whole round of the sweeper, a thread that lives only while there are such blocks.

This is compiled code because a block is released when its last tensor dies, and a Python `__del__` at that point would
be slow and would swallow Ctrl-C. Its callers hold the GIL, so they need the lock only while the sweeper lives.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from numtorch.kernels import recording
from numtorch.kernels.cpu import libc, resources
from numtorch.kernels.jit import cpython, loader
from numtorch.kernels.jit.lang import (
    ONE,
    WORDS,
    Pointer,
    address_of,
    as_pointer,
    atomic_load,
    atomic_swap,
    greater,
    lesser,
    outlined,
    routine,
    stack_words,
)

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
CLASSES = 4 * 64
LARGEST = 1 << 56
ALWAYS_KEPT = 16 << 20
SWEEP_SECONDS = 2
PAGE, DONT_NEED = 64 << 10, mmap.MADV_DONTNEED  # a multiple of every page size

# The words of the heap's state.
IDLE_BYTES, LIVE_BYTES, PEAK_BYTES, ALLOWANCE, IDLE_LIMIT, CLOCK, LOCK, IS_SWEPT, HUGE_PAGE_ADVICE = range(9)
DESTRUCTOR, SWEEPER, REFUSAL, RECORDER, NEWEST = range(9, 14)
OLDEST, EVICTED = NEWEST + CLASSES, NEWEST + 2 * CLASSES  # like NEWEST, a word for each class
# The words of the header that stands in the ALIGNMENT bytes before each block.
OLDER, NEWER, FREED_AT, SIZE, CLASS, HEAP = range(6)


@routine
def _size_class(size: int) -> tuple[int, int]:
    """Round up to one of four sizes per doubling. Returns the class's number and its size."""
    units, shift = (size + ALIGNMENT - 1) // ALIGNMENT, 0
    while units > 8:
        units, shift = (units + 1) >> 1, shift + 1
    return 4 * shift + units, (units << shift) * ALIGNMENT


@routine
def _lock(heap: Pointer) -> int:
    """Returns what `_unlock` takes."""
    is_needed = atomic_load(heap + IS_SWEPT)
    while is_needed and atomic_swap(heap + LOCK, 1):
        libc.sched_yield()
    return is_needed


@routine
def _unlock(heap: Pointer, is_held: int) -> None:
    if is_held:
        atomic_swap(heap + LOCK, 0)


@routine
def _unlink(heap: Pointer, header: Pointer) -> None:
    older, newer, size_class = header[OLDER], header[NEWER], header[CLASS]
    (as_pointer(newer, WORDS) + OLDER if newer else heap + (NEWEST + size_class))[0] = older
    (as_pointer(older, WORDS) + NEWER if older else heap + (OLDEST + size_class))[0] = newer
    heap[IDLE_BYTES] -= header[SIZE]


@routine
def _free(start: int) -> None:
    """The C library may keep what it is given, so the pages are dropped first."""
    first_page, end = (start + PAGE) & -PAGE, (start + as_pointer(start, WORDS)[SIZE]) & -PAGE
    if first_page < end:
        libc.madvise(first_page, end - first_page, DONT_NEED)
    libc.free(start)


@outlined
def _shrink(heap: Pointer, limit: int, freed_by: int, is_early: bool) -> None:
    """Give back the oldest blocks, of those freed by that time, until at most `limit` bytes are idle."""
    while True:
        is_held, victim, oldest = _lock(heap), 0, freed_by
        for size_class in range(CLASSES if heap[IDLE_BYTES] > limit else 0):
            start = heap[OLDEST + size_class]
            if start and as_pointer(start, WORDS)[FREED_AT] <= oldest:
                victim, oldest = start, as_pointer(start, WORDS)[FREED_AT]
        if victim:
            _unlink(heap, as_pointer(victim, WORDS))
            heap[EVICTED + as_pointer(victim, WORDS)[CLASS]] += is_early
        _unlock(heap, is_held)
        if not victim:
            return
        _free(victim)


@outlined
def _take_fresh(heap: Pointer, wanted: int, size_class: int, size: int) -> int:
    live = heap[LIVE_BYTES] + size
    peak = greater(heap[PEAK_BYTES], live)
    if heap[EVICTED + size_class]:
        heap[EVICTED + size_class] -= 1
        heap[ALLOWANCE] = lesser(heap[ALLOWANCE] + size, peak // 2)
    _shrink(heap, ALWAYS_KEPT + heap[ALLOWANCE] + peak - live, heap[CLOCK], True)
    result = stack_words(ONE)
    huge = size >= HUGE_PAGE and heap[HUGE_PAGE_ADVICE] != 0
    alignment = HUGE_PAGE if huge else ALIGNMENT
    if libc.posix_memalign(result, alignment, ALIGNMENT + size):
        _shrink(heap, 0, heap[CLOCK], False)
        if libc.posix_memalign(result, alignment, ALIGNMENT + size):
            return 0
    if huge:
        libc.madvise(result[0], wanted & -HUGE_PAGE, heap[HUGE_PAGE_ADVICE])
    header = as_pointer(result[0], WORDS)
    header[SIZE], header[CLASS], header[HEAP] = size, size_class, address_of(heap)
    return result[0]


@routine
def take(heap: Pointer, wanted: int) -> int:
    """The address of a block of at least `wanted` bytes; or 0, with a Python exception set."""
    start = 0
    if 0 <= wanted <= LARGEST:
        (size_class, size), is_held = _size_class(wanted), _lock(heap)
        start = heap[NEWEST + size_class]
        if start:
            _unlink(heap, as_pointer(start, WORDS))
        _unlock(heap, is_held)
        start = start or _take_fresh(heap, wanted, size_class, size)
    if not start:
        argument = stack_words(ONE)
        argument[0] = libc.PyLong_FromLongLong(wanted)
        libc.PyObject_Vectorcall(heap[REFUSAL], argument, 1, 0)
        libc.Py_DecRef(argument[0])
        return 0
    heap[LIVE_BYTES] += as_pointer(start, WORDS)[SIZE]
    heap[PEAK_BYTES] = greater(heap[PEAK_BYTES], heap[LIVE_BYTES])
    return start + ALIGNMENT


@routine
def give_back(block: int) -> None:
    start, header = block - ALIGNMENT, as_pointer(block - ALIGNMENT, WORDS)
    heap, size_class = as_pointer(header[HEAP], WORDS), header[CLASS]
    heap[LIVE_BYTES] -= header[SIZE]
    if header[SIZE] > heap[IDLE_LIMIT]:
        _free(start)
        return
    is_held = _lock(heap)
    older = heap[NEWEST + size_class]
    heap[CLOCK] += 1
    header[OLDER], header[NEWER], header[FREED_AT] = older, 0, heap[CLOCK]
    (as_pointer(older, WORDS) + NEWER if older else heap + (OLDEST + size_class))[0] = start
    heap[NEWEST + size_class] = start
    heap[IDLE_BYTES] += header[SIZE]
    _unlock(heap, is_held)
    if heap[IDLE_BYTES] > heap[IDLE_LIMIT]:
        _shrink(heap, heap[IDLE_LIMIT], heap[CLOCK], False)
    if heap[IDLE_BYTES] > ALWAYS_KEPT and not atomic_swap(heap + IS_SWEPT, 1):
        thread = stack_words(ONE)
        if libc.pthread_create(thread, 0, heap[SWEEPER], address_of(heap)):
            heap[IS_SWEPT] = 0
        else:
            libc.pthread_detach(thread[0])


def _sweep(state: int) -> None:
    heap, goes_on = as_pointer(state, WORDS), True
    while goes_on:
        freed_by = atomic_load(heap + CLOCK)
        libc.sleep(SWEEP_SECONDS)
        _shrink(heap, ALWAYS_KEPT, freed_by, False)
        is_held = _lock(heap)
        goes_on = heap[IDLE_BYTES] > ALWAYS_KEPT
        atomic_swap(heap + IS_SWEPT, int(goes_on))
        _unlock(heap, is_held)


def _allocate(state: int, size: int) -> int:
    heap = as_pointer(libc.PyLong_AsLongLong(state), WORDS)
    if heap[RECORDER]:
        arguments = stack_words(ONE)
        arguments[0] = size
        recorded = libc.PyObject_Vectorcall(heap[RECORDER], arguments, 1, 0)
        if not recorded or libc.PyObject_IsTrue(recorded):
            return recorded
        libc.Py_DecRef(recorded)
    block = take(heap, libc.PyLong_AsLongLong(size))
    if not block:
        return 0
    pair = libc.PyTuple_New(2)
    if pair:
        libc.PyTuple_SetItem(pair, 0, libc.PyCapsule_New(block, 0, heap[DESTRUCTOR]))
        libc.PyTuple_SetItem(pair, 1, libc.PyLong_FromLongLong(block))
    return pair


def _destroy(capsule: int) -> None:
    give_back(libc.PyCapsule_GetPointer(capsule, 0))


def _release_idle(state: int, _: int) -> int:
    heap = as_pointer(libc.PyLong_AsLongLong(state), WORDS)
    _shrink(heap, 0, heap[CLOCK], False)
    return libc.PyLong_FromLongLong(0)


def _refuse(size: int) -> None:
    raise RuntimeError(f"not enough memory: tried to allocate {size} bytes on the CPU")


class Usage(NamedTuple):
    live_bytes: int
    idle_bytes: int
    idle_limit: int


def _idle_limit() -> int:
    setting = os.environ.get("NUMTORCH_IDLE_MEMORY_MB")
    if not setting:
        return min(1 << 30, resources.memory_bytes() // 8)
    if not setting.isdecimal():
        raise ValueError(f"NUMTORCH_IDLE_MEMORY_MB must be a whole number of mebibytes; got {setting!r}")
    return min(int(setting) << 20, LARGEST)


_state = (ctypes.c_int64 * (EVICTED + CLASSES))()
STATE = cpython.immortal(_state)


@functools.cache
def allocator() -> Callable[[int], tuple[object, int]]:
    """`allocate(size)`, which returns an owner and an address. The block is released when the owner dies."""
    _state[IDLE_LIMIT] = _idle_limit()
    _state[HUGE_PAGE_ADVICE] = getattr(mmap, "MADV_HUGEPAGE", 0)
    _state[DESTRUCTOR], _state[SWEEPER], _state[REFUSAL] = loader.address(_destroy), loader.address(_sweep), id(_refuse)
    return cpython.builtin_factory(_allocate, cpython.METH_O)(STATE)


def _forget_sweeper() -> None:
    """A forked child has no such thread. If that was changing the free lists, the child abandons them."""
    if _state[LOCK]:
        _state[NEWEST:EVICTED], _state[IDLE_BYTES] = [0] * (2 * CLASSES), 0
    _state[LOCK] = _state[IS_SWEPT] = 0


os.register_at_fork(after_in_child=_forget_sweeper)


def _allocate_if_recording(size: int) -> tuple[None, int] | None:
    recorder = recording.local.recorder
    return None if recorder is None else (None, recorder.allocate(size))


_recording_threads: list[None] = []


@contextlib.contextmanager
def recorded_by(recorder: recording.Recorder) -> Iterator[None]:
    """Inside the block this thread records. Compiled code asks Python who does only while some thread does."""
    outer, recording.local.recorder = recording.local.recorder, recorder
    _recording_threads.append(None)
    _state[RECORDER] = id(_allocate_if_recording)
    try:
        yield
    finally:
        recording.local.recorder = outer
        _recording_threads.pop()
        _state[RECORDER] = id(_allocate_if_recording) if _recording_threads else 0


def release_idle() -> None:
    cpython.builtin_factory(_release_idle, cpython.METH_O)(STATE)(0)


def usage() -> Usage:
    return Usage(_state[LIVE_BYTES], _state[IDLE_BYTES], _state[IDLE_LIMIT])
