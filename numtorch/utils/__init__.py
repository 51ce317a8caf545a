"""What stands around a model."""

from numtorch.aten.tensor.swapping import swap_tensors
from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.utils import checkpoint, data, deterministic, dlpack

__all__ = ["checkpoint", "data", "deterministic", "dlpack", "set_module", "swap_tensors"]

_explain_missing_names(__name__)


def set_module(obj: object, mod: str) -> None:
    """Say which module a class or a function is shown and pickled under."""
    if not isinstance(mod, str):
        raise TypeError(f"set_module(): expected a module's name, not {type(mod).__name__}")
    obj.__module__ = mod
