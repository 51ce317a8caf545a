"""Depthwise convolution on the CPU, by `kernels.cpu.stencil`."""

from __future__ import annotations

from numtorch.aten.cpu.convolution import direct, direct_weight
from numtorch.aten.cpu.planes import as_planes, as_slides, with_adjacent_lanes
from numtorch.aten.define.tuned import Runner, can_fuse, contiguous_like, laid_out, launcher, tuned
from numtorch.aten.nn.convolution import _convolution_weight, convolution
from numtorch.aten.nn.convolution_terms import Convolution
from numtorch.core import DispatchKey, Spec
from numtorch.dtypes import compute_dtype
from numtorch.kernels.cpu import stencil


def _serves(work: Convolution) -> bool:
    _, given, weight, window, groups, _ = work
    is_depthwise = can_fuse(given) and weight.shape[:2] == (groups, 1) and weight.ndim <= 4
    return is_depthwise and stencil.fits(given.dtype, as_planes(given), as_slides(window))


@tuned(convolution, DispatchKey.CPU, before=direct)
def by_stencil(checked: Convolution, bias: Spec | None) -> Runner | None:
    if not _serves(checked):
        return None
    result, given, slides = checked.result, with_adjacent_lanes(checked.given), as_slides(checked.window)
    launch = stencil.plan_sums(result.dtype, as_planes(result), as_planes(given), slides, checked.transposed)
    run = launcher(launch, [result], [given, contiguous_like(checked.weight), contiguous_like(bias)])
    return lambda input, weight, bias, *_: run(input, weight, bias, 1.0)


@tuned(_convolution_weight, DispatchKey.CPU, before=direct_weight)
def weight_by_stencil(checked: Convolution, output: Spec) -> Runner | None:
    if not _serves(checked):
        return None
    spec, given, output = checked.result, with_adjacent_lanes(checked.given), with_adjacent_lanes(output)
    count, launch = stencil.plan_weight_gradient(
        spec.dtype, as_planes(output), as_planes(given), as_slides(checked.window)
    )
    run = launcher(
        launch,
        [spec.reshaped((count, *spec.shape) if count > 1 else spec.shape, compute_dtype(spec.dtype))],
        [given, output],
    )
    return lambda output, input, *_: laid_out(run(input, output).sum(0) if count > 1 else run(input, output), spec)
