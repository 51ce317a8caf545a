"""Losses that compare each element of an input with the same element of a target."""

from __future__ import annotations

import math
import operator
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import in_float32, require_floating, run_plan, widened
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.define.decorators import FUNCTIONAL, IMPLICIT, Op, composite, primitive
from numtorch.aten.define.pointwise import FLOATS, Coefficient, pointwise, pointwise_backward, scalar_kernel
from numtorch.aten.memory.views import broadcast_tensors
from numtorch.aten.nn.cross_entropy import MEAN, NONE, reduced, reduced_per_sample, reduction_number
from numtorch.aten.pointwise.activations import log_sigmoid, softplus
from numtorch.core import Number, Reduction, Tensor, TensorIterator, allocate
from numtorch.core.batching import Call
from numtorch.core.spec import Spec, check_same_dtype, planned
from numtorch.core.warning import warn
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.scalar.scaling import sum_of_squares
from numtorch.kernels.space import Failure, Launch


def _check_weight(op: str, input: Tensor, weight: Tensor | None) -> None:
    if weight is not None and weight.shape != input.shape:
        raise ValueError(f"{op}(): expected a weight of shape {list(input.shape)}, got {list(weight.shape)}")


def _difference(op: str, input: Tensor, target: Tensor, weight: Tensor | None, by: Op = operator.sub) -> Tensor:
    _check_weight(op, input, weight)
    if input.shape != target.shape:
        warn(
            f"{op}(): a target of shape {list(target.shape)} is broadcast against an input of {list(input.shape)}",
            stacklevel=4,
        )
    return by(input, target)


def _shares(grad: Tensor, reduction: int, count: int) -> Tensor:
    """The gradient of each of so many losses."""
    return widened(grad) / count if reduction == MEAN else grad


@pointwise_backward()
def _squared_error_backward(gradient: Scalar, input: Scalar, target: Scalar) -> Scalar:
    return 2 * (input - target) * gradient


@scalar_kernel(accepts=FLOATS)
def _squared_error(input: Scalar, target: Scalar) -> Scalar:
    return (input - target) * (input - target)


@planned
def _plan_squared_total(input: Spec, target: Spec) -> tuple[Spec, Launch]:
    compute, squares = dtypes.compute_dtype(input.dtype), sum_of_squares(input.dtype, input.accumulator(input.dtype))

    def term(given: Scalar, wanted: Scalar) -> Scalar:
        return squares.term(given.to(compute) - wanted.to(compute))

    reduction = Reduction(
        squares.start, term, squares.combine, lambda total, by: squares.mean(total, by.to(squares.wide)).to(input.dtype)
    )
    return TensorIterator("mse_loss", input, target, int).plan_reduce(reduction, tuple(range(input.ndim)), False)


@primitive(IMPLICIT)
def mse_loss_backward(grad_output: Tensor, input: Tensor, target: Tensor, reduction: int) -> Tensor:
    input, target = (input, target) if input._spec.shape == target._spec.shape else broadcast_tensors(input, target)
    return _squared_error_backward(_shares(grad_output, reduction, input._spec.numel), input, target)


@primitive(
    {
        "input": lambda grad, input, target, reduction: mse_loss_backward(grad, input, target, reduction),
        "target": lambda grad, input, target, reduction: mse_loss_backward(grad, target, input, reduction),
    },
    name="mse_loss.default",
    is_flat=True,
)
def _mse_loss(input: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    spec, other = input._spec, target._spec
    if reduction == NONE or (spec.shape, spec.dtype) != (other.shape, other.dtype) or not spec.dtype.is_floating_point:
        return reduced("mse_loss", _squared_error.functional(input, target), reduction)
    return run_plan(_plan_squared_total(spec, other), input._ptr, target._ptr, spec.numel if reduction == MEAN else 1)


def _weighted_mean(op: str, losses: Tensor, reduction: str, weight: Tensor | None) -> Tensor:
    return reduced(op, losses, reduction) if weight is None else reduced(op, losses * weight, reduction, weight.sum())


@composite(**FUNCTIONAL)
def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The squared differences."""
    spec, other, number = input._spec, target._spec, reduction_number("mse_loss", reduction)
    if spec.shape == other.shape and spec.dtype is other.dtype and weight is None:
        return _mse_loss(input, target, number)
    if spec.dtype in dtypes.HALVES:
        return in_float32(mse_loss, input, target, reduction, weight)
    loss = _difference(
        "mse_loss", input, target, weight, lambda *pair: _mse_loss(*pair, number if weight is None else NONE)
    )
    return loss if weight is None else _weighted_mean("mse_loss", loss, reduction, weight)


@composite(**FUNCTIONAL, widens_halves=True)
def l1_loss(input: Tensor, target: Tensor, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The absolute differences."""
    return _weighted_mean("l1_loss", _difference("l1_loss", input, target, weight).abs(), reduction, weight)


@pointwise(lambda grad, input, delta, scale: grad * input.clamp(-delta, delta) * scale, accepts=FLOATS, in_place=False)
def _huber(input: Scalar, delta: Coefficient, scale: Coefficient) -> Scalar:
    return scalar.where(abs(input) < delta, 0.5 * input * input, delta * (abs(input) - 0.5 * delta)) * scale


@composite(**FUNCTIONAL, widens_halves=True, node=True)
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared difference up to `delta`, and a straight line from there."""
    if delta <= 0:
        raise RuntimeError(f"huber_loss(): delta must be positive, got {delta}")
    losses = _huber(_difference("huber_loss", input, target, weight), delta, 1.0)
    return reduced("huber_loss", losses if weight is None else losses * weight, reduction)


@composite(**FUNCTIONAL, widens_halves=True, node=True)
def smooth_l1_loss(input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` over `beta`, so that the straight part has a slope of one."""
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss(): beta must not be negative, got {beta}")
    difference = _difference("smooth_l1_loss", input, target, None)
    return reduced("smooth_l1_loss", _huber(difference, beta, 1 / beta) if beta else difference.abs(), reduction)


def _check_same_shape(op: str, input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ValueError(f"{op}(): the target's shape, {list(target.shape)}, must be the input's, {list(input.shape)}")


_IMPROBABLE = "binary_cross_entropy(): all elements of the input and the target must be between 0 and 1"


@planned
def _plan_binary(input: Spec, target: Spec) -> tuple[Spec, Launch]:
    def body(given: Scalar, wanted: Scalar) -> Scalar:
        p, q = given.to(dtypes.compute_dtype(input.dtype)), wanted.to(dtypes.compute_dtype(input.dtype))
        loss = (q - 1) * scalar.at_least(scalar.log1p(-p), -100) - q * scalar.at_least(scalar.log(p), -100)
        return scalar.require((p >= 0) & (p <= 1) & (q >= 0) & (q <= 1), loss).to(input.dtype)

    iterator = TensorIterator("binary_cross_entropy", input, target)
    result = iterator.result_spec(input.dtype)
    return result, iterator.plan_map(body, result, failure=Failure(RuntimeError, _IMPROBABLE))


def _binary_gradients(grad: Tensor, input: Tensor, target: Tensor, weight: Any, reduction: int, needs: Any) -> Any:
    p, shares = widened(input), _shares(grad, reduction, input.numel())
    weighted = shares if weight is None else shares * weight
    return (
        weighted * (p - target) / (p * (1 - p)).clamp(min=1e-12) if needs[0] else None,
        weighted * ((-p).log1p() - p.log()) if needs[1] else None,
        shares * _binary_cross_entropy(input, target, None, NONE) if needs[2] else None,
    )


@primitive({("input", "target", "weight"): _binary_gradients}, name="binary_cross_entropy.default")
def _binary_cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN) -> Tensor:
    op, given, wanted = "binary_cross_entropy", widened(input), widened(target)
    _check_same_shape(op, input, target)
    check_same_dtype(op, input._spec, target._spec)
    require_floating(op, input._spec)
    spec, launch = _plan_binary(given._spec, wanted._spec)
    losses = allocate(spec)
    if launch(losses._ptr, given._ptr, wanted._ptr):
        raise RuntimeError(_IMPROBABLE)
    return reduced(op, losses if weight is None else losses * weight.expand(input.shape), reduction).to(input.dtype)


@composite(**FUNCTIONAL)
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """The cross entropy between two probabilities. Logarithms count as -100 at the least."""
    return _binary_cross_entropy(input, target, weight, reduction_number("binary_cross_entropy", reduction))


def _logit_curvature(grad: Tensor, gradient: Tensor, input: Tensor) -> Tensor:
    return grad * gradient * input.sigmoid() * (-input).sigmoid()


@pointwise(
    {
        "gradient": lambda grad, input, target: _logit_loss_backward(grad, input, target),
        "input": _logit_curvature,
        "target": lambda grad, gradient: -grad * gradient,
    },
    in_place=False,
)
def _logit_loss_backward(gradient: Scalar, input: Scalar, target: Scalar) -> Scalar:
    lesser = scalar.sigmoid(-abs(input))  # so that a confident, right answer keeps its digits
    return scalar.where(input < 0, lesser - target, (1 - target) - lesser) * gradient


@pointwise(
    {
        "input": lambda grad, input, target: _logit_loss_backward(grad, input, target),
        "target": lambda grad, input: -(grad * input),
    },
    accepts=FLOATS,
    in_place=False,
)
def _logit_loss(input: Scalar, target: Scalar) -> Scalar:
    linear = target * scalar.at_least(-input, 0) + (1 - target) * scalar.at_least(input, 0)
    return linear + scalar.log1p(scalar.exp(-abs(input)))


@composite(method=False, node=True, recomputes=True)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str | int = "mean",
) -> Tensor:
    """The cross entropy between `target` and sigmoid(input), computed without overflow."""
    op = "binary_cross_entropy_with_logits"
    _check_same_shape(op, input, target)
    dtype, input, target = (target if target.is_floating_point() else input).dtype, widened(input), widened(target)
    if pos_weight is None:
        losses = _logit_loss(input, target)
    else:
        losses = target * pos_weight * softplus(-input, threshold=40) + (1 - target) * softplus(input, threshold=40)
    loss = reduced(op, losses if weight is None else losses * weight, reduction)
    return loss if loss._spec.dtype is dtype else loss.to(dtype)


@composite(**FUNCTIONAL, widens_halves=True, node=True, recomputes=True)
def soft_margin_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """log(1 + exp(-target * input))"""
    return reduced("soft_margin_loss", -log_sigmoid(input * target).to(input.dtype), reduction)


@composite(**FUNCTIONAL, widens_halves=True)
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """The binary cross entropy of sigmoid(input), averaged over the classes in the last dimension."""
    losses = -(target * log_sigmoid(input) + (1 - target) * log_sigmoid(-input))
    return reduced("multilabel_soft_margin_loss", (losses if weight is None else losses * weight).mean(-1), reduction)


@composite(method=False)
def kl_div(input: Tensor, target: Tensor, reduction: str | int = "mean", *, log_target: bool = False) -> Tensor:
    """target * (log(target) - input), which is 0 where the target is. With `log_target`, its logarithm is given."""
    if not (input.is_floating_point() and target.is_floating_point()):
        raise RuntimeError(f"kl_div(): expected floating point tensors, got {input.dtype} and {target.dtype}")
    if input._spec.dtype in dtypes.HALVES:
        return in_float32(lambda *wide: kl_div(*wide, reduction, log_target=log_target), input, target)
    if log_target:
        return reduced("kl_div", target.exp() * (target - input), reduction)
    return reduced("kl_div", target.xlogy(target) - target * input, reduction)


@composite(method=False, widens_halves=True)
def poisson_nll_loss(
    input: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: str | int
) -> Tensor:
    """Minus the log-likelihood of a Poisson count. `full` adds Stirling's approximation of log(target!)."""
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
        losses = losses + stirling.masked_fill(target <= 1, 0)
    return reduced("poisson_nll_loss", losses, reduction)


@composite(**FUNCTIONAL, widens_halves=True)
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | Number, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Minus the log-likelihood under a normal distribution; without its constant, unless `full`.

    `var` counts as `eps` at the least. It may be a number, lack the last dimension, or have size 1 in one dimension.
    """
    op = "gaussian_nll_loss"
    variance = var if isinstance(var, Tensor) else input.new_full((), var).expand(input.shape)
    if not variance.is_meta and (variance < 0).any():
        raise ValueError(f"{op}(): var must not be negative")
    if variance.shape != input.shape and variance.shape == input.shape[:-1]:
        variance = variance.unsqueeze(-1)
    differing = [have for have, wanted in zip(variance.shape, input.shape, strict=False) if have != wanted]
    if variance.ndim != input.ndim or differing not in ([], [1]):
        raise ValueError(f"{op}(): a var of shape {list(variance.shape)} does not go with {list(input.shape)}")
    variance = variance - variance.detach() + variance.detach().clamp(min=eps)  # the gradient passes the clamp
    losses = 0.5 * (variance.log() + (input - target).square() / variance)
    return reduced(op, losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)


@batching_rule(_mse_loss, _binary_cross_entropy)
def _batched_loss(call: Call, reduction: int, **tensors: Any) -> Any:
    if tensors["input"].shape != tensors["target"].shape:
        return NotImplemented
    changes = {name: call.all(each) for name, each in tensors.items()}
    if (weight := tensors.get("weight")) is not None:
        changes["weight"] = call.aligned(weight, tensors["input"].ndim)
    return reduced_per_sample(call, call.run(**changes, reduction=NONE), reduction)
