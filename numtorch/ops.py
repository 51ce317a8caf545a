"""`ops.aten` has the built-in ops, and any other attribute those that `library` has defined under that name.

Plain pickles of the first release name functions by modules under this one, such as `numtorch.ops.activations.gelu`.
Such a module is made when it is imported, and finds each function by its name.
"""

from __future__ import annotations

import sys as _sys
from importlib.machinery import ModuleSpec as _ModuleSpec
from types import ModuleType as _ModuleType
from typing import Any as _Any

from numtorch.aten.define.decorators import FUNCTIONS as _FUNCTIONS
from numtorch.core import overloads as _overloads
from numtorch.core.dispatcher import OPERATORS as _OPERATORS
from numtorch.core.tensor import Tensor as _Tensor

del annotations
__path__: list[str] = []


def __getattr__(name: str) -> _Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, _overloads.OpNamespace(name))


class _Ops(_ModuleType):
    """This module's class. As in PyTorch, `load_library` is a method."""

    def load_library(self, path: str) -> None:
        """Define the ops of a compiled library that numtorch has rebuilt. Any other is refused."""
        folder, name = ["", *str(path).split("/")][-2:]
        if (define := _overloads.REBUILT_LIBRARIES.get(f"{folder}/{name.partition('.')[0]}")) is not None:
            define()
            return
        _overloads.REFUSED_LIBRARIES.append(str(path))
        raise OSError(f"numtorch cannot load {path}: a library built against PyTorch's C++ code needs that code")


class _PickledModules:
    def find_spec(self, name: str, path: _Any, target: _Any = None) -> _ModuleSpec | None:
        return _ModuleSpec(name, self, is_package=True) if name.startswith(f"{__name__}.") else None  # type: ignore[arg-type]

    def create_module(self, spec: _ModuleSpec) -> None:
        """An ordinary, empty one."""

    def exec_module(self, module: _Any) -> None:
        namespace = _overloads.OpNamespace(module.__name__.rpartition(".")[2])  # whose place the module takes

        def find(name: str) -> _Any:
            known = {**{name: op.entry for name, op in _OPERATORS.items()}, **vars(_Tensor), **_FUNCTIONS}
            known["_polygamma_method"] = vars(_Tensor)["polygamma"]  # the one that was pickled under a private name
            is_pickled = callable(known.get(name)) and not hasattr(namespace, name)
            return known[name] if is_pickled else getattr(namespace, name)

        module.__getattr__ = find


_sys.modules[__name__].__class__ = _Ops
_sys.meta_path.append(_PickledModules())
