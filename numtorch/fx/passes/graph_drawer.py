"""Drawing a graph with Graphviz. The DOT text needs nothing; a picture needs the `dot` program."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from numtorch.fx._names import member_at, qualified_name
from numtorch.fx._printing import tensor_text
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import Node

__all__ = ["FxGraphDrawer"]

_COLORS = {
    "placeholder": "#d6eaf8", "get_attr": "#e5e7e9", "call_function": "#d5f5e3",
    "call_method": "#e8daef", "call_module": "#fcf3cf", "output": "#fadbd8",
}  # fmt: skip
# Graphviz reads backslash codes and HTML entities inside quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_LONGEST_LINE = 100


def _quoted(*lines: str) -> str:
    printable = ("".join(char if char.isprintable() else ascii(char)[1:-1] for char in line) for line in lines)
    cut = (line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..." for line in printable)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in cut) + '"'


class _Drawing:
    """DOT text, with the methods of pydot's graphs that write it out."""

    def __init__(self, text: str) -> None:
        self._text = text

    def to_string(self) -> str:
        return self._text

    __str__ = to_string

    def create(self, *, format: str) -> bytes:
        """The drawing in one of Graphviz's formats. "raw" is the text itself."""
        if format == "raw":
            return self._text.encode()
        if (program := shutil.which("dot")) is None:
            raise FileNotFoundError(f"drawing as {format} needs Graphviz's `dot` on the PATH; write_raw() does not")
        done = subprocess.run([program, f"-T{format}"], input=self._text.encode(), capture_output=True)
        if done.returncode:
            raise RuntimeError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def write(self, path: str | os.PathLike[str], *, format: str = "raw") -> None:
        Path(path).write_bytes(self.create(format=format))

    write_raw = write_dot = write


for _format in ("svg", "png", "pdf"):
    setattr(_Drawing, f"create_{_format}", functools.partialmethod(_Drawing.create, format=_format))
    setattr(_Drawing, f"write_{_format}", functools.partialmethod(_Drawing.write, format=_format))


class FxGraphDrawer:
    """A box for each node, with its target, its constant arguments, and its shape if ShapeProp has run."""

    def __init__(
        self,
        graph_module: GraphModule,
        name: str,
        ignore_getattr: bool = False,
        ignore_parameters_and_buffers: bool = False,
        skip_node_names_in_args: bool = True,
        *,
        dot_graph_shape: str | None = None,
    ) -> None:
        self._name, self._shape = name, dot_graph_shape or "box"
        self._shows_attributes, self._shows_weights = not ignore_getattr, not ignore_parameters_and_buffers
        self._shows_inputs = not skip_node_names_in_args
        modules = {name: graph_module}
        for node in graph_module.graph.find_nodes(op="call_module"):
            if isinstance(child := member_at(graph_module, node.target), GraphModule):
                modules[f"{name}_{node.target}"] = child
        self._drawings = {title: _Drawing("".join(self._lines(title, each))) for title, each in modules.items()}

    def _label(self, module: GraphModule, node: Node) -> str:
        lines = [node.name, f"{node.op} {qualified_name(node.target)}"]
        if node.op == "call_module":
            called = member_at(module, node.target)
            lines.append(f"{type(called).__name__}({called.extra_repr()})")
        arguments = [("", each) for each in node.args] + [(f"{key}=", each) for key, each in node.kwargs.items()]
        shown = [f"{key}{each!r}" for key, each in arguments if self._shows_inputs or not isinstance(each, Node)]
        return _quoted(*filter(None, [*lines, ", ".join(shown), tensor_text(node)]))

    def _lines(self, title: str, module: GraphModule) -> Iterator[str]:
        yield f"digraph {_quoted(title)} {{\n"
        yield f'  node [shape={_quoted(self._shape)}, style="filled,rounded", fontname="Helvetica"];\n'
        nodes = (node for node in module.graph.nodes if self._shows_attributes or node.op != "get_attr")
        boxes = {node: f"n{number}" for number, node in enumerate(nodes)}
        for node, box in boxes.items():
            yield f'  {box} [label={self._label(module, node)}, fillcolor="{_COLORS[node.op]}"];\n'
            yield from (f"  {boxes[each]} -> {box};\n" for each in node.all_input_nodes if each in boxes)
            called = member_at(module, node.target) if node.op == "call_module" and self._shows_weights else None
            if called is not None and not isinstance(called, GraphModule):
                for number, (name, tensor) in enumerate([*called.named_parameters(), *called.named_buffers()]):
                    label = _quoted(f"{node.target}.{name}", f"{tensor.dtype}{list(tensor.shape)}")
                    yield f'  {box}_{number} [label={label}, fillcolor="{_COLORS["get_attr"]}"];\n'
                    yield f"  {box}_{number} -> {box};\n"
        yield "}\n"

    def get_dot_graph(self, submod_name: str | None = None) -> _Drawing:
        """The drawing of the graph, or of a GraphModule that it calls."""
        return self._drawings[self._name if submod_name is None else f"{self._name}_{submod_name}"]

    get_main_dot_graph = get_submod_dot_graph = get_dot_graph

    def get_all_dot_graphs(self) -> dict[str, _Drawing]:
        return dict(self._drawings)
