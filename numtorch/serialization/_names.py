"""A checkpoint calls numtorch's classes and functions by PyTorch's names, whether or not the alias is on."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from numtorch import dtypes
from numtorch.aten.tensor.legacy import TENSOR_TYPES
from numtorch.aten.tensor.storages import STORAGE_TYPES
from numtorch.core import Device, Size, Storage, Tensor
from numtorch.nn.parameter import Parameter
from numtorch.serialization import _rebuilding
from numtorch.serialization._errors import CheckpointError

# All that a file of tensors needs.
BASICS: dict[str, Any] = {
    **_rebuilding.BY_NAME,
    **{f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()},
    **{f"{module}.{cls.__name__}": cls for module in ("torch.cuda", "torch") for cls in STORAGE_TYPES.values()},
    **TENSOR_TYPES,
    "torch.storage.UntypedStorage": Storage,
    "torch.Size": Size,
    "torch.device": Device,
    "torch.Tensor": Tensor,
    "torch.nn.parameter.Parameter": Parameter,
}
_NAMES_OF_BASICS = {id(value): name for name, value in BASICS.items()}
_NAMESPACES = ("", ".nn.functional", ".linalg", ".special", ".fft")
# PyTorch pickles its compiled functions by where they are defined: (our namespace, the prefix of their names).
_COMPILED = {
    "torch._C": ("", ""), "torch._C._nn": (".nn.functional", ""), "torch._C._linalg": (".linalg", "linalg_"),
    "torch._C._special": (".special", "special_"), "torch._C._fft": (".fft", "fft_"),
}  # fmt: skip
_HOLDERS = {"torch._C._VariableFunctionsClass": sys.modules["numtorch"], "torch._C.TensorBase": Tensor}


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == "torch"


def is_named_result(cls: Any) -> bool:
    return isinstance(cls, type) and cls.__module__ == "numtorch.return_types"


@functools.cache
def _from_sequence(cls: Any) -> Any:
    return lambda fields, hidden=None: cls._make(fields)


def as_pickles_call_it(value: Any) -> Any:
    """PyTorch's named results are made from one sequence, where a named tuple takes its fields one by one."""
    return _from_sequence(value) if is_named_result(value) else value


def public_name(value: Any, name: str | None = None) -> tuple[str, str] | None:
    """The module and name that PyTorch has for one of numtorch's globals. None for internal ones, and for others'."""
    if id(value) in _NAMES_OF_BASICS:
        module, _, name = _NAMES_OF_BASICS[id(value)].rpartition(".")
        return module, name
    home, name = str(getattr(value, "__module__", "")), name or getattr(value, "__name__", "")
    if home.partition(".")[0] != "numtorch":
        return None
    if is_named_result(value):
        return "torch.return_types", name
    public = home.partition("._")[0]
    is_internal = public.startswith(("numtorch.aten.", "numtorch.core."))
    for module in [public] * (not is_internal) + ["numtorch" + namespace for namespace in _NAMESPACES]:
        for short in (name, name.removeprefix(module.rpartition(".")[2] + "_")):
            if vars(importlib.import_module(module)).get(short) is value:
                return module.removeprefix("num"), short
    return None


def resolve(module: str, name: str) -> Any:
    """numtorch's counterpart of a global of PyTorch."""
    if (found := (BASICS | _HOLDERS).get(f"{module}.{name}")) is not None:
        return found
    namespace, prefix = _COMPILED.get(module, (module.removeprefix("torch"), ""))
    if module == "torch.return_types":
        name = name.removesuffix("_out")  # PyTorch has a second class for the results of `out=`
    try:
        found = importlib.import_module("numtorch" + namespace)
        for part in name.removeprefix(prefix).split("."):
            found = getattr(found, part)
    except (ModuleNotFoundError, AttributeError):
        raise CheckpointError(f"it needs {module}.{name}, which numtorch lacks") from None
    return as_pickles_call_it(found)
