"""A second MPI in one process.

Importing `mpi4py.MPI` starts MPI, as a world of one unless `mpiexec` started the process, and some packages import it
just to ask for the world's size. MPI cannot start twice. But all of its state is in its library's variables, so a copy
of that library under another name, with a copy of mpi4py's extension linked to it, can start afresh.
"""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("others", ctypes.c_void_p * 3))


def _library_of(extension: str) -> Path:
    found = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.CDLL(extension).MPI_Init_thread, ctypes.byref(found))
    return Path(os.fsdecode(found.file))


def _renamed(path: Path, stem: str) -> str:
    """The path of a copy in memory, in which the library's name has another first letter. It stays open."""
    descriptor, name = os.memfd_create(path.name), f"{stem}.so".encode()
    with open(descriptor, "wb", closefd=False) as file:
        file.write(path.read_bytes().replace(name, b"_" + name[1:]))
    return f"/proc/self/fd/{descriptor}"


def load(mpi: Any) -> Any:
    """A module like `mpi4py.MPI` that shares nothing with it. mpi4py's settings say whether it is started."""
    library = _library_of(mpi.__file__)
    stem = library.name.partition(".so")[0]
    flags = os.RTLD_LAZY | os.RTLD_LOCAL | os.RTLD_DEEPBIND  # each copy finds its own symbols before the originals
    ctypes.CDLL(_renamed(library, stem), flags)
    ctypes.CDLL(extension := _renamed(Path(mpi.__file__), stem), flags)
    loader = importlib.machinery.ExtensionFileLoader(mpi.__name__, extension)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(mpi.__name__, loader, origin=extension))
    try:
        loader.exec_module(module)
    finally:
        sys.modules[mpi.__name__] = mpi
    module.__file__ = extension
    return module
