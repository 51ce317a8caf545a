"""What numtorch's modules answer, under the alias, for a name that they do not have.

It may be a submodule that PyTorch would have imported by itself, or a placeholder. Otherwise the error says that
numtorch lacks it. Nothing is imported for this: a module is completed when the program first loads it.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from opcode import opmap
from types import ModuleType
from typing import Any

from numtorch.compat import placeholders
from numtorch.errors import submodule_or_error

# A module's `__getattr__` slows the reading of all its attributes, and these are read on the path of every op.
_LEFT_ALONE = (
    "numtorch.core",
    "numtorch.kernels",
    "numtorch.aten",
    "numtorch.ops",
    "numtorch.dtypes",
    "numtorch.compat",
)


def _is_completed(name: str) -> bool:
    return name.partition(".")[0] == "numtorch" and not name.startswith(_LEFT_ALONE)


def _complete(module: ModuleType) -> None:
    members, own_lookup, path = vars(module), vars(module).get("__getattr__"), module.__name__
    if placeholders.needs_module(path):
        members.setdefault("__path__", [])  # or it could have no submodule

    def find(name: str) -> Any:
        if (placeholder := placeholders.find(path, name)) is not None:
            return members.setdefault(name, placeholder)
        return own_lookup(name) if own_lookup else submodule_or_error(path, name)

    def lookup(name: str) -> Any:
        try:
            return find(name)
        except AttributeError as error:
            caller = sys._getframe().f_back
            if caller is not None and caller.f_code.co_code[caller.f_lasti] == opmap["IMPORT_FROM"]:
                # Python would replace an AttributeError, and its message with it.
                raise ImportError(f"cannot import name {name!r}: {error}", name=path) from None
            raise

    members["__getattr__"] = lookup


class _CompletingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _complete(module)


class Completer:
    """Finds numtorch's own modules, and makes those that hold only placeholders."""

    def __init__(self) -> None:
        for name, module in list(sys.modules.items()):
            if _is_completed(name):
                _complete(module)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _is_completed(name):
            return None
        if (spec := PathFinder.find_spec(name, path)) is None:
            return ModuleSpec(name, self, is_package=True) if placeholders.needs_module(name) else None  # type: ignore[arg-type]
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _CompletingLoader(name, spec.loader.path)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary, empty one."""

    def exec_module(self, module: ModuleType) -> None:
        _complete(module)
