"""Running a graph node by node, with a method to override for each kind of node."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numtorch.fx._names import member_at
from numtorch.fx._source import last_uses
from numtorch.fx._symbolic_trace import Tracer
from numtorch.fx.graph import Graph
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import Argument, Node, _mapped
from numtorch.fx.proxy import Proxy
from numtorch.nn.modules.module import Module

__all__ = ["Interpreter", "Transformer"]

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_KEPT_META = "is_wrapped", "stack_trace", "nn_module_stack", "source_fn_stack"


def _drained(values: list[Any]) -> Iterator[Any]:
    """Unlike a list's own iterator, this lets go of each value that it has given."""
    values.reverse()
    while values:
        yield values.pop()


class Interpreter:
    """Runs the graph of `module`, or `graph`. With `garbage_collect_values`, `env` drops a value after its last use."""

    def __init__(self, module: Module, garbage_collect_values: bool = True, graph: Graph | None = None) -> None:
        if graph is None and not isinstance(module, GraphModule):
            raise TypeError(f"{type(self).__name__} needs a GraphModule or a graph, not a {type(module).__name__}")
        self.module, self.graph = module, module.graph if graph is None else graph
        self.submodules = dict(module.named_modules())
        self.garbage_collect_values, self.extra_traceback = garbage_collect_values, True
        self.env: dict[Node, Any] = {}

    def run(self, *args: Any, initial_env: dict[Node, Any] | None = None, enable_io_processing: bool = True) -> Any:
        """The graph's result. Nodes that have a value in `initial_env` are not run."""
        self.env = {} if initial_env is None else initial_env
        self.args_iter = iter(self.graph.process_inputs(*args) if enable_io_processing else args)
        return self.graph.process_outputs(self._run_nodes()) if enable_io_processing else self._run_nodes()

    def boxed_run(self, args_list: list[Any]) -> Any:
        """As `run`, but empties the list, so that each input can be freed after its last use."""
        self.env, self.args_iter = {}, _drained(args_list.copy())
        args_list.clear()
        return self._run_nodes()

    def _run_nodes(self) -> Any:
        dying = last_uses(list(self.graph.nodes)) if self.garbage_collect_values else {}
        for node in self.graph.nodes:
            if node not in self.env:
                try:
                    self.env[node] = self.run_node(node)
                except Exception as error:
                    if self.extra_traceback:
                        error.add_note(f"While running {node.format_node()}\n{node.stack_trace or ''}".rstrip())
                    raise
            if node.op == "output":
                return self.env[node]
            for each in dying.get(node, ()):
                self.env.pop(each, None)
            if node in dying and not node.users:
                del self.env[node]
        return None

    def run_node(self, n: Node) -> Any:
        """Call the method that is named by the node's op."""
        return getattr(self, n.op)(n.target, *self.fetch_args_kwargs_from_env(n))

    def placeholder(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        if target.startswith("*"):
            return {} if target.startswith("**") else tuple(self.args_iter)
        for value in self.args_iter:
            return value
        if not args:
            raise RuntimeError(f"no value was given for the input {target!r}, which has no default")
        return args[0]

    def get_attr(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return self.fetch_attr(target)

    def call_function(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return target(*args, **kwargs)

    def call_method(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return getattr(args[0], target)(*args[1:], **kwargs)

    def call_module(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return self.fetch_attr(target)(*args, **kwargs)

    def output(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return args[0]

    def fetch_attr(self, target: str) -> Any:
        """The module's attribute at a dotted path."""
        try:
            return member_at(self.module, target)
        except AttributeError as error:
            raise RuntimeError(f"a node refers to {target!r}, which the module lacks: {error}") from None

    def fetch_args_kwargs_from_env(self, n: Node) -> tuple[_Args, _Kwargs]:
        return self.map_nodes_to_values(n.args, n), self.map_nodes_to_values(n.kwargs, n)

    def map_nodes_to_values(self, args: Argument, n: Node) -> Any:
        """`args`, which belong to `n`, with each node's value in its place."""

        def value_of(leaf: Any) -> Any:
            if not isinstance(leaf, Node):
                return leaf
            if leaf not in self.env:
                raise RuntimeError(f"{n} uses {leaf}, which has no value: Graph.lint() may tell why")
            return self.env[leaf]

        return _mapped(args, value_of, list, dict)


class _Copier(Tracer):
    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return True

    def create_arg(self, a: Any) -> Argument:
        """A graph that was built by hand may hold constants that tracing refuses."""
        try:
            return super().create_arg(a)
        except NotImplementedError:
            return a


class Transformer(Interpreter):
    """Runs a graph on proxies, which writes a new one. An override that computes something else changes that."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.new_graph, self.tracer = Graph(), _Copier()
        self.new_graph.set_codegen(module.graph._codegen)
        self.tracer._begin(module, self.new_graph)

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, Proxy) and n.op != "output" and result.node.target is n.target:
            result.node.type = n.type
            result.node.meta |= {key: n.meta[key] for key in _KEPT_META if key in n.meta}
        return result

    def placeholder(self, target: Any, args: _Args, kwargs: _Kwargs) -> Proxy:
        return self.tracer.create_proxy("placeholder", target, args, kwargs)

    def get_attr(self, target: Any, args: _Args, kwargs: _Kwargs) -> Proxy:
        return self.tracer.create_proxy("get_attr", target, args, kwargs)

    def call_function(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return self.tracer.create_proxy("call_function", target, args, kwargs)

    def call_method(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return self.tracer.create_proxy("call_method", target, args, kwargs)

    def call_module(self, target: Any, args: _Args, kwargs: _Kwargs) -> Any:
        return self.tracer.create_proxy("call_module", target, args, kwargs)

    def transform(self) -> GraphModule:
        """The new graph, in a module that shares the old one's parameters."""
        with self.tracer._watching():
            self.new_graph.output(self.tracer.create_arg(self.run(enable_io_processing=False)))
        return GraphModule(self.module, self.new_graph)
