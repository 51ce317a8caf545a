"""Calls of LAPACK and BLAS for each matrix of a batch, from compiled code and on all threads. SciPy has the routines.

The library's own threads would make the bits depend on their number, and would spin beside ours. So it is held to
one, and each matrix has one core.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.cpu import pool, walk
from numtorch.kernels.cpu.launch import prepare
from numtorch.kernels.jit import forking
from numtorch.kernels.jit.arguments import BLOCK, SLOT_WORDS, Addresses, Scratch
from numtorch.kernels.jit.lang import WORDS, Pointer, Static, address_of, as_pointer, call_address, lesser, stack_words
from numtorch.kernels.recording import PythonKernel
from numtorch.kernels.space import Launch, ceil_div, round_up

SERIAL_SIZE = 32  # no library uses its threads for a matrix this small
_MAX_ARGUMENTS = 16  # a C function ignores those that it lacks
_ARGUMENTS = Static(_MAX_ARGUMENTS)
_CONSTANT, _WORKSPACE = -1, -2  # in the place of an operand's number
_PREFIXES = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}
_holding = forking.fork_safe_lock()


class Each(NamedTuple):
    """The launch's next address, which moves on by so many bytes for each matrix."""

    nbytes: int


class Work(NamedTuple):
    """A workspace of so many elements. With None the routine is asked, and the length is passed after it."""

    dtype: DType
    length: int | None = None


def each_matrix(
    block: int, routine: int, scratch: Pointer, recipe: Pointer, count: int, each: int, total: int, slots: int
) -> None:
    """`recipe` has three words for each argument: its source, and then a constant, an offset or a stride."""
    a = stack_words(_ARGUMENTS)
    for number in range(block * each, lesser((block + 1) * each, total)):
        for i in range(count):
            source, word = recipe[3 * i], recipe + (3 * i + 1)
            if source < 0:
                a[i] = address_of(word) if source == _CONSTANT else address_of(scratch) + word[0]
            else:
                a[i] = as_pointer(slots, WORDS)[source * SLOT_WORDS] + number * word[0]
        call_address(
            routine, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14],
            a[15],
        )  # fmt: skip


@functools.cache
def _address(name: str) -> int:
    library = importlib.import_module("scipy.linalg.cython_" + ("blas" if name[1:] == "trsm" else "lapack"))
    capsule, api = ctypes.py_object(library.__pyx_capi__[name]), ctypes.pythonapi
    label = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    return read(capsule, label)


@functools.cache
def _libraries() -> list[Any]:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _packed(value: Any, dtype: DType) -> bytes:
    if isinstance(value, float):  # in the routine's precision, with an imaginary part of zero
        return struct.pack("f" if dtype.to_real() is dtypes.float32 else "d", value).ljust(16, b"\0")
    if isinstance(value, int) and value >= 2**31:
        raise RuntimeError(f"LAPACK counts in 32 bits, and cannot take a size or a workspace of {value}")
    return (value.encode() if isinstance(value, str) else struct.pack("i", value)).ljust(16, b"\0")


def _with_lengths(routine: int, arguments: Sequence[Any], dtype: DType) -> list[Any]:
    """Ask for the workspaces' best lengths, and put each after its workspace."""
    asked = [isinstance(each, Work) and each.length is None for each in arguments]
    cells = [
        ctypes.create_string_buffer(b"" if isinstance(each, tuple) else _packed(each, dtype), 32) for each in arguments
    ]
    if any(asked):
        unknown = ctypes.create_string_buffer(_packed(-1, dtype))
        given = [one for cell, is_asked in zip(cells, asked, strict=True) for one in [cell, unknown][: 1 + is_asked]]
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(given))(routine)(*given)
    found = []
    for each, cell, is_asked in zip(arguments, cells, asked, strict=True):
        if is_asked:
            (length,) = struct.unpack_from({"int32": "i", "float32": "f"}.get(each.dtype.to_real()._name, "d"), cell)
            each = each._replace(length=int(length * 1.001) + 1)  # a float32 may have rounded it down
        found += [each, each.length] if is_asked else [each]
    return found


def plan_lapack(name: str, dtype: DType, count: int, size: int, *arguments: Any) -> Launch:
    """`name` has no letter for the dtype, and `size` is the longer side. Launched with an address for each `Each`."""
    routine, operands, scratch_bytes = _address(_PREFIXES[dtype] + name), 0, 0
    recipe: list[int] = []
    for each in _with_lengths(routine, arguments, dtype):
        if isinstance(each, Each):
            recipe, operands = [*recipe, operands, each.nbytes, 0], operands + 1
        elif isinstance(each, Work):
            recipe += _WORKSPACE, scratch_bytes, 0
            scratch_bytes += round_up(max(each.length or 0, 1) * each.dtype.itemsize, 64)
        else:
            recipe += _CONSTANT, *struct.unpack("qq", _packed(each, dtype))
    work = count * (size**3 + 2000)
    each = ceil_div(count, walk.even_blocks(min(work // walk.BLOCK_WORK, 16 * pool.get_num_threads())))
    launch = prepare(
        each_matrix, BLOCK, routine, Scratch(dtypes.uint8, scratch_bytes), recipe, len(recipe) // 3, each, count,
        Addresses(operands), blocks=ceil_div(count, each), work=count * size**3,
    )  # fmt: skip
    if size <= SERIAL_SIZE:
        return launch
    return PythonKernel(functools.partial(_on_one_thread, launch), name).__call__


def _on_one_thread(launch: Launch, *addresses: int) -> int:
    with _holding:  # the setting is the whole process's
        before = [(library, library.get_num_threads()) for library in _libraries()]
        try:
            for library, _ in before:
                library.set_num_threads(1)
            return launch(*addresses)
        finally:
            for library, count in before:
                library.set_num_threads(count)
