"""The back end for a graph that has frozen inputs. When one of those is written to, the graph is rewritten anew."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numtorch.compiler._aot.backend import Compiled, Run
from numtorch.compiler._aot.plan import compiling
from numtorch.compiler._freezing import growing, watching
from numtorch.compiler._freezing.rewriting import Rewriter, buffers_of, written_buffers
from numtorch.compiler._freezing.shared_heads import share_heads
from numtorch.compiler._fusion.pipeline import Settings
from numtorch.compiler._generated import generate
from numtorch.core import Tensor
from numtorch.fx import Graph, GraphModule
from numtorch.nn._packed import PackedParameter


class Frozen:
    def __init__(self, graph: GraphModule, settings: Settings, declined: Callable[[str, bool], None]) -> None:
        self._source, self._settings, self._declined = graph, settings, declined
        self.thaw()

    def thaw(self) -> None:
        self.run: Run = self._run_first
        self._compiled: Compiled | None = None

    @property
    def plans(self) -> Any:
        return self._compiled.plans if self._compiled else {}

    def _compile(self, graph: Graph) -> Callable[..., Any]:
        module = GraphModule({}, graph)
        module.meta.update(self._source.meta)
        self._compiled = compiled = Compiled(module, self._settings, self._declined)
        return lambda *inputs: compiled.run(*inputs)

    def _run_first(self, *inputs: Any) -> Sequence[Tensor]:
        with compiling:
            if self._compiled is None:
                self.run = self._build(inputs)
        return self.run(*inputs)

    def _build(self, inputs: Sequence[Any]) -> Run:
        graph, precision = self._source.graph, self._settings.freezes
        if any(node.meta.get("needs_weights") for node in graph.nodes):
            precision = None
        placeholders, exposed = (
            graph.find_nodes(op="placeholder"),
            written_buffers(graph) | buffers_of(graph.output_node().args),
        )
        known = {
            node: value if type(value) is PackedParameter else value.detach()
            for node, value in zip(placeholders, inputs, strict=True)
            if type(value) is PackedParameter
            or (
                precision
                and node.meta.get("is_weight")
                and node.meta["buffer"] not in exposed
                and watching.watch(value, self)
            )
        }
        graph = Rewriter(graph, dict(known), precision).graph
        if precision:
            share_heads(graph)
        run = (precision and growing.with_growing_caches(graph, self._compile)) or self._compile(graph)
        names = [f"input{number}" for number in range(len(inputs))]
        passed = [name for name, node in zip(names, placeholders, strict=True) if node not in known]
        return generate("frozen", [f"def frozen({', '.join(names)}): return run({', '.join(passed)})"], {"run": run})
