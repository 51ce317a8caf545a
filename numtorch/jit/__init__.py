"""TorchScript's decorators, under which the program runs as plain Python.

numtorch has no TorchScript, so nothing can be saved in its format or loaded from it. For speed there is `compile`.
"""

import importlib
import warnings
from typing import Any, Final, NamedTuple, NoReturn, TypeVar

from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.errors import lacking as _lacking
from numtorch.futures import Future
from numtorch.jit import annotations
from numtorch.jit._copies import twin as _twin
from numtorch.jit._types import has_type as isinstance

_T = TypeVar("_T")

__all__ = [
    "Attribute", "Error", "Final", "Future", "ScriptFunction", "ScriptModule", "TracerWarning", "annotate",
    "annotations", "export", "fork", "ignore", "interface", "is_scripting", "is_tracing", "isinstance", "load", "save",
    "script", "script_if_tracing", "trace", "trace_module", "unused", "wait", "freeze", "optimize_for_inference",
]  # fmt: skip


def script(obj: _T, optimize: object = None, *, example_inputs: object = None) -> _T:
    """A function or class as it is. A module's copy has the same tensors, and a mode and settings of its own."""
    return _twin(obj, has_fixed_mode=False)


def trace(func: _T, example_inputs: object = None, **options: object) -> _T:
    """A function as it is. A module's copy has the same tensors, and stays in the mode that it was traced in."""
    is_forward = getattr(func, "__name__", None) == "forward"
    return _twin(getattr(func, "__self__", func) if is_forward else func, has_fixed_mode=True)


def trace_module(mod: _T, inputs: object, **options: object) -> _T:
    """`trace`, after which all of the module's methods can be called."""
    return trace(mod)


def freeze(mod: _T, preserved_attrs: object = None, optimize_numerics: bool = True) -> _T:
    """`numtorch.optimize`, at the module's own precision. All of its attributes are preserved."""
    held = {each.dtype._name for each in mod.parameters()} if hasattr(mod, "parameters") else ()
    return importlib.import_module("numtorch.compiler").optimize(mod, "bfloat16" if held == {"bfloat16"} else "float32")


def optimize_for_inference(mod: _T, other_methods: object = None) -> _T:
    """`freeze`, in eval mode."""
    return freeze(mod.eval())  # type: ignore[attr-defined]


def fork(func: Any, *args: Any, **kwargs: Any) -> Future[Any]:
    """Call the function at once, as PyTorch does outside TorchScript."""
    (future := Future[Any]()).set_result(func(*args, **kwargs))
    return future


wait = Future.wait


class Attribute(NamedTuple):
    """A value with its type."""

    value: Any
    type: Any


class Error(Exception):
    """For `except`: nothing raises it."""


class TracerWarning(Warning):
    """For filters: nothing warns so."""

    @staticmethod
    def ignore_lib_warnings() -> None:
        """Filter out those that would come from the library's own code."""
        warnings.filterwarnings("ignore", category=TracerWarning, module=r"(num)?torch\.")


def export(fn: _T) -> _T:
    """The function as it is."""
    return fn


unused = interface = script_if_tracing = _script_if_tracing = _overload = _overload_method = export


def ignore(drop: Any = False, **options: object) -> Any:
    """The function as it is. With or without parentheses."""
    return drop if callable(drop) else export


def annotate(the_type: object, the_value: _T) -> _T:
    """The value as it is."""
    return the_value


def is_scripting() -> bool:
    """Always False."""
    return False


is_tracing = is_scripting


def save(*args: object, **kwargs: object) -> NoReturn:
    """Always raises."""
    raise NotImplementedError(_lacking("TorchScript and its files; use export.save(), onnx.export() or the state dict"))


load = save


class ScriptModule:
    """For `isinstance`: nothing is one."""

    __new__ = save


class ScriptFunction:
    """For `isinstance`: nothing is one."""

    __new__ = save


_explain_missing_names(__name__)
