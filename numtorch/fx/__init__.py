"""Programs as graphs: capture one by tracing, edit it, and run it as generated Python."""

import importlib as _importlib
from typing import Any as _Any

from numtorch.errors import submodule_or_error as _submodule_or_error
from numtorch.fx.graph import CodeGen, Graph
from numtorch.fx.graph_module import GraphModule
from numtorch.fx.node import Node, has_side_effect, map_arg

# Building and running a graph needs none of these, so they are imported on first use.
_LATER = {
    "Proxy": "proxy", "Tracer": "_symbolic_trace", "symbolic_trace": "_symbolic_trace", "wrap": "_symbolic_trace",
    "PH": "_symbolic_trace", "Interpreter": "interpreter", "Transformer": "interpreter",
    "replace_pattern": "subgraph_rewriter", "ProxyableClassMeta": "_symbolic_trace",
}  # fmt: skip

__all__ = ["CodeGen", "Graph", "GraphModule", "Node", "has_side_effect", "map_arg"]
__all__ += list(_LATER)


def __getattr__(name: str) -> _Any:
    if name in _LATER:
        return getattr(_importlib.import_module(f"{__name__}.{_LATER[name]}"), name)
    return _submodule_or_error(__name__, name)
