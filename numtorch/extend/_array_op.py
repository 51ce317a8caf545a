"""`extend.array_op`: a Numba function over arrays as an op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from numtorch.aten.define.host import HOST_OPS
from numtorch.core import Tensor
from numtorch.core.dispatcher import OPERATORS, registry_name
from numtorch.core.schema import Argument, Schema
from numtorch.core.spec import check_same_device
from numtorch.extend._pointwise import op_name
from numtorch.extend._recipes import NAMESPACE
from numtorch.library import CustomOpDef


def _read_only(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    array = value.detach().numpy().view()
    array.flags.writeable = False  # autograd would not see a write
    return array


def array_op(results: Callable[..., Any]) -> Callable[[Callable[..., None]], CustomOpDef]:
    """A decorator for `function(*inputs, *outputs)`, compiled by Numba, which fills its output arrays.

    `results` has the op's signature. It checks the arguments, and returns the tensor or the tuple of tensors to be
    filled, so it serves meta tensors too. Input tensors arrive as read-only arrays over the same memory. A GPU's
    tensors visit the CPU, unless `register_kernel` adds a kernel for them. `register_autograd` adds a derivative.
    """
    parameters = inspect.signature(results).parameters.values()
    if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
        raise TypeError("array_op(): 'results' must name each of the op's parameters")
    arguments = tuple(Argument(p.name, "Any", False, p.default, p.kind is p.KEYWORD_ONLY) for p in parameters)

    def decorate(function: Callable[..., None]) -> CustomOpDef:
        name = op_name(function)
        OPERATORS.pop(registry_name(NAMESPACE, name), None)
        op = CustomOpDef(NAMESPACE, Schema(name, arguments, "Tensor"))

        def run(*args: Any, **kwargs: Any) -> Any:
            inputs, made = (*args, *kwargs.values()), results(*args, **kwargs)
            outputs = made if isinstance(made, tuple) else (made,)
            if not all(isinstance(each, Tensor) for each in outputs):
                raise TypeError(f"{name}(): 'results' must return a Tensor or a tuple of them")
            check_same_device(name, *(each._spec for each in (*inputs, *outputs) if isinstance(each, Tensor)))
            function(*map(_read_only, inputs), *(each.numpy() for each in outputs))
            return made

        op.__doc__, HOST_OPS[op._op.full_name] = function.__doc__, name
        op.register_kernel("cpu", run)
        op.register_fake(results)
        return op

    return decorate
