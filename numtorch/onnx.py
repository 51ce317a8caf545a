"""A stub, because programs import this whether or not they export. numtorch cannot write ONNX."""

from typing import Any as _Any
from typing import NoReturn as _NoReturn

__all__ = ["export", "is_in_onnx_export"]


def export(*args: _Any, **kwargs: _Any) -> _NoReturn:
    """Always raises."""
    raise NotImplementedError("onnx.export(): numtorch cannot write ONNX. save() the model, and export it in PyTorch.")


def is_in_onnx_export() -> bool:
    """Always False."""
    return False
