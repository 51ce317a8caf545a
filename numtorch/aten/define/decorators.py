"""Decorators that turn one definition into an op: its schema, table entry, entry point, method and autograd node.

A definition's signature is the op's schema (see `core.schema`), and its docstring the op's documentation. A name that
starts with an underscore is not exported. One that ends with an underscore writes to its first argument, and is a
method only. All others are a top-level function, and a method too if they start with a tensor; `function=False` and
`method=False` say otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

from numtorch.aten.define import signatures
from numtorch.aten.define.out import write_out
from numtorch.autograd.recording import AutogradKernel, Derivative
from numtorch.core import codegen, entry_points, schema
from numtorch.core.dispatch_keys import DispatchKey
from numtorch.core.dispatcher import BUILT_IN, Kernel, OperatorEntry, fallthrough
from numtorch.core.spec import planned
from numtorch.core.tensor import Tensor, view_of
from numtorch.errors import not_supported

Op = Callable[..., Any]
Decorator = Callable[[Callable[..., Any]], Op]

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # what `numtorch` exports


class Exposure(TypedDict, total=False):
    name: str  # where it is not the definition's
    function: bool
    method: bool
    aliases: tuple[str, ...]
    out: bool  # whether it takes `out=`
    accumulates: bool  # whether its `dtype` is by default that of `out=`


def export(function: Any) -> Any:
    """Make a plain function a top-level name."""
    FUNCTIONS[function.__name__] = function
    return function


def define(
    definition: Callable[..., Any],
    kernel: Kernel | None,
    derivative: Derivative | None,
    exposure: Exposure,
    *,
    node: str | None = None,
    is_flat: bool = False,
    synonyms: Mapping[str, str] | None = None,
    namespace: str = BUILT_IN,
) -> Op:
    """What all the decorators come down to. With no derivative at all, autograd falls through to `kernel`."""
    name = exposure.get("name", definition.__name__)
    writes, is_public = name.endswith("_"), not name.startswith("_")
    op = OperatorEntry(name, lambda: schema.parse(name, definition, synonyms), kernel, namespace, derivative is None)
    if derivative is not None:
        node = node or "".join(word.capitalize() for word in name.split("_")) + "Backward0"
        op.register_wrapper(DispatchKey.Autograd, AutogradKernel(lambda: op.schema, derivative, node, writes, is_flat))
    entry: Any = entry_points.function_entry(
        op, write_out if exposure.get("out") else None, exposure.get("accumulates", False)
    )
    doc = definition.__doc__
    if writes and doc and "place" not in doc:
        doc = f"In place: {doc}"
    entry.__doc__, entry.__module__, entry.__wrapped__, entry._op = doc, definition.__module__, definition, op
    entry.__signature__ = signatures.of_op(op, exposure.get("out", False))
    op.entry = entry
    first = next(iter(definition.__annotations__.values()))
    starts_with_tensor = (synonyms or {}).get(first, first) in ("Tensor", "Tensor | Number")
    for public_name in (name, *exposure.get("aliases", ())):
        if exposure.get("function", is_public and not writes):
            FUNCTIONS[public_name] = entry
        if exposure.get("method", is_public and starts_with_tensor):
            setattr(Tensor, public_name, entry)
    return entry


def composite(**exposure: Unpack[Exposure]) -> Decorator:
    """An op written in other ops. It is differentiable, and runs on every device, because they are and do."""
    return lambda definition: define(definition, codegen.all_positional(definition), None, exposure)


def primitive(
    derivative: Derivative | None = None,
    *,
    node: str | None = None,
    is_flat: bool = False,
    **exposure: Unpack[Exposure],
) -> Decorator:
    """An op that autograd does not look into. See `autograd.recording` for `derivative` and `is_flat`.

    With no derivative, its results never require grad.
    """
    return lambda definition: define(
        definition, codegen.all_positional(definition), derivative or {}, exposure, node=node, is_flat=is_flat
    )


def view(derivative: Derivative, *, node: str | None = None, **exposure: Unpack[Exposure]) -> Decorator:
    """A view that starts where its input does, written as a function from the input's spec to its own."""

    def decorate(definition: Callable[..., Any]) -> Op:
        def build(namespace: dict[str, Any]) -> Any:
            namespace.update(plan=planned(codegen.all_positional(definition)), view_of=view_of)
            rest = "".join(f", {name}" for name in list(definition.__annotations__)[1:-1])
            lines = [f"def kernel(input{rest}):", f"    return view_of(input, plan(input._spec{rest}))"]
            return codegen.generate(f"{definition.__name__} kernel", lines, namespace)

        kernel = codegen.on_first_call(definition.__name__, build)
        op: Any = define(definition, kernel, derivative, exposure, node=node, is_flat=True, synonyms={"Spec": "Tensor"})
        op._op.register_wrapper(DispatchKey.Conjugate, fallthrough)
        return op

    return decorate


def python_operator(name: str, op: Any, *, reflected: bool = False) -> None:
    """Make an op the Tensor method `__name__`."""
    entry: Any = entry_points.operator_entry(op._op, f"__{name}__", reflected)
    entry.__doc__ = f"`{op.__name__}`, with the operands swapped." if reflected else op.__doc__
    entry.__signature__ = signatures.of_operator(op._op, reflected)
    setattr(Tensor, f"__{name}__", entry)


def unsupported(op: str, **arguments: tuple[Any, Any]) -> None:
    """Raise for any argument, given as (value, the one value that works), that asks for something else."""
    for name, (value, supported) in arguments.items():
        if value != supported:
            raise not_supported(f"{op}(): {name}={value!r}")
