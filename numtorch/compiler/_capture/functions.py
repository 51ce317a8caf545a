"""Custom autograd Functions.

A call of `apply` is one node, and the back end traces its forward and backward steps by running them. Here both are
interpreted, which adds their guards, and shows that they do nothing but compute.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from numtorch.autograd.function import Function, FunctionCtx
from numtorch.autograd.grad_mode import no_grad
from numtorch.compiler._capture import attributes
from numtorch.compiler._capture.errors import CannotTrace
from numtorch.compiler._capture.shapes import leaves
from numtorch.core.tensor import Tensor

if TYPE_CHECKING:
    from numtorch.compiler._capture.tracer import Tracer


def _interpreted(tracer: Tracer, kind: type[Function], returned: list[Any]) -> type[Function]:
    def step(name: str) -> Any:
        function = attributes.read(tracer, kind, name)

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            returned.append(tracer.finished(tracer.call(function, args, kwargs)))
            return returned[-1]

        return staticmethod(run)

    own = [
        name
        for name in ("forward", "setup_context", "backward", "vjp")
        if getattr(kind, name) is not getattr(Function, name)
    ]
    return type(kind.__name__, (Function,), {name: step(name) for name in own})


def apply(tracer: Tracer, kind: type[Function], *args: Any, **kwargs: Any) -> Any:
    tensors, returned, arguments = tracer.tensors, list[Any](), tracer.op_arguments((args, kwargs))
    before, outer = tracer.heap.snapshot(), tensors.allowed
    tensors.allowed = {id(each) for each in leaves(arguments)}
    try:
        result = _interpreted(tracer, kind, returned).apply(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        nodes = [each._edge[0] for each in results if isinstance(each, Tensor) and each._edge]
        for ctx in [node for node in nodes if isinstance(node, FunctionCtx)][:1]:
            with no_grad():
                ctx._apply([spec and tensors.recorder.empty(spec.like()) for spec in ctx._result_specs], ctx._edges)
    except Exception as error:
        raise CannotTrace(f"{kind.__name__} raises {type(error).__name__}: {error}", is_error=True) from None
    finally:
        tensors.allowed = outer
    if tracer.heap.snapshot() != before:
        raise CannotTrace(f"{kind.__name__} has side effects")
    for given, made in zip(leaves(returned[0]), leaves(result), strict=True):  # it may have got another object
        if id(given) in tensors.shapes.specs:
            tensors.shapes.specs[id(made)] = tensors.shapes.specs[id(given)]
    tracer.op_arguments(result)
    tensors.record(kind.apply, arguments, result)
    tracer.note_op()
    return result
