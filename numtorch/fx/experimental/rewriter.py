"""Tracing code that has `assert` statements."""

from numtorch.fx._symbolic_trace import Tracer


class RewritingTracer(Tracer):
    """Records each `assert` on a traced value as a call of `_assert`. It needs no source code for that."""

    trace_asserts = True
