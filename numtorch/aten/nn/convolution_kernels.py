"""The three products of a convolution, each by the fastest way that serves its operands.

Images are [N, C, *sizes], maps are [N, O, *counts], and weights are [O, C / groups, *kernel]. Each function takes two
of these and gives the third. Nothing is conjugated, and autograd is off.
"""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.cpu import convolution_winograd as winograd
from numtorch.aten.cpu import depthwise as planes
from numtorch.aten.cuda import convolution as cudnn
from numtorch.aten.define.tuned import can_fuse, laid_out, widened
from numtorch.aten.nn import convolution_direct as direct
from numtorch.aten.nn import convolution_im2col as columns
from numtorch.aten.nn.windows import Window
from numtorch.core.device import CPU
from numtorch.core.formats import MemoryFormat, contiguous_format, in_format, suggested_format
from numtorch.core.shapes import Shape
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate, wrap

FEW_CHANNELS = 4
LONG_PLANE = 128  # elements


@planned
def _result(shape: Shape, first: Spec, second: Spec) -> tuple[Spec, MemoryFormat]:
    """Channels last if either operand is."""
    chosen = suggested_format(first)
    chosen = suggested_format(second) if chosen is contiguous_format else chosen
    return in_format(first.reshaped(shape), chosen), chosen


def _is_direct(result: Spec, given: Spec, weight: Spec, groups: int) -> bool:
    is_served = result.device is CPU or direct.is_depthwise(weight, groups)
    return is_served and given.numel > 0 and can_fuse(in_format(result, None, dtypes.compute_dtype(result.dtype)))


def _has_few_results(weight: Spec, window: Window, groups: int) -> bool:
    """Whether each phase of an adjoint would leave most of a tile's lanes idle, as for an image's three colours."""
    return groups == 1 and weight.shape[1] <= FEW_CHANNELS < weight.shape[0] and math.prod(window.stride) > 1


def _is_matrix_product(result: Spec, given: Spec, weight: Spec, window: Window) -> bool:
    """A 1x1 kernel, over planes that are contiguous and long enough for a tile's columns."""
    is_pointwise = set(window.kernel + window.stride) == {1} and not any(window.padding) and weight.shape[1] > 1
    is_long = math.prod(window.counts) >= LONG_PLANE or result.device is not CPU
    return is_pointwise and is_long and result.is_contiguous and given.is_contiguous and result.numel > 0


def _channels(
    shape: Shape, given: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, made: int
) -> Tensor:
    (spec, layout), rank = _result(shape, given._spec, weight._spec), len(window.kernel)
    if given.is_meta:  # the ways below divide their work by sizes, which may be symbols
        return allocate(spec)
    result = cudnn.product(spec, layout, window, weight=weight, **{"maps" if made else "images": given})
    if result is None and _is_matrix_product(spec, given._spec, weight._spec, window):
        filters = weight.reshape(groups, -1, weight.shape[1])
        product = (filters.mT if made else filters) @ given.view(shape[0], groups, -1, math.prod(shape[2:]))
        result = wrap(spec, product._storage, product._ptr)
    if result is not None:
        return result if bias is None else result.add_(bias.view(-1, *[1] * rank))
    if not _is_direct(spec, given._spec, weight._spec, groups) or (
        made and _has_few_results(weight._spec, window, groups)
    ):
        return (columns.fill_images if made else columns.fill_maps)(allocate(spec), given, weight, bias, window, groups)
    given, weight, bias = widened(given), widened(weight), widened(bias)
    wide = spec if spec.dtype is given.dtype else spec.like(given.dtype)
    for way in (winograd, planes):
        if (result := way.channels(wide, given, weight, bias, window, groups, made)) is not None:
            return laid_out(result, spec)
    if spec.strides[1] == 1 and direct.is_depthwise(weight._spec, groups):
        weight = weight.movedim(0, -1).contiguous().movedim(-1, 0)  # so that a loop can run along the channels
    return laid_out(direct.channels(wide, given, weight, bias, window, groups, made), spec)


def maps_from(images: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    return _channels((images.shape[0], len(weight), *window.counts), images, weight, bias, window, groups, 0)


def images_from(maps: Tensor, weight: Tensor, bias: Tensor | None, sizes: Shape, window: Window, groups: int) -> Tensor:
    return _channels((maps.shape[0], weight.shape[1] * groups, *sizes), maps, weight, bias, window, groups, 1)


def weight_from(maps: Tensor, images: Tensor, window: Window, groups: int) -> Tensor:
    spec, layout = _result((maps.shape[1], images.shape[1] // groups, *window.kernel), maps._spec, images._spec)
    if (result := cudnn.product(spec, layout, window, images=images, maps=maps)) is not None:
        return result
    if not _is_direct(spec, images._spec, spec, groups):
        return columns.fill_weight(allocate(spec), maps, images, window, groups)
    maps, images = widened(maps), widened(images)
    wide = spec if spec.dtype is maps.dtype else spec.like(maps.dtype)
    for way in (winograd, planes):
        if (result := way.weight(wide, maps, images, window, groups)) is not None:
            return laid_out(result, spec)
    return laid_out(direct.weight(wide, maps, images, window, groups), spec)
