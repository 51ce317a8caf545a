"""Packing a weight into panels, and reading its rows back. docs/inference.md describes the layout, which is stored."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.aten.define import mapped
from numtorch.aten.memory.checks import expect
from numtorch.aten.shape.cat import cat, stack
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Shape, Tensor
from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import ceil_div

PANEL = 16
PER_WORD = {"float32": 1, "bfloat16": 2, "int8": 4, "int4": 8, "bytes": 4}
GROUPED = "int8", "int4"
_SPANS = 14.5, 15.0, 15.5, 16.0, 16.5  # the numbers of int4's steps that are tried for a group's range


def group_of(kind: str, inputs: int) -> int:
    """How many neighbours along the depth share a scale, or 0."""
    return {"int8": 64 if inputs % 128 else 128, "int4": 32}.get(kind, 0)


class Panels(NamedTuple):
    """A matrix of [outputs, inputs], or filters of [outputs, inputs, *kernel]."""

    kind: str
    shape: Shape
    words: Tensor  # int32, [panels, lines, PANEL]
    # For "bytes": each output's scale and sum; and if they were calibrated, each input's scale, and their zero point.
    scales: Tensor | None = None
    sums: Tensor | None = None
    input_scales: Tensor | None = None
    zero_point: int = 128

    @property
    def layout(self) -> tuple[int, int, int]:
        """The segments of the depth, the lines of each, and the lines of scales before them."""
        if group := group_of(self.kind, self.shape[1]):
            groups = ceil_div(self.shape[1], group)
            return groups, group // PER_WORD[self.kind], ceil_div(groups, 2)
        return math.prod(self.shape[2:]), ceil_div(self.shape[1], PER_WORD[self.kind]), 0

    def checked(self) -> Panels:
        """Kernels trust these sizes, and a file may hold any."""
        rank = len(self.shape)
        is_known = self.kind in PER_WORD and 2 <= rank <= (2 if self.kind in GROUPED else 4) and min(self.shape) > 0
        if is_known and type(self.zero_point) is int and 0 <= self.zero_point <= 255:
            (segments, run, first), each = self.layout, self.shape[:1]
            wanted: list[Any] = [
                (self.words, (ceil_div(self.shape[0], PANEL), first + segments * run, PANEL), dtypes.int32)
            ]
            wanted += [(self.scales, each, dtypes.float32), (self.sums, each, dtypes.int32)] * (self.kind == "bytes")
            wanted += [(self.input_scales, self.shape[1:2], dtypes.float32)] * (self.input_scales is not None)
            if all(
                isinstance(x, Tensor) and (x.shape, x.dtype) == (shape, dtype) and x.is_cpu and x.is_contiguous()
                for x, shape, dtype in wanted
            ):
                return self
        raise ValueError(f"a packed weight of kind {self.kind!r} and shape {self.shape} is damaged, or not on the CPU")


def _padded(rows: Tensor, multiple: int) -> Tensor:
    """To whole panels, and a whole number of words or groups."""
    extra = [0, -rows.shape[-1] % multiple, *[0, 0] * (rows.ndim - 2), 0, -len(rows) % PANEL]
    return constant_pad_nd(rows, extra) if any(extra) else rows


def _in_panels(rows: Tensor) -> Tensor:
    return rows.flatten(1).unflatten(0, (-1, PANEL)).mT.contiguous()


def words_of(weight: Tensor) -> Tensor:
    """Of a weight that has the dtype of its words' parts."""
    return _in_panels(_padded(weight.movedim(1, -1), 4 // weight.itemsize).contiguous().flatten(1).view(dtypes.int32))


def _level(low: int, high: int, weight: Scalar, scale: Scalar) -> Scalar:
    return scalar.at_most(scalar.at_least(scalar.rint(scalar.where(scale == 0, 0, weight / scale)), low), high)


def _zero_point(scale: Scalar) -> Scalar:
    """An int4 scale holds its group's level of zero, from 4 to 7. A negative one mirrors that."""
    return ((scale.view(dtypes.int16) & 3) + 4).to(dtypes.float32)


def _nibble(weight: Scalar, scale: Scalar) -> Scalar:
    level = scalar.rint(weight / scale.to(dtypes.float32)) + _zero_point(scale)
    return scalar.at_most(scalar.at_least(level, 0), 15)


def _int4_error(weight: Scalar, scale: Scalar, width: Scalar) -> Scalar:
    error = ((_nibble(weight, scale) - _zero_point(scale)) * scale.to(dtypes.float32) - weight) / width
    return error * error


def _int4_scale(low: Scalar, high: Scalar, span: Scalar) -> Scalar:
    step, middle = (high - low) / span.to(dtypes.float32), (high + low) / 2
    zero = scalar.at_least(scalar.at_most(scalar.rint(7.5 - abs(middle) / step), 7), 4)
    step = scalar.at_least(step, scalar.at_least(high, -low) / (15.5 - zero))  # where zero cannot lie low enough
    bits, wanted = scalar.copysign(step, middle).to(dtypes.bfloat16).view(dtypes.int16), (zero - 4).to(dtypes.int16)
    return (((bits - wanted + 2) & -4) + wanted).view(dtypes.bfloat16)


def _int4_scales(groups: Tensor) -> Tensor:
    """The one of least squared error among a few."""
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=1e-30)
    tried = [mapped("pack", _int4_scale, low, high, span) for span in _SPANS]
    errors = [mapped("pack", _int4_error, groups, each, high - low).sum(-1, True) for each in tried]
    return cat(tried, -1).gather(-1, cat(errors, -1).argmin(-1, True))


def _grouped(matrix: Tensor, kind: str) -> Tensor:
    group = group_of(kind, matrix.shape[1])
    groups = _padded(matrix, group).unflatten(1, (-1, group))
    if kind == "int8":
        scales = (groups.abs().amax(-1, True) / 127).bfloat16()
        levels = mapped("pack", _level, groups, scales.float(), settings=(-128, 127)) + 128
    else:
        levels = mapped("pack", _nibble, groups, scales := _int4_scales(groups))
    words = levels.byte().flatten(1).contiguous().view(dtypes.int32)
    words = words if kind == "int8" else words[:, ::2] | (words[:, 1::2] << 4)
    heads = _in_panels(_padded(scales.squeeze(-1), 2)).unflatten(1, (-1, 2)).flatten(2).view(dtypes.int32)
    return cat([heads, _in_panels(words)], 1)


def _input_scales(low: Tensor, high: Tensor) -> tuple[Tensor, int]:
    """Halfway, in ratio, between each channel's own range and that of all, which leaves a margin for other inputs."""
    is_signed, peaks = bool((low < 0).any()), high.maximum(-low)
    greatest = peaks.max().clamp(min=1e-30)
    peaks = (peaks / greatest).clamp(min=1 / 64).sqrt() * greatest
    below = float((-low / peaks).max()) if is_signed else 0
    span = below + max(float((high / peaks).max()), 1e-3)
    return peaks * (span / 255), round(255 * below / span)


def _as_bytes(filters: Tensor, ranges: tuple[Tensor, Tensor] | None) -> Panels:
    input_scales, zero_point = _input_scales(*ranges) if ranges else (None, 128)
    filters = filters if input_scales is None else filters * input_scales.view(-1, *[1] * (filters.ndim - 2))
    scales = filters.abs().amax(tuple(range(1, filters.ndim)), True) / 127
    levels = mapped("pack", _level, filters, scales, settings=(-127, 127)).char()
    sums = levels.flatten(1).sum(1, dtype=dtypes.int32)
    return Panels("bytes", tuple(filters.shape), words_of(levels), scales.flatten(), sums, input_scales, zero_point)


def pack(weight: Tensor, kind: str, ranges: tuple[Tensor, Tensor] | None = None) -> Panels:
    """`ranges` has the least and the greatest value that each input channel has had."""
    if kind == "bytes":
        return _as_bytes(weight.float(), ranges)
    words = _grouped(weight.float(), kind) if kind in GROUPED else words_of(weight.to(dtypes.BY_NAME[kind]))
    return Panels(kind, tuple(weight.shape), words)


def rows_of(panels: Panels, indices: Tensor) -> Tensor:
    """The values of the outputs that a vector names, in float32."""
    kind, (outputs, inputs, *kernel), words = panels.kind, panels.shape, panels.words
    expect((indices >= 0) & (indices < outputs), "embedding(): an index is out of range for the table")
    (segments, _, first), count, where = panels.layout, len(indices), (indices // PANEL, slice(None), indices % PANEL)
    values = words[:, first:][where].contiguous()
    if kind in GROUPED:
        if kind == "int4":
            values = stack([values & 0x0F0F0F0F, (values >> 4) & 0x0F0F0F0F], -1)
        scales = words[:, :first].view(dtypes.bfloat16).view(len(words), 2 * first, PANEL)[:, :segments][where]
        levels = values.view(dtypes.uint8).view(count, segments, group_of(kind, inputs)).float()
        levels = levels - (128 if kind == "int8" else (scales.view(dtypes.int16).unsqueeze(-1) & 3) + 4)
        return (levels * scales.unsqueeze(-1)).flatten(1)[:, :inputs]
    values = values.view(dtypes.BY_NAME.get(kind, dtypes.int8)).unflatten(1, (segments, -1))[..., :inputs].float()
    if panels.scales is not None:
        values = values * panels.scales[indices].view(count, 1, 1)
    values = values if panels.input_scales is None else values / panels.input_scales
    return values.mT.reshape(count, inputs, *kernel)
