"""A captured graph, rewritten for constant weights: folded, with those of products packed, and with channels last."""

from __future__ import annotations

import inspect
import operator
import weakref
from collections.abc import Collection
from typing import Any

from numtorch import autograd, dtypes
from numtorch.aten.nn.batch_norm import batch_norm
from numtorch.compiler._freezing.watching import thaws_of
from numtorch.compiler._generated import node_target
from numtorch.compiler._state import AS_IT_IS
from numtorch.compiler._steps import Buffer
from numtorch.core import Tensor
from numtorch.core.dispatch_keys import AUTOCAST, local_keys
from numtorch.core.formats import channels_last
from numtorch.core.pytree import leaves, tensors_in
from numtorch.fx import Graph, Node
from numtorch.fx.node import map_arg
from numtorch.nn import functional
from numtorch.nn._packed import PackedParameter, can_pack, constant

LARGEST = 16 << 20  # bytes of a folded constant, unless its operands are as large
_PRODUCTS = frozenset(
    {"linear", "matmul", "__matmul__", "mm", "addmm", "conv1d", "conv2d", "multi_head_attention_forward"}
)
# Whether these give a view or a copy depends on the layout.
_BY_LAYOUT = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"})
_packed: weakref.WeakValueDictionary[Any, PackedParameter] = weakref.WeakValueDictionary()  # shared between graphs


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def arguments_of(node: Node, function: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def buffers_of(nodes: Any) -> set[Buffer]:
    return {each.meta["buffer"] for each in leaves(nodes) if isinstance(each, Node) and "buffer" in each.meta}


def written_buffers(graph: Graph) -> set[Buffer]:
    return {buffer for node in graph.nodes for buffer in node.meta.get("writes", ())}


def is_pure(node: Node, written: Collection[Buffer]) -> bool:
    """Whether it gives the same at any place in the graph, and nothing else comes of it."""
    is_plain = node.meta.get("is_pure", node.target is operator.getitem and "writes" not in node.meta)
    return is_plain and not any(each in written for each in buffers_of([node, *node.all_input_nodes]))


def packed(tensor: Tensor, precision: str) -> PackedParameter:
    root = tensor._storage._root()
    if precision == AS_IT_IS:
        precision = "bfloat16" if tensor.dtype is dtypes.bfloat16 else "float32"
    key = id(root), thaws_of(root), tensor._offset, tensor._spec, precision
    if (weight := _packed.get(key)) is None:
        weight = _packed[key] = PackedParameter(tensor, precision)
        weight.source = root  # so that no other storage takes its identity
    return weight


def _affine(input: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return shift.addcmul(input, scale).to(input.dtype)


def _channels_last(input: Tensor) -> Tensor:
    return input.contiguous(memory_format=channels_last) if input.ndim == 4 else input


def _in_order(order: list[int], result: Tensor) -> Tensor:
    """With its dimensions in memory as eager mode has them, slowest first."""
    if (turned := result.permute(order)).is_contiguous():
        return result
    return turned.contiguous().permute(sorted(range(len(order)), key=order.__getitem__)).detach()


def _viewed(input: Tensor, *shape: Any, **named: Any) -> Tensor:
    if not any(hasattr(each, "is_floating_point") for each in (*shape, *named.values())):
        return input.reshape(*shape, *named.values())
    return (input if input.stride(-1) == 1 else input.contiguous()).view(*shape, **named)


def _may_change_layout(graph: Graph) -> bool:
    """Only if nothing could tell: no write goes through what may be a view, and each result can be laid out again."""
    later, given = set[Buffer](), buffers_of(graph.find_nodes(op="placeholder"))
    results = [each.meta for each in graph.output_node().all_input_nodes if each.meta["buffer"] not in given]
    if len({each["buffer"] for each in results}) < len(results) or not all(each["spec"].is_dense for each in results):
        return False
    for node in reversed(graph.nodes):
        if name_of(node) in _BY_LAYOUT and later & buffers_of([node, *node.all_input_nodes]):
            return False
        if name_of(node) in ("view_as_complex", "unflatten_") or (node.op != "output" and node.meta.get("draws")):
            return False
        later.update(node.meta.get("writes", ()))
    return any(name_of(node) == "conv2d" for node in graph.nodes)


class Rewriter:
    def __init__(self, source: Graph, known: dict[Node, Any], precision: str | None) -> None:
        """`known` has the values of some inputs. With no `precision`, nothing is done but to put those in."""
        self.graph, self._known, self._precision = Graph(), known, precision
        self._nodes: dict[Node, Node] = {}
        self._written, self._returned = written_buffers(source), buffers_of(source.output_node().args)
        self._given = buffers_of(source.find_nodes(op="placeholder"))
        self._is_channels_last = precision is not None and _may_change_layout(source)
        for node in source.nodes:
            if node not in known and not (precision and self._fold(node)):
                self._nodes[node] = self._rewritten(node)
                self._nodes[node].meta = node.meta

    def _constant(self, value: Any) -> Node:
        is_plain = isinstance(value, Tensor) and type(value) is not PackedParameter
        return self.graph.call_function(node_target("weight", constant if is_plain else lambda x: x, value))

    def _operand(self, node: Node) -> Node:
        if node not in self._nodes:
            self._nodes[node] = self._constant(self._known[node])
            self._nodes[node].meta = node.meta | {"is_pure": True, "is_weight": True}
        return self._nodes[node]

    def _factor(self, node: Node) -> Node:
        value = self._known.get(node)
        if self._precision and isinstance(value, Tensor) and type(value) is not PackedParameter and can_pack(value):
            return self._constant(packed(value, self._precision))
        return self._operand(node)

    def _fold(self, node: Node) -> bool:
        inputs = node.all_input_nodes
        if not inputs or not all(each in self._known for each in inputs) or not is_pure(node, self._written):
            return False
        given = tensors_in([self._known[each] for each in inputs])
        is_large = (spec := node.meta.get("spec")) and spec.nbytes > max(LARGEST, sum(each.nbytes for each in given))
        if is_large or buffers_of([node, *node.users]) & self._returned:
            return False
        args, kwargs = map_arg((node.args, node.kwargs), self._known.__getitem__)
        with autograd.no_grad(), local_keys(exclude=AUTOCAST):
            is_method = isinstance(node.target, str)
            value = getattr(args[0], name_of(node))(*args[1:], **kwargs) if is_method else node.target(*args, **kwargs)
        if not isinstance(value, Tensor) and not all(user.target is operator.getitem for user in node.users):
            return False
        self._known[node] = value
        return True

    def _folded_norm(self, node: Node) -> Node | None:
        given = arguments_of(node, node.target)
        parts = [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
        if given["training"] is not False or not all(each is None or each in self._known for each in parts):
            return None
        if isinstance(given["eps"], Node) or node.meta["spec"].dtype.itemsize > 4:
            return None
        mean, variance, weight, bias = (None if each is None else self._known[each].detach().double() for each in parts)
        scale = (variance + given["eps"]).rsqrt() * (1 if weight is None else weight)
        shift, shape = (0 if bias is None else bias) - mean * scale, [-1, *[1] * (node.meta["spec"].ndim - 2)]
        terms = [self._constant(each.float().view(shape)) for each in (scale, shift)]
        return self.graph.call_function(_affine, (self._operand(given["input"]), *terms))

    def _result(self, node: Node) -> Node:
        spec = node.meta["spec"]
        if not self._is_channels_last or spec.ndim < 2 or node.meta["buffer"] in self._given:
            return self._operand(node)
        order = sorted(range(spec.ndim), key=lambda dim: -spec.strides[dim])
        return self.graph.call_function(_in_order, (order, self._operand(node)))

    def _rewritten(self, node: Node) -> Node:
        name = name_of(node)
        if node.op == "output":
            results: Any = node.args[0]
            return self.graph.output(tuple(map(self._result, results)))
        is_plain = self._precision is not None and node.meta.get("is_pure")
        if is_plain and node.target in (functional.batch_norm, batch_norm) and (folded := self._folded_norm(node)):
            return folded
        made = self.graph.node_copy(node, self._factor if is_plain and name in _PRODUCTS else self._operand)
        if self._is_channels_last and name == "conv2d" and made.args:
            with self.graph.inserting_before(made):
                made.update_arg(0, self.graph.call_function(_channels_last, made.args[:1]))
        elif self._is_channels_last and name in ("view", "view_as"):
            made.op, made.target = ("call_function", _viewed) if name == "view" else ("call_method", "reshape_as")
        return made
