"""The compiler's names that PyTorch's documentation gives under `torch._dynamo`."""

from numtorch.compiler import (
    OptimizedModule,
    allow_in_graph,
    assume_constant_result,
    config,
    disable,
    explain,
    graph_break,
    is_compiling,
    list_backends,
    mark_dynamic,
    mark_static,
    reset,
)

maybe_mark_dynamic, nonstrict_trace = mark_dynamic, allow_in_graph


def mark_static_address(t: object, guard: bool = False) -> None:
    """A hint that changes nothing here: compiled code takes a tensor wherever it lies."""


__all__ = [
    "OptimizedModule", "allow_in_graph", "config", "disable", "explain", "graph_break", "is_compiling", "list_backends",
    "mark_dynamic", "mark_static", "maybe_mark_dynamic", "reset", "assume_constant_result", "mark_static_address",
    "nonstrict_trace",
]  # fmt: skip
