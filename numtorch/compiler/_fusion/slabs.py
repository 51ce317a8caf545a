"""Fusing across reductions on the CPU: loops that share their rows run over a few rows at a time, in the cache.

So a softmax or a norm that is written out in ops reads memory once. The slabs depend on the shapes alone.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Sequence

from numtorch.compiler._steps import Buffer, Loop, Slabs, Step, View
from numtorch.core import CPU
from numtorch.kernels.cpu.launch import MAX_ARGUMENTS
from numtorch.kernels.scalar import trace
from numtorch.kernels.space import identity

SLAB_BYTES = 256 << 10  # of all that a slab touches: inside a second cache, and long enough for the prefetcher
LEAST_SLAB_BYTES, MOST_SLAB_BYTES = 8 << 10, 512 << 10
FEWEST_SLABS = 8
MOST_POSTPONED = 8


def _cut(loop: Loop, count: int) -> Loop:
    """With one more dimension, of so many slabs. The one before it may have a size of 1."""
    rows = loop.sizes[-1] // count

    def cut(view: View) -> View:
        return view._replace(strides=(*view.strides, view.strides[-1] * rows))

    sizes = (*loop.sizes[:-1], rows, count)
    return dataclasses.replace(loop, sizes=sizes, outputs=(*map(cut, loop.outputs),), inputs=(*map(cut, loop.inputs),))


def _spans_slabs(loop: Loop) -> bool:
    return loop.fold is not None and not loop.outputs[0].strides[-1]


def _are_independent(loops: Sequence[Loop], count: int) -> bool:
    """Whether each slab keeps to its own window of every buffer that one of the loops writes."""
    totals = {loop.outputs[0].buffer: loop for loop in loops if _spans_slabs(loop)}
    if any(totals.get(buffer, loop) is not loop for loop in loops for buffer in loop.touches):
        return False
    windows: dict[Buffer, list[tuple[int, int, int]]] = {each: [] for loop in loops for each in loop.writes}
    for loop in (_cut(each, count) for each in loops):
        for view in loop.views:
            if view.buffer in windows and view.buffer not in totals:
                windows[view.buffer].append((*view.extent((*loop.sizes[:-1], 1)), view.strides[-1]))
            elif view.buffer is None and view.number is None and view.strides[-1]:
                return False  # positions would start again in each slab
    for found in filter(None, windows.values()):
        starts, ends, steps = zip(*found, strict=True)
        if len(set(steps)) > 1 or max(ends) - min(starts) > steps[0]:
            return False
    return True


def _slab_count(loops: Sequence[Loop]) -> int | None:
    rows = math.gcd(*(loop.sizes[-1] for loop in loops))
    cut = {view.buffer: view.nbytes(loop.sizes) for loop in loops for view in loop.views if view.strides[-1]}
    nbytes = sum(cut.values())
    least = max(FEWEST_SLABS, nbytes // MOST_SLAB_BYTES)
    counts = [count for count in range(least, min(rows, nbytes // LEAST_SLAB_BYTES) + 1) if rows % count == 0]
    count = min(counts, key=lambda count: abs(math.log(nbytes / count / SLAB_BYTES)), default=None)
    is_narrow = len({buffer for loop in loops for buffer in loop.touches}) + len(loops) < MAX_ARGUMENTS
    return count if count and is_narrow and _are_independent(loops, count) else None


def _in_two_passes(loop: Loop) -> tuple[Loop, Loop]:
    """A cut reduction as one with a result for each slab, and one over those results."""
    assert loop.fold is not None
    (output,), dtype = loop.outputs, loop.fold.start.output_dtypes[0]
    kept, strides, nbytes = [dim for dim, stride in enumerate(output.strides) if stride], [], dtype.itemsize
    for dim, size in enumerate(loop.sizes):
        is_kept = dim in kept or dim == len(loop.sizes) - 1
        strides.append(nbytes * is_kept)
        nbytes *= size if is_kept else 1
    parts, dims = View(Buffer(nbytes, CPU), 0, dtype, tuple(strides)), [*kept, len(strides) - 1]
    first = dataclasses.replace(
        loop, outputs=(parts,), fold=loop.fold._replace(finish=identity(dtype)), finish_numbers=()
    )
    total, given = (view._replace(strides=tuple(view.strides[dim] for dim in dims)) for view in (output, parts))
    return first, Loop(
        "sum of slabs", tuple(loop.sizes[dim] for dim in dims), (total,), (given,), trace(lambda x: x, [dtype]),
        loop.fold._replace(step=loop.fold.combine), loop.finish_numbers,
    )  # fmt: skip


def _grouped(loops: Sequence[Loop], users: Counter[Buffer], kept: Collection[Buffer]) -> list[Step]:
    count = _slab_count(loops) if len(loops) > 1 else None
    if count is None:
        return list(loops)
    inside = Counter(buffer for loop in loops for buffer in loop.touches)
    written = (buffer for loop in loops if not _spans_slabs(loop) for buffer in loop.writes)
    private = {buffer: None for buffer in written if buffer not in kept and inside[buffer] == users[buffer]}
    passes = [_in_two_passes(cut) if _spans_slabs(cut) else (cut,) for cut in (_cut(each, count) for each in loops)]
    name = " | ".join(loop.name for loop in loops)
    return [
        Slabs(name, tuple(each[0] for each in passes), private),
        *(second for each in passes for second in each[1:]),
    ]


def in_slabs(steps: Sequence[Step], kept: Collection[Buffer]) -> list[Step]:
    """A loop that cannot join its neighbours waits until after them, if none of them depends on it."""
    users = Counter(buffer for step in steps for buffer in step.touches)
    result: list[Step] = []
    pending = list(reversed(steps))
    while pending:
        first = pending.pop()
        if not (isinstance(first, Loop) and first.sizes and first.device is CPU):
            result.append(first)
            continue
        group, postponed = [first], list[Step]()
        while pending and isinstance(loop := pending[-1], Loop) and len(postponed) < MOST_POSTPONED:
            pending.pop()
            shared = (view for view in loop.views if any(view.buffer in each.touches for each in group))
            joins = loop.sizes and any(view.strides[-1] for view in shared) and _slab_count([*group, loop])
            (group if joins and not any(map(loop.conflicts_with, postponed)) else postponed).append(loop)
        result += _grouped(group, users, kept)
        pending += reversed(postponed)
    return result
