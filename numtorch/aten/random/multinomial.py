"""Drawing indices in proportion to weights."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define import RANDOM, batching, primitive, widened
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import where
from numtorch.aten.random.distributions import exponential_, uniform_
from numtorch.aten.reductions.scans import scan
from numtorch.core import DType, Generator, Out, Spec, Tensor, allocate, planned
from numtorch.kernels.space import Launch


@planned
def _result_spec(weights: Spec, num_samples: int, replacement: bool) -> Spec:
    if weights.ndim not in (1, 2) or not weights.dtype.is_floating_point:
        raise RuntimeError(f"multinomial(): expected a floating-point vector or matrix of weights, got {weights}")
    *rows, categories = weights.shape
    if num_samples < 1 or not categories or (num_samples > categories and not replacement):
        raise RuntimeError(
            f"multinomial(): cannot draw {num_samples} of {categories} categories with replacement={replacement}"
        )
    return weights.reshaped((*rows, num_samples), dtypes.int64)


def _check_weights(weights: Tensor) -> None:
    greatest = weights.amax(-1)
    expect(
        (weights.amin(-1) >= 0) & (greatest < math.inf), "multinomial(): the weights hold inf, nan or a negative number"
    )
    expect(greatest != 0, "multinomial(): all the weights of a distribution are zero")


def _race(weights: Tensor, num_samples: int, generator: Generator | None) -> Tensor:
    """Each category waits an exponential time at the rate of its weight, and the first to finish are drawn."""
    weights = weights if weights.is_cpu else widened(weights)
    waits = exponential_(allocate(weights._spec.like()), generator=generator)
    speeds = where(weights == 0, 0, weights / waits)  # a wait can round to zero
    return speeds.argmax(-1, True) if num_samples == 1 else speeds.topk(num_samples)[1]


@planned
def _plan_search(result: Spec, dtype: DType, categories: int) -> Launch:
    rows = math.prod(result.shape[:-1])
    return result.templates.plan_search(dtype, rows, categories, categories - 1, result.shape[-1], False)


def _invert_distribution(weights: Tensor, spec: Spec, generator: Generator | None) -> Tensor:
    # Summed no more finely than in PyTorch, so that a draw near a boundary falls on the same side.
    compute = dtypes.compute_dtype(weights.dtype)
    totals = scan("cumsum", weights, -1, compute, accumulator=compute)
    wide = spec.accumulator(compute)
    bounds = (totals / totals[..., -1:]).to(wide).contiguous()
    fractions, result = uniform_(allocate(spec.like(wide)), generator=generator), allocate(spec)
    if not weights.is_cpu:  # in single precision a zero is common enough, and would pick a first category of no weight
        fractions = 1 - fractions
    _plan_search(spec, wide, weights.shape[-1])(result._ptr, bounds._ptr, fractions._ptr)
    return result


@primitive(out=Out.EXACT, **RANDOM, batching=batching.in_a_loop)
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn from each row of weights, which need not sum to one."""
    spec = _result_spec(input._spec, num_samples, replacement)
    if input.is_meta or not spec.numel:
        return allocate(spec)
    _check_weights(input)
    if replacement and num_samples > 1:
        return _invert_distribution(input, spec, generator)
    return _race(input, num_samples, generator)
