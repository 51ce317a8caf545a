"""Values that record what is done to them, and the part of a tracer that turns that into nodes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import dis
import enum
import operator
import os
import sys
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import numtorch
from numtorch.core.overloads import OpOverload, OpOverloadPacket
from numtorch.fx import _calls
from numtorch.fx.graph import Graph
from numtorch.fx.node import Argument, Node, Target, map_aggregate, map_arg

__all__ = ["Attribute", "GraphAppendingTracer", "ParameterProxy", "Proxy", "TraceError", "TracerBase"]

_CONSTANTS = (
    type(None), type(Ellipsis), int, float, complex, str, bytes, range, enum.Enum, Node, OpOverload, OpOverloadPacket,
    numtorch.Tensor, numtorch.dtype, numtorch.device, numtorch.layout, numtorch.memory_format, numtorch.Size,
)  # fmt: skip
_PACKAGE = os.path.dirname(numtorch.__file__) + os.sep
_shared_watch: weakref.WeakSet[_calls.Watch] = weakref.WeakSet()


class TraceError(ValueError):
    """The program did something with a proxy that a graph cannot hold."""


def _proxies_in(value: Any) -> list[Proxy]:
    found: list[Proxy] = []
    map_aggregate(value, lambda leaf: found.append(leaf) if isinstance(leaf, Proxy) else leaf)
    return found


def _instructions_from(frame: FrameType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti]


class TracerBase:
    """Makes nodes for proxies. Each method is there to be overridden."""

    graph: Graph
    record_stack_traces = False
    trace_asserts = False
    check_mutable_operations = False  # whether to refuse calls with `out=`
    proxy_buffer_attributes = False
    traced_func_name = "forward"
    module_stack: Mapping[str, tuple[str, type]] = OrderedDict()
    _is_watching = False

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Proxies that are made in the block need no watch of their own, so one that is kept slows nothing."""
        watch, was_watching, self._is_watching = _calls.Watch(), self._is_watching, True
        try:
            yield
        finally:
            self._is_watching = was_watching
            watch.end()

    def create_node(
        self,
        kind: str,
        target: Target,
        args: tuple[Argument, ...],
        kwargs: Mapping[str, Argument],
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        """Add a node to the graph."""
        if self.check_mutable_operations and kind == "call_function" and kwargs.get("out") is not None:
            raise RuntimeError(f"{target.__name__}() writes to `out`, and this tracer refuses mutable operations")  # type: ignore[union-attr]
        node = self.graph.create_node(kind, target, args, kwargs, name, type_expr)
        if self.module_stack:
            node.meta["nn_module_stack"] = OrderedDict(self.module_stack)
        if self.record_stack_traces:
            frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_PACKAGE)]
            node.stack_trace = "".join(traceback.format_list(f for f in frames if f.filename[:9] != "<numtorch"))
        return node

    def proxy(self, node: Node) -> Proxy:
        return Proxy(node, self)

    def create_proxy(
        self,
        kind: str,
        target: Target,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        name: str | None = None,
        type_expr: Any = None,
        proxy_factory_fn: Callable[[Node], Proxy] | None = None,
    ) -> Proxy:
        """Add a node whose arguments may hold proxies and tensors, and give a proxy for its value."""
        node = self.create_node(kind, target, self.create_arg(args), self.create_arg(kwargs), name, type_expr)
        return (proxy_factory_fn or self.proxy)(node)

    def create_arg(self, a: Any) -> Argument:
        """What stands for a value in a node's arguments."""
        if isinstance(a, Proxy):
            return a.node
        if hasattr(type(a), "__fx_create_arg__"):
            return a.__fx_create_arg__(self)
        if isinstance(a, _CONSTANTS):
            return a
        if isinstance(a, tuple | list):
            items = [self.create_arg(item) for item in a]
            return getattr(a, "_make", tuple)(items) if isinstance(a, tuple) else items
        if isinstance(a, dict):
            return {self._key(key): self.create_arg(item) for key, item in a.items()}
        if isinstance(a, slice):
            return slice(*map(self.create_arg, (a.start, a.stop, a.step)))
        if dataclasses.is_dataclass(a) and not isinstance(a, type):
            fields = {field.name: getattr(a, field.name) for field in dataclasses.fields(a) if field.init}
            return self.create_node("call_function", type(a), (), self.create_arg(fields))
        raise NotImplementedError(f"a graph cannot hold an argument of type {type(a).__name__}: override create_arg")

    def _key(self, key: Any) -> Argument:
        def refuse(node: Node) -> None:
            raise RuntimeError(f"the keys of a dict in a graph must be constants, but one holds {node}")

        return map_arg(self.create_arg(key), refuse)

    def to_bool(self, obj: Proxy) -> bool:
        """Called when a proxy is a condition."""
        raise TraceError(f"control flow cannot depend on the traced value {obj.node}: use concrete_args or fx.wrap")

    def iter(self, obj: Proxy) -> Iterator[Any]:
        """Called when a proxy is iterated over."""
        raise TraceError(f"cannot iterate over the traced value {obj.node}, whose length is unknown: use fx.wrap")

    def keys(self, obj: Proxy) -> Any:
        """Called for `proxy.keys()` and `**proxy`."""
        return Attribute(obj, "keys")()


class GraphAppendingTracer(TracerBase):
    """Lets proxies add to an existing graph, at its point of insertion."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class Proxy:
    """Stands for the value of a node. Operators, methods and numtorch's functions add nodes, and give new proxies."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operator to the proxy

    def __init__(self, node: Node, tracer: TracerBase | None = None) -> None:
        self.node = node
        self._join(GraphAppendingTracer(node.graph) if tracer is None else tracer)

    def _join(self, tracer: TracerBase) -> None:
        self.tracer = tracer
        if not tracer._is_watching:
            self._watch = next(iter(_shared_watch), None) or _calls.Watch()
            _shared_watch.add(self._watch)

    def __repr__(self) -> str:
        return f"Proxy({self.node.name})"

    def __getattr__(self, name: str) -> Attribute:
        # Python and NumPy probe for special names, and the dispatcher tells a tensor by its `_keys`.
        if name in ("_keys", "_spec", "node", "tracer") or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(f"a traced value has no attribute {name!r}")
        return Attribute(self, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Proxy:
        return self.tracer.create_proxy("call_function", copy.deepcopy, (self,), {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_method", "__call__", (self, *args), kwargs)

    def __iter__(self) -> Iterator[Any]:
        instruction = _instructions_from(sys._getframe(1))[0]
        if instruction.opname == "UNPACK_SEQUENCE":  # `a, b = proxy` says how many there are
            return iter([self[number] for number in range(instruction.argval)])
        return self.tracer.iter(self)

    def __bool__(self) -> bool:
        if self.tracer.trace_asserts:
            names = [each.opname for each in _instructions_from(sys._getframe(1))]
            jump, then, *_ = (name for name in names if name not in ("TO_BOOL", "EXTENDED_ARG"))
            if jump.endswith("IF_TRUE") and then == "LOAD_ASSERTION_ERROR":
                numtorch._assert(self, f"the assertion of {self.node} failed")
                return True
        return self.tracer.to_bool(self)

    def __len__(self) -> int:
        raise RuntimeError(
            "len() of a traced value is unknown: call fx.wrap('len') at the top of the file to record it"
        )

    def __getitem__(self, index: Any) -> Proxy:
        return self.tracer.create_proxy("call_function", operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def keys(self) -> Any:
        return self.tracer.keys(self)

    @classmethod
    def __torch_function__(cls, orig_method: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if orig_method is numtorch.is_tensor:
            return False
        first, *others = _proxies_in((args, kwargs))
        if any(other.tracer.graph is not first.tracer.graph for other in others):
            raise RuntimeError(f"{orig_method.__name__}() was given proxies from different graphs")
        return first.tracer.create_proxy(*_calls.as_recorded(orig_method, tuple(args), kwargs or {}))


def _recording(function: Callable[..., Any], is_reflected: bool) -> Callable[..., Proxy]:
    def method(self: Proxy, *other: Any) -> Proxy:
        return self.tracer.create_proxy(
            "call_function", function, (*other, self) if is_reflected else (self, *other), {}
        )

    return method


for _name in (*_calls.ARITHMETIC, *_calls.COMPARISONS, "neg", "pos", "invert", "abs"):
    setattr(Proxy, f"__{_name}__", _recording(getattr(operator, f"__{_name}__"), False))
for _name in _calls.ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", _recording(getattr(operator, f"__{_name}__"), True))


class Attribute(Proxy):
    """`proxy.name`. It gets a node only when it is used as a value, so that calling it is one `call_method`."""

    def __init__(self, root: Proxy, attr: str) -> None:
        self.root, self.attr = root, attr
        self._node: Node | None = None
        self._join(root.tracer)

    @property
    def node(self) -> Node:  # type: ignore[override]
        if self._node is None:
            self._node = self.tracer.create_proxy("call_function", getattr, (self.root, self.attr), {}).node
        return self._node

    def __call__(self, /, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_method", self.attr, (self.root, *args), kwargs)


class ParameterProxy(Proxy):
    """A parameter whose shape is taken as fixed, so that control flow can depend on it."""

    def __init__(self, tracer: TracerBase, node: Node, name: str, param: Any) -> None:
        super().__init__(node, tracer)
        self.name, self.param = name, param

    def __getattr__(self, name: str) -> Any:
        is_of_shape = name in ("shape", "size", "dim", "ndim", "numel", "nelement")
        return getattr(self.param, name) if is_of_shape else super().__getattr__(name)
