"""A trace's tensors, and the graph of the ops on them. Ops run on fake tensors, which have specs and no memory."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.autograd.grad_level import Linearization
from numtorch.autograd.node import AccumulateGrad
from numtorch.compiler import _modes
from numtorch.compiler._aot.recorder import StepRecorder
from numtorch.compiler._capture import rules
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.guards import Guards, Source
from numtorch.compiler._capture.history import History, Symbols
from numtorch.compiler._capture.recovery import Writes
from numtorch.compiler._capture.shapes import SymbolicShapes
from numtorch.compiler._steps import Buffer
from numtorch.compiler._symbolic import SymbolicNumber, hint_of
from numtorch.core import Spec, Tensor, levels
from numtorch.core.dispatch_keys import AUTOCAST, FUNCTION, WRAPPERS, local
from numtorch.core.pytree import leaves, map_leaves, tensors_in
from numtorch.fx import Graph, GraphModule, Node
from numtorch.kernels.recording import NeedsValues
from numtorch.nn._packed import PackedParameter
from numtorch.nn.parameter import Parameter

# These concern a tensor's memory, its history or its text, which a fake tensor does not share.
_OUTSIDE_GRAPHS = frozenset({
    "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "retains_grad", "requires_grad_",
    "detach_", "grad_fn", "output_nr", "data_ptr", "storage_offset", "storage", "untyped_storage", "set_", "resize_",
    "resize_as_", "is_set_to", "share_memory_", "is_shared", "pin_memory", "is_pinned", "record_stream", "as_subclass",
    "as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "from_numpy", "_version", "_base", "_ptr",
    "_storage", "_edge", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__", "__array__", "apply_", "map_",
    "__dlpack__", "__dlpack_device__", "from_dlpack", "to_dlpack",
})  # fmt: skip
_ABOUT_STRIDES = frozenset({"stride", "is_contiguous", "dim_order"})
MOST_NODES = 50_000


def is_same_spec(a: Spec, b: Spec) -> bool:
    return (a.shape, a.strides, a.dtype, a.device, a.math_bits) == (b.shape, b.strides, b.dtype, b.device, b.math_bits)


def _is_trained_leaf(tensor: Tensor) -> bool:
    return tensor._edge is not None and type(tensor._edge[0]) is AccumulateGrad


def _ask_whether_numbers_fit(arguments: Sequence[Any], tensors: Sequence[Any]) -> None:
    """For the guards on the answers. An op may refuse a number that overflows, and a trace must find that out."""
    numbers: list[Any] = [each for each in arguments if isinstance(each, SymbolicNumber)]
    for dtype in {each.dtype for each in tensors if isinstance(each, Tensor)} - {dtypes.bool}:
        limits = (dtypes.finfo if dtype.is_floating_point or dtype.is_complex else dtypes.iinfo)(dtype)
        for number in numbers:
            bool(limits.min <= number <= limits.max)


class Tensors:
    def __init__(self, guards: Guards, symbols: Symbols, history: History) -> None:
        self._guards, self._symbols, self._history = guards, symbols, history
        self.weights: set[int] = set()  # the ids of the real tensors that modules hold, if they may be frozen
        self._frozen: set[int] = set()
        self.recorder, self.shapes, self.graph = StepRecorder(), SymbolicShapes(symbols.environment), Graph()
        self.reals: dict[int, Tensor] = {}  # by the id of an input's fake tensor
        self.written: dict[Source, Buffer] = {}  # the inputs that an op writes to
        self.writes = Writes()
        self._spoiled: set[Buffer] = set()
        self._closings: list[Callable[[Tensor, Source], bool]] = []
        self._is_recording = True
        self._by_buffer: dict[Buffer, tuple[Tensor, Source]] = {}  # the real inputs
        self._sources: dict[int, tuple[Tensor, Source]] = {}
        self._nodes: dict[Any, Node] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._inputs: list[tuple[str, Any]] = []  # the code for each of the graph's arguments, and an example
        self._outputs: dict[Node, int] = {}
        self._first_op: Node | None = None
        self._entry_modes = self._modes = _modes.current()
        self._is_dynamic = False
        self.runs_as_it_is = False  # whether the graph branches, so that its launches cannot be planned

    def admit(self, real: Tensor, source: Source) -> Tensor:
        guards, is_packed = self._guards, type(real) is PackedParameter
        if is_packed or self._is_steady_weight(real, source):
            return self._admit_weight(real, source, is_packed)
        guards.require("type({}) is {}", source, type(real))
        if real._keys & WRAPPERS:
            raise CannotTrace(f"a {type(real).__name__} has no memory of its own")
        if real._keys & FUNCTION:
            raise CannotTrace(f"{type(real).__name__} is a subclass of Tensor with a __torch_function__")
        fake = self.recorder.fake_tensor(real)
        fake.__class__ = type(real)
        if (spec := self._symbols.spec(real, source)) is None:
            expected = guards.constant(real._spec, f"spec of {source.name}")
            guards.require(
                "{0}._spec is {1} or {2}({0}._spec, {1})",
                source,
                expected,
                is_same_spec,
                meaning=f"{source.path} has {real._spec}",
            )
        else:
            self.shapes.specs[id(fake)] = spec
        if real.requires_grad:
            guards.require("{}.requires_grad", source)
        else:
            test = "{0}._edge is {0}._base is None or not {0}.requires_grad"
            guards.require(test, source, meaning=f"not {source.path}.requires_grad")
        self._is_dynamic |= spec is not None
        return self._admitted(fake, real, source)

    def _admitted(self, fake: Tensor, real: Tensor, source: Source) -> Tensor:
        self.reals[id(fake)], self._sources[id(fake)] = real, (fake, source)
        self._by_buffer[self.recorder.place(fake).buffer] = real, source
        return fake

    def _is_steady_weight(self, real: Tensor, source: Source) -> bool:
        if not self._history.freezes or real._keys & (FUNCTION | WRAPPERS) or not real.is_leaf:
            return False
        is_weight = (type(real) is Parameter or id(real) in self.weights) and real.is_cpu
        if not is_weight or (real.requires_grad and self._entry_modes.is_grad_enabled):
            return False
        return not self._history.is_replaced(source.path, (id(real), id(real._storage)))

    def _admit_weight(self, real: Tensor, source: Source, is_packed: bool) -> Tensor:
        """It is guarded as this very tensor. `_freezing` watches its values."""
        fake = self.recorder.fake_tensor(real)
        fake.__class__ = Parameter if is_packed else type(real)
        self._frozen.add(id(fake))
        self._guards.require("{} is {}", source, self._guards.constant(real, "weight"))
        if not is_packed:
            has_grad = "is None" if real._edge is None else "is not None"
            self._guards.require(
                "{0}._storage is {1} and {0}._spec is {2} and {0}._offset == {3} and {0}._edge " + has_grad,
                source, self._guards.constant(real._storage, "storage"), real._spec, real._offset,
                meaning=f"{source.path} has the same memory",
            )  # fmt: skip
        return self._admitted(fake, real, source)

    def _placeholder(self, key: Any, text: str, example: Any) -> Node:
        with self.graph.inserting_before(self._first_op) if self._first_op else contextlib.nullcontext():
            self._nodes[key] = self.graph.placeholder(f"arg{len(self._inputs)}" if not text.isidentifier() else text)
        self._inputs.append((text, example))
        return self._nodes[key]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, SymbolicNumber):
            self._is_dynamic = True
            return self._nodes.get(value.text) or self._placeholder(value.text, value.text, value.hint)
        if not isinstance(value, Tensor | Linearization):
            return value
        if id(value) not in self._nodes and id(value) not in self._sources:
            raise CannotTrace("a tensor was made by code that could not be followed", is_final=True)
        if id(value) not in self._nodes:
            node = self._placeholder(id(value), self._sources[id(value)][1].name, self.reals[id(value)])
            assert isinstance(value, Tensor)  # only those have sources
            node.meta.update(self._facts(value), is_weight=id(value) in self._frozen)
        return self._nodes[id(value)]

    def _facts(self, tensor: Tensor) -> dict[str, Any]:
        return {"spec": tensor._spec, "buffer": self.recorder.place(tensor).buffer}

    def _add(self, op: str, target: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Node:
        node = self.graph.create_node(op, target, tuple(args), kwargs)
        self._first_op = self._first_op or node
        if len(self._nodes) > MOST_NODES:
            raise CannotTrace(f"the graph has grown past {MOST_NODES} tensors", is_final=True)
        return node

    def _switch_to(self, modes: _modes.Modes) -> None:
        for setter, value in modes.changes_from(self._modes):
            self._add("call_function", setter, [value])
        self._modes = modes

    def _bind(self, result: Any, node: Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[id(result)] = node
            node.meta.update(self._facts(result))
            self._alive.append(result)
        elif isinstance(result, Linearization):
            self._nodes[id(result)] = node
            self._alive.append(result)
        elif isinstance(result, tuple | list):
            for place, each in enumerate(result):
                if any(isinstance(leaf, Tensor | Linearization) for leaf in leaves(each)):
                    self._bind(each, self._add("call_function", operator.getitem, (node, place)))

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[set[Buffer]]:
        """The block's ops are no part of the graph. It is given the buffers that there were before it."""
        recorder = self.recorder
        before = self._is_recording, recorder.draws
        self._is_recording = recorder.draws = False
        try:
            yield recorder.buffers()
        finally:
            self._is_recording, recorder.draws = before

    def has_node(self, value: Any) -> bool:
        return id(value) in self._nodes

    @contextlib.contextmanager
    def subgraph(self, inputs: Sequence[Tensor]) -> Iterator[Callable[[Any], tuple[Any, list[Node]]]]:
        """The block's ops go to a graph of their own. It is given a function that ends that, with these results.

        That function returns the code of the graph, which takes some values of this graph and then the inputs; and
        the nodes of those values.
        """
        outer_nodes, outer_modes = dict(self._nodes), self._modes
        start, self._modes = self._add("call_function", tuple), _modes.current()
        entry_modes, given = self._modes, [self._add("call_function", tuple) for _ in inputs]
        for tensor, node in zip(inputs, given, strict=True):
            self._bind(tensor, node)

        def finish(results: Any) -> tuple[Any, list[Node]]:
            returned = map_leaves(self._argument, results)
            self._switch_to(entry_modes)
            nodes = list(self.graph.nodes)
            own = nodes[nodes.index(start) + 1 + len(given) :]
            known, body = {*given, *own}, Graph()
            used = [each for node in own for each in node.all_input_nodes] + leaves(returned)
            captured = list(dict.fromkeys(each for each in used if isinstance(each, Node) and each not in known))
            twins = {node: body.placeholder(f"arg{number}") for number, node in enumerate([*captured, *given])}
            for node in own:
                twins[node] = body.node_copy(node, twins.__getitem__)
            body.output(map_leaves(lambda each: twins[each] if isinstance(each, Node) else each, returned))
            for node in reversed([*given, *own]):
                self.graph.erase_node(node)
            self._nodes = {key: node for key, node in self._nodes.items() if node not in known} | outer_nodes
            self._modes = outer_modes
            return GraphModule({}, body).forward, captured

        yield finish

    def record(self, target: Any, arguments: Any, result: Any, effects: dict[str, Any] | None = None) -> None:
        """Without `effects`, the node may do anything to its arguments."""
        if not self._is_recording:
            self._alive += leaves(result)
            return
        args, kwargs = map_leaves(self._argument, arguments)
        self._switch_to(_modes.current())
        node = self._add("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
        node.meta.update(effects or {"writes": self._buffers(arguments), "draws": True})
        is_cast = local.keys.included & local.keys.allowed & AUTOCAST
        is_recorded = _modes.is_grad_enabled() and any(each.requires_grad for each in tensors_in(result))
        node.meta["needs_weights"] = is_cast or is_recorded  # as they are, so that the graph cannot be frozen
        self._bind(result, node)

    def _buffers(self, tree: Any) -> set[Buffer]:
        return {self.recorder.place(each).buffer for each in tensors_in(tree)}

    def _effects(self, name: str, arguments: Any, first_step: int, draws: bool) -> dict[str, Any]:
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__"
        writes = self._buffers(arguments) & self.recorder.written_since(first_step)
        writes |= self._buffers(arguments[0][:1]) if is_in_place else set()
        return {"writes": writes, "draws": draws, "is_pure": not (writes or draws)}

    def apply(
        self, name: str, target: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """An op's result. Its arguments hold only tensors, numbers, symbols and constants."""
        if name in _OUTSIDE_GRAPHS:
            raise CannotTrace(f"{name} cannot be part of a graph")
        arguments = tuple(args), kwargs
        tensors = [each for each in leaves(arguments) if isinstance(each, Tensor)]
        if any(map(self._is_spoiled, tensors)):
            raise CannotTrace(f"{name}() uses a tensor that an optimizer has changed")
        before, first_step = {id(each): each._spec for each in tensors}, len(self.recorder.steps)
        earlier_draws = self.recorder.draw_count
        try:
            concrete_args, concrete_kwargs = map_leaves(hint_of, arguments)
            result = function(*concrete_args, **concrete_kwargs)
        except NeedsValues as error:
            raise CannotTrace(str(error) if name in str(error) else f"{name}(): {error}") from None
        except Exception as error:
            raise CannotTrace(f"{name}() raises {type(error).__name__}: {error}", is_error=True) from None
        if any(id(each) in self.reals and each._spec is not before[id(each)] for each in tensors):
            raise CannotTrace(f"{name}() changes the shape of an input")
        if self._is_recording:
            self._note_writes(name, arguments, result, tensors, first_step)
        for each in leaves(result):
            if isinstance(each, Tensor) and _is_trained_leaf(each) and id(each) not in self.reals:
                raise CannotTrace(f"{name}() makes a leaf that requires grad")
            if not (isinstance(each, Tensor) or rules.is_atom(each)):
                raise CannotTrace(f"{name}() returns a {type(each).__name__}")
        if levels.current() or (name in _ABOUT_STRIDES and not all(map(self.shapes.has_true_strides, tensors))):
            self.shapes.specialise(arguments)
        elif self.shapes.symbols_in(arguments):
            result = self.shapes.of_call(name, function, arguments, before, result)
        if (result is None and tensors) or any(isinstance(each, Tensor) for each in leaves(result)):
            draws = self.recorder.draw_count > earlier_draws
            self.record(target, arguments, result, self._effects(name, arguments, first_step, draws))
        return result

    def apply_like(self, name: str, function: Callable[..., Any], args: Sequence[Any], like: Sequence[Tensor]) -> Any:
        """`apply`, for a function of autograd's graph, which cannot run on meta. Its results are like these."""
        first_step = len(self.recorder.steps)
        try:
            results = function(*args)
        except Exception as error:
            raise CannotTrace(f"{name}(): {error}", is_error=not isinstance(error, NeedsValues)) from None
        self._note_writes(name, (args, {}), results, [each for each in args if isinstance(each, Tensor)], first_step)
        for result, tensor in zip(results, like, strict=True):
            if result is not None and id(tensor) in self.shapes.specs:
                self.shapes.specs[id(result)] = self.shapes.specs[id(tensor)].like()
        self.record(function, (tuple(args), {}), results)
        return results

    def close(self, changed: Iterable[Tensor], is_changed: Callable[[Tensor, Source], bool]) -> None:
        """No later op may write, or read what a closing call changes: these tensors, and the inputs that it names."""
        self._spoiled.update(self.recorder.place(each).buffer for each in changed)
        self._closings.append(is_changed)

    def _is_spoiled(self, tensor: Tensor) -> bool:
        if not self._closings:
            return False
        given = self._by_buffer.get(buffer := self.recorder.place(tensor).buffer)
        return buffer in self._spoiled or (given is not None and any(each(*given) for each in self._closings))

    def _note_writes(self, name: str, arguments: Any, result: Any, tensors: Sequence[Tensor], first_step: int) -> None:
        operands = [self.recorder.place(each).buffer for each in tensors]
        if self.writes.unrepeatable:
            _ask_whether_numbers_fit(leaves(arguments), [*tensors, *leaves(result)])
        self.writes.note(name, arguments, operands, self._by_buffer, self.recorder.steps[first_step:])
        written = self.recorder.written_since(first_step)
        if self._closings and any(each in written for each in operands):
            raise CannotTrace(f"{name}() writes to a tensor after an optimizer's step")
        for buffer in (each for each in operands if each in written and each in self._by_buffer):
            real, source = self._by_buffer[buffer]
            if type(real) is PackedParameter:
                raise CannotTrace(f"{name}() writes to a packed weight", is_error=True)
            self.written[source] = buffer
            self._guards.require("{}._base is None" if real._base is None else "{}._base is not None", source)
            if real.requires_grad:
                self._guards.require("{}.is_leaf" if real.is_leaf else "not {}.is_leaf", source)

    def sources(self) -> list[Source]:
        """Of the graph's input tensors."""
        return [source for key, (_, source) in self._sources.items() if key in self._nodes]

    def output(self, tensor: Tensor) -> int:
        """Its place among the graph's results."""
        return self._outputs.setdefault(self._argument(tensor), len(self._outputs))

    def finish(self) -> tuple[GraphModule, list[str], list[Any]] | None:
        """The graph, which leaves the thread's modes as it finds them, and its arguments. None if it has no op."""
        if self._first_op is None:
            return None
        self._switch_to(self._entry_modes)
        self.graph.output(tuple(self._outputs))
        module = GraphModule({}, self.graph)
        module.meta["is_dynamic"], module.meta["has_weights"] = self._is_dynamic, bool(self._frozen)
        module.meta["runs_as_it_is"] = self.runs_as_it_is
        return module, [text for text, _ in self._inputs], [example for _, example in self._inputs]
