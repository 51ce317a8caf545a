"""A stub, because programs import this whether or not they export. numtorch cannot write ONNX."""

from typing import Any as _Any
from typing import NoReturn as _NoReturn

from numtorch.errors import lacking as _lacking

__all__ = ["export", "is_in_onnx_export"]


def export(*args: _Any, **kwargs: _Any) -> _NoReturn:
    """Always raises."""
    raise NotImplementedError(_lacking("ONNX export; save() the model, and export it in PyTorch"))


def is_in_onnx_export() -> bool:
    """Always False."""
    return False
