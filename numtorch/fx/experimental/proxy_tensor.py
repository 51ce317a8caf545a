"""`make_fx`: a graph of the ATen ops that a function runs on example inputs, with those of any backward pass."""

from __future__ import annotations

import gc
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

from numtorch import ops
from numtorch.core import Storage, Tensor
from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.errors import not_supported
from numtorch.fx._names import name_of
from numtorch.fx.graph import Graph
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import Node, map_aggregate
from numtorch.fx.passes.shape_prop import _extract_tensor_metadata
from numtorch.nn.parameter import Parameter
from numtorch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["make_fx"]

aten = ops.aten


def _storages() -> dict[int, Storage]:
    return {id(each): each for each in gc.get_objects() if issubclass(type(each), Storage)}


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return id(tensor._storage._root()), tensor._offset, tensor._spec


class _Recorder(TorchDispatchMode):
    """Knows a tensor by its identity, or else by its memory: autograd and `data` make new objects with no op."""

    def __init__(self, decompositions: Mapping[Any, Callable[..., Any]], refuses_reads: bool) -> None:
        super().__init__()
        self.graph, self.constants = Graph(), dict[str, Any]()
        self._decompositions, self._refuses_reads = decompositions, refuses_reads
        self._by_identity: dict[tuple[Any, ...], Node] = {}
        self._by_place: dict[tuple[Any, ...], Node] = {}
        self._by_storage: dict[int, tuple[Node, Any]] = {}
        self._kept: list[Any] = []  # so that no id is used again
        self._older = _storages()
        self._first_values: dict[Node, tuple[int, Tensor]] = {}

    def track(self, value: Any, node: Node) -> None:
        if isinstance(value, Tensor):
            self._kept.append((value, value._storage))
            self._by_identity[id(value), *(place := _place(value))] = node
            self._by_place.setdefault(place, node)
            if node.op != "get_attr" or node in self._first_values:
                self._by_storage.setdefault(place[0], (node, value.dtype))
            with _disable_current_modes():
                node.meta["val"] = value.new_empty_strided(value.shape, value.stride(), device="meta")
            node.meta["tensor_meta"] = _extract_tensor_metadata(value)
        elif isinstance(value, list | tuple | dict):
            for key in value if isinstance(value, dict) else range(len(value)):
                if isinstance(value[key], Tensor | list | tuple | dict):
                    self.track(value[key], self.graph.call_function(operator.getitem, (node, key)))

    def _constant(self, tensor: Tensor) -> Node:
        kind = "param" if isinstance(tensor, Parameter) else "tensor"
        name = f"_{kind}_constant{sum(each.startswith(f'_{kind}') for each in self.constants)}"
        self.constants[name], node = tensor, self.graph.get_attr(name)
        if (storage := _place(tensor)[0]) not in self._older:
            self._first_values[node] = storage, tensor.detach().clone()
        return node

    def argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        place = _place(value)
        if node := self._by_identity.get((id(value), *place)) or self._by_place.get(place):
            return node
        if place[0] not in self._by_storage:
            node = self._constant(value)
        elif (whole := self._by_storage[place[0]])[1] is value.dtype:
            geometry = list(value.shape), list(value.stride()), value.storage_offset()
            node = self.graph.call_function(aten.as_strided.default, (whole[0], *geometry))
        else:
            raise not_supported("make_fx(): reading a tensor's storage as another dtype")
        self.track(value, node)
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._decompositions:
            with self:
                if (result := self._decompositions[func](*args, **kwargs)) is not NotImplemented:
                    return result
        if func is aten._local_scalar_dense.default and self._refuses_reads:
            raise RuntimeError("make_fx(): the function reads a tensor's value, which the graph would hold as fixed")
        given, named = map_aggregate((args, kwargs), self.argument)
        result = func(*args, **kwargs)
        self.track(result, self.graph.call_function(func, given, named, name=func.overloadpacket.__name__))
        return result

    def finish(self, result: Any) -> None:
        """A tensor that the function made with no op, as from a list, must be new in each run: it may be written to."""
        self.graph.output(map_aggregate(result, self.argument))
        present = _storages()
        for node, (storage, value) in self._first_values.items():
            if storage in present:  # else `gc.freeze` hides it, and it is an old one
                self.constants[node.target] = value
                with self.graph.inserting_after(node):
                    fresh = self.graph.call_function(aten.clone.default, (node,), name="clone")
                node.replace_all_uses_with(fresh, lambda user, fresh=fresh: user is not fresh, propagate_meta=True)  # type: ignore[misc]


def make_fx(
    f: Callable[..., Any],
    decomposition_table: Mapping[Any, Callable[..., Any]] | None = None,
    tracing_mode: str = "real",
    *,
    _error_on_data_dependent_ops: bool = True,
) -> Callable[..., GraphModule]:
    """A function that runs `f` on its arguments and returns the graph. Sizes and branches are those of that run.

    An op in `decomposition_table` is recorded as the ops that its function there calls. The modes "fake" and
    "symbolic" use `export`'s tracer, which computes no values, and in which every size that can vary does.
    """
    if tracing_mode not in ("real", "fake", "symbolic"):
        raise ValueError(f"make_fx(): tracing_mode must be 'real', 'fake' or 'symbolic', got {tracing_mode!r}")
    if tracing_mode != "real":
        from numtorch.export._trace import function_graph

        return lambda *args: function_graph(f, args, decomposition_table or {}, tracing_mode == "symbolic")

    def trace(*args: Any) -> GraphModule:
        recorder = _Recorder(decomposition_table or {}, _error_on_data_dependent_ops)
        names = inspect.getfullargspec(f).args if inspect.isfunction(f) else []
        names += [f"arg{number}" for number in range(len(names), len(args))]
        inputs = [recorder.graph.placeholder(f"{name}_1") for name in names[: len(args)]]
        for value, node in zip(args, inputs, strict=True):
            recorder.track(value, node)
        with recorder:
            result = f(*args)
        recorder.finish(result)
        return GraphModule(recorder.constants, recorder.graph, name_of(f))

    return trace


_explain_missing_names(__name__)
