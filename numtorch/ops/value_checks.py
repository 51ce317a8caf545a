"""Checks on a tensor's values that do not wait for a GPU."""

from __future__ import annotations

from numtorch.core.iterator import TensorIterator
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor
from numtorch.kernels.scalar import require
from numtorch.kernels.space import Failure, Launch
from numtorch.ops.define import export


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
