"""`@reduction`: an op from the scalar bodies of a `Reduction`; and what all ops that reduce dimensions share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Unpack

from numtorch.aten.define.decorators import Decorator, Op, Options, define, from_specs, generated_kernel
from numtorch.autograd.recording import Derivative
from numtorch.core import Reduction, Shape, Spec, Tag, Tensor, TensorIterator, allocate, codegen, planned, shapes
from numtorch.core.schema import Schema
from numtorch.kernels.space import Launch

REDUCTION: Any = {"tags": {Tag.reduction}}


def reduced_dims(op: str, ndim: int, dim: Shape | None) -> Shape:
    """The dimensions to reduce, in order. None, or none at all, means all."""
    return tuple(sorted(d for d in shapes.wrap_dims(op, dim, ndim) if d < ndim)) if dim else tuple(range(ndim))


def reduced_count(spec: Spec, dim: Shape | None) -> int:
    return math.prod(spec.shape[d] for d in reduced_dims("", spec.ndim, dim))


@planned
def kept_shape(spec: Spec, dim: Shape | None) -> Shape:
    dims = reduced_dims("", spec.ndim, dim)
    return tuple(1 if d in dims else size for d, size in enumerate(spec.shape))


def unreduced(tensor: Tensor, input_spec: Spec, dim: Shape | None) -> Tensor:
    """A reduction's result, or its gradient, with the reduced dimensions back in place at size 1."""
    return tensor.reshape(kept_shape(input_spec, dim))


def spread(grad: Tensor, input_spec: Spec, dim: Shape | None) -> Tensor:
    return unreduced(grad, input_spec, dim).expand(input_spec.shape)


def run_plan(plan: tuple[Spec, Launch], *inputs: Any) -> Tensor:
    result = allocate(plan[0])
    plan[1](result._ptr, *inputs)
    return result


def reduction(derivative: Derivative | None = None, **options: Unpack[Options]) -> Decorator:
    """The definition takes the input's spec, `dim`, `keepdim` and any settings, and returns a `Reduction`.

    If its `finish` takes a second argument, that is the number of elements that were reduced.
    """

    def decorate(definition: Callable[..., Reduction]) -> Op:
        name, bodies_for = options.get("name", definition.__name__), codegen.all_positional(definition)

        @planned
        def plan(input: Spec, dim: Shape | None, keepdim: bool, *settings: Any) -> tuple[Spec, Launch]:
            dims, bodies = reduced_dims(name, input.ndim, dim), bodies_for(input, dim, keepdim, *settings)
            counts = [reduced_count(input, dims)] * (bodies.finish.__code__.co_argcount - 1)
            spec, launch = TensorIterator(name, input, *[int] * len(counts)).plan_reduce(bodies, dims, keepdim)
            return spec, (lambda result, given: launch(result, given, *counts)) if counts else launch

        def source(signature: Schema) -> list[str]:
            planning = f"spec, launch = plan({signature.names.replace('input', 'input._spec', 1)})"
            return [planning, "result = allocate(spec)", "launch(result._ptr, input._ptr)", "return result"]

        own: Options = {"out": True, "is_flat": True, **REDUCTION}
        kernel = generated_kernel(name, source, plan=plan, allocate=allocate)
        return define(definition, kernel, derivative or {}, own | options, from_specs(definition, "Reduction"))

    return decorate
