"""A program as a list of nodes."""

from __future__ import annotations

import contextlib
import copy
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numtorch.fx import _printing
from numtorch.fx._names import RESERVED, Namespace, member_at, name_for_target
from numtorch.fx._source import CodeGen, PythonCode, Writer
from numtorch.fx.node import Argument, Node, Target, _Link, map_arg

__all__ = ["CodeGen", "Graph", "PythonCode"]

_Args = tuple[Argument, ...] | None
_Kwargs = Mapping[str, Argument] | None
_CodeTransformer = Callable[[list[str]], list[str]]


class _Ends(_Link):
    """Closes the ring: it comes after the last node and before the first."""

    op, name, target = "root", "", ""


class _Nodes:
    """A graph's nodes in order. Nodes may be added and erased during iteration."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __len__(self) -> int:
        return self._graph._count

    def _walk(self, direction: str) -> Iterator[Node]:
        link: Any = self._graph._ends
        while (link := getattr(link, direction)) is not self._graph._ends:
            if not link._erased:
                yield link

    def __iter__(self) -> Iterator[Node]:
        return self._walk("_next")

    def __reversed__(self) -> Iterator[Node]:
        return self._walk("_prev")


def _restoring(owner: Any, name: str, value: Any) -> contextlib.ExitStack:
    """Set an attribute now. The end of a `with` block, if there is one, sets it back."""
    stack = contextlib.ExitStack()
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
    return stack


class Graph:
    """Nodes in the order in which they run. New ones go to the end, unless an `inserting_` method says where."""

    def __init__(self, owning_module: Any = None, tracer_cls: type | None = None, tracer_extras: Any = None) -> None:
        self._ends, self._count, self._names = _Ends(), 0, Namespace(RESERVED)
        self._insertion: tuple[_Link, bool] = (self._ends, False)  # a place, and whether new nodes go after it
        self._code_transformer: _CodeTransformer | None = None
        self._tracer_cls, self._tracer_extras, self._codegen = tracer_cls, tracer_extras, CodeGen()
        self.owning_module = owning_module

    @property
    def owning_module(self) -> Any:
        """The GraphModule. It is held weakly, so that its parameters are freed with its last reference."""
        return self._owner and self._owner()

    @owning_module.setter
    def owning_module(self, module: Any) -> None:
        self._owner = None if module is None else weakref.ref(module)

    @property
    def nodes(self) -> _Nodes:
        return _Nodes(self)

    def find_nodes(self, *, op: str, target: Target | None = None, sort: bool = True) -> list[Node]:
        """The nodes with this op, and this target if one is given. They are always in the graph's order."""
        return [node for node in self.nodes if node.op == op and (target is None or node.target == target)]

    def output_node(self) -> Node:
        node = next(reversed(self.nodes), None)
        if node is None or node.op != "output":
            raise RuntimeError("the graph does not end with an output node")
        return node

    def create_node(
        self,
        op: str,
        target: Target,
        args: _Args = None,
        kwargs: _Kwargs = None,
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        """Add a node. Its name is a unique identifier made from `name`, or else from the target."""
        name = self._names.fresh(name_for_target(target) if name is None else name)
        node = Node(self, name, op, target, () if args is None else args, {} if kwargs is None else kwargs, type_expr)
        place, is_after = self._insertion
        while place._erased:
            place = place._prev if is_after else place._next
        node._link_before(place._next if is_after else place)
        self._count += 1
        return node

    def placeholder(self, name: str, type_expr: Any = None, default_value: Any = inspect.Signature.empty) -> Node:
        """Add an input. A name such as "*args" takes the remaining ones."""
        args = () if default_value is inspect.Signature.empty else (default_value,)
        return self.create_node("placeholder", name, args, type_expr=type_expr)

    def _warn_if_absent(self, path: str) -> None:
        if self.owning_module is None:
            return
        try:
            member_at(self.owning_module, path)
        except AttributeError:
            warnings.warn(f"the graph's module has no {path!r}: add it before the graph runs", stacklevel=3)

    def get_attr(self, qualified_name: str, type_expr: Any = None) -> Node:
        """Add a read of the module's attribute at a dotted path."""
        self._warn_if_absent(qualified_name)
        return self.create_node("get_attr", qualified_name, type_expr=type_expr)

    def call_module(self, module_name: str, args: _Args = None, kwargs: _Kwargs = None, type_expr: Any = None) -> Node:
        """Add a call of the submodule at a dotted path."""
        self._warn_if_absent(module_name)
        return self.create_node("call_module", module_name, args, kwargs, type_expr=type_expr)

    def call_method(self, method_name: str, args: _Args = None, kwargs: _Kwargs = None, type_expr: Any = None) -> Node:
        """Add a call of a method of `args[0]`."""
        return self.create_node("call_method", method_name, args, kwargs, type_expr=type_expr)

    def call_function(
        self,
        the_function: Callable[..., Any],
        args: _Args = None,
        kwargs: _Kwargs = None,
        type_expr: Any = None,
        name: str | None = None,
    ) -> Node:
        """Add a call of any callable."""
        return self.create_node("call_function", the_function, args, kwargs, name, type_expr)

    def output(self, result: Argument, type_expr: Any = None) -> Node:
        """Add the `return`."""
        return self.create_node("output", "output", (result,), type_expr=type_expr)

    def _inserting(self, node: Node | None, is_after: bool) -> contextlib.ExitStack:
        if node is None or node is self._ends:  # the start of the graph is after its ends
            return _restoring(self, "_insertion", (self._ends, is_after if node else not is_after))
        if node.graph is not self:
            raise RuntimeError(f"cannot insert next to {node}, which belongs to another graph")
        return _restoring(self, "_insertion", (node, is_after))

    def inserting_before(self, n: Node | None = None) -> contextlib.ExitStack:
        """Each new node goes directly before `n`, or to the start. As a `with` block, only until that ends."""
        return self._inserting(n, False)

    def inserting_after(self, n: Node | None = None) -> contextlib.ExitStack:
        """Each new node goes directly after `n`, so several end up in reverse order. Without `n`, to the end."""
        return self._inserting(n, True)

    def erase_node(self, to_erase: Node) -> None:
        """Remove a node that nothing uses."""
        if to_erase.graph is not self:
            raise RuntimeError(f"cannot erase {to_erase}, which belongs to another graph")
        if to_erase.users:
            raise RuntimeError(f"cannot erase {to_erase}, which is still used by {list(to_erase.users)}")
        if to_erase._erased:
            warnings.warn(f"the node {to_erase} was already erased", stacklevel=2)
            return
        to_erase._unlink()
        to_erase._erased = True
        to_erase._set_arguments(*map_arg((to_erase.args, to_erase.kwargs), lambda node: None))
        self._count -= 1

    def node_copy(self, node: Node, arg_transform: Callable[[Node], Argument] = lambda node: node) -> Node:
        """Add a copy of a node. `arg_transform` gives what stands here for each of its inputs."""
        args, kwargs = map_arg((node.args, node.kwargs), arg_transform)
        twin = self.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        twin.meta = dict(node.meta)
        return twin

    def graph_copy(self, g: Graph, val_map: dict[Node, Any], return_output_node: bool = False) -> Argument:
        """Copy the nodes of `g` that are not yet in `val_map`, and enter them there. Returns what `g` returns."""
        for node in list(g.nodes):
            if node.op == "output":
                result = map_arg(node.args[0], val_map.__getitem__)
                return (result, node) if return_output_node else result
            if node not in val_map:
                val_map[node] = self.node_copy(node, val_map.__getitem__)
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        """New nodes, with the same targets and constants."""
        graph, copies = Graph(tracer_cls=self._tracer_cls), dict[Node, Node]()
        graph._code_transformer, graph._codegen = self._code_transformer, copy.deepcopy(self._codegen, memo)
        for node in self.nodes:
            copies[node] = memo[id(node)] = graph.node_copy(node, copies.__getitem__)
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        from numtorch.fx import _pickling

        state = None if type(self._codegen) is CodeGen else {"_codegen": self._codegen}
        return _pickling.rebuild_graph, (_pickling.VERSION, _pickling.records_of(self)), state

    def lint(self) -> None:
        """Raise RuntimeError unless names are unique, values are made before use, and the module has every target."""
        defined, names, owner = set[Node](), set[str](), self.owning_module
        for node in self.nodes:
            for used in node._input_nodes:
                if used not in defined:
                    where = "is used before it is defined" if used.graph is self else "belongs to another graph"
                    raise RuntimeError(f"{used}, an argument of {node}, {where}")
            if node.name in names:
                raise RuntimeError(f"two nodes are named {node.name}")
            node._check_target()
            if owner is not None and node.op in ("get_attr", "call_module"):
                _check_member(owner, node)
            defined.add(node)
            names.add(node.name)

    def eliminate_dead_code(self, is_impure_node: Callable[[Node], bool] | None = None) -> bool:
        """Erase the nodes that have no users and no effects. Returns whether there were any."""
        self.lint()
        count, is_impure = self._count, is_impure_node or Node.is_impure
        for node in reversed(self.nodes):
            if not node.users and not is_impure(node):
                self.erase_node(node)
        return self._count != count

    def on_generate_code(
        self, make_transformer: Callable[[_CodeTransformer | None], _CodeTransformer]
    ) -> contextlib.ExitStack:
        """`make_transformer(the current one)` gives a function that rewrites the lines of the generated body."""
        return _restoring(self, "_code_transformer", make_transformer(self._code_transformer))

    def set_codegen(self, codegen: CodeGen) -> None:
        """Change how the generated function takes its inputs and gives its results."""
        self._codegen = codegen

    def process_inputs(self, *args: Any) -> Any:
        return self._codegen.process_inputs(*args)

    def process_outputs(self, out: Any) -> Any:
        return self._codegen.process_outputs(out)

    def python_code(self, root_module: str, *, verbose: bool = False) -> PythonCode:
        """The graph as a function `forward`. If `verbose`, with the shapes and source lines that `meta` holds."""
        writer = Writer(list(self.nodes), root_module, _printing.tensor_text if verbose else None, self._codegen)
        return writer.code(self._code_transformer)

    def print_tabular(self) -> None:
        """Print a row for each node."""
        print(_printing.table(self.nodes))

    def __str__(self) -> str:
        result = [""]
        lines = [f"    {node.format_node(None, result)}" for node in self.nodes]
        return "\n".join([f"graph(){result[0]}:", *lines])


def _check_member(owner: Any, node: Node) -> None:
    try:
        member = member_at(owner, node.target)
    except AttributeError as error:
        raise RuntimeError(f"the node {node} refers to {node.target!r}, which the module lacks: {error}") from None
    if node.op == "call_module" and not hasattr(member, "forward"):
        raise RuntimeError(f"the node {node} calls {node.target!r}, which is a {type(member).__name__}, not a Module")
