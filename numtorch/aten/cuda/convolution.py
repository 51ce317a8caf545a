"""Convolution on a GPU: by cuDNN where that is installed and on, and else depthwise in map loops.

cuDNN takes dense operands in one memory format, over 2 or 3 dimensions.
"""

from __future__ import annotations

import functools
from typing import Any

from numtorch.aten.define.tuned import Runner, can_fuse, tuned
from numtorch.aten.nn.convolution import _convolution_weight, convolution
from numtorch.aten.nn.convolution_direct import direct_runner, direct_weight_runner, is_depthwise
from numtorch.aten.nn.convolution_im2col import with_bias
from numtorch.aten.nn.convolution_terms import Convolution
from numtorch.core import DispatchKey, Spec, Tensor, allocate
from numtorch.core.formats import contiguous_format, suggested_format
from numtorch.kernels.recording import needs_values

_ROLES = ("input", "weight", "output")


def _cudnn(work: Convolution, result: str, first: Spec, second: Spec) -> Runner | None:
    """`run(first, second)` gives the third of `_ROLES`, or None where cuDNN is absent or off, or declines."""
    spec, window, place = work.result, work.window, _ROLES.index(result)
    shapes = [first.shape, second.shape]
    shapes.insert(place, spec.shape)
    stride, padding, dilation = window.stride, window.padding, window.dilation
    # A transposed convolution's output padding may leave room for more windows. To cuDNN the shapes then disagree.
    spans = zip(shapes[0][2:], window.reach, padding, stride, strict=True)
    if not all(map(can_fuse, (spec, first, second))) or any(
        n + 2 * margin - reach >= step for n, reach, margin, step in spans
    ):
        return None
    if len(stride) == 1:
        shapes = [(*shape[:2], 1, shape[2]) for shape in shapes]
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    formats = [each for each in map(suggested_format, (first, second)) if each is not contiguous_format]
    settings = result, spec.dtype, tuple(shapes), bool(formats), stride, padding, dilation
    plan = functools.cache(lambda: spec.templates.plan_convolution(*settings))

    def run(*given: Tensor) -> Tensor | None:
        if not spec.templates.uses_cudnn():
            return None
        needs_values("choosing an engine of cuDNN")
        operands = [each.contiguous(*formats[:1]) for each in given]
        operands.insert(place, allocate(spec))
        return operands[place] if plan()(*(each._ptr for each in operands)) else None

    return run


@tuned(convolution, DispatchKey.CUDA)
def by_cudnn(checked: Convolution, fallback: Runner) -> Runner | None:
    order = -1 if checked.transposed else 1
    product = _cudnn(checked, "input" if checked.transposed else "output", *(checked.given, checked.weight)[::order])

    def run(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        result = product and product(*(input, weight)[::order])
        return fallback(input, weight, bias, *settings) if result is None else with_bias(result, bias)

    return product and run


@tuned(_convolution_weight, DispatchKey.CUDA)
def weight_by_cudnn(checked: Convolution, output: Spec, fallback: Runner) -> Runner | None:
    product = _cudnn(checked, "weight", checked.given, output)

    def run(output: Tensor, input: Tensor, *settings: Any) -> Tensor:
        result = product and product(input, output)
        return fallback(output, input, *settings) if result is None else result

    return product and run


@tuned(convolution, DispatchKey.CUDA)
def depthwise(checked: Convolution) -> Runner | None:
    return direct_runner(checked) if is_depthwise(checked.weight, checked.groups) else None


@tuned(_convolution_weight, DispatchKey.CUDA)
def depthwise_weight(checked: Convolution) -> Runner | None:
    return direct_weight_runner(checked) if is_depthwise(checked.weight, checked.groups) else None
