"""Branching on a tensor's values, in a way that keeps an op's replays."""

from __future__ import annotations

from numtorch.aten.define import batching, primitive
from numtorch.core import Spec, Tensor, TensorIterator, allocate, levels, planned
from numtorch.core.tags import Tag
from numtorch.kernels import recording
from numtorch.kernels.scalar import require
from numtorch.kernels.space import Launch


@planned
def _plan_zeros(flags: Spec) -> Launch:
    return TensorIterator("check", flags).plan_map(lambda flag: require(flag == 0, flag), flags.like())


@primitive(name="_is_any_set", is_flat=True, tags={Tag.data_dependent_output}, batching=batching.pointwise)
def is_any_set(flags: Tensor) -> bool:
    """On the CPU by a launch that fails, so that a replay can hold it."""
    if not flags.is_cpu:
        return not flags.is_meta and bool(flags.any())
    recording.needs_values("a test of values", is_by_failing=True)
    unused = allocate(flags._spec.like())
    return bool(_plan_zeros(flags._spec)(unused._ptr, flags._ptr))


def is_surely_clear(flags: Tensor) -> bool:
    """For choosing a shortcut. False wherever asking would wait for a device, or break a compiled graph."""
    recorder = recording.local.recorder
    return (
        flags.is_cpu
        and not levels.current()
        and (recorder is None or hasattr(recorder, "is_for_replay"))
        and not is_any_set(flags)
    )
