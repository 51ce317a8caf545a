"""`out=`: storing an op's result in a tensor that the caller gave."""

from __future__ import annotations

import warnings
from typing import Any

from numtorch import dtypes
from numtorch.autograd import is_grad_enabled
from numtorch.core.tensor import Tensor


def write_out(op: str, result: Any, out: Any, arguments: tuple[Any, ...] = ()) -> Any:
    if isinstance(result, tuple):
        written = [write_out(op, each, to, arguments) for each, to in zip(result, out, strict=True)]
        return getattr(result, "_make", tuple)(written)
    if not isinstance(out, Tensor):
        raise TypeError(f"{op}(): argument 'out' must be a Tensor, not {type(out).__name__}")
    if is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{op}(): out= does not support autograd, but one of the arguments requires grad")
    if not dtypes.can_cast(result.dtype, out.dtype) or result.device != out.device:
        raise RuntimeError(f"{op}(): a result of {result._spec} cannot be stored in out={out._spec}")
    if out.shape != result.shape:
        if out.numel():
            warnings.warn(f"{op}(): out= was resized from {list(out.shape)} to {list(result.shape)}", stacklevel=3)
        out.resize_(result.shape)
    return out.copy_(result)
