"""Checks on values: one that does not wait for a GPU, and those that PyTorch offers to libraries."""

from __future__ import annotations

from collections.abc import Callable

from numtorch.aten.define.decorators import export
from numtorch.core.iterator import TensorIterator
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor
from numtorch.kernels.scalar import require
from numtorch.kernels.space import Failure, Launch


@planned
def _plan(condition: Spec, message: str) -> Launch:
    iterator = TensorIterator("check", condition)
    return iterator.plan_map(lambda holds: require(holds, holds), condition, failure=Failure(RuntimeError, message))


def expect(condition: Tensor, message: str, culprit: Tensor | None = None) -> None:
    """Raise unless all of a new bool tensor holds. A GPU raises at the next synchronisation, and names no values."""
    if _plan(condition._spec, message)(condition._ptr, condition._ptr):
        found = "" if culprit is None else f", got {culprit.amin().item()} to {culprit.amax().item()}"
        raise RuntimeError(message + found)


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
    _check_with(error_type, cond.all(), message)


@export
def _check_tensor_all(cond: Tensor, message: Callable[[], object] | None = None) -> None:
    """`_check`, for all elements of a tensor."""
    _check(cond.all(), message)


@export
def _assert_async(input: Tensor, assert_msg: str = "_assert_async(): the value is zero") -> None:
    """Raise unless a tensor's one element is true."""
    if input.numel() != 1:
        raise RuntimeError(f"_assert_async(): expected one element, got {input.numel()}")
    expect(input != 0, assert_msg)
