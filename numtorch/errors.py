"""The exceptions that a program can catch by name, and the wording of those for missing features."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for an allocation, even after its cache was released."""


class AcceleratorError(RuntimeError):
    """A call of the CUDA driver, or of one of NVIDIA's libraries, failed."""


OutOfMemoryError.__module__ = AcceleratorError.__module__ = "numtorch"


WHERE_LISTED = "docs/compatibility.md, in numtorch's source, lists what it has and lacks."


def lacking(what: str) -> str:
    """The message for a part of PyTorch that is missing."""
    return f"numtorch lacks {what}. {WHERE_LISTED}"


def not_supported(what: str) -> NotImplementedError:
    """For an argument or a method of PyTorch's that is accepted by name, and not built."""
    return NotImplementedError(f"{what} is not supported: {lacking('it')}")


def install_extra(extra: str) -> str:
    """The end of the message for a missing package."""
    return f"run `pip install '.[{extra}]'` in numtorch's source folder."


def submodule_or_error(module: str, name: str) -> ModuleType:
    """The last resort of a module's `__getattr__`. The name may be one of PyTorch's, or a slip of the pen."""
    is_package = "__path__" in vars(sys.modules[module])
    is_name = name.isidentifier() and (not name.startswith("__") or name in ("__config__", "__future__"))
    if is_package and is_name and find_spec(f"{module}.{name}"):
        return import_module(f"{module}.{name}")
    raise AttributeError(
        f"module {module!r} has no attribute {name!r}. If PyTorch has it, numtorch lacks it. {WHERE_LISTED}"
    )


def explain_missing_names(module: str) -> None:
    """Make `submodule_or_error` the module's `__getattr__`. Type checkers do not see it, so still find typos."""
    vars(sys.modules[module])["__getattr__"] = partial(submodule_or_error, module)
