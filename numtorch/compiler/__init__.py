"""The compiler: bytecode capture with guards, ahead-of-time autograd, and a fusing back end."""

from numtorch.compiler._api import (
    OptimizedModule,
    allow_in_graph,
    compile,
    disable,
    list_backends,
    mark_dynamic,
    mark_static,
    reset,
)
from numtorch.compiler._capture.errors import Unsupported
from numtorch.compiler._explain import Explanation, explain
from numtorch.compiler._optimize import OptimizedForward, optimize
from numtorch.compiler._state import (
    config,
    cudagraph_mark_step_begin,
    graph_break,
    is_compiling,
    is_exporting,
    set_stance,
)
from numtorch.compiler._symbolic import SymFloat, SymInt
from numtorch.kernels import recording as _recording

is_dynamo_compiling = _recording.is_compiling
assume_constant_result = allow_in_graph  # a promise that numtorch has no use for: it traces the function, or runs it

__all__ = [
    "compile", "disable", "allow_in_graph", "graph_break", "is_compiling", "is_dynamo_compiling", "reset", "config",
    "explain", "Explanation", "list_backends", "mark_dynamic", "mark_static", "SymInt", "SymFloat", "OptimizedModule",
    "Unsupported", "is_exporting", "cudagraph_mark_step_begin", "assume_constant_result", "set_stance",
    "optimize", "OptimizedForward",
]  # fmt: skip
