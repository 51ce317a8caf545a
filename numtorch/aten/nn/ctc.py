"""Connectionist temporal classification (Graves and others, 2006).

A target's states are its labels with a blank before, between and after them. Past the end of its input, a sample can
only wait in its last blank, at no cost. So all samples take the same number of steps, and end in one state.
"""

from __future__ import annotations

import math
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, primitive, require_floating, widened
from numtorch.aten.define.pointwise import Mask, pointwise
from numtorch.aten.factories.ranges import arange
from numtorch.aten.nn.cross_entropy import reduced
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import CPU, Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

_OP = "ctc_loss"


@pointwise(in_place=False)
def _arrivals(staying: Scalar, stepping: Scalar, skipping: Scalar, may_skip: Mask) -> Scalar:
    skipping = scalar.where(may_skip, skipping, -math.inf)
    most = scalar.maximum(scalar.maximum(staying, stepping), skipping)
    most = scalar.where(most == -math.inf, 0, most)
    return most + scalar.log(scalar.exp(staying - most) + scalar.exp(stepping - most) + scalar.exp(skipping - most))


def _sweep(emissions: Tensor, labels: Tensor, starts: Tensor) -> Tensor:
    """The log-probability of arriving in each [step, sample, state], before that step's emission."""
    may_skip = labels != constant_pad_nd(labels, (2, 0), -1)[:, :-2]
    leaving = emissions.new_full((len(labels), labels.shape[1] + 2), -math.inf).scatter_(1, starts + 2, 0)
    result, here, sources = emissions.new_empty(emissions.shape), leaving[:, 2:], (leaving[:, 1:-1], leaving[:, :-2])
    for arriving, emission in zip(result, emissions, strict=True):
        arriving.copy_(_arrivals(here, *sources, may_skip))
        here.copy_(arriving + emission)
    return result


def _emissions(log_probs: Tensor, labels: Tensor, lengths: Tensor, ends: Tensor) -> Tensor:
    """The log-probability of each [step, sample, state], with one more step than the input has."""
    steps, states = len(log_probs), arange(labels.shape[1], device=labels.device)
    picked = constant_pad_nd(log_probs.gather(2, labels.expand(steps, -1, -1)), (0, 0, 0, 0, 0, 1))
    is_over = arange(steps + 1, device=labels.device).view(-1, 1, 1) >= lengths
    return picked.masked_fill_(is_over, 0).masked_fill_((states > ends) | (is_over & (states != ends)), -math.inf)


def _no_second_derivative(grad: Tensor) -> Tensor:
    raise NotImplementedError(f"{_OP}() has no second derivative")


@primitive({"grad_output": _no_second_derivative, "log_probs": _no_second_derivative})
def _ctc_slopes(
    grad_output: Tensor, log_probs: Tensor, labels: Tensor, lengths: Tensor, ends: Tensor, forward: Tensor, loss: Tensor
) -> Tensor:
    """As in PyTorch, this is the gradient by the logits, of which `log_probs` must be the `log_softmax`."""
    emissions, steps = _emissions(log_probs, labels, lengths, ends), len(log_probs)
    backward = _sweep(emissions.flip(0, 2), labels.flip(1), labels.shape[1] - 1 - ends).flip(0, 2)
    visits = (forward + emissions + backward + loss.unsqueeze(1))[:steps].exp()
    slopes = log_probs.exp().scatter_add(2, labels.expand(steps, -1, -1), -visits)
    slopes = slopes.masked_fill_(loss.isinf().unsqueeze(1), math.nan) * grad_output.unsqueeze(1)
    return slopes.masked_fill_(arange(steps, device=labels.device).view(-1, 1, 1) >= lengths, 0)


def _gradient(
    grad: Tensor,
    log_probs: Tensor,
    labels: Tensor,
    lengths: Tensor,
    ends: Tensor,
    zero_infinity: bool,
    result: Tensor,
    result1: Tensor,
) -> Tensor:
    slopes = _ctc_slopes(grad, log_probs, labels, lengths, ends, result1, result)
    return slopes.masked_fill((result == math.inf).unsqueeze(1), 0) if zero_infinity else slopes


@primitive(_gradient, node="CtcLossBackward0")
def _ctc_sweep(
    log_probs: Tensor, labels: Tensor, lengths: Tensor, ends: Tensor, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """`labels` is [sample, state]. The inputs' `lengths` and the targets' last states, `ends`, are columns."""
    forward = _sweep(_emissions(log_probs, labels, lengths, ends), labels, ends * 0)
    return -forward[-1].gather(1, ends).squeeze(1), forward


def _lengths(name: str, given: Any, batch: int) -> list[int]:
    lengths = as_tensor(given, device=CPU)
    if lengths.is_floating_point() or lengths.numel() != batch or (lengths < 0).any():
        raise RuntimeError(f"{_OP}(): expected {batch} integers that are not negative in {name}, got {given}")
    return lengths.flatten().tolist()


def _labels(targets: Tensor, counts: Tensor, lengths: list[int], blank: int) -> Tensor:
    """The label of each [sample, state], from targets that are padded to a matrix or joined in a vector."""
    longest = max(lengths)
    is_padded = targets.ndim == 2 and len(targets) == len(lengths) and targets.shape[1] >= longest
    if not (is_padded or targets.shape == (sum(lengths),)):
        raise RuntimeError(f"{_OP}(): targets of shape {list(targets.shape)} do not have the lengths {lengths}")
    places = arange(longest, device=counts.device)
    targets, is_past = targets.to(counts.device, dtypes.int64), places >= counts
    rows = targets[:, :longest] if is_padded else targets[(counts.cumsum(0) - counts + places).masked_fill(is_past, 0)]
    labels = counts.new_full((len(lengths), 2 * longest + 1), blank)
    labels[:, 1::2] = rows.masked_fill(is_past, blank)
    return labels


@composite(method=False, overloads="IntList; Tensor")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability that `log_probs`, [step, sample, class], spells each target once repeats and blanks go.

    The mean is taken after dividing by the targets' lengths. `zero_infinity` drops the samples that cannot be spelt.
    """
    require_floating(_OP, log_probs._spec)
    if log_probs.ndim not in (2, 3) or not log_probs.numel() or not 0 <= blank < log_probs.shape[-1]:
        raise RuntimeError(
            f"{_OP}(): expected [steps, samples, classes] with class {blank}, got {list(log_probs.shape)}"
        )
    batched = widened(log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1))
    steps, batch, _ = batched.shape
    inputs, outputs = _lengths("input_lengths", input_lengths, batch), _lengths("target_lengths", target_lengths, batch)
    if max(inputs) > steps:
        raise RuntimeError(f"{_OP}(): there are {steps} steps, but input_lengths has {max(inputs)}")
    lengths, counts = (as_tensor(each, device=batched.device).unsqueeze(1) for each in (inputs, outputs))
    losses = _ctc_sweep(batched, _labels(targets, counts, outputs, blank), lengths, 2 * counts, zero_infinity)[0]
    losses = losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses
    losses = losses / counts.squeeze(1).clamp(min=1) if reduction in ("mean", 1) else losses
    return reduced(_OP, losses if log_probs.ndim == 3 else losses.squeeze(0), reduction).to(log_probs.dtype)
