"""The graph that runs some steps. Each run of launches on the CPU is one call of a launch list.

Every value in it is a tensor, so memory returns when the generated code lets go of one. Each call has its own memory.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.define.tuned import laid_out
from numtorch.compiler._fusion import memory
from numtorch.compiler._fusion.lowering import as_call, lowered
from numtorch.compiler._generated import generate, node_target
from numtorch.compiler._steps import At, Buffer, Callback, Opaque, Placed, Step, places_in
from numtorch.core import Tensor, allocate, wrap
from numtorch.core.dispatch_keys import AUTOCAST, AUTOGRAD, local_keys
from numtorch.core.spec import Spec, contiguous_spec
from numtorch.fx import Graph, GraphModule, Node
from numtorch.kernels.cpu import launch_list
from numtorch.kernels.cpu.launch import Prepared


def tensor_at(memory: Tensor, offset: int, spec: Spec) -> Tensor:
    return wrap(spec, memory._storage, memory._ptr + offset)


def bytes_spec(buffer: Buffer) -> Spec:
    return contiguous_spec((buffer.nbytes,), dtypes.uint8, buffer.device)


def _launch(call: launch_list.Call, *bases: Tensor) -> None:
    given = [
        bases[each.base]._ptr + each.offset if type(each) is launch_list.Address else each for each in call.arguments
    ]
    if call.kernel(*given):
        raise launch_list.LaunchFailed


def _source_of(tree: Any, where: Iterator[launch_list.Address], names: dict[str, Any]) -> str:
    """The expression that makes a callback's arguments. What holds no tensor is a constant in `names`."""

    def constant(value: Any) -> str:
        names[name := f"constant{len(names)}"] = value
        return name

    if isinstance(tree, Placed):
        base, offset, _ = next(where)
        return f"tensor_at(bases[{base}], {offset}, {constant(tree.spec)})"
    if not places_in(tree):
        return constant(tree)
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{constant(key)}: {_source_of(x, where, names)}" for key, x in tree.items()) + "}"
    items = ", ".join(_source_of(each, where, names) for each in tree)
    return f"{constant(getattr(tree, '_make', type(tree)))}([{items}])"


def _calling_back(step: Callback, where: Iterable[launch_list.Address]) -> Callable[..., list[Tensor | None]]:
    """It runs between kernels that have emptied the caches, where walking the arguments is slow."""
    names: dict[str, Any] = {"tensor_at": tensor_at}
    source = ["def arguments(bases):", f"    return {_source_of(step.arguments, iter(where), names)}"]
    arguments = generate("arguments", source, names)

    def call_back(*bases: Tensor) -> list[Tensor | None]:
        args, kwargs = arguments(bases)
        with local_keys(exclude=AUTOGRAD | AUTOCAST):
            found = step.function(*args, **kwargs)
            results = zip([found] if type(found) is Tensor else places_in(found), step.results, strict=True)
            return [planned and _adopted(step, each, planned.spec, bases) for each, planned in results]

    return call_back


def _adopted(step: Callback, result: Tensor, spec: Spec, bases: Sequence[Tensor]) -> Tensor:
    given = result._spec
    if given is not spec and (given.shape, given.dtype, given.device) != (spec.shape, spec.dtype, spec.device):
        raise RuntimeError(f"{step.name}() gave {result._spec}, but its rule for meta tensors promised {spec}")
    if any(result._storage is base._storage for base in bases):  # that memory may be used again
        return allocate(spec).copy_(result)
    return wrap(spec, (result := laid_out(result, spec))._storage, result._ptr)


class _Emitter:
    def __init__(self, steps: Sequence[Step], given: Sequence[Buffer], results: Sequence[Placed | None]) -> None:
        self.graph = Graph()
        self._homes = {buffer: (self.graph.placeholder(f"given{n}"), 0) for n, buffer in enumerate(given)}
        self._specs = {each.buffer: bytes_spec(each.buffer) for each in results if each}
        for each in filter(None, reversed(results)):
            if not each.offset and each.spec.nbytes == each.buffer.nbytes:
                self._specs[each.buffer] = each.spec  # so that it is allocated as the very result
        temporaries = {
            buffer
            for step in steps
            for buffer in step.touches
            if buffer not in self._homes
            and buffer not in self._specs
            and buffer.constant is None
            and not buffer.is_adopted
        }
        offsets, sizes = memory.offsets_of(steps, temporaries)
        blocks = {device: self._allocate(bytes_spec(Buffer(size, device))) for device, size in sizes.items()}
        self._homes |= {buffer: (blocks[buffer.device], offset) for buffer, offset in offsets.items()}
        self._unclaimed: dict[Node, Spec] = {}

    def _allocate(self, spec: Spec) -> Node:
        return self.graph.call_function(allocate, (spec,))

    def _home(self, buffer: Buffer) -> tuple[Node, int]:
        if buffer not in self._homes:
            if buffer.constant is not None:
                node = self.graph.call_function(node_target("constant", lambda value: value, buffer.constant))
            else:
                node = self._allocate(self._specs[buffer])
                self._unclaimed[node] = self._specs[buffer]
            self._homes[buffer] = node, 0
        return self._homes[buffer]

    def _addressing(self, bases: dict[Node, int]) -> Callable[[At | Placed], launch_list.Address]:
        def address(at: At | Placed) -> launch_list.Address:
            node, offset = self._home(at.buffer)
            return launch_list.Address(bases.setdefault(node, len(bases)), offset + at.offset)

        return address

    def launch_list(self, launches: Sequence[Any]) -> None:
        bases: dict[Node, int] = {}
        locate, constants = self._addressing(bases), []

        def address(at: At) -> Any:
            if at.buffer.constant is None:
                return locate(at)
            constants.append(at.buffer.constant._storage._root()._owner)
            return at.buffer.constant._ptr + at.offset

        run = launch_list.plan_launch_list([as_call(launch, address) for launch in launches])
        run.__self__.memory = constants  # type: ignore[attr-defined]
        self.graph.call_function(node_target("launch_list", run), tuple(bases))

    def in_python(self, step: Any) -> None:
        bases: dict[Node, int] = {}
        if isinstance(step, Opaque):
            call = as_call(step, self._addressing(bases))
            self.graph.call_function(node_target("launch", _launch, call), tuple(bases))
            return
        where = [*map(self._addressing(bases), places_in(step.arguments))]
        found = self.graph.call_function(node_target(step.name, _calling_back(step, where)), tuple(bases))
        for number, placed in enumerate(step.results):
            if placed is not None:
                node = self.graph.call_function(operator.getitem, (found, number))
                self._homes[placed.buffer], self._unclaimed[node] = (node, 0), placed.spec

    def result(self, placed: Placed) -> Node:
        node, offset = self._home(placed.buffer)
        if self._unclaimed.get(node) is placed.spec and not placed.offset:
            del self._unclaimed[node]
            return node
        return self.graph.call_function(tensor_at, (node, offset + placed.offset, placed.spec))


def emit(
    steps: Sequence[Step], given: Sequence[Buffer], results: Sequence[Placed | None], uses_triton: bool
) -> GraphModule:
    """It takes a tensor that starts at each of the `given` buffers, and returns a list of new tensors."""
    launches = lowered(steps, uses_triton)
    emitter = _Emitter(launches, given, results)
    for is_native, run in itertools.groupby(launches, lambda step: isinstance(getattr(step, "kernel", None), Prepared)):
        if is_native:
            emitter.launch_list(list(run))
        else:
            for step in run:
                emitter.in_python(step)
    emitter.graph.output([each and emitter.result(each) for each in results])
    return GraphModule({}, emitter.graph)
