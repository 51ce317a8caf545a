"""Checks on values: one that does not wait for a GPU, and those that PyTorch offers to libraries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, export, primitive
from numtorch.aten.define.batching import batching_rule
from numtorch.core import Spec, Tensor, TensorIterator, allocate, planned
from numtorch.core.batching import BatchedTensor, Call
from numtorch.core.levels import innermost
from numtorch.kernels.scalar import require
from numtorch.kernels.space import Failure, Launch


@planned
def _plan(condition: Spec, message: str) -> tuple[Spec, Launch]:
    if condition.numel != 1:
        raise RuntimeError(f"_assert_async(): expected one element, got {condition.numel}")
    iterator, unread = TensorIterator("check", condition), condition.like(dtypes.bool)
    return unread, iterator.plan_map(
        lambda x: require(x.to(dtypes.bool), x.to(dtypes.bool)), unread, failure=Failure(RuntimeError, message)
    )


@primitive(function=True, is_flat=True, overloads="default(self); msg(self, assert_msg: str)")
def _assert_async(input: Tensor, assert_msg: str = "_assert_async(): the value is zero") -> None:
    """Raise unless a tensor's one element is true. A GPU raises at the next synchronisation."""
    spec, launch = _plan(input._spec, assert_msg)
    unread = allocate(spec)
    if launch(unread._ptr, input._ptr):
        raise RuntimeError(assert_msg)


def expect(condition: Tensor, message: str, culprit: Tensor | None = None) -> None:
    """Raise unless all of a bool tensor holds. The CPU's error adds the range of the culprit's values."""
    try:
        _assert_async(condition if condition._spec.numel == 1 else condition.all(), message)
    except RuntimeError as error:
        if culprit is None or type(culprit) is BatchedTensor or str(error) != message:
            raise
        raise RuntimeError(f"{message}, got {culprit.amin().item()} to {culprit.amax().item()}") from None


@composite(function=True, method=True)
def _is_all_true(input: Tensor) -> Tensor:
    """`all`, for a check. Under `vmap` it covers all samples, so a program may branch on it."""
    return innermost(input).all()


@export
def _assert(condition: object, message: str) -> None:
    """Python's `assert`, as a function."""
    if not condition:
        raise AssertionError(message)


@export
def _check_with(error_type: type[Exception], cond: object, message: Callable[[], object] | None = None) -> None:
    """Raise unless `cond` holds. The message is made only then."""
    if not cond:
        raise error_type("a check failed" if message is None else str(message()))


@export
def _check(cond: object, message: Callable[[], object] | None = None) -> None:
    """`_check_with` a RuntimeError."""
    _check_with(RuntimeError, cond, message)


@export
def _check_tensor_all_with(
    error_type: type[Exception], cond: Tensor, message: Callable[[], object] | None = None
) -> None:
    """`_check_with`, for all elements of a tensor."""
    if not isinstance(cond, Tensor) or cond.dtype is not dtypes.bool:
        raise TypeError(f"_check_tensor_all(): expected a bool tensor, got {getattr(cond, 'dtype', type(cond))}")
    _check_with(error_type, cond.all(), message)


@export
def _check_tensor_all(cond: Tensor, message: Callable[[], object] | None = None) -> None:
    """`_check`, for all elements of a tensor."""
    _check_tensor_all_with(RuntimeError, cond, message)


@batching_rule(_assert_async)
def _batched_assert(call: Call, input: Tensor, assert_msg: str) -> Any:
    return call.run(input=call.all(input).all()) if input.numel() == 1 else NotImplemented
