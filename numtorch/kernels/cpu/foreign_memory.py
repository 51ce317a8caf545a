"""An owner for another library's memory, which calls that library's deleter when it dies.

It is compiled, as the heap is. A Python `__del__` would swallow Ctrl-C, and may find its module gone at exit.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from numtorch.kernels.cpu import libc
from numtorch.kernels.jit import loader
from numtorch.kernels.jit.lang import ONE, call_address, stack_words

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_set_context = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetContext", ctypes.pythonapi)
)


def _delete(capsule: int) -> None:
    """The deleter may run Python code, so an exception that is on its way up is set aside."""
    deleter = libc.PyCapsule_GetContext(capsule)
    if deleter:
        kind, value, traceback = stack_words(ONE), stack_words(ONE), stack_words(ONE)
        libc.PyErr_Fetch(kind, value, traceback)
        call_address(deleter, libc.PyCapsule_GetPointer(capsule, 0))
        libc.PyErr_Restore(kind[0], value[0], traceback[0])


def take_over(handle: int, deleter: int | None, release: Callable[[], object]) -> object:
    """An object that calls the C function `deleter(handle)` when it dies, once `release` has disarmed the old owner."""
    owner = _new_capsule(handle, None, loader.address(_delete))
    release()
    _set_context(owner, deleter)
    return owner
