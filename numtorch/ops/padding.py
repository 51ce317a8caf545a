"""Padding, for `nn.functional`."""

from __future__ import annotations

from numtorch.core.formats import in_format, suggested_format
from numtorch.core.schema import Dims
from numtorch.core.tensor import Tensor
from numtorch.dtypes import Number
from numtorch.ops.copying import filled
from numtorch.ops.define import composite, primitive, unsupported
from numtorch.ops.overflow import check_fits


@primitive(lambda grad, pad: _constant_pad_nd(grad, [-amount for amount in pad], 0))
def _constant_pad_nd(input: Tensor, pad: Dims, value: Number) -> Tensor:
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise RuntimeError(f"pad(): expected a pair of amounts for up to {input.ndim} dimensions, got {list(pad)}")
    margins = [(-1 - number, *pair) for number, pair in enumerate(zip(pad[::2], pad[1::2], strict=True))]
    kept, shape = input, list(input.shape)
    for dim, before, after in margins:
        length = shape[dim] + min(before, 0) + min(after, 0)
        if length < 0:
            raise RuntimeError(f"pad(): {list(pad)} cuts off more than shape {list(input.shape)} has")
        kept = kept.narrow(dim, max(-before, 0), length)
        shape[dim] += before + after
    if max(pad, default=0) <= 0:
        return kept.clone()
    check_fits("pad", value, input.dtype)
    result = inside = filled(in_format(input._spec.reshaped(shape), suggested_format(input._spec)), value)
    for dim, before, _ in margins:
        inside = inside.narrow(dim, max(before, 0), kept.shape[dim])
    inside.copy_(kept)
    return result


@composite(function=False, method=False)
def pad(input: Tensor, pad: Dims, mode: str = "constant", value: Number | None = None) -> Tensor:
    """Surround with `value`, by default 0. Only the mode "constant" exists.

    `pad` has an amount before and one after for each dimension, from the last backward. A negative amount cuts.
    """
    unsupported("pad", mode=(mode, "constant"))
    return _constant_pad_nd(input, pad, 0 if value is None else value)
