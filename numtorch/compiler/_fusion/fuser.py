"""Which loops to fuse.

A loop either *inlines* the map that made one of its inputs, computing those values for itself, or *merges* with it into
one loop that writes the outputs of both.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable

from numtorch.compiler._fusion.indexing import correspondence
from numtorch.compiler._fusion.loops import fused, is_sound
from numtorch.compiler._fusion.schedule import Schedule, without_dead_steps
from numtorch.compiler._steps import Buffer, Finished, Loop, Opaque, Step, View
from numtorch.core import CPU
from numtorch.kernels.cpu import gemm
from numtorch.kernels.cpu.panel_product import PlannedPanels

MAX_OPERANDS = 32  # beyond it, registers spill
# The most `walk.cost` of a loop, in each round. A fusion takes time in proportion to its loop, so a long chain is first
# joined into short loops. Past the last figure memory no longer sets the pace, and compiling takes long.
ROUNDS = 8, 40, 40
CHEAP = 2  # in `walk.cost`: arithmetic that hides behind the loads of its operands
SMALL = 2048  # elements; here a launch costs more than a poor way through memory
SHORT_ROW = 32
PRODUCTS = gemm.PlannedProduct, PlannedPanels  # which take an epilogue


def _scattered(loop: Loop) -> int:
    """How many operands need a load or store for each lane."""
    views = loop.inputs if loop.fold else loop.views
    return sum(view.buffer is not None and view.strides[0] not in (0, view.dtype.itemsize) for view in views)


def _is_worthwhile(loop: Loop, first: Loop, second: Loop) -> bool:
    if len([*loop.views]) > MAX_OPERANDS:
        return False
    if loop.count <= SMALL or loop.device is not CPU:
        return True
    # A transposing copy has a kernel of its own, and short rows waste lanes. Neither is to spread to other work.
    return not _scattered(loop) and loop.sizes[0] >= min(SHORT_ROW, *second.sizes[:1], *first.sizes[:1] or second.sizes)


def _bytes_read(loop: Loop) -> int:
    return sum(view.nbytes(loop.sizes) for view in loop.inputs)


def _fit_together(schedule: Schedule, first: Loop, second: Loop) -> bool:
    return schedule.cost(first) + schedule.cost(second) <= schedule.most_cost


def _merge(schedule: Schedule, first: Loop, view: View, second: Loop, own: View) -> Loop | None:
    if second.fold or not _fit_together(schedule, first, second):
        return None
    how = correspondence(second.sizes, own, first.sizes, view)
    if how is None or not how.is_one_to_one or (place := schedule.meeting_place(first, second)) is None:
        return None
    loop = fused(first, second, how, keeps_outputs=True)
    if loop is None or not _is_worthwhile(loop, first, second):
        return None
    schedule.remove(first)
    schedule.remove(second)
    schedule.add(loop, place)
    pruned = schedule.prune(loop)
    return pruned if isinstance(pruned, Loop) else None


def _inline(schedule: Schedule, first: Loop, view: View, second: Loop, own: View) -> Loop | None:
    how, part = correspondence(second.sizes, own, first.sizes, view), schedule.part(first, view.buffer)
    if how is None or not _fit_together(schedule, part, second):
        return None
    # The second loop will compute every output of the first that it reads, and so read the sources of all of those.
    sources = [each for buffer in first.writes if buffer in second.reads for each in schedule.part(first, buffer).reads]
    if any(each in first.writes for each in sources) or schedule.is_written_between(
        first, second, [*sources, *first.writes]
    ):
        return None
    is_last_use = view.buffer not in schedule.kept and schedule.is_last_reader(view.buffer, first, second)
    uses = sum(each.buffer is view.buffer for each in second.inputs) * second.count
    is_repeated = uses > first.count or not is_last_use or len(first.outputs) > 1
    is_cheap = schedule.cost(part) <= CHEAP and _bytes_read(part) <= 1.25 * view.nbytes(first.sizes) + 64
    is_broadcast = second.count > first.count and any(each.op in ("div", "sqrt") for each in part.program.instructions)
    if is_repeated and (not is_cheap or is_broadcast):
        return None
    loop = fused(first, second, how, keeps_outputs=False)
    if loop is None or not _is_worthwhile(loop, first, second):
        return None
    schedule.add(loop, schedule.remove(second))
    schedule.prune(first)
    return loop


def _with_producer(schedule: Schedule, loop: Loop) -> Loop | None:
    for own in loop.inputs:
        first = own.buffer and schedule.last_writer(own.buffer, loop)
        if isinstance(first, Loop) and not first.fold:
            ways = (_merge, _inline) if first.reads else (_inline,)  # a fill is better not stored at all
            for view in (each for each in first.outputs if each.buffer is own.buffer):
                for way in ways:
                    if (result := way(schedule, first, view, loop, own)) or loop not in schedule.places:
                        return result
    return None


def _with_sibling(schedule: Schedule, loop: Loop) -> Loop | None:
    """Two maps over the same elements read them once."""
    for own in loop.inputs:
        earlier = schedule.touching(own.buffer) if own.buffer and all(own.strides) else []
        for first in reversed(earlier[: earlier.index(loop)][-2:] if earlier else []):
            if isinstance(first, Loop) and not first.fold and first.count == loop.count:
                view = next(each for each in first.views if each.buffer is own.buffer)
                if (result := _merge(schedule, first, view, loop, own)) or loop not in schedule.places:
                    return result
    return None


def _as_epilogue(schedule: Schedule, loop: Loop) -> None:
    for own in loop.inputs:
        product = own.buffer and schedule.last_writer(own.buffer, loop)
        if not (isinstance(product, Opaque) and isinstance(plan := product.kernel.meaning, PRODUCTS)):
            continue
        sizes, itemsize = plan.sizes, plan.dtype.itemsize
        result = View(*product.arguments[0], plan.dtype, (itemsize, itemsize * sizes[0]))  # type: ignore[call-arg]
        how = correspondence(sizes, result, loop.sizes, own)
        if how is None or not how.is_one_to_one or how.sizes != sizes or sizes[0] < SHORT_ROW:
            continue
        outputs, inputs = (tuple(map(how.other_view, views)) for views in (loop.outputs, loop.inputs))
        epilogue = dataclasses.replace(loop, sizes=sizes, outputs=outputs, inputs=inputs)
        is_plain = all(
            (view.buffer is not own.buffer or view.lies_like(result))
            and (view.buffer is not None or not (view.offset or view.dtype.is_complex))
            for view in epilogue.views
        )
        is_apart = not any(each in product.reads for each in loop.writes)
        place = schedule.meeting_place(product, loop)
        if is_plain and is_apart and is_sound(epilogue) and not _scattered(epilogue) and place is not None:
            schedule.remove(product)
            schedule.remove(loop)
            schedule.add(Finished(f"{product.name}+{loop.name}", product, epilogue), place)
            return


def _repeat(way: Callable[[Schedule, Loop], Loop | None], schedule: Schedule) -> None:
    for step in schedule.loops():
        loop: Loop | None = step
        while loop is not None:
            loop = way(schedule, loop)


def fuse(steps: Iterable[Step], kept: Collection[Buffer], given: Collection[Buffer] = ()) -> list[Step]:
    schedule = Schedule(steps, kept, given)
    # A later round also finds the loops whose other readers have gone into the same loop by now.
    for schedule.most_cost in ROUNDS:
        _repeat(_with_producer, schedule)
    for loop in schedule.loops():
        if not loop.fold:
            _as_epilogue(schedule, loop)
    _repeat(_with_sibling, schedule)
    return without_dead_steps(schedule.steps(), kept)
