"""`extend.pointwise`: a user's function of elements as one fused op."""

from __future__ import annotations

import functools
import inspect
import keyword
import re
from collections.abc import Callable, Hashable
from typing import Any

from numtorch.core import codegen
from numtorch.core.dispatcher import OPERATORS, registry_name
from numtorch.dtypes import Category
from numtorch.extend import _slopes
from numtorch.extend._values import Value
from numtorch.kernels.scalar import Scalar, constant
from numtorch.ops.define import define
from numtorch.ops.pointwise import COMMON, INT_TO_FLOAT, PointwiseKernel, Promotion

NAMESPACE = "extend"
Settings = tuple[tuple[str, str, Any], ...]  # with their reprs, because 1 == 1.0 == True and 0.0 == -0.0
Body = Callable[..., Scalar]  # (settings, *elements)


def op_name(function: Any) -> str:
    """It goes into generated code, so it is made a plain identifier."""
    name = re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII).strip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else "kernel"


def _define(name: str, body: Body, arity: int, promotion: Promotion) -> Any:
    """The op `name(*operands, settings)`. Each of its gradients is such an op too, defined when it is first needed."""
    operands = [f"operand{number}" for number in range(arity)]
    listed, annotated = ", ".join(operands), ", ".join(f"{each}: Scalar" for each in operands)
    lines = [f"def {name}({annotated}, settings: Any) -> Scalar:", f"    return body(settings, {listed})"]
    definition = codegen.generate(f"{name} body", lines, {"body": body})

    @functools.cache
    def gradient_op(number: int) -> Any:
        def gradient(settings: Settings, *elements: Scalar) -> Scalar:
            return _slopes.gradient(functools.partial(body, settings), number, *elements)

        return _define(f"{name}_gradient{number}", gradient, arity + 1, promotion)

    def formula(number: int) -> Any:
        parameters = f"grad, {listed}, settings"
        lines = [f"def formula({parameters}):", f"    return gradient_op({number})({parameters})"]
        return codegen.generate(f"{name} formula {number}", lines, {"gradient_op": gradient_op})

    OPERATORS.pop(registry_name(NAMESPACE, name), None)  # as when a notebook's cell is run again
    return define(
        definition,
        PointwiseKernel(name, definition, promotion, tuple(Category)).functional,
        {operand: formula(number) for number, operand in enumerate(operands)},
        {"function": False, "method": False, "out": True},
        is_flat=True,
        synonyms={"Scalar": "Tensor | Number"},
        namespace=NAMESPACE,
    )


def pointwise(function: Callable[..., Any] | None = None, /, *, integers: bool = False) -> Any:
    """Turn a function of single elements into an op on tensors that runs as one vectorised loop, on any device.

    Positional parameters take tensors or numbers, which broadcast and are promoted. Keyword-only ones are settings:
    plain Python values, each of which gets its own kernel. Derivatives of any order follow from the expression.
    Integers and bools are computed as the default float, unless `integers` is true. The op also takes `out=`.
    """
    if function is None:
        return functools.partial(pointwise, integers=integers)
    signature, name = inspect.signature(function), op_name(function)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    arity = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    if not arity or arity + kinds.count(inspect.Parameter.KEYWORD_ONLY) < len(kinds) or "out" in signature.parameters:
        raise TypeError(f"{name}(): a pointwise function needs a positional parameter, and no *args, **kwargs or out")

    def body(settings: Settings, *elements: Scalar) -> Scalar:
        common = elements[0].dtype
        result = function(*(Value(each, common) for each in elements), **{key: value for key, _, value in settings})
        if not isinstance(result, Value | int | float | complex):
            raise TypeError(f"{name}(): a pointwise function must return one value, not {type(result).__name__}")
        return result._scalar if isinstance(result, Value) else constant(result, common)

    op, has_settings = _define(name, body, arity, COMMON if integers else INT_TO_FLOAT), len(kinds) > arity

    @functools.wraps(function)
    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if len(args) == arity and not (kwargs or has_settings):
            return op(*args, (), out=out)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for key, value in bound.kwargs.items():
            if not isinstance(value, Hashable):
                raise TypeError(f"{name}(): the setting {key!r} must be hashable, and a {type(value).__name__} is not")
        return op(*bound.args, tuple((key, repr(value), value) for key, value in bound.kwargs.items()), out=out)

    call._op = op._op  # type: ignore[attr-defined]
    return call
