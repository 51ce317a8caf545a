"""Non-maximum suppression, and the overlap of rotated boxes."""

from __future__ import annotations

from numtorch import dtypes
from numtorch.aten.define import mapped, require_floating, widened
from numtorch.aten.shape.cat import stack
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Tensor
from numtorch.kernels.scalar import Scalar, at_least, at_most
from numtorch.kernels.space import round_up

BLOCK = 256  # boxes whose order is settled at once. All sizes are multiples of it or of `FEW`, so plans are reused.
FEW = 32
MOST_PAIRS = 1 << 18  # of rotated boxes at once


def _overlaps(threshold: Scalar, *corners: Scalar) -> Scalar:
    a, b = corners[:4], corners[4:]
    width, height = (at_least(at_most(a[n + 2], b[n + 2]) - at_least(a[n], b[n]), 0) for n in range(2))
    areas, shared = [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (a, b)], width * height
    return (shared / (areas[0] + areas[1] - shared)).to(dtypes.float64) > threshold


def _survivors(suppresses: Tensor, is_out: Tensor) -> list[int]:
    """The greedy choice within a block. A Python int holds each row, a byte for each box."""
    rows, kept = memoryview(suppresses.contiguous().numpy(force=True)).cast("B"), []
    out = int.from_bytes(bytes(is_out.tolist()), "little")
    for box in range(BLOCK):
        if not out >> 8 * box & 1:
            kept.append(box)
            out |= int.from_bytes(rows[box * BLOCK : (box + 1) * BLOCK], "little")
    return kept


def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The boxes that no better one which is kept overlaps by more than the threshold, the best first."""
    if dets.ndim != 2 or dets.shape[1] != 4 or scores.shape != dets.shape[:1]:
        raise RuntimeError(f"nms(): expected boxes [N, 4] and scores [N], got {[*dets.shape]} and {[*scores.shape]}")
    require_floating("nms", dets._spec)
    order, extra, found = scores.argsort(descending=True, stable=True), -len(dets) % BLOCK, []
    corners = constant_pad_nd(widened(dets)[order].T, (0, extra)).contiguous()
    is_out = corners.new_zeros(corners.shape[1], dtype=dtypes.bool)
    is_out[len(dets) :] = True
    for start in range(0, len(dets), BLOCK):
        block, later = corners[:, start : start + BLOCK], corners[:, start + BLOCK :]
        suppresses = mapped("nms", _overlaps, iou_threshold, *block.unsqueeze(2), *block)
        kept = _survivors(suppresses, is_out[start : start + BLOCK])
        found += [start + each for each in kept]
        if kept and later.numel():
            winners = block[:, (kept + kept[:1] * FEW)[: round_up(len(kept), FEW)]]
            is_out[start + BLOCK :] |= mapped("nms", _overlaps, iou_threshold, *winners.unsqueeze(2), *later).any(0)
    return order[order.new_tensor(found)]


def _shared_areas(first: Tensor, second: Tensor) -> Tensor:
    """In the first box's frame, clamping the second's outline to it leaves a path around just what they share."""
    (x1, y1, w1, h1, turn1), (x2, y2, w2, h2, turn2) = first.T[..., None, None], second.T[..., None]
    signs = first.new_tensor([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]])

    def turned(x: Tensor, y: Tensor, degrees: Tensor) -> Tensor:
        cosine, sine = degrees.deg2rad().cos(), degrees.deg2rad().sin()
        return stack([x * cosine + y * sine, y * cosine - x * sine])

    starts = turned(x2 - x1, y2 - y1, -turn1) + turned(w2 * signs[0], h2 * signs[1], turn2 - turn1)
    edges, limits = starts.roll(-1, -1) - starts, stack([w1, h1]) / 2
    # Where each edge crosses the four lines of the first box, from 0 at its start to 1 at its end.
    crossings = stack([*((limits - starts) / edges), *((-limits - starts) / edges), edges[0] * 0], -1)
    path = starts[..., None] + crossings.nan_to_num(0).clamp(0, 1).sort()[0] * edges[..., None]
    x, y = path.flatten(-2).clamp(-limits, limits)
    return (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1).abs() / 2


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The intersection over the union of each pair. A box is its centre, its size and its angle in degrees."""
    if boxes1.shape[1:] != (5,) or boxes2.shape[1:] != (5,):
        raise RuntimeError(f"box_iou(): expected boxes [N, 5] and [M, 5], got {[*boxes1.shape]} and {[*boxes2.shape]}")
    result, second = boxes1.new_empty(len(boxes1), len(boxes2), dtype=dtypes.float32), boxes2.double()
    step = max(MOST_PAIRS // max(len(second), 1), 1)
    for part, first in zip(result.split(step), boxes1.double().split(step), strict=True):
        shared = _shared_areas(first, second)
        union = (first[:, 2] * first[:, 3]).unsqueeze(1) + second[:, 2] * second[:, 3] - shared
        part.copy_((shared / union).where(union > 0, 0))
    return result


OPS = nms, box_iou_rotated
