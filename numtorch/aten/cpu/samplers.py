"""Sampling by rejection, one element at a time in row-major order, which takes from the stream what PyTorch does."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

from numtorch.aten.define import widened
from numtorch.aten.define.tuned import Runner, tuned
from numtorch.aten.nn.activations import _rrelu_noise
from numtorch.aten.random.gamma import plan_gammas
from numtorch.aten.random.rejection import plan_counts
from numtorch.core import CPU, DispatchKey, Tensor, allocate, shapes
from numtorch.core.generator import Generator, generator_or_default
from numtorch.core.spec import Spec, contiguous_spec, planned
from numtorch.dtypes import float64
from numtorch.kernels.cpu import samplers
from numtorch.kernels.recording import needs_values

_plan_sampler = planned(samplers.plan_sampler)


def _in_turn(op: str, sampler: Callable[..., Any], generator: Generator | None, *parameters: Tensor) -> Tensor:
    """A float64 draw for each element of the parameters."""
    generator = generator_or_default(op, generator, CPU)
    shape = shapes.broadcast(op, *(each._spec.shape for each in parameters))
    given = [widened(each).expand(shape).contiguous() for each in parameters]
    result = allocate(contiguous_spec(shape, float64, CPU))
    launch = _plan_sampler(sampler, result._spec.numel, float64, *(each.dtype for each in given))
    with generator._lock:
        launch(result._ptr, *(each._ptr for each in given), generator._address)
    return result


@tuned(plan_counts, DispatchKey.CPU)
def counts(input: Spec, op: str) -> Runner:
    return functools.partial(_in_turn, op, samplers.poissons if op == "poisson" else samplers.binomials)


def _gammas(op: str, generator: Generator | None, shapes: Tensor) -> tuple[Tensor, Tensor]:
    needs_values("keeping a spare normal")
    generator, shapes = generator_or_default(op, generator, CPU), widened(shapes).contiguous()
    draws, logs = (allocate(shapes._spec.reshaped(shapes._spec.shape, float64)) for _ in range(2))
    launch = _plan_sampler(samplers.gammas, shapes._spec.numel, float64, float64, shapes.dtype, float64)
    with generator._lock:
        spare = ctypes.c_double(math.nan if generator._spare_normal is None else generator._spare_normal)
        launch(draws._ptr, logs._ptr, shapes._ptr, ctypes.addressof(spare), generator._address)
        generator._spare_normal = None if math.isnan(spare.value) else spare.value
    return draws, logs


def _slopes(input: Tensor, lower: float, upper: float, generator: Generator | None) -> Tensor:
    fractions = _in_turn("rrelu", samplers.fractions_where_not_positive, generator, input)
    return (fractions * (upper - lower) + lower).nan_to_num(1).to(input.dtype)


tuned(plan_gammas, DispatchKey.CPU)(lambda shapes, op: functools.partial(_gammas, op))
tuned(_rrelu_noise, DispatchKey.CPU)(lambda: _slopes)
