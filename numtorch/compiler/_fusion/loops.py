"""Making one loop of two, by composing their scalar programs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.compiler._fusion.indexing import Correspondence
from numtorch.compiler._steps import Buffer, Loop, View
from numtorch.core import shapes
from numtorch.kernels.scalar import Program, Scalar, constant, trace
from numtorch.kernels.space import Operand, coalesced

WRITTEN_INTO_CODE = ("0", "1", "-1", "0.0", "1.0", "True", "False")  # other numbers may be sizes, and stay arguments

Read = Callable[[View], Scalar]


def _key(view: View) -> tuple[Any, ...]:
    return *view[:-1], repr(view.number)  # as text, so that -0.0 differs from 0.0


def _traced(body: Callable[[Read], Sequence[Scalar]], views: Sequence[View]) -> tuple[Program, tuple[View, ...]]:
    """The program of `body(read)`, and its inputs: those of the views that it needs, each once."""
    distinct = list({_key(view): view for view in views}.values())

    def run(*values: Scalar) -> tuple[Scalar, ...]:
        known = dict(zip(map(_key, distinct), values, strict=True))
        return tuple(
            body(
                lambda view: (
                    constant(view.number, view.dtype) if repr(view.number) in WRITTEN_INTO_CODE else known[_key(view)]
                )
            )
        )

    program = trace(run, [view.dtype for view in distinct])
    used = sorted({each.detail[0] for each in program.instructions if each.op == "input"})
    instructions = tuple(
        each._replace(detail=(used.index(each.detail[0]), each.detail[1])) if each.op == "input" else each
        for each in program.instructions
    )
    return program._replace(instructions=instructions), tuple(distinct[place] for place in used)


def in_memory_order(loop: Loop) -> Loop:
    """With its dimensions from the fastest to the slowest, and merged where they can be."""
    views = list(loop.views)
    deciding = loop.inputs if loop.fold else views
    order = shapes.memory_order(loop.sizes[::-1], [[abs(each) for each in view.strides[::-1]] for view in deciding])
    operands = [Operand(view.dtype, view.strides[::-1]) for view in views]
    if loop.sizes:
        sizes, merged, _ = coalesced(loop.sizes[::-1], operands, order, 0)
        views = [view._replace(strides=each.strides) for view, each in zip(views, merged, strict=True)]
        count = len(loop.outputs)
        return dataclasses.replace(loop, sizes=sizes, outputs=tuple(views[:count]), inputs=tuple(views[count:]))
    return loop


def only(loop: Loop, is_wanted: Callable[[Buffer], bool]) -> Loop:
    """A map with just some of its outputs."""
    kept = [place for place, view in enumerate(loop.outputs) if is_wanted(view.buffer)]

    def body(read: Read) -> list[Scalar]:
        results = loop.program.apply(*map(read, loop.inputs))
        return [results[place] for place in kept]

    program, inputs = _traced(body, loop.inputs)
    outputs = tuple(loop.outputs[place] for place in kept)
    return in_memory_order(dataclasses.replace(loop, outputs=outputs, inputs=inputs, program=program))


def _reinterpreted(value: Scalar, dtype: dtypes.DType) -> Scalar:
    """Copies move bits, under a dtype of the same size."""
    if value.dtype is dtype:
        return value
    if value.op == "bitcast":
        return _reinterpreted(value.operands[0], dtype)
    return value.to(dtype) if value.dtype.itemsize == 1 else value.view(dtype)


def _are_apart(loop: Loop, a: View, b: View) -> bool:
    (a_start, a_end), (b_start, b_end) = a.extent(loop.sizes), b.extent(loop.sizes)
    return a.buffer is not b.buffer or a_end <= b_start or b_end <= a_start


def is_sound(loop: Loop) -> bool:
    """Whether its elements may be computed in any order."""
    return all(
        (view.lies_like(output) and not loop.fold) or _are_apart(loop, view, output)
        for output in loop.outputs
        for view in loop.views
        if view.buffer is output.buffer and view is not output
    )


def _names(*loops: Loop) -> str:
    return "+".join(dict.fromkeys(name for loop in loops for name in loop.name.split("+")))


def fused(first: Loop, second: Loop, how: Correspondence, keeps_outputs: bool) -> Loop | None:
    """`second`, computing for itself what it read from `first`, and perhaps writing that too. None if it cannot."""
    written, read = [*map(how.other_view, first.outputs)], [*map(how.other_view, first.inputs)]
    outputs, inputs = [*map(how.own_view, second.outputs)], [*map(how.own_view, second.inputs)]
    if any(view.buffer is None and view.offset for view in read):  # positions start at zero
        return None
    sources: dict[int, int] = {}
    for place, view in enumerate(inputs):
        for number, output in enumerate(written):
            if view.buffer is output.buffer and view.lies_like(output):
                if view.dtype is not output.dtype and (view.dtype.is_complex or output.dtype.is_complex):
                    return None
                sources[place] = number
    overwritten = [any(view.buffer is each.buffer and view.lies_like(each) for each in outputs) for view in written]
    kept = [number for number in range(len(written)) if keeps_outputs and not overwritten[number]]

    def body(load: Read) -> list[Scalar]:
        values = first.program.apply(*map(load, read))
        given = [
            _reinterpreted(values[sources[place]], view.dtype) if place in sources else load(view)
            for place, view in enumerate(inputs)
        ]
        return [*(values[number] for number in kept), *second.program.apply(*given)]

    program, used = _traced(body, [*read, *(view for place, view in enumerate(inputs) if place not in sources)])
    loop = dataclasses.replace(
        second, name=_names(first, second), sizes=how.sizes, outputs=(*(written[number] for number in kept), *outputs),
        inputs=used, program=program,
    )  # fmt: skip
    return in_memory_order(loop) if is_sound(loop) else None
