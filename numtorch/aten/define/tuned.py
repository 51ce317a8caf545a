"""What ops with a hand-tuned kernel share.

Each such op is also written in other ops. That form serves the devices, dtypes and shapes that the kernel does not,
and the kernel is tested against it. Likewise its gradient kernel gives way to tensor ops under `create_graph`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numtorch import dtypes
from numtorch.core.spec import Spec
from numtorch.core.tensor import Tensor, allocate

MaybeTensor = TypeVar("MaybeTensor", bound="Tensor | None")

FUNCTIONAL: Any = {"function": False, "method": False}  # for an op that nn.functional alone exports
enabled = True  # tests turn this off, to compare each kernel with its composite


def can_fuse(spec: Spec) -> bool:
    return enabled and spec.numel > 0 and spec.dtype in spec.templates.FUSED_DTYPES


def require_floating(op: str, spec: Spec) -> None:
    if not spec.dtype.is_floating_point:
        raise NotImplementedError(f"{op}() is not implemented for {spec.dtype}")


def widened(tensor: MaybeTensor) -> MaybeTensor:
    """Halves are computed in float32 throughout, and rounded once at the end."""
    return tensor.float() if tensor is not None and tensor._spec.dtype in dtypes.HALVES else tensor


def in_float32(op: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Run a composite of several steps on widened halves, and round only its result."""
    tensors = [each for each in arguments if isinstance(each, Tensor) and each._spec.is_differentiable]
    dtype = functools.reduce(dtypes.promote_types, [each.dtype for each in [x for x in tensors if x.ndim] or tensors])
    result = op(*[widened(each) if isinstance(each, Tensor) else each for each in arguments])
    return result.to(dtype) if dtype in dtypes.HALVES else result


def laid_out(tensor: Tensor, spec: Spec) -> Tensor:
    """With the spec's strides and dtype."""
    return tensor if tensor._spec is spec else allocate(spec).copy_(tensor)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor._ptr
