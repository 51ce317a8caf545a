"""An optimizer's update as a single pass over a parameter and its state.

Each optimizer writes its formula once, with the functions of `formulas`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define import primitive, require_floating
from numtorch.aten.pointwise.formulas import Value, fma
from numtorch.core import CPU, Tag, Tensor, TensorIterator, overlap
from numtorch.core.dispatch_keys import PYTHON, local
from numtorch.core.spec import Spec, check_same_device, check_same_dtype, planned
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch

Values = tuple[Value, ...]


class Rule(NamedTuple):
    """`formula(*flags, parameter, gradient, *numbers, *state)` returns the new parameter and state.

    It gets both with `maximize` and weight decay applied. The first number is the decay's, and is not passed on.
    """

    formula: Callable[..., Values]
    flags: tuple[bool, ...]
    maximize: bool
    decays_gradient: bool  # the number times the parameter is added to the gradient
    decays_parameter: bool  # the parameter is multiplied by the number

    def apply(self, decay: Value, numbers: Sequence[Value], g: Value, parameter: Value, *state: Value) -> Values:
        g = -g if self.maximize else g
        g = fma(parameter, decay, g) if self.decays_gradient else g
        parameter = parameter * decay if self.decays_parameter else parameter
        return self.formula(*self.flags, parameter, g, *numbers, *state)


@planned
def _plan(rule: Rule, numbers: int | tuple[Spec | type, ...], grad: Spec, *updated: Spec) -> Launch:
    op, dtype = "Optimizer.step", grad.dtype
    require_floating(op, grad)
    check_same_device(op, grad, *updated)
    check_same_dtype(op, grad, *updated)
    kinds = (float,) * numbers if isinstance(numbers, int) else numbers

    def body(*given: Scalar) -> Values:
        values = [value.to(dtypes.compute_dtype(dtype)) for value in given]
        return tuple(value.to(dtype) for value in rule.apply(values[0], values[1 : len(kinds)], *values[len(kinds) :]))

    return TensorIterator(op, *kinds, grad, *updated).plan_map(body, *updated)


@primitive(method=False, is_flat=True, writes=("first", "second", "third"), tags={Tag.elementwise})
def _optimizer_step_(
    param: Tensor,
    grad: Tensor,
    rule: Any,
    numbers: Any,
    has_tensors: bool,
    first: Tensor | None = None,
    second: Tensor | None = None,
    third: Tensor | None = None,
) -> Tensor:
    """Apply a `Rule` in place. With `has_tensors`, some of `numbers` are 0-dim tensors, which the kernel reads.

    The state is not one list, because checking a list takes longer than a small parameter's update.
    """
    specs, addresses = [param._spec], [param._ptr]
    overlap.begin_write("Optimizer.step", param)
    for tensor in first, second, third:
        if tensor is None:
            break
        overlap.begin_write("Optimizer.step", tensor)
        specs.append(tensor._spec)
        addresses.append(tensor._ptr)
    if has_tensors:
        launch = _plan(rule, tuple(x._spec if isinstance(x, Tensor) else float for x in numbers), grad._spec, *specs)
        launch(*addresses, *[x._ptr if isinstance(x, Tensor) else x for x in numbers], grad._ptr, *addresses)
    else:
        _plan(rule, len(numbers), grad._spec, *specs)(*addresses, *numbers, grad._ptr, *addresses)
    return param


def count_step_(counter: Tensor) -> float:
    """`counter.add_(1).item()`. Those ops would take a third of a small parameter's step, so only a mode gets them."""
    spec = counter._spec
    if spec.dtype is not dtypes.float32 or spec.device is not CPU or spec.ndim or local.keys.included & PYTHON:
        return counter.add_(1).item()
    overlap.begin_write("Optimizer.step", counter)
    cell = ctypes.c_float.from_address(counter._ptr)
    cell.value += 1
    return cell.value


def recorded_step_(param: Tensor, grad: Tensor, state: Sequence[Tensor], rule: Rule, numbers: Sequence[Value]) -> None:
    """The update in tensor ops. They get copies, because what they save is about to be overwritten."""
    decay, *rest = (x.to(param, copy=True) if isinstance(x, Tensor) else param.new_full((), x) for x in numbers)
    updated = param, *state
    for tensor, value in zip(updated, rule.apply(decay, rest, grad, *[x.clone() for x in updated]), strict=True):
        tensor.copy_(value)
