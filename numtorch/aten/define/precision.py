"""What ops on floating-point numbers share: refusing other dtypes, and computing halves in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numtorch import dtypes
from numtorch.core import Spec, Tensor

MaybeTensor = TypeVar("MaybeTensor", bound="Tensor | None")


def require_floating(op: str, spec: Spec) -> None:
    if spec.dtype not in dtypes.MANTISSA_BITS:
        raise NotImplementedError(f"{op}() is not implemented for {spec.dtype}")


def widened(tensor: MaybeTensor) -> MaybeTensor:
    """Halves are computed in float32 throughout, and rounded once at the end."""
    return tensor.float() if tensor is not None and tensor._spec.dtype in dtypes.HALVES else tensor


def in_float32(op: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Run a composite of several steps. If its first argument is a half, widen all and round only the result."""
    if arguments[0]._spec.dtype not in dtypes.HALVES:
        return op(*arguments)
    tensors = [each for each in arguments if isinstance(each, Tensor) and each._spec.is_differentiable]
    dtype = functools.reduce(dtypes.promote_types, [each.dtype for each in [x for x in tensors if x.ndim] or tensors])
    result = op(*[widened(each) if isinstance(each, Tensor) else each for each in arguments])
    return result.to(dtype) if dtype in dtypes.HALVES else result
