"""`explain`: what the compiler made of a function, and why."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numtorch.compiler import _api

if TYPE_CHECKING:
    from numtorch.compiler._capture.errors import GraphBreak
    from numtorch.compiler._capture.program import Program
    from numtorch.fx import GraphModule


@dataclasses.dataclass
class Explanation:
    """`print` shows all of it but the code and the kernels."""

    graphs: list[GraphModule]
    break_reasons: list[GraphBreak]  # each has `reason`, `filename` and `line`
    eager_reasons: list[GraphBreak]  # why a whole graph or function runs eagerly
    guards: list[list[str]]  # for each compilation
    recompile_reasons: list[str]
    code: list[str]  # for each compilation: its guards, the call of its graph, and its side effects
    _kernels: Callable[[], list[str]] = dataclasses.field(repr=False)

    @property
    def graph_count(self) -> int:
        return len(self.graphs)

    @property
    def graph_break_count(self) -> int:
        return len(self.break_reasons)

    @property
    def op_count(self) -> int:
        return sum(node.op.startswith("call") for module in self.graphs for node in module.graph.nodes)

    @property
    def kernels(self) -> list[str]:
        """The text of each kernel: a graph's forward pass, then its backward pass."""
        return self._kernels()

    def __str__(self) -> str:
        sections = {
            "Graph breaks": [*map(str, self.break_reasons)],
            "Run eagerly": [*map(str, self.eager_reasons)],
            "Recompilations": self.recompile_reasons,
            **{f"Graph {number}": [graph.code.strip()] for number, graph in enumerate(self.graphs)},
            **{f"Guards of compilation {number}": guards for number, guards in enumerate(self.guards)},
        }
        head = f"Graphs: {self.graph_count}, with {self.op_count} ops. Graph breaks: {self.graph_break_count}."
        shown = (
            f"{title}:\n" + textwrap.indent("\n".join(lines), "    ") for title, lines in sections.items() if lines
        )
        return "\n\n".join([head, *shown])


def _explanation(program: Program) -> Explanation:
    segments = list(program.segments)

    def kernels() -> list[str]:
        plans = (plan for each in segments for plan in getattr(each.compiled, "plans", {}).values() if plan)
        return [text for plan in plans for text in plan.kernels()]

    return Explanation(
        [each.graph for each in segments if each.graph is not None],
        list(dict.fromkeys(each.graph_break for each in segments if each.graph_break)),
        list(program.declined),
        [each.guards for each in segments],
        list(program.recompilations),
        [each.source for each in segments],
        kernels,
    )


def explain(f: Any) -> Callable[..., Explanation]:
    """`explain(f)(*args)` calls `f` compiled, and says what became of it.

    If `f` came from `compile`, that covers all of its calls so far, and so says why it was compiled again.
    """

    def explained(*args: Any, **kwargs: Any) -> Explanation:
        defaults = _api._options("inductor", None, None, False, None)
        target, program = _api.program_of(f) or (f, _api.new_program(f, defaults))
        program.run(target, args, kwargs)
        return _explanation(program)

    return explained
