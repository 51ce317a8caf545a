"""Turn compiled C functions into Python built-ins: five times cheaper to call than through ctypes."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from numtorch.kernels.jit import loader

if not getattr(sys, "_is_gil_enabled", lambda: True)():  # the heap, the launcher and the plans' caches rely on it
    raise ImportError("numtorch needs the GIL, so run this free-threaded Python with PYTHON_GIL=1, or use another.")

METH_O, METH_FASTCALL = 0x08, 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def immortal(owner: Any) -> int:
    """The address of a ctypes object that is never freed, not even while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return ctypes.addressof(owner)


def definition(function: Callable[..., int], convention: int) -> int:
    """Compile `function(self, ...)`, and give the address of its `PyMethodDef`."""
    return immortal(_MethodDef(function.__name__.encode(), loader.address(function), convention, None))


def builtin_factory(function: Callable[..., int], convention: int) -> Callable[[object], Callable[..., Any]]:
    """The result makes a built-in of the function for any `self`."""
    address = definition(function, convention)
    return lambda self: _new_builtin(address, self, None)
