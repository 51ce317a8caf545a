"""Convolution of bfloat16s where the processor multiplies them in pairs: see `kernels.cpu.pairs`.

Two channels make a pair, or for the weight's gradient two samples. What is left is a convolution with half as many.
"""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.cpu import convolution as tile
from numtorch.aten.define.tuned import Runner, laid_out, tuned
from numtorch.aten.nn import convolution_direct as direct
from numtorch.aten.nn.convolution import _convolution_weight, convolution
from numtorch.aten.nn.convolution_terms import Convolution
from numtorch.core import DispatchKey, Spec, Tensor, TensorIterator, allocate, make_spec, planned, shapes, wrap
from numtorch.kernels.cpu.pairs import pair, takes_pairs
from numtorch.kernels.scalar import constant
from numtorch.kernels.space import Launch


def _resized(spec: Spec, dim: int, size: int, step: int = 1) -> Spec:
    shape, strides = list(spec.shape), list(spec.strides)
    shape[dim], strides[dim] = size, strides[dim] * step
    return spec.restrided(shape, strides)


@planned
def _plan_pairs(spec: Spec, dim: int) -> tuple[Spec, list[tuple[Launch, int, int, int]]]:
    """The pairs' spec, and the launches that make them, with three offsets each. None, if they lie side by side."""
    count, is_odd = divmod(spec.shape[dim], 2)
    shape, step = _resized(spec, dim, count + is_odd).shape, spec.strides[dim] * spec.dtype.itemsize
    others = [
        stride if size > 1 and each != dim else 0
        for each, (size, stride) in enumerate(zip(shape, spec.strides, strict=True))
    ]
    if spec.strides[dim] == 1 and not is_odd and not any(stride % 2 for stride in others):
        strides = tuple(1 if each == dim else (stride + 1) // 2 for each, stride in enumerate(spec.strides))
        return make_spec(shape, strides, dtypes.float32, spec.device), []
    strides = shapes.dense_strides(shape, shapes.memory_order(spec.shape, [spec.strides]))
    pairs, evens, last = (
        make_spec(shape, strides, dtypes.float32, spec.device),
        _resized(spec, dim, count, 2),
        _resized(spec, dim, 1),
    )
    launches = [(TensorIterator("convolution", evens, evens).plan_map(pair, _resized(pairs, dim, count)), 0, 0, step)]
    if is_odd:
        alone = TensorIterator("convolution", last, last).plan_map(
            lambda x, _: pair(x, constant(0, x.dtype)), _resized(pairs, dim, 1)
        )
        launches.append((alone, count * strides[dim] * 4, 2 * count * step, 0))
    return pairs, launches


def _paired(tensor: Tensor, dim: int) -> Tensor:
    spec, launches = _plan_pairs(tensor._spec, dim)
    if not launches:
        return wrap(spec, tensor._storage, tensor._ptr)
    pairs = allocate(spec)
    for launch, to, first, gap in launches:
        launch(pairs._ptr + to, tensor._ptr + first, tensor._ptr + first + gap)
    return pairs


def _serves(work: Convolution) -> bool:
    is_empty = not (work.given.numel and work.result.numel)
    return takes_pairs(work.given.dtype) and not is_empty and not direct.is_depthwise(work.weight, work.groups)


@tuned(convolution, DispatchKey.CPU, before=tile.direct)
def by_pairs(checked: Convolution) -> Runner | None:
    spec, given, _, window, groups, transposed = checked
    channels = given.shape[1] // groups
    if not _serves(checked) or channels < 2 or (groups > 1 and channels % 2) or tile.is_better_as_products(checked):
        return None

    def run(input: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        operands = _paired(input, 1), _paired(weight, 1 - transposed)
        return laid_out(direct.channels(spec, *operands, bias, window, groups, transposed), spec)

    return run


@tuned(_convolution_weight, DispatchKey.CPU, before=tile.direct_weight)
def weight_by_pairs(checked: Convolution) -> Runner | None:
    if not _serves(checked) or checked.given.shape[0] < 2:
        return None
    spec, wide = checked.result, checked.result.like(dtypes.float32)
    return lambda output, input, window, groups: laid_out(
        direct.weight(wide, _paired(output, 0), _paired(input, 0), window, groups, True), spec
    )
