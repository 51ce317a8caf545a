"""The functions that users call, generated from an op's schema.

One parses its arguments, gathers their dispatch keys, and calls the kernel in the op's table. For `mul`, in essence:

    def mul(input, other):
        state = local.keys
        keys = state.included
        if type(input) not in NUMBERS: keys |= input._keys
        if type(other) not in NUMBERS: keys |= other._keys
        return table[keys & state.allowed](input, other)
"""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.core import codegen, numpy_exchange
from numtorch.core.device import as_device
from numtorch.core.dispatch_keys import AUTOCAST, FUNCTION, local, local_keys
from numtorch.core.dispatcher import OperatorEntry
from numtorch.core.schema import REQUIRED, Argument, Kind, Schema
from numtorch.core.shapes import as_int, as_ints
from numtorch.core.tensor import Tensor

NUMBERS = frozenset(dtypes.OF_NUMBER)
_PLAIN_NUMBERS: dict[type, Any] = {bool: bool, numbers.Integral: int, numbers.Real: float, numbers.Complex: complex}
NUMPY_NAMES = {"dim": "axis", "keepdim": "keepdims"}
_NOTHING = type("nothing", (), {})()  # for a required argument that was left out; no conversion accepts it


def as_number(value: Any) -> Any:
    """A Python number from anything that stands for one: a NumPy scalar, an IntEnum, a one-element tensor."""
    if hasattr(value, "item") and getattr(value, "ndim", 1) == 0:
        value = value.item()
    for kind, plain in _PLAIN_NUMBERS.items():
        if isinstance(value, kind):
            return plain(value)
    raise TypeError


def _is_tensor_like(value: Any) -> bool:
    return isinstance(value, Tensor) or hasattr(type(value), "__torch_function__")


def _as_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor) and not _is_tensor_like(value):
        raise TypeError
    return value


def _as_operand(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        return numpy_exchange.from_numpy(value.copy())
    return value if _is_tensor_like(value) else as_number(value)


def _as_tensors(values: Any) -> tuple[Tensor, ...]:
    if not isinstance(values, list | tuple):
        raise TypeError
    return tuple(map(_as_tensor, values))


def _as_list(values: Any) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise TypeError
    return list(values)


def _as_dims(value: Any) -> tuple[int, ...]:
    return as_ints(value) if isinstance(value, list | tuple) else (as_int(value),)


# For each annotation: when an argument needs converting, how, and what to call it in an error.
_CONVERSIONS: dict[str, tuple[str, Callable[[Any], Any], str]] = {
    "int": ("type({}) is not int", as_int, "an int"),
    "float": ("type({}) is not float", lambda value: float(as_number(value)), "a float"),
    "bool": ("type({}) is not bool", lambda value: bool(operator.index(value)), "a bool"),
    "Number": ("type({}) not in NUMBERS", as_number, "a number"),
    "Dims": ("True", _as_dims, "an int or a tuple of ints"),
    "Sizes": ("True", _as_dims, "a tuple of ints"),
    "DType": ("type({}) is not DType", dtypes.as_dtype, "a dtype"),
    "Device": ("True", as_device, "a device"),
    "list": ("True", _as_list, "a list"),
    # These are converted only after reading `_keys` has failed, or for a list, if it is of another type.
    Kind.TENSORS.value: ("type({}) is not tuple", _as_tensors, "a list or tuple of Tensors"),
    Kind.TENSOR.value: ("", _as_tensor, "a Tensor"),
    Kind.OPERAND.value: ("", _as_operand, "a Tensor or a number"),
}


def _convert(op: str, argument: Argument, value: Any) -> Any:
    _, convert, wanted = _CONVERSIONS[argument.type]
    try:
        return None if value is None and argument.is_optional else convert(value)
    except TypeError:
        got = type(value).__name__
        if isinstance(value, list | tuple):
            got += f" of {', '.join(dict.fromkeys(type(item).__name__ for item in value))}"
        raise TypeError(f"{op}(): argument '{argument.name}' must be {wanted}, not {got}") from None


def _call_with_converted(op: OperatorEntry, refusal: Any, *values: Any) -> Any:
    """The slow way in, for operands such as NumPy scalars and for the error when one is no operand at all."""
    state, converted = local.keys, []
    keys = state.included
    for argument, value in zip(op.schema.arguments, values, strict=True):
        if argument.kind is not Kind.VALUE:
            try:
                value = _convert(op.name, argument, value)
            except TypeError:
                if refusal is NotImplemented:
                    return NotImplemented
                raise
        keys |= 0 if argument.kind is Kind.VALUE else _keys_of(value)
        converted.append(value)
    return op.redispatch(keys & state.allowed, *converted)


def _keys_of(value: Any) -> int:
    if isinstance(value, list | tuple):
        return functools.reduce(operator.or_, map(_keys_of, value), 0)
    return value._keys if isinstance(value, Tensor) else FUNCTION * _is_tensor_like(value)


def _convert_general(op: str, argument: Argument, value: Any) -> Any:
    if argument.type.startswith("int["):  # one int stands for that many
        value = [value] * int(argument.type[4:-1]) if isinstance(value, int) else value
        argument = argument._replace(type="list")
    return _convert(op, argument, value) if argument.type in _CONVERSIONS else value


def general_entry(op: OperatorEntry) -> Callable[..., Any]:
    """An entry point that is not generated, for an op whose schema is a user's text."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        pairs = zip(op.schema.arguments, op.schema.bind(args, kwargs), strict=True)
        values = [_convert_general(op.name, argument, value) for argument, value in pairs]
        state = local.keys
        return op.redispatch((state.included | _keys_of(values)) & state.allowed, *values)

    entry.__name__ = entry.__qualname__ = op.name
    return entry


def _dispatch_lines(schema: Schema) -> list[str]:
    gather = []
    for argument in schema.arguments:
        name = argument.name
        tests = [f"{name} is not None"] * argument.is_optional + [f"type({name}) not in NUMBERS"] * (
            argument.kind is Kind.OPERAND
        )
        if argument.kind is Kind.TENSORS:
            gather.append(f"for tensor in {name}: keys |= tensor._keys")
        elif argument.kind is not Kind.VALUE:
            gather.append(f"if {' and '.join(tests)}: " * bool(tests) + f"keys |= {name}._keys")
    return [
        "state = local.keys",
        "keys = state.included",
        "try:",
        *codegen.indent([*gather, "kernel = table[keys & state.allowed]"]),
        "except KeyError:",
        "    kernel = None",
        "except AttributeError:",
        "    kernel = convert_and_call",
        "if kernel is None:",
        "    kernel = op.lookup(keys & state.allowed)",
        f"return kernel({schema.names})",
    ]


def spread_argument(schema: Schema) -> Argument | None:
    positional = [
        argument for argument in schema.arguments if not argument.is_keyword_only and argument.kind is not Kind.TENSOR
    ]
    return positional[0] if len(positional) == 1 and positional[0].type == "Sizes" else None


def _required_from_dim_on(schema: Schema) -> list[str]:
    """For `axis=` to stand for a required `dim`, Python must let these be left out. Their conversions then refuse."""
    required = (argument for argument in schema.arguments if argument.default is REQUIRED)
    rest = list(itertools.dropwhile(lambda argument: argument.name != "dim", required))
    return [argument.name for argument in rest] if all(argument.type in _CONVERSIONS for argument in rest) else []


def _parsing_lines(schema: Schema, has_out: bool) -> tuple[str, list[str]]:
    """The entry point's parameters, and the lines that bring them to the kernel's form."""
    spread, keywords, lines = spread_argument(schema), [], []
    positional: list[str] = []
    may_lack = _required_from_dim_on(schema) if has_out else []  # a first keyword-only parameter would slow views
    for number, argument in enumerate(schema.arguments):
        name, convert = argument.name, f"convert(op.name, op.schema.arguments[{number}], {argument.name})"
        declared = name if argument.default is REQUIRED else f"{name}=op.schema.arguments[{number}].default"
        declared += "=nothing" * (name in may_lack)
        if argument is spread:
            keywords.append(f"{name}=None")
            lines += [
                f"if {name} is None: {name} = spread[0] if len(spread) == 1 else spread or None",
                "elif spread: raise TypeError(f'{op.name}() got multiple values for its sizes')",
            ]
        else:
            (keywords if argument.is_keyword_only else positional).append(declared)
        if name in NUMPY_NAMES and (argument.default is not REQUIRED or name in may_lack):
            keywords.append(f"{NUMPY_NAMES[name]}=None")
            lines.append(f"if {NUMPY_NAMES[name]} is not None: {name} = {NUMPY_NAMES[name]}")
        guard = f"if {name} is not None:" if argument.is_optional else None
        if argument.type in ("Sizes", "Dims"):  # inline, because views and reductions are called often
            inline = [
                f"try: {name} = ({name},) if type({name}) is int else tuple(map(as_index, {name}))",
                f"except TypeError: {name} = {convert}",
            ]
            lines += [guard, *codegen.indent(inline)] if guard else inline
        elif argument.kind is Kind.TENSORS and not argument.is_optional:
            lines.append(f"if type({name}) is not tuple: {name} = tuple({name}) if type({name}) is list else {convert}")
        elif test := _CONVERSIONS.get(argument.type, ("",))[0]:
            lines.append(
                f"if {f'{name} is not None and ' * argument.is_optional}{test.format(name)}: {name} = {convert}"
            )
    keywords += ["out=None"] * has_out
    if has_out and {"dtype", "device"} <= {argument.name for argument in schema.arguments}:  # a factory
        lines.append("if isinstance(out, Tensor): dtype, device = dtype or out.dtype, device or out.device")
    star = ["*spread"] if spread else ["*"] if keywords else []
    return ", ".join(positional + star + keywords), lines


def _fill_namespace(namespace: dict[str, Any], op: OperatorEntry, refusal: Any) -> None:
    namespace.update(op=op, table=op.table, local=local, NUMBERS=NUMBERS, DType=dtypes.DType, convert=_convert)
    namespace.update(Tensor=Tensor, as_index=operator.index, nothing=_NOTHING)
    namespace.update(convert_and_call=functools.partial(_call_with_converted, op, refusal))


def _uncast(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """With `out=`, the caller has chosen the dtype."""
    return local_keys(exclude=AUTOCAST)(kernel)


def function_entry(
    op: OperatorEntry, write_out: Callable[..., Any] | None = None, accumulates: bool = False
) -> Callable[..., Any]:
    """The op as a function. With `write_out(op name, result, out, arguments, dtype)`, it also takes `out=`."""

    def build(namespace: dict[str, Any]) -> Any:
        _fill_namespace(namespace, op, None)
        parameters, parsing = _parsing_lines(op.schema, write_out is not None)
        parsing += ["if isinstance(out, Tensor): dtype = dtype or out.dtype"] * accumulates
        *dispatch, call = _dispatch_lines(op.schema)
        if write_out:
            namespace["write_out"] = write_out
            namespace["uncast"] = _uncast
            result = f"(uncast(kernel) if keys & {AUTOCAST} else kernel)({op.schema.names})"
            asked = ", dtype" * any(argument.name == "dtype" for argument in op.schema.arguments)
            dispatch.append(
                f"if out is not None: return write_out(op.name, {result}, out, ({op.schema.names},){asked})"
            )
        return codegen.generate(
            op.name, [f"def {op.name}({parameters}):", *codegen.indent([*parsing, *dispatch, call])], namespace
        )

    return codegen.on_first_call(op.name, build)


def operator_entry(op: OperatorEntry, name: str, reflected: bool = False) -> Callable[..., Any]:
    """The op as a Python operator: its required arguments only, and NotImplemented for a foreign operand."""

    def build(namespace: dict[str, Any]) -> Any:
        required = [argument.name for argument in op.schema.arguments if argument.default is REQUIRED]
        _fill_namespace(namespace, op, NotImplemented)
        defaults = [
            f"{argument.name} = {argument.default!r}"
            for argument in op.schema.arguments
            if argument.name not in required
        ]
        header = f"def {name}({', '.join(required[::-1] if reflected else required)}):"
        return codegen.generate(name, [header, *codegen.indent([*defaults, *_dispatch_lines(op.schema)])], namespace)

    return codegen.on_first_call(name, build)
