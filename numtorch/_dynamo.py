"""The compiler's names that PyTorch's documentation gives under `torch._dynamo`."""

from numtorch.compiler import (
    OptimizedModule,
    allow_in_graph,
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

maybe_mark_dynamic = mark_dynamic

__all__ = [
    "OptimizedModule", "allow_in_graph", "config", "disable", "explain", "graph_break", "is_compiling", "list_backends",
    "mark_dynamic", "mark_static", "maybe_mark_dynamic", "reset",
]  # fmt: skip
