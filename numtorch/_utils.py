"""The private helpers of PyTorch's that other packages import."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from numtorch import accelerator
from numtorch._execution import get_device_module as _get_device_module  # noqa: F401
from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor, as_device
from numtorch.serialization import _rebuilding

# Unpicklers of other packages call these by the names that checkpoints give them.
globals().update({name.rpartition(".")[2]: each for name, each in _rebuilding.BY_NAME.items() if "._utils." in name})


def _element_size(dtype: Any) -> int:
    return dtype.itemsize


def _get_obj_state(obj: Any) -> Any:
    return obj.__getstate__()


def _set_obj_state(obj: Any, state: Any) -> Any:
    """Set the attributes that `_get_obj_state` gave."""
    return _rebuilding.set_attributes(obj, state)


def _flatten_dense_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """All elements in one vector."""
    return cat([each.flatten() for each in tensors]) if len(tensors) != 1 else tensors[0].contiguous().view(-1)


def _unflatten_dense_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Views of the vector, in the tensors' shapes."""
    sizes = [each.numel() for each in tensors]
    return tuple(part.view_as(each) for part, each in zip(flat[: sum(sizes)].split(sizes), tensors, strict=True))


def _get_available_device_type() -> str | None:
    device = accelerator.current_accelerator(check_available=True)
    return None if device is None else device.type


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    """A device's number. The CPU's is -1, and with `optional` a device that names none has the current one's."""
    if isinstance(device, int):
        return device
    if (place := None if device is None else as_device(device)) and place.type == "cpu":
        if not allow_cpu:
            raise ValueError(f"expected an accelerator, got {device}")
        return -1
    if device is not None and (index := as_device(device).index) is not None:
        return index
    if not optional:
        raise ValueError(f"expected a device with an index, got {device}")
    return accelerator.current_device_index() if accelerator.is_available() else -1


class ExceptionWrapper:
    """The exception that is being handled, as text that another thread or process can raise again."""

    def __init__(self, exc_info: Any = None, where: str = "in background") -> None:
        exc_info = exc_info or sys.exc_info()
        self.exc_type, self.exc_msg, self.where = exc_info[0], "".join(traceback.format_exception(*exc_info)), where

    def reraise(self) -> NoReturn:
        message = f"Caught {self.exc_type.__name__} {self.where}.\nOriginal {self.exc_msg}"
        try:
            error = self.exc_type(message)
        except Exception:  # its constructor wants other arguments
            error = RuntimeError(message)
        raise error
