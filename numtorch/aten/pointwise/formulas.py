"""Formulas that are written once. Traced on scalars one is a single kernel; run on tensors, autograd can follow it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch.aten.pointwise import arithmetic
from numtorch.core import Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

Value = Any  # a Scalar, a Tensor or a float


def _either(on_scalars: Callable[..., Scalar], on_tensors: Callable[..., Tensor]) -> Callable[..., Value]:
    return lambda first, *rest: (on_scalars if isinstance(first, Scalar) else on_tensors)(first, *rest)


fma = _either(scalar.fma, lambda a, b, c: a * b + c)
lerp = _either(arithmetic.lerp_scalar, lambda start, end, weight: start.lerp(end, weight))
sqrt = _either(scalar.sqrt, lambda x: x.sqrt())
exp = _either(scalar.exp, lambda x: x.exp())
sigmoid = _either(scalar.sigmoid, lambda x: x.sigmoid())
maximum = _either(scalar.maximum, lambda a, b: a.maximum(b))
minimum = _either(scalar.minimum, lambda a, b: a.minimum(b))
at_most = _either(scalar.at_most, lambda x, bound: x.clamp(max=bound))
where = _either(scalar.where, arithmetic.where)
