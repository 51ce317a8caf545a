"""How a call of numtorch finds the proxies in its arguments, and the form in which it is recorded.

An entry point converts its sizes, dims and dtypes before it dispatches, and a proxy among them would be refused. So
while proxies are in use, all public functions are intercepted, and a proxy anywhere gets the call.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from types import FunctionType
from typing import Any

from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.core import Tensor, interception
from numtorch.fx._names import public_members, public_path
from numtorch.nn import functional

ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lshift", "rshift", "and", "or", "xor"
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# With a real tensor on its left, an operator is recorded as a method: this one, or else the special method itself.
_METHODS = {name: name for name in ("add", "sub", "mul", "pow")} | {"truediv": "div", "mod": "remainder"}
_OPERATOR_METHODS = {f"__{name}__": method for name, method in _METHODS.items()}
_OPERATOR_METHODS |= {f"__i{name}__": f"{method}_" for name, method in _METHODS.items()}
_OPERATOR_METHODS |= {f"__{name}__": name for name in (*COMPARISONS, "matmul")}
_SPECIAL_METHODS = [f"__{name}__" for name in (*ARITHMETIC, *COMPARISONS, "getitem", "setitem")]
_SPECIAL_METHODS += [f"__i{name}__" for name in ARITHMETIC if name != "matmul"]
# The ops that PyTorch has as Python functions. Like the rest of those, they are recorded with all options by keyword.
_WITH_ALL_OPTIONS = "layer_norm rms_norm pad glu fold unfold ctc_loss gaussian_nll_loss huber_loss"


@functools.cache
def _watched() -> set[FunctionType]:
    members = [member for path, member in public_members().values() if path.count(".") > 1]
    members += [*FUNCTIONS.values(), *(vars(Tensor)[name] for name in _SPECIAL_METHODS)]
    return {each for each in members if isinstance(each, FunctionType)}


@functools.cache
def _method_names() -> dict[int, str]:
    methods = [member for path, member in public_members().values() if path.startswith("torch.Tensor.")]
    names = {id(method): str(public_path(method)).rpartition(".")[2] for method in methods}
    return names | {id(vars(Tensor)[name]): _OPERATOR_METHODS.get(name, name) for name in _SPECIAL_METHODS}


@functools.cache
def _signatures() -> dict[int, inspect.Signature]:
    return {
        id(function): inspect.signature(inspect.unwrap(function))
        for name, function in vars(functional).items()
        if isinstance(function, FunctionType) and (not hasattr(function, "_op") or name in _WITH_ALL_OPTIONS.split())
    }


def as_recorded(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Any, Any, Any]:
    """The op, target, args and kwargs of the node for a call."""
    if name := _method_names().get(id(function)):
        return "call_method", name, args, kwargs
    if (
        function is FUNCTIONS["einsum"]
        and len(args) == 2
        and isinstance(args[1], list | tuple)
        and isinstance(args[0], str)
    ):
        args = args[0], *args[1]
    if signature := _signatures().get(id(function)):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        is_required = {name: each.default is each.empty for name, each in signature.parameters.items()}
        count = sum(list(is_required.values())[: len(bound.args)])
        args, kwargs = bound.args[:count], dict(list(bound.arguments.items())[count:])
    return "call_function", function, args, kwargs


class Watch:
    """The functions are intercepted for as long as one of these lives."""

    def __init__(self) -> None:
        interception.count(_watched(), 1)
        self.end = weakref.finalize(self, interception.count, _watched(), -1)
