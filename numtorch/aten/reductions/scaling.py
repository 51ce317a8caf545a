"""Steps that keep the ops which square their inputs, and their gradients, in range."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.define.decorators import primitive
from numtorch.aten.define.pointwise import Coefficient, pointwise
from numtorch.aten.pointwise.arithmetic import conj
from numtorch.aten.reductions.basic import reduced_dims, run_plan
from numtorch.core.iterator import Reduction, TensorIterator
from numtorch.core.schema import Dims
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.scalar.scaling import unit_for
from numtorch.kernels.space import Launch


@planned
def _plan_units(input: Spec, dim: Shape | None) -> tuple[Spec, Launch]:
    real = dtypes.compute_dtype(input.dtype).to_real()
    reduction = Reduction(
        lambda: scalar.constant(0, real),
        lambda x: scalar.at_least(abs(x.real.to(real)), abs(x.imag.to(real))),
        scalar.at_least,
        unit_for,
    )
    return TensorIterator("units", input).plan_reduce(reduction, reduced_dims("units", input.ndim, dim), True)


@primitive(name="_units_of")
def units_of(input: Tensor, dim: Dims | None) -> Tensor:
    """For each slice over `dim`, which is kept: a power of two to divide it by, so that its squares can be summed."""
    return run_plan(_plan_units(input._spec, dim), input._ptr)


@pointwise(
    {
        "input": lambda grad, length, weight: over_length(grad, length, conj(weight)),
        "length": lambda grad, result, length: over_length(-grad * conj(result), length, 1),
        "weight": lambda grad, input, length: over_length(conj(input), length, grad),
    },
    name="_over_length",
    in_place=False,
)
def over_length(input: Scalar, length: Scalar, weight: Scalar) -> Scalar:
    """input / length * weight, or zero where the length is. In another order, a step may leave the range."""
    parts = [scalar.where(length.real == 0, 0, part / length.real) for part in input.parts]
    return (scalar.make_complex(*parts) if input.dtype.is_complex else parts[0]) * weight


@pointwise(
    lambda grad, deviation, result: -grad * result * (deviation * result) * result,
    name="_reciprocal_deviation",
    in_place=False,
)
def reciprocal_deviation(deviation: Scalar, eps: Coefficient) -> Scalar:
    """1 / sqrt(deviation ** 2 + eps)"""
    factor = 1 / unit_for(scalar.at_least(deviation, scalar.sqrt(abs(eps))))
    return factor / scalar.sqrt((deviation * factor) * (deviation * factor) + eps * factor * factor)
