"""The caching allocator behind CPU tensors and kernel scratch.

Fresh memory costs a page fault per page, which is more than most kernels spend on it, so freed blocks wait on a free
list per size class, up to a limit. This is compiled code because a block is released when its last tensor dies, and a
Python `__del__` at that point would be slow and would swallow Ctrl-C. It always runs under the GIL, so it needs no
lock and survives fork.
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
from numtorch.kernels.cpu import libc
from numtorch.kernels.jit import cpython, loader
from numtorch.kernels.jit.lang import ONE, WORDS, Pointer, address_of, as_pointer, routine, stack_words

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
CLASSES = 4 * 64
LARGEST = 1 << 56

# The words of the heap's state.
IDLE_BYTES, LIVE_BYTES, IDLE_LIMIT, NEXT_VICTIM, HUGE_PAGE_ADVICE, DESTRUCTOR, RECORDER, FREE_LISTS = range(8)
# The words of the header that stands in the ALIGNMENT bytes before each block.
NEXT, SIZE, CLASS, HEAP = range(4)


@routine
def _size_class(size: int) -> tuple[int, int]:
    """Round up to one of four sizes per doubling. Returns the class's number and its size."""
    units, shift = (size + ALIGNMENT - 1) // ALIGNMENT, 0
    while units > 8:
        units, shift = (units + 1) >> 1, shift + 1
    return 4 * shift + units, (units << shift) * ALIGNMENT


@routine
def _shrink(heap: Pointer, limit: int) -> None:
    """Give idle blocks back to the system, from each class in turn, until at most `limit` bytes are left."""
    while heap[IDLE_BYTES] > limit:
        heap[NEXT_VICTIM] = (heap[NEXT_VICTIM] + 1) % CLASSES
        start = heap[FREE_LISTS + heap[NEXT_VICTIM]]
        if start:
            header = as_pointer(start, WORDS)
            heap[FREE_LISTS + heap[NEXT_VICTIM]] = header[NEXT]
            heap[IDLE_BYTES] -= header[SIZE]
            libc.free(start)


@routine
def take(heap: Pointer, wanted: int) -> int:
    """The address of a block of at least `wanted` bytes, or 0."""
    if wanted < 0 or wanted > LARGEST:
        return 0
    size_class, size = _size_class(wanted)
    start = heap[FREE_LISTS + size_class]
    if start:
        heap[FREE_LISTS + size_class] = as_pointer(start, WORDS)[NEXT]
        heap[IDLE_BYTES] -= size
    else:
        result = stack_words(ONE)
        huge = size >= HUGE_PAGE and heap[HUGE_PAGE_ADVICE] != 0
        alignment = HUGE_PAGE if huge else ALIGNMENT
        if libc.posix_memalign(result, alignment, ALIGNMENT + size):
            _shrink(heap, 0)
            if libc.posix_memalign(result, alignment, ALIGNMENT + size):
                return 0
        start = result[0]
        if huge:
            libc.madvise(start, wanted & -HUGE_PAGE, heap[HUGE_PAGE_ADVICE])
        header = as_pointer(start, WORDS)
        header[SIZE], header[CLASS], header[HEAP] = size, size_class, address_of(heap)
    heap[LIVE_BYTES] += size
    return start + ALIGNMENT


@routine
def give_back(block: int) -> None:
    header = as_pointer(block - ALIGNMENT, WORDS)
    heap = as_pointer(header[HEAP], WORDS)
    heap[LIVE_BYTES] -= header[SIZE]
    if header[SIZE] > heap[IDLE_LIMIT]:
        libc.free(block - ALIGNMENT)
        return
    _shrink(heap, heap[IDLE_LIMIT] - header[SIZE])
    header[NEXT] = heap[FREE_LISTS + header[CLASS]]
    heap[FREE_LISTS + header[CLASS]] = block - ALIGNMENT
    heap[IDLE_BYTES] += header[SIZE]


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
        return libc.PyErr_NoMemory()
    pair = libc.PyTuple_New(2)
    if pair:
        libc.PyTuple_SetItem(pair, 0, libc.PyCapsule_New(block, 0, heap[DESTRUCTOR]))
        libc.PyTuple_SetItem(pair, 1, libc.PyLong_FromLongLong(block))
    return pair


def _destroy(capsule: int) -> None:
    give_back(libc.PyCapsule_GetPointer(capsule, 0))


def _release_idle(state: int, limit: int) -> int:
    _shrink(as_pointer(libc.PyLong_AsLongLong(state), WORDS), libc.PyLong_AsLongLong(limit))
    return libc.PyLong_FromLongLong(0)


class Usage(NamedTuple):
    live_bytes: int
    idle_bytes: int
    idle_limit: int


def _idle_limit() -> int:
    setting = os.environ.get("NUMTORCH_IDLE_MEMORY_MB")
    if not setting:
        return min(1 << 30, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8)
    if not setting.isdecimal():
        raise ValueError(f"NUMTORCH_IDLE_MEMORY_MB must be a whole number of mebibytes; got {setting!r}")
    return min(int(setting) << 20, LARGEST)


_state = (ctypes.c_int64 * (FREE_LISTS + CLASSES))()
STATE = cpython.immortal(_state)


@functools.cache
def allocator() -> Callable[[int], tuple[object, int]]:
    """`allocate(size)`, which returns an owner and an address. The block is released when the owner dies."""
    _state[IDLE_LIMIT] = _idle_limit()
    _state[HUGE_PAGE_ADVICE] = getattr(mmap, "MADV_HUGEPAGE", 0)
    _state[DESTRUCTOR] = loader.address(_destroy)
    return cpython.builtin_factory(_allocate, cpython.METH_O)(STATE)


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
