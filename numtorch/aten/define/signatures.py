"""The signatures that `help()` and `inspect.signature` show, and that the stubs are written from.

A definition's own signature will not do: it has internal annotations, and lacks what the entry point adds.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature, signature
from types import FunctionType
from typing import Any

from numtorch.core import Tag, interception
from numtorch.core.dispatcher import OperatorEntry
from numtorch.core.entry_points import spread_argument
from numtorch.core.schema import REQUIRED, Argument
from numtorch.kernels.jit.forking import cached_property

_INTS, _DEVICE = "int | Sequence[int]", "device | str | int"
_RESULT_NAMES = {
    "DType": "dtype", "Device": "device", "Layout": "layout", "MemoryFormat": "memory_format",
    "Storage": "UntypedStorage", "shapes.Size": "Size", "Shape": "tuple[int, ...]", "np.ndarray": "numpy.ndarray",
    "Number": "float | complex", "Hook": "Callable[[Tensor], Tensor | None]",
}  # fmt: skip
# Arguments are converted, so they may be of more types. A 0-dim tensor stands for a number.
_ARGUMENT_NAMES = _RESULT_NAMES | dict.fromkeys(("Dims", "Sizes", "Shape", "Size"), _INTS) | {
    "Device": _DEVICE, "DeviceLike": _DEVICE, "Number": "Tensor | float | complex",
    "Tensors": "Tensor | Iterable[Tensor]",
}  # fmt: skip


class _Annotation(str):
    """Shown without quotes."""

    __repr__ = str.__str__


class _LazySignature(Signature):
    """Worked out when it is first read, so that importing pays for none."""

    def __init__(self, make: Callable[..., Signature], *arguments: Any) -> None:
        self._make, self._arguments = make, arguments

    @cached_property
    def _made(self) -> Signature:
        return self._make(*self._arguments)

    @property
    def parameters(self) -> Any:
        return self._made.parameters

    @property
    def return_annotation(self) -> Any:
        return self._made.return_annotation

    def replace(self, **changes: Any) -> Any:
        return self._made.replace(**changes)

    __replace__ = replace

    def __reduce__(self) -> Any:
        return self._made.__reduce__()

    def __repr__(self) -> str:
        return repr(self._made)


def public_type(annotation: Any, is_result: bool = False) -> Any:
    """An annotation's text, in names that users know."""
    if not isinstance(annotation, str):
        return annotation
    names = _RESULT_NAMES if is_result else _ARGUMENT_NAMES
    text = re.sub(r"[\w.]+", lambda name: names.get(name[0], name[0]), annotation)
    return _Annotation(" | ".join(dict.fromkeys(re.split(r" \| (?![^\[]*\])", text))))


def _parameter(argument: Argument, kind: Any) -> Parameter:
    annotation = public_type(f"{argument.type} | None" if argument.is_optional else argument.type)
    return Parameter(argument.name, kind, default=argument.default, annotation=annotation)


def _of_op(op: OperatorEntry) -> Signature:
    schema, keyword = op.schema, Parameter.KEYWORD_ONLY
    spread, parameters = spread_argument(schema), []
    for each in schema.arguments:
        kind = keyword if each.is_keyword_only else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(_parameter(each, Parameter.VAR_POSITIONAL if each is spread else kind))
    if Tag.factory in op.tags:
        parameters.append(_parameter(Argument("requires_grad", "bool", False, False, True), keyword))
    if op.out:
        out = {"Tensor": "Tensor", "Any": "Tensor | Sequence[Tensor]"}.get(schema.returns, "Sequence[Tensor]")
        parameters.append(_parameter(Argument("out", out, True, None, True), keyword))
    returns = f"return_types.{op.base_name}" if op.fields else schema.returns
    return Signature(parameters, return_annotation=public_type(returns, is_result=True))


def _of_operator(op: OperatorEntry, reflected: bool) -> Signature:
    required = [each for each in op.schema.arguments if each.default is REQUIRED]
    own, *others = required[::-1] if reflected else required
    arguments = [own._replace(name="self", type="Tensor"), *(each._replace(name="other") for each in others)]
    parameters = [_parameter(each, Parameter.POSITIONAL_ONLY) for each in arguments]
    return Signature(parameters, return_annotation=public_type(op.schema.returns, is_result=True))


def _of_function(function: FunctionType) -> Signature:
    bare = vars(function).get("__wrapped__")
    if bare is None:  # a copy, without the `__signature__` that is being worked out
        bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
        bare.__kwdefaults__, bare.__annotations__ = function.__kwdefaults__, function.__annotations__
    own = signature(bare)
    parameters = [each.replace(annotation=public_type(each.annotation)) for each in own.parameters.values()]
    return Signature(parameters, return_annotation=public_type(own.return_annotation, is_result=True))


def of_op(op: OperatorEntry) -> Signature:
    return _LazySignature(_of_op, op)


def of_operator(op: OperatorEntry, reflected: bool) -> Signature:
    return _LazySignature(_of_operator, op, reflected)


def publish(module: str, members: Mapping[str, Any], prefix: str = "") -> None:
    """Give a public module's functions their signatures, and the name by which pickles are to find them."""
    for name, member in members.items():
        if type(member) is not FunctionType or not member.__module__ or (name[0] == "_" and not prefix):
            continue
        if member.__module__.startswith("numtorch.aten."):
            member.__module__, member.__qualname__ = module, prefix + name
        if member.__module__.startswith("numtorch.nn.functional."):
            interception.register(member)
        if not hasattr(member, "__signature__"):
            vars(member)["__signature__"] = _LazySignature(_of_function, member)
