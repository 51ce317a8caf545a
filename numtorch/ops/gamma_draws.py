"""Gamma and Dirichlet draws, which are differentiable in their concentrations.

The gradients are implicit (Figurnov, Mohamed and Mnih, 2018): a draw moves so as to stay the same quantile.
"""

from __future__ import annotations

import math

from numtorch.core.generator import Generator
from numtorch.core.tensor import Tensor
from numtorch.dtypes import finfo, float64
from numtorch.kernels.scalar import Scalar, exp, isinf, log1p, sqrt, where
from numtorch.ops.define import composite, primitive
from numtorch.ops.distributions import uniform_
from numtorch.ops.fused import require_floating
from numtorch.ops.pointwise import FLOATS, pointwise
from numtorch.ops.rejection import by_rejection
from numtorch.ops.special.error_functions import normal_quantile
from numtorch.ops.special.incomplete_gamma import quantile_slope


def kept_inside(sample: Tensor, high: float | None = None) -> Tensor:
    """A new sample, moved off the ends of its support, where a log-density may be infinite. Its gradient stays."""
    sample.detach().clamp_(finfo(sample.dtype).tiny, high)
    return sample


def _gamma(u: Scalar, v: Scalar, shape: Scalar) -> tuple[Scalar, Scalar]:
    """Marsaglia and Tsang's method (2000), with one added to a shape below 1.

    Such a draw must then shrink by a power of a uniform number. Given that it passed its test, `v` supplies one.
    """
    d, normal = where(shape < 1, shape + 1, shape) - 1 / 3, normal_quantile(u)
    t = normal / (3 * sqrt(d))
    growth = t * (3 + t * (3 + t))  # (1 + t)**3 - 1
    log_uniform = log1p(-v) - (0.5 * normal * normal + d * (3 * log1p(t) - growth))
    value = d * (1 + growth) * where(shape < 1, exp(log_uniform / shape), 1)
    is_limit = ~(shape > 0) | isinf(shape)
    return where(is_limit, where(shape < 0, math.nan, shape), value), is_limit | ((t > -1) & (log_uniform < 0))


def _no_second_derivative(grad: Tensor) -> Tensor:
    raise NotImplementedError("gamma, beta and Dirichlet draws have no second derivative in their concentrations")


@pointwise(dict.fromkeys(("input", "output"), _no_second_derivative), accepts=FLOATS, in_place=False, function=True)
def _standard_gamma_grad(input: Scalar, output: Scalar) -> Scalar:
    """The derivative of the gamma draw `output` with respect to its concentration `input`."""
    a, x = input.to(float64), output.to(float64)
    return where((a == 0) | (x == 0), 0, quantile_slope(a, x)).to(input.dtype)


@primitive(lambda grad, input, result: grad * _standard_gamma_grad(input, result), function=True)
def _standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Gamma draws of rate 1, whose concentrations are the elements of `input`. None is below the dtype's `tiny`."""
    require_floating("_standard_gamma", input._spec)
    return kept_inside(by_rejection("_standard_gamma", _gamma, generator, input))


@composite(function=True)
def _sample_dirichlet(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Dirichlet draws along the last dimension. They are normalised as logarithms, which do not underflow."""
    require_floating("_sample_dirichlet", input._spec)
    shape = input.double()
    is_small = shape < 1
    logs = _standard_gamma(shape + is_small, generator).log()
    shrinkage = (-uniform_(shape.new_empty(shape.shape), generator=generator)).log1p() * is_small / shape
    return kept_inside((logs + shrinkage).softmax(-1).to(input.dtype, copy=True), 1 - finfo(input.dtype).eps / 2)
