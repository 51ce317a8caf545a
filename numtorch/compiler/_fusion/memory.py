"""Planning memory: a map writes over an input that dies with it, and the other temporaries share one block."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence

from numtorch.compiler._steps import Buffer, Finished, Loop, Step, places_in
from numtorch.core import CPU, Device
from numtorch.kernels.cpu.panel_product import PlannedPanels
from numtorch.kernels.space import round_up


def _lifetimes(steps: Sequence[Step]) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    last = {buffer: place for place, step in enumerate(steps) for buffer in step.touches}
    return {buffer: place for place in reversed(range(len(steps))) for buffer in steps[place].touches}, last


def with_private_sums(steps: Sequence[Step], kept: Collection[Buffer]) -> Sequence[Step]:
    """Mark the packed products whose results only their epilogues read, and which so need not be written."""
    first, last = _lifetimes(steps)
    for step in steps:
        if isinstance(step, Finished) and isinstance(step.product.kernel.meaning, PlannedPanels):
            sums = step.product.arguments[0].buffer
            is_read_once = [view.buffer for view in step.epilogue.views].count(sums) == 1
            step.is_private = is_read_once and first[sums] == last[sums] and sums not in kept
    return steps


def in_place(steps: Sequence[Step], given: Collection[Buffer], returned: Collection[Buffer]) -> list[Step]:
    """Writing to lines that were just read saves fetching others."""
    first, last = _lifetimes(steps)
    heirs: dict[Buffer, Buffer] = {}
    for place, step in enumerate(steps):
        loop = step.epilogue if isinstance(step, Finished) else step
        if not isinstance(loop, Loop) or loop.fold:
            continue
        used = step.product.arguments[0 if step.is_private else 1 :] if isinstance(step, Finished) else ()
        operands = {each.buffer for each in places_in(used)}
        dying = [
            buffer
            for buffer in sorted(loop.reads, key=lambda each: each not in step.writes)  # a product's result first
            if last[buffer] == place and buffer not in loop.writes and buffer not in operands
            if buffer not in given and buffer not in returned and buffer.constant is None and not buffer.is_adopted
        ]
        for output in loop.outputs:
            if first[output.buffer] == place and output.buffer not in given and loop.fills(output):
                for buffer in dying:
                    views = [view for view in loop.inputs if view.buffer is buffer]
                    if buffer.nbytes == output.buffer.nbytes and all(map(output.lies_like, views)):
                        heirs[buffer] = output.buffer
                        dying.remove(buffer)
                        break

    def last_heir(buffer: Buffer) -> Buffer:
        while buffer in heirs:
            buffer = heirs[buffer]
        return buffer

    return [step.renamed(last_heir) for step in steps]


def offsets_of(steps: Sequence[Step], temporaries: Collection[Buffer]) -> tuple[dict[Buffer, int], dict[Device, int]]:
    """Each one's place in its device's block, and the blocks' sizes. The lowest gap is taken, so it stays cached."""
    first, last = _lifetimes(steps)
    offsets: dict[Buffer, int] = {}
    sizes: dict[Device, int] = {}
    taken: dict[Device, list[tuple[int, int]]] = {}
    for place, step in enumerate(steps):
        own = [buffer for buffer in step.touches if buffer in temporaries]
        for buffer in (each for each in own if first[each] == place):
            size, start = round_up(max(buffer.nbytes, 1), 64 if buffer.device is CPU else 256), 0
            for low, high in taken.setdefault(buffer.device, []):
                if low - start >= size:
                    break
                start = high
            bisect.insort(taken[buffer.device], (start, start + size))
            offsets[buffer], sizes[buffer.device] = start, max(sizes.get(buffer.device, 0), start + size)
        for buffer in (each for each in own if last[each] == place):
            del taken[buffer.device][bisect.bisect(taken[buffer.device], (offsets[buffer], 0))]
    return offsets, sizes
