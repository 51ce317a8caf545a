"""A scalar body run over tensors, for the steps inside an op. Unlike `@pointwise`, it promotes nothing, may have
several results, and is unseen by the dispatcher and autograd."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from numtorch.core import Number, Spec, Tensor, allocate, planned
from numtorch.core.iterator import Input, Positions, TensorIterator
from numtorch.kernels.space import Launch


@planned
def _plan(
    op: str, body: Callable[..., Any], settings: tuple[Hashable, ...], *inputs: Input
) -> tuple[list[Spec], Launch]:
    iterator = TensorIterator(op, *inputs)
    program = iterator.trace(lambda *values: body(*settings, *values))
    results = [iterator.result_spec(dtype) for dtype in program.output_dtypes]
    return results, iterator.plan_map(program, *results)


def mapped(
    op: str, body: Callable[..., Any], *inputs: Tensor | Positions | Number, settings: tuple[Hashable, ...] = ()
) -> Any:
    """body(*settings, *inputs) for each element: a tensor, or a tuple of several. Plans are cached by `body`."""
    keys = (x._spec if isinstance(x, Tensor) else x if isinstance(x, Positions) else type(x) for x in inputs)
    specs, launch = _plan(op, body, settings, *keys)
    results = tuple(map(allocate, specs))
    launch(*[x._ptr if isinstance(x, Tensor) else x for x in (*results, *inputs) if not isinstance(x, Positions)])
    return results if len(results) > 1 else results[0]


def positions_along(tensor: Tensor, dim: int) -> Positions:
    """Each element's index along a dimension, which is not negative."""
    return Positions(tensor._spec.shape, tuple(int(d == dim) for d in range(tensor.ndim)))


@planned
def _plan_number(like: Spec, kind: type) -> tuple[Spec, Launch]:
    spec = like.reshaped(())
    return spec, TensorIterator("full", kind).plan_map(lambda number: number.to(spec.dtype), spec)


def number_on(like: Tensor, number: Number) -> Tensor:
    """A 0-dim tensor of the same dtype and device. A reduction's terms take an option so, lest each value compile."""
    spec, launch = _plan_number(like._spec, type(number))
    result = allocate(spec)
    launch(result._ptr, number)
    return result
