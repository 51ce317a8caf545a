"""Gamma and Dirichlet draws, which are differentiable in their concentrations.

The gradients are implicit (Figurnov, Mohamed and Mnih, 2018): a draw moves so as to stay the same quantile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from numtorch.aten.define import RANDOM, primitive, require_floating
from numtorch.aten.define.pointwise import FLOATS, pointwise
from numtorch.aten.define.tuned import tunable
from numtorch.aten.random.distributions import uniform_
from numtorch.aten.random.rejection import in_rounds
from numtorch.aten.special.error_functions import normal_quantile
from numtorch.aten.special.gamma import psi
from numtorch.aten.special.incomplete_gamma import quantile_slope
from numtorch.core import Generator, Spec, Tensor
from numtorch.dtypes import finfo, float64
from numtorch.kernels.scalar import Scalar, constant, exp, fma, isinf, log, log1p, rejection, sqrt, where

# A double exponential rule for an integral from 0 to infinity, as (node, weight).
_HALF_LINE = [
    (node := math.exp(t - math.exp(-t)), node * (1 + math.exp(-t)) / 4) for t in (n / 4 for n in range(-12, 49))
]


def kept_inside(sample: Tensor, high: float | None = None) -> Tensor:
    """A new sample, moved off the ends of its support, where a log-density may be infinite. Its gradient stays."""
    sample.detach().clamp_(finfo(sample.dtype).tiny, high)
    return sample


def _gamma_from_one_on(u: Scalar, v: Scalar, shape: Scalar) -> tuple[Scalar, Scalar]:
    offset, normal = rejection.gamma_offset(shape), normal_quantile(u)
    step = rejection.gamma_step(normal, offset)
    is_accepted = (step > -1) & (log1p(-v) < rejection.gamma_log_chance(normal, step, offset))
    is_limit = ~(shape > 0) | isinf(shape)
    value = where(is_limit, where(shape < 0, math.nan, shape), offset * (1 + rejection.gamma_growth(step)))
    return value, is_limit | is_accepted


def _gammas_in_rounds(op: str, generator: Generator | None, shapes: Tensor) -> tuple[Tensor, Tensor]:
    shapes = shapes.double()
    logs = (-uniform_(shapes.new_empty(shapes.shape), generator=generator)).log1p() / shapes
    return in_rounds(op, _gamma_from_one_on, generator, shapes), logs.where((shapes > 0) & (shapes < 1), 0)


@tunable
def plan_gammas(shapes: Spec, op: str) -> Callable[..., tuple[Tensor, Tensor]]:
    """The sampler gives float64 draws, and the logarithms of the factors by which those of small shapes must shrink."""
    return functools.partial(_gammas_in_rounds, op)


def _no_second_derivative(grad: Tensor) -> Tensor:
    raise NotImplementedError("gamma, beta and Dirichlet draws have no second derivative in their concentrations")


@pointwise(
    dict.fromkeys(("input", "output"), _no_second_derivative), accepts=FLOATS, in_place=False, function=True, out=False
)
def _standard_gamma_grad(input: Scalar, output: Scalar) -> Scalar:
    """The derivative of the gamma draw `output` with respect to its concentration `input`."""
    a, x = input.to(float64), output.to(float64)
    return where((a == 0) | (x == 0), 0, quantile_slope(a, x)).to(input.dtype)


@primitive(lambda grad, input, result: grad * _standard_gamma_grad(input, result), function=True, **RANDOM)
def _standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Gamma draws of rate 1, whose concentrations are the elements of `input`. None is below the dtype's `tiny`."""
    require_floating("_standard_gamma", input._spec)
    draws, logs = plan_gammas(input._spec, "_standard_gamma")(generator, input)
    return kept_inside((draws * logs.exp()).to(input.dtype))


@pointwise(
    dict.fromkeys(("x", "alpha", "total"), _no_second_derivative),
    accepts=FLOATS,
    in_place=False,
    function=True,
    out=False,
)
def _dirichlet_grad(x: Scalar, alpha: Scalar, total: Scalar) -> Scalar:
    """The derivative by `alpha` of a draw `x` from Beta(alpha, total - alpha), over 1 - x.

    It is an integral of the score over the tail that `x` cuts off, along the logit, where the density is log-concave.
    """
    dtype, (x, alpha, total) = x.dtype, (each.to(float64) for each in (x, alpha, total))
    is_lower = x * (total + 2) < alpha + 1
    near, far, decay = where(is_lower, x, 1 - x), where(is_lower, 1 - x, x), where(is_lower, alpha, total - alpha)
    width = 1 / (abs(alpha - x * total) + sqrt(total * near * far))
    score, integral = log(x) - psi(alpha) + psi(total), constant(0, float64)
    for node, weight in _HALF_LINE:
        distance = width * node
        bend = log(fma(near, exp(-distance), far))
        term = exp(-decay * distance - total * bend) * (score - bend - where(is_lower, distance, 0))
        integral = fma(term, weight, integral)
    return where(x == 0, 0, x * width * where(is_lower, -integral, integral)).to(dtype)


def _dirichlet_gradient(grad: Tensor, input: Tensor, result: Tensor) -> Tensor:
    """Jankowiak and Obermeyer's (2018), which PyTorch uses too: as one share grows, the others shrink in proportion."""
    shapes = input.double()
    slopes = _dirichlet_grad(result.double(), shapes, shapes.sum(-1, True))
    return slopes * (grad - (result * grad).sum(-1, True))


@primitive(_dirichlet_gradient, function=True, **RANDOM)
def _sample_dirichlet(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Dirichlet draws along the last dimension. They are normalised as logarithms, which do not underflow."""
    require_floating("_sample_dirichlet", input._spec)
    draws, logs = plan_gammas(input._spec, "_sample_dirichlet")(generator, input.double())
    return kept_inside((draws.log() + logs).softmax(-1).to(input.dtype), 1 - finfo(input.dtype).eps / 2)
