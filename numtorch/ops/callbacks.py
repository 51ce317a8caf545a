"""Calling a Python function on each element. For speed, there is `extend.pointwise`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.core.spec import check_same_dtype
from numtorch.core.tensor import Tensor, tensor_method


def _rewrite(op: str, function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    first = tensors[0]
    if not all(each.is_cpu for each in tensors):
        raise TypeError(f"{op}() is only implemented for tensors on the CPU")
    if any(each.requires_grad for each in tensors):
        raise RuntimeError(f"{op}(): a tensor requires grad. Call detach() on it first.")
    check_same_dtype(op, *(each._spec for each in tensors))
    values = map(function, *(each.expand(first.shape).flatten().tolist() for each in tensors))
    return first.copy_(first.new_tensor(list(values)).view(first.shape))


@tensor_method
def apply_(self: Tensor, callable: Callable[..., Any]) -> Tensor:
    """Replace each element with `callable(element)`."""
    return _rewrite("apply_", callable, self)


@tensor_method
def map_(self: Tensor, tensor: Tensor, callable: Callable[..., Any]) -> Tensor:
    """Replace each element with `callable(element, other)`, where the other is from `tensor`, which broadcasts."""
    return _rewrite("map_", callable, self, tensor)
