"""Refusing compiled modules that are linked to PyTorch's C++ libraries.

Loading one would fail with the name of a missing library. Worse, where PyTorch is installed too it would succeed, and
read numtorch's tensors as C++ objects.
"""

from __future__ import annotations

import mmap
import struct
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from typing import Any

from numtorch.core.overloads import REBUILT_LIBRARIES, REFUSED_LIBRARIES
from numtorch.errors import WHERE_LISTED

_PYTORCH_LIBRARIES = ("libc10", "libtorch")
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ10xHH")  # where the section headers start, the size of one, and their number
_SECTION = struct.Struct("<4xI16xQQI")  # its type, start and size, and the number of the section with its strings
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_SHT_DYNAMIC, _DT_NEEDED = 6, 1


def needed_libraries(path: str) -> list[str]:
    """What a shared library is linked to. Nothing, for a file that the system's loader had better explain."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            if image[:6] != _ELF_64_LITTLE_ENDIAN:
                return []
            first, step, count = _HEADER.unpack_from(image)
            sections = [_SECTION.unpack_from(image, first + number * step) for number in range(count)]
            starts = [
                sections[strings][1] + offset
                for kind, start, size, strings in sections
                if kind == _SHT_DYNAMIC
                for tag, offset in _DYNAMIC_ENTRY.iter_unpack(image[start : start + size])
                if tag == _DT_NEEDED
            ]
            return [image[start : image.find(b"\0", start)].decode() for start in starts]
    except (OSError, ValueError, IndexError, struct.error):
        return []


class _CheckingLoader(ExtensionFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if linked := [name for name in needed_libraries(self.path) if name.startswith(_PYTORCH_LIBRARIES)]:
            raise ImportError(
                f"{spec.name} is an extension built against PyTorch's C++ library ({linked[0]}), which numtorch cannot "
                "load. Use the package without it, or run this program on PyTorch.",
                name=spec.name,
                path=self.path,
            )
        return super().create_module(spec)


class ExtensionChecker:
    """Goes just before `PathFinder`, and finds what that would."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and type(spec.loader) is ExtensionFileLoader:
            spec.loader = _CheckingLoader(name, spec.loader.path)
        return spec


def _load_vision(loader: str) -> None:
    from numtorch.compat import vision

    getattr(vision, loader)()


REBUILT_LIBRARIES["torchvision/_C"] = partial(_load_vision, "load_operators")
REBUILT_LIBRARIES["torchvision/image"] = partial(_load_vision, "load_codecs")


def note_refused_libraries(error: BaseException) -> None:
    """A package may swallow the refusal of its library, and later blame its own installation."""
    *_, (raiser, _) = walk_tb(error.__traceback__)
    folders = Path(raiser.f_code.co_filename).parents
    names = sorted({path.name for path in map(Path, REFUSED_LIBRARIES) if path.parent in folders})
    if names and WHERE_LISTED not in str(error):  # else the error already says what is missing
        error.add_note(
            f"numtorch did not load this package's {', '.join(names)}: it cannot load what is built against PyTorch's "
            "C++ library. If the error is about that, reinstalling will not help."
        )
