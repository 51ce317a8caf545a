"""From fused steps to launches, by the loop templates that eager mode uses, or on a GPU by Triton."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from numtorch.aten.memory.copying import filled
from numtorch.compiler import _triton
from numtorch.compiler._aot.recorder import StepRecorder
from numtorch.compiler._steps import At, Buffer, Finished, Loop, Opaque, Slabs, Step, View
from numtorch.core import CPU, Device
from numtorch.core.backend import BACKENDS
from numtorch.core.spec import contiguous_spec
from numtorch.dtypes import float32
from numtorch.kernels.cpu import gemm, heap, launch_list
from numtorch.kernels.cpu.epilogue import Stream, plan_epilogue
from numtorch.kernels.cpu.launch import CONVERSIONS
from numtorch.kernels.cpu.panel_product import SUMS_STRIDES, PlannedPanels
from numtorch.kernels.recording import Map, PythonKernel, Reduce
from numtorch.kernels.scalar import trace
from numtorch.kernels.space import Operand, Space, coalesced, round_up


def _operand(view: View, rank: int) -> Operand:
    if view.number is not None:
        return Operand(view.dtype, (0,) * rank, "number")
    return Operand(view.dtype, view.strides, "position" if view.buffer is None else "memory")


def _arguments(views: Iterable[View]) -> list[Any]:
    found = (view.number if view.buffer is None else At(view.buffer, view.offset) for view in views)
    return [each for each in found if each is not None]


def _in_memory(view: View, device: Device) -> View:
    """A reduction's template passes numbers only to its last stage."""
    if view.number is None:
        return view
    stored = filled(contiguous_spec((), view.dtype, device), view.number)
    return View(Buffer(view.dtype.itemsize, device, stored), 0, view.dtype, view.strides)


def described(loop: Loop) -> tuple[Map | Reduce, list[Any]]:
    """As a template takes it, and its launch's arguments."""
    inputs, rank = loop.inputs, len(loop.sizes)
    if loop.fold:  # its template needs something to walk over, even if the terms are constant
        inputs = tuple(_in_memory(view, loop.device) for view in inputs or [View(None, 0, float32, (0,) * rank, 0.0)])
    views = (*loop.outputs, *inputs, *loop.finish_numbers)
    space = coalesced(loop.sizes, [_operand(view, rank) for view in views], range(rank), len(loop.outputs))
    if (fold := loop.fold) is None:
        return Map(loop.program, space), _arguments(views)
    step = trace(
        lambda total, *values: fold.step.apply(total, *loop.program.apply(*values[: len(loop.inputs)])),
        [*fold.start.output_dtypes, *(view.dtype for view in inputs)],
    )
    reduced = frozenset(dim for dim, stride in enumerate(space.operands[0].strides) if not stride)
    return Reduce(fold._replace(step=step), space, reduced), _arguments(views)


def _plan(planner: Any, meaning: Map | Reduce, *first: Any) -> Any:
    return (planner.plan_map if isinstance(meaning, Map) else planner.plan_reduce)(*first, *meaning)


def _of_loop(loop: Loop, uses_triton: bool) -> list[Opaque]:
    (meaning, arguments), templates = described(loop), BACKENDS[loop.device].templates
    if loop.device is not CPU:
        launch = (uses_triton and _plan(_triton, meaning, templates.target)) or _plan(templates, meaning)
        return [Opaque(loop.name, PythonKernel(launch, loop.name, tuple(range(len(loop.outputs)))), tuple(arguments))]
    launch, recorder = _plan(templates, meaning), StepRecorder()  # a long reduction is two launches and a buffer
    with heap.recorded_by(recorder):
        launch(
            *[recorder.address_of(each.buffer) + each.offset if isinstance(each, At) else each for each in arguments]
        )
    return recorder.steps  # type: ignore[return-value]


def _of_finished(step: Finished) -> Opaque:
    views, sums = list(step.epilogue.views), step.product.arguments[0].buffer
    if step.is_private:
        views = [each._replace(offset=0, strides=SUMS_STRIDES) if each.buffer is sums else each for each in views]
    space = Space(step.epilogue.sizes, tuple(_operand(view, 2) for view in views), len(step.epilogue.outputs))
    finish = plan_epilogue(step.epilogue.program, space)
    more = [
        each if isinstance(each, At) else launch_list.number_words(each, finish.word(CONVERSIONS + place))[0]
        for place, each in enumerate(_arguments(views))
    ]
    product: gemm.PlannedProduct | PlannedPanels = step.product.kernel.meaning
    passed = [view for view in views if view.buffer is not None or view.number is not None]
    streams = {
        view: Stream(place, *view.strides)
        for place, view in enumerate(passed)
        if view.buffer not in (None, sums) and all(view.strides)
    }
    if isinstance(product, PlannedPanels):
        private = [each.buffer for each in passed].index(sums) if step.is_private else -1
        launch: Any = product.plan(finish, private, [*streams.values()])
    else:
        launch = gemm.plan(*product, finish, [*streams.values()])
    return Opaque(step.name, launch.__self__, (*step.product.arguments, *more))


def _of_slabs(step: Slabs) -> Opaque:
    launches: list[Opaque] = []
    # Several views of one buffer may move at different paces, so in each launch a view gets a buffer of its own.
    moves: dict[Buffer, tuple[Buffer, int]] = {}
    windows: dict[Buffer, tuple[int, int]] = {}
    for loop in step.loops:
        sizes = loop.sizes[:-1]

        def of_one_slab(view: View, sizes: tuple[int, ...] = sizes) -> View:
            inner = view._replace(strides=view.strides[:-1])
            if view.buffer is None:
                return inner
            low, high = inner.extent(sizes)
            known = windows.get(view.buffer, (low, high))
            windows[view.buffer] = min(low, known[0]), max(high, known[1])
            moves[own := view.buffer.like()] = view.buffer, view.strides[-1]
            return inner._replace(buffer=own)

        outputs, inputs = tuple(map(of_one_slab, loop.outputs)), tuple(map(of_one_slab, loop.inputs))
        launches += _of_loop(
            Loop(loop.name, sizes, outputs, inputs, loop.program, loop.fold, loop.finish_numbers), False
        )

    shared: dict[Buffer, int] = {}
    starts: dict[Buffer, int] = {}
    scratch_bytes = 0

    def address(at: At) -> launch_list.Address:
        nonlocal scratch_bytes
        buffer, pace = moves.get(at.buffer, (at.buffer, 0))
        if buffer.constant is not None or (buffer in windows and buffer not in step.private):
            return launch_list.Address(shared.setdefault(buffer, len(shared)), at.offset, pace)
        if buffer not in starts:
            low, high = windows.get(buffer, (0, buffer.nbytes))
            starts[buffer], scratch_bytes = scratch_bytes - low, scratch_bytes + round_up(high - low, 64)
        return launch_list.Address(launch_list.SCRATCH, starts[buffer] + at.offset)

    calls = [as_call(launch, address) for launch in launches]
    writes = tuple(place for buffer, place in shared.items() if buffer in step.writes)
    launch: Any = launch_list.plan_slabs(calls, step.loops[0].sizes[-1], len(shared), scratch_bytes, writes)
    return Opaque(step.name, launch.__self__, tuple(At(buffer, 0) for buffer in shared))


def as_call(launch: Opaque, address: Any) -> launch_list.Call:
    arguments = [address(each) if isinstance(each, At) else each for each in launch.arguments]
    return launch_list.Call(launch.kernel, arguments)  # type: ignore[arg-type]


def lowered(steps: Sequence[Step], uses_triton: bool) -> list[Step]:
    """Only launches and callbacks are left."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            result += _of_loop(step, uses_triton)
        else:
            result.append(
                _of_finished(step)
                if isinstance(step, Finished)
                else _of_slabs(step)
                if isinstance(step, Slabs)
                else step
            )
    return result
