"""Padding."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define import FUNCTIONAL, check_fits, composite, primitive
from numtorch.aten.define.batching import batching_rule
from numtorch.aten.factories.ranges import counting
from numtorch.aten.memory.copying import filled
from numtorch.autograd import tangents
from numtorch.core import Dims, Number, Shape, Tensor
from numtorch.core.batching import Call
from numtorch.core.formats import contiguous_format, in_format, suggested_format


@primitive(lambda grad, pad: constant_pad_nd(grad, [-amount for amount in pad]), method=False, jvp=tangents.linear)
def constant_pad_nd(input: Tensor, pad: Dims, value: Number = 0) -> Tensor:
    """`nn.functional.pad` in the mode "constant"."""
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


def _sources(mode: str, size: int, before: int, after: int, input: Tensor) -> Tensor:
    """Where each element of one padded dimension comes from."""
    most = {"reflect": size - 1, "circular": size}.get(mode, max(before, after))
    if max(before, after) > most or size + before + after < (mode != "circular"):
        raise RuntimeError(f"pad(): a size of {size} cannot be padded by {before} and {after} in the mode {mode!r}")
    places = counting(-before, size + after, device=input.device)
    if mode == "replicate":
        return places.clamp(0, size - 1)
    if mode == "reflect":
        return size - 1 - (size - 1 - places.abs()).abs()
    first = max(-before, 0)  # what is cut off does not come round again
    return (places - first) % max(size - first + min(after, 0), 1) + first


def _pad_with_itself(input: Tensor, pad: Dims, mode: str) -> Tensor:
    rank = len(pad) // 2
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise RuntimeError(f"pad(): expected a pair of amounts for up to {input.ndim} dimensions, got {list(pad)}")
    if mode not in ("reflect", "replicate", "circular") or not 1 <= rank <= 3 or input.ndim - rank not in (1, 2):
        raise NotImplementedError(
            "pad(): the modes besides 'constant' are 'reflect', 'replicate' and 'circular', for up to 3 dimensions "
            f"that follow 1 or 2 others; got {mode!r} with {list(pad)} for shape {list(input.shape)}"
        )
    if 0 in input.shape[-rank - (mode != "circular") :]:
        raise RuntimeError(f"pad(): in the mode {mode!r} only the batch may be empty, got shape {list(input.shape)}")
    indices = [
        _sources(mode, input.shape[-1 - back], pad[2 * back], pad[2 * back + 1], input)[(..., *[None] * back)]
        for back in reversed(range(rank))
    ]
    keeps_format = mode != "circular" and input.ndim == rank + 2
    wanted = suggested_format(input._spec) if keeps_format else contiguous_format
    if wanted is contiguous_format:
        return input[(..., *indices)].contiguous()
    return input.movedim(1, -1)[(slice(None), *indices)].movedim(-1, 1).contiguous(wanted)


def _node_name(pad: Shape, mode: str) -> str | None:
    stem = {"reflect": "Reflection", "replicate": "Replication"}.get(mode)
    return stem and f"{stem}Pad{len(pad) // 2}DBackward0"


@composite(node=_node_name, **FUNCTIONAL)
def pad(input: Tensor, pad: Dims, mode: str = "constant", value: Number | None = None) -> Tensor:
    """Surround with `value`, by default 0. The modes "reflect", "replicate" and "circular" use the input instead.

    `pad` has an amount before and one after for each dimension, from the last backward. A negative amount cuts.
    """
    if mode == "constant":
        return constant_pad_nd(input, pad, 0 if value is None else value)
    if value:
        raise RuntimeError(f"pad(): the mode {mode!r} takes no value, got {value}")
    return _pad_with_itself(input, pad, mode)


@batching_rule(constant_pad_nd)
def _batched_pad(call: Call, input: Tensor, pad: Dims, value: Number) -> Any:
    return call.run() if len(pad) <= 2 * input.ndim else NotImplemented
