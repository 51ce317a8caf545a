"""Decorators that turn one definition into an op: its schema, table entry, entry points and autograd node.

A definition's signature is the op's schema (see `core.schema`), and its docstring the op's documentation. A name that
starts with an underscore, or ends in `_backward` or in an overload's name, is not exported. One that ends with an
underscore writes to its first argument, and is a method only. All others are a top-level function, and a method too if
they start with a tensor.

Note [The op contract]
1. Only a primitive's kernel reads a tensor's address. Composites and derivatives call ops, so a fused backward is one.
2. A primitive returns all that it makes, and declares all that it writes.
3. A primitive has ATen's name, overloads and arguments where ATen has it. A fused one that ATen lacks has a
   `decomposition`. So a dispatch mode sees the same ops on every device, in and out of grad mode.
4. Facts about an op stand in its decorator, and are read from its `OperatorEntry`.
5. A tuned kernel registers itself for a device, and may decline. The definition is the default kernel for the rest.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

from numtorch import dtypes
from numtorch.aten.define import signatures
from numtorch.aten.define.out import call_with_options
from numtorch.aten.define.precision import in_float32
from numtorch.autograd.grad_mode import may_be_differentiated
from numtorch.autograd.recomputing import recompute_when_small
from numtorch.autograd.recording import AutogradKernel, Derivative
from numtorch.autograd.renaming import Naming, Renaming
from numtorch.autograd.saving_rules import Condition, keep_constants, save_copies
from numtorch.autograd.tangents import JvpRule
from numtorch.core import DispatchKey, MemoryFormat, Out, Tag, codegen, interception, planned, schema
from numtorch.core.batching import BatchingRule
from numtorch.core.dispatcher import BUILT_IN, OPERATORS, Kernel, OperatorEntry, fallthrough
from numtorch.core.entry_points import EntryPoint, Style
from numtorch.core.interception import Audience
from numtorch.core.pytree import tensors_in
from numtorch.core.return_types import FIELDS
from numtorch.core.schema import Schema
from numtorch.core.tensor import Tensor, tensor_method, view_of
from numtorch.errors import not_supported

Op = Callable[..., Any]
Decorator = Callable[[Callable[..., Any]], Op]

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # what `numtorch` exports
FUNCTIONAL: Any = {"function": False, "method": False}  # for an op that only a module such as nn.functional exports
VIEW: Any = {"tags": {Tag.view}, "is_flat": True}
RANDOM: Any = {"tags": {Tag.nondeterministic_seeded}}
_NEVER_REPLAYED = {Tag.nondeterministic_seeded, Tag.host, Tag.dynamic_output_shape, Tag.data_dependent_output}
IMPLICIT: Any = object()  # as a derivative: autograd follows the ops of the default kernel


class Options(TypedDict, total=False):
    name: str  # where it is not the definition's
    function: bool
    method: bool
    aliases: tuple[str, ...]
    overloads: str  # see `core.overloads`
    older_forms: str  # see `core.older_forms`
    tags: set[Tag]
    writes: tuple[str, ...]  # beside the first argument of an in-place op
    out: Out | bool  # True is `Out.CASTS`
    fields: str  # of a named tuple of its results
    in_place: bool | str  # whether there is also `name_`; "function" or "method" says what that is
    decomposition: Kernel  # it may give NotImplemented
    node: Naming | bool  # the name of the result's `grad_fn`. With True, a composite's is named as a primitive's is.
    is_flat: bool  # its kernels call no other op, so autograd need not be turned off around them
    has_replays: bool  # see `core.replay`. By default, if it is neither flat nor in place.
    saves_copies: tuple[str, ...]  # of these arguments, which PyTorch does not save, so a program may overwrite them
    recomputes: bool  # see `autograd.recomputing`
    batching: BatchingRule  # see `batching`, where tags bring none
    jvp: JvpRule  # see `autograd.tangents`
    is_linear: Condition | bool  # it saves only constants, so a second backward pass may cross it


def export(function: Any = None, *, audience: Audience = Audience.ALL) -> Any:
    """Make a plain function a top-level name."""
    if function is None:
        return functools.partial(export, audience=audience)
    FUNCTIONS[function.__name__] = function
    interception.register(function, audience)
    return function


def generated_kernel(name: str, body: Callable[[Schema], list[str]], **names: Any) -> Kernel:
    """A kernel for the op of this name, whose source is `body(schema)` and whose globals are `names`."""

    def build(namespace: dict[str, Any]) -> Any:
        namespace.update(names)
        signature = OPERATORS[name].schema
        lines = [f"def kernel({signature.names}):", *codegen.indent(body(signature))]
        return codegen.generate(f"{name} kernel", lines, namespace)

    return codegen.on_first_call(name, build)


def _implicit_autograd(op: OperatorEntry, default: Kernel, below: Kernel) -> Kernel:
    tests = [
        f"any(x.requires_grad for x in tensors_in({each.name}))"
        if each.is_list
        else f"(isinstance({each.name}, Tensor) and {each.name}.requires_grad)"
        for each in op.schema.arguments
        if each.kind is not schema.Kind.VALUE
    ]
    lines = [
        f"def kernel({op.schema.names}):",
        f"    return (default if {' or '.join(tests)} else below)({op.schema.names})",
    ]
    names: dict[str, Any] = {"default": default, "below": below, "Tensor": Tensor, "tensors_in": tensors_in}
    return codegen.generate(f"implicit autograd {op.name}", lines, names)


def _register_autograd(op: OperatorEntry, derivative: Derivative | None, options: Options, default: Any) -> None:
    own_name, node = op.base_name.title().replace("_", "") + "Backward0", options.get("node")
    if derivative is IMPLICIT:
        op.implicit_kernel = default
        op.register_wrapper(DispatchKey.Autograd, functools.partial(_implicit_autograd, op, default))
    elif derivative is not None:
        name = node if isinstance(node, str) else own_name
        op.register_wrapper(DispatchKey.Autograd, AutogradKernel(op, derivative, name, options.get("is_flat", False)))
    if options.get("recomputes"):
        recompute_when_small(op, own_name)
    if "saves_copies" in options:
        save_copies(op, options["saves_copies"])
    if is_linear := options.get("is_linear"):
        keep_constants(op, None if isinstance(is_linear, bool) else is_linear)
    if callable(node) or (node and (derivative is None or derivative is IMPLICIT)):
        Renaming(op, own_name if isinstance(node, bool) else node)


def _entry_point(op: OperatorEntry, name: str, style: Style, definition: Any) -> Any:
    options = ("out",) * (op.out is not None) + ("requires_grad",) * (Tag.factory in op.tags)
    entry: Any = EntryPoint(op, name, style, lambda: entry, options, call_with_options).function()
    doc = definition.__doc__
    entry.__doc__ = f"In place: {doc}" if name.endswith("_") and doc and "place" not in doc else doc
    entry.__module__, entry.__wrapped__, entry.__signature__ = definition.__module__, definition, signatures.of_op(op)
    return entry


def define(
    definition: Callable[..., Any],
    kernel: Kernel | None,
    derivative: Derivative | None,
    options: Options,
    read_schema: Callable[[str], Schema] | None = None,
    namespace: str = BUILT_IN,
) -> Any:
    """What all the decorators come down to. With no derivative at all, the op is a composite."""
    name = options.get("name", definition.__name__)
    base, read = name.partition(".")[0], read_schema or functools.partial(schema.parse, function=definition)
    op = OperatorEntry(name, functools.partial(read, base), kernel, namespace, derivative is None)
    first, annotation = next(iter(definition.__annotations__.items()))
    writes, out = base.endswith("_"), options.get("out", False)
    op.tags, op.writes = frozenset(options.get("tags", ())), (first,) * writes + options.get("writes", ())
    op.out = out if isinstance(out, Out) else Out.CASTS if out else None
    op.overloads, op.decomposition = options.get("overloads", ""), options.get("decomposition")
    op.batching_rule, op.jvp_rule = options.get("batching"), options.get("jvp")
    op.older_forms = options.get("older_forms", "")
    is_several_steps = not (options.get("is_flat") or op.writes or op.tags & _NEVER_REPLAYED)
    op.has_replays = namespace == BUILT_IN and options.get("has_replays", is_several_steps)
    if "fields" in options:
        op.fields = FIELDS[base] = options["fields"]
    if op.tags & {Tag.view, Tag.reads_math_bits}:
        op.register_wrapper(DispatchKey.Conjugate, fallthrough)
    _register_autograd(op, derivative, options, codegen.all_positional(definition) if derivative is IMPLICIT else None)

    public_names = (base,) * (name == base) + options.get("aliases", ())
    is_public = bool(public_names) and not name.startswith("_") and not base.endswith("_backward")
    is_function = options.get("function", is_public and not writes)
    is_method = options.get("method", is_public and annotation.startswith(("Tensor", "Scalar", "Spec")))
    entries = []
    for public_name in public_names:
        if is_function:
            FUNCTIONS[public_name] = _entry_point(op, public_name, Style.PUBLIC, definition)
            entries.append(FUNCTIONS[public_name])
        if is_method:
            entries.append(tensor_method(_entry_point(op, public_name, Style.PUBLIC, definition)))
    style = Style.PUBLIC if is_public else Style.PRIVATE
    op.entry = entries[0] if entries else _entry_point(op, base, style, definition)
    if options.get("in_place"):
        _define_in_place(op, definition, options)
    return op.entry


def in_place_options(name: str, options: Options, is_function: bool) -> Options:
    """The options of `name_`, from those of `name`."""
    base, dot, overload = name.partition(".")
    own: Any = {
        key: value for key, value in options.items() if key not in ("out", "in_place", "decomposition", "has_replays")
    }
    own.update(name=f"{base}_{dot}{overload}", aliases=tuple(f"{alias}_" for alias in options.get("aliases", ())))
    is_callable = re.compile(r"(?!\w*out\b|\w+\(\w+: Number)").match  # it has no `out`, and writes to a tensor
    own["overloads"] = "; ".join(filter(is_callable, options.get("overloads", "").split("; ")))
    return own | {"function": is_function}


def _stored(op: str, input: Tensor, result: Tensor) -> Tensor:
    if result.shape != input.shape or not dtypes.can_cast(result.dtype, input.dtype):
        raise RuntimeError(f"{op}(): a result of {result._spec} cannot be stored in {input._spec}")
    return input.copy_(result)


def _define_in_place(op: OperatorEntry, definition: Any, options: Options) -> None:
    """`name_` stores what `name` gives. That gets a copy under autograd, because it may save its input."""
    own = in_place_options(op.name, options, options["in_place"] == "function")
    own.pop("node", None)
    kernel = generated_kernel(
        own["name"],
        lambda s: [
            f"return stored({s.name!r}, input, op(input.clone() if may_be_differentiated(input) else input, {s.call}))"
        ],
        op=op.entry,
        stored=_stored,
        may_be_differentiated=may_be_differentiated,
    )
    vars(op.entry)["in_place"] = define(definition, kernel, None, own)


def out_of_place(op: Any, memory_format: MemoryFormat | None = None, **options: Unpack[Options]) -> Op:
    """Define the composite `name`, which runs the in-place op `name_` on a copy."""
    name = op._op.base_name.removesuffix("_")
    kernel = generated_kernel(
        name, lambda s: [f"return op(input.clone(memory_format=layout), {s.call})"], op=op, layout=memory_format
    )
    entry = define(op.__wrapped__, kernel, None, {"name": name, "overloads": op._op.overloads, **options})
    for each in (entry, vars(Tensor).get(name, entry)):
        each.__doc__ = f"`{name}_` on a copy."
    return entry


def composite(*, widens_halves: bool = False, **options: Unpack[Options]) -> Decorator:
    """An op written in other ops. It is differentiable, and runs on every device, because they are and do.

    If it `widens_halves`, those are computed in float32, and only the result is rounded.
    """

    def decorate(definition: Callable[..., Any]) -> Op:
        kernel = codegen.all_positional(definition)
        return define(definition, functools.partial(in_float32, kernel) if widens_halves else kernel, None, options)

    return decorate


def primitive(derivative: Derivative | None = None, **options: Unpack[Options]) -> Decorator:
    """An op that autograd and dispatch modes do not look into. See `autograd.recording` for `derivative`.

    With no derivative, its results never require grad.
    """
    return lambda definition: define(definition, codegen.all_positional(definition), derivative or {}, options)


def from_specs(definition: Callable[..., Any], result: str = "Spec") -> Callable[[str], Schema]:
    """A `read_schema` for a definition that takes the spec of a tensor and returns some other `result`."""
    return functools.partial(schema.parse, function=definition, synonyms={"Spec": "Tensor", result: "Tensor"})


def view(derivative: Derivative, **options: Unpack[Options]) -> Decorator:
    """A view that starts where its input does, written as a function from the input's spec to its own."""

    def decorate(definition: Callable[..., Any]) -> Op:
        kernel = generated_kernel(
            options.get("name", definition.__name__),
            lambda s: [f"return view_of(input, plan({s.names.replace('input', 'input._spec', 1)}))"],
            plan=planned(codegen.all_positional(definition)),
            view_of=view_of,
        )
        return define(definition, kernel, derivative, VIEW | options, from_specs(definition))

    return decorate


# A handler is told of these operators as the op's method, and of the others as themselves.
_AS_METHODS = """
add radd iadd sub isub mul rmul imul truediv itruediv ifloordiv mod imod pow ipow matmul rand ror rxor ne lt le gt ge
neg abs pos
"""


def python_operator(name: str, op: Any, *, reflected: bool = False) -> None:
    """Make an op the Tensor method `__name__`."""
    method = op._op.base_name if name in _AS_METHODS.split() else f"__{name}__"
    style = Style.REFLECTED if reflected else Style.OPERATOR
    entry = tensor_method(EntryPoint(op._op, f"__{name}__", style, lambda: getattr(Tensor, method)).function())
    entry.__doc__ = f"`{op.__name__}`, with the operands swapped." if reflected else op.__doc__
    entry.__signature__ = signatures.of_operator(op._op, reflected)


def unsupported(op: str, **arguments: tuple[Any, Any]) -> None:
    """Raise for any argument, given as (value, the one value that works), that asks for something else."""
    for name, (value, supported) in arguments.items():
        if value != supported:
            raise not_supported(f"{op}(): {name}={value!r}")
