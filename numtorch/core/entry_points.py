"""The functions that users call, generated from an op's schema.

One converts its arguments, gathers their dispatch keys, and calls the kernel in the op's table. For `mul`, in essence:

    def mul(input, other):
        state = local.keys
        keys = state.included
        if type(input) not in NUMBERS: keys |= input._keys
        if type(other) not in NUMBERS: keys |= other._keys
        return table[keys & state.allowed](input, other)

Whatever does not fit that goes to `_call_slowly`. A public entry point takes its keywords as a dict, so that it can
still tell there how it was called: see Note [Function handlers].
"""

from __future__ import annotations

import enum
import functools
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch import dtypes
from numtorch.core import codegen, numpy_exchange, older_forms
from numtorch.core.device import as_device
from numtorch.core.dispatch_keys import FUNCTION, local
from numtorch.core.dispatcher import OPERATORS, OperatorEntry
from numtorch.core.overloads import as_aten_call
from numtorch.core.overrides import call_handlers, handler_of, has_mode, overriding
from numtorch.core.return_types import named_results
from numtorch.core.schema import REQUIRED, Argument, Kind, Schema
from numtorch.core.shapes import Symbolic, as_int, as_ints
from numtorch.core.tensor import Tensor

NUMBERS = frozenset(dtypes.OF_NUMBER)
_PLAIN_NUMBERS: dict[type, Any] = {bool: bool, numbers.Integral: int, numbers.Real: float, numbers.Complex: complex}
NUMPY_NAMES = {"dim": "axis", "keepdim": "keepdims"}
_RARE_NAMES = {
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
    "axis0": "dim0",
    "axis1": "dim1",
}  # NumPy's too
_NOTHING = type("nothing", (), {})()  # for an argument that was left out


def as_number(value: Any) -> Any:
    """A Python number from anything that stands for one: a NumPy scalar, an IntEnum, a one-element tensor."""
    if hasattr(value, "item") and getattr(value, "ndim", 1) == 0:
        value = value.item()
    for kind, plain in _PLAIN_NUMBERS.items():
        if isinstance(value, kind):
            return plain(value)
    if isinstance(value, Symbolic):  # export's
        return value
    raise TypeError


def _is_tensor_like(value: Any) -> bool:
    return isinstance(value, Tensor) or handler_of(type(value)) is not None


def _as_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor) and not _is_tensor_like(value):
        raise TypeError
    return value


def _as_operand(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        return numpy_exchange.from_numpy(value.copy())
    if isinstance(value, Symbolic) and local.keys.levels and not local.keys.levels[-1].is_tracer:
        return OPERATORS["full"].entry((), value)  # a transform inside `export` knows only tensors and plain numbers
    return value if _is_tensor_like(value) else as_number(value)


def _as_tensors(values: Any, has_gaps: bool = False) -> tuple[Any, ...]:
    return tuple(None if each is None and has_gaps else _as_tensor(each) for each in _as_list(values))


def _as_list(values: Any) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise TypeError
    return list(values)


def _as_dims(value: Any) -> tuple[int, ...]:
    return as_ints(value) if isinstance(value, list | tuple) else (as_int(value),)


# For each annotation: when an argument needs no converting, how to convert it, and what to call it in an error.
_CONVERSIONS: dict[str, tuple[str, Callable[[Any], Any], str]] = {
    "int": ("type({}) is int", as_int, "an int"),
    "float": ("type({}) is float", lambda value: float(as_number(value)), "a float"),
    "bool": ("type({}) is bool", lambda value: bool(operator.index(value)), "a bool"),
    "Number": ("type({}) in NUMBERS", as_number, "a number"),
    "Dims": ("", _as_dims, "an int or a tuple of ints"),
    "Sizes": ("", _as_dims, "a tuple of ints"),
    "DType": ("type({}) is DType", dtypes.as_dtype, "a dtype"),
    "Device": ("False", as_device, "a device"),
    "list": ("False", _as_list, "a list"),
    "Sequence[bool]": ("type({}) is tuple", lambda values: tuple(map(bool, values)), "a list of bools"),
    # The tensors in these are converted only after reading `_keys` has failed.
    Kind.TENSORS.value: ("type({}) is tuple", _as_tensors, "a list or tuple of Tensors"),
    Kind.INDICES.value: ("type({}) is tuple", lambda values: _as_tensors(values, True), "a list or tuple of Tensors"),
    Kind.TENSOR.value: ("", _as_tensor, "a Tensor"),
    Kind.OPERAND.value: ("", _as_operand, "a Tensor or a number"),
}


def _convert(op: str, argument: Argument, value: Any) -> Any:
    if value is _NOTHING:
        raise TypeError(f"{op}() missing required argument '{argument.name}'")
    if argument.type.startswith("int["):  # in a user's schema, one int stands for that many
        value = [value] * int(argument.type[4:-1]) if isinstance(value, int) else value
        argument = argument._replace(type="list")
    if argument.type not in _CONVERSIONS:
        return value
    _, convert, wanted = _CONVERSIONS[argument.type]
    try:
        return None if value is None and argument.is_optional else convert(value)
    except TypeError:
        got = type(value).__name__
        if isinstance(value, list | tuple):
            got += f" of {', '.join(dict.fromkeys(type(item).__name__ for item in value))}"
        raise TypeError(f"{op}(): argument '{argument.name}' must be {wanted}, not {got}") from None


def _keys_of(value: Any) -> int:
    if isinstance(value, list | tuple):
        return functools.reduce(operator.or_, map(_keys_of, value), 0)
    return value._keys if isinstance(value, Tensor) else FUNCTION * _is_tensor_like(value)


def general_entry(op: OperatorEntry) -> Callable[..., Any]:
    """An entry point that is not generated, for an op whose schema is a user's text."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        pairs = zip(op.schema.arguments, op.schema.bind(args, kwargs), strict=True)
        values = [_convert(op.name, argument, value) for argument, value in pairs]
        state = local.keys
        return op.redispatch((state.included | _keys_of(values)) & state.allowed, *values)

    entry.__name__ = entry.__qualname__ = op.name
    return entry


def spread_argument(schema: Schema) -> Argument | None:
    positional = [
        argument for argument in schema.arguments if not argument.is_keyword_only and argument.kind is not Kind.TENSOR
    ]
    return positional[0] if len(positional) == 1 and positional[0].type == "Sizes" else None


class Style(enum.Enum):
    PUBLIC = "a function or a method"
    PRIVATE = "for other ops to call"
    OPERATOR = "the required arguments only, and NotImplemented for a foreign operand"
    REFLECTED = "an operator with its operands swapped"


class EntryPoint(NamedTuple):
    op: OperatorEntry
    name: str
    style: Style
    handled_as: Callable[[], Any]  # gives the function that `__torch_function__` is told of
    options: tuple[str, ...] = ()  # the keywords that are no arguments of the op, such as `out`
    call_with_options: Any = None  # (op, keys, arguments, **options)

    def function(self) -> Any:
        entry: Any = codegen.on_first_call(self.name, self._generate)
        entry._op = self.op
        return entry

    def _parameters(self) -> list[Argument]:
        """The arguments that a call may give by position, in its order."""
        arguments = [each for each in self.op.schema.arguments if not each.is_keyword_only]
        if self.style in (Style.PUBLIC, Style.PRIVATE):
            return arguments
        return [each for each in arguments if each.default is REQUIRED][:: -1 if self.style is Style.REFLECTED else 1]

    def _generate(self, namespace: dict[str, Any]) -> Any:
        op, arguments = self.op, self.op.schema.arguments
        namespace.update(op=op, table=op.table, local=local, NUMBERS=NUMBERS, DType=dtypes.DType, nothing=_NOTHING)
        namespace.update(as_index=operator.index, call_slowly=self._call_slowly, table_for=self._table_for)
        namespace["call_older"] = self._call_older
        namespace["convert"] = lambda number, value: _convert(op.base_name, arguments[number], value)
        for number, each in enumerate(arguments):
            if each.default is not REQUIRED:
                namespace[f"default{number}"] = _convert(op.base_name, each, each.default)
        header, lines, given = self._public_binding() if self.style is Style.PUBLIC else self._plain_binding()
        values = []
        for number, each in enumerate(arguments):
            is_passed = self.style in (Style.PUBLIC, Style.PRIVATE) or each.default is REQUIRED
            conversion = _conversion_lines(number, each, self.style is Style.PUBLIC) if is_passed else []
            lines += conversion
            values.append(f"_{number}" if conversion else each.name if is_passed else f"default{number}")
        gathering = (_key_line(*pair) for pair in zip(arguments, values, strict=True) if pair[1][:7] != "default")
        listed = "".join(f"{value}, " for value in values)
        if op.fields:
            namespace.update(new_tuple=tuple.__new__, results=named_results(op.base_name))
        lines += [
            "state = local.keys",
            "keys = state.included",
            "try:",
            *codegen.indent(filter(None, gathering)),
            f"    kernel = {'kernels' if self.style is Style.PUBLIC else 'table'}[keys & state.allowed]",
            "except (KeyError, AttributeError):",
            "    kernel = None",
            f"if kernel is None: return call_slowly(({listed}), {given})",
            f"return new_tuple(results, kernel({listed}))" if op.fields else f"return kernel({listed})",
        ]
        return codegen.generate(self.name, [f"def {self.name}({header}):", *codegen.indent(lines)], namespace)

    def _plain_binding(self) -> tuple[str, list[str], str]:
        """The parameters, the lines that bind them, and the source of the call as it was made."""
        if self.style is not Style.PRIVATE:
            names = "".join(f"{each.name}, " for each in self._parameters())
            return names, [], f"({names}), {{}}"
        numbered = enumerate(self.op.schema.arguments)
        declared = [each.name if each.default is REQUIRED else f"{each.name}=default{n}" for n, each in numbered]
        if len(declared) > (count := len(self._parameters())):
            declared.insert(count, "*")
        return ", ".join(declared), [], "(), {}"

    def _public_binding(self) -> tuple[str, list[str], str]:
        arguments, spread = self.op.schema.arguments, spread_argument(self.op.schema)
        placed = [each.name for each in self._parameters() if each is not spread]
        header = [f"{name}=nothing" for name in placed] + ["/"] * bool(placed) + ["*spread"] * bool(spread)
        lines = [f"{each.name} = nothing" for each in arguments if each.is_keyword_only]
        if self.op.older_forms and self.name == self.op.base_name:
            header.append("*older")
            lines.append(f"if older: return call_older(({', '.join(placed)}, *older), named)")
        if spread:
            lines.append(f"{spread.name} = spread[0] if len(spread) == 1 else spread or nothing")
        lines += ["kernels = table", "if named:", "    for keyword in named:"]
        likeliest_first = sorted(arguments, key=lambda each: each.kind is Kind.TENSOR)
        keywords = [(each.name, each.name) for each in likeliest_first]
        keywords += [(NUMPY_NAMES[each.name], each.name) for each in arguments if each.name in NUMPY_NAMES]
        keywords += self._rare_keywords().items()
        for keyword, name in keywords:
            lines.append(f"        if keyword == {keyword!r} and {name} is nothing: {name} = named[keyword]; continue")
        lines.append("        kernels = table_for(kernels, keyword, named[keyword])")
        given = "".join(f"{name}, " for name in placed + ["*spread"] * bool(spread))
        return ", ".join([*header, "**named"]), lines, f"({given}), named"

    def _rare_keywords(self) -> dict[str, str]:
        own = {each.name for each in self.op.schema.arguments}
        return {keyword: name for keyword, name in _RARE_NAMES.items() if name in own and keyword not in own}

    def _call_older(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        args, kwargs = older_forms.rearranged(self.name, self.op.older_forms, self.op.schema, given, named)
        return self.handled_as()(*args, **kwargs)

    def _table_for(self, table: Any, keyword: str, value: Any) -> Any:
        """An option that is in use empties the table, which leads to the slow path."""
        if keyword not in self.options:
            is_known = any(keyword in (each.name, NUMPY_NAMES.get(each.name)) for each in self.op.schema.arguments)
            problem = "multiple values for" if is_known else "an unexpected keyword"
            raise TypeError(f"{self.name}() got {problem} argument {keyword!r}")
        return table if value is None or value is False else {}

    def _call_slowly(self, arguments: tuple[Any, ...], given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """For new keys, handlers, options, operands such as NumPy scalars, and what is no operand at all."""
        op, values = self.op, list(arguments)
        options = {name: named[name] for name in self.options if name in named}
        keys = local.keys.included
        for number, argument in enumerate(op.schema.arguments):
            if argument.kind is not Kind.VALUE:
                try:
                    values[number] = _convert(op.base_name, argument, values[number])
                except TypeError:
                    if self.style in (Style.OPERATOR, Style.REFLECTED):
                        return NotImplemented
                    raise
                keys |= _keys_of(values[number])
        is_wanted = (keys | _keys_of(options.get("out"))) & FUNCTION
        if is_wanted and ((overriders := overriding((*values, options.get("out")))) or has_mode()):
            if self.style is Style.PRIVATE:
                overload, args, kwargs = as_aten_call(op, values)
                return call_handlers(overload, overriders, args, kwargs)
            named = {self._rare_keywords().get(keyword, keyword): value for keyword, value in named.items()}
            return call_handlers(self.handled_as(), overriders, self._by_position(given, named), named)
        keys &= local.keys.allowed
        result = self.call_with_options(op, keys, values, **options) if options else op.lookup(keys)(*values)
        return named_results(op.base_name)._make(result) if op.fields else result

    def _by_position(self, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """`given` without the parameters that got their values from keywords, or got none."""
        for place, (argument, value) in enumerate(zip(self._parameters(), given, strict=False)):
            if value is _NOTHING or argument.name in named or NUMPY_NAMES.get(argument.name) in named:
                return given[:place]
        return given


def _conversion_lines(number: int, argument: Argument, may_be_nothing: bool) -> list[str]:
    """Source that sets `_<number>` to the argument in the kernel's form. None is needed if it always has that form."""
    name, has_default = argument.name, may_be_nothing and argument.default is not REQUIRED
    cases = [(f"{name} is nothing", f"default{number}")] * has_default
    converted = f"convert({number}, {name})"
    if test := _CONVERSIONS.get(argument.type, ("",))[0]:
        cases += [(test.format(name), name), *[(f"{name} is None", "None")] * argument.is_optional]
        cases += [(f"type({name}) is list", f"tuple({name})")] * argument.is_list
        otherwise = [f"_{number} = {converted}"]
    elif argument.type in ("Sizes", "Dims"):  # inline, because views and reductions are called often
        cases += [(f"type({name}) is int", f"({name},)"), *[(f"{name} is None", "None")] * argument.is_optional]
        otherwise = [f"try: _{number} = tuple(map(as_index, {name}))", f"except TypeError: _{number} = {converted}"]
    else:
        if may_be_nothing and not has_default and argument.kind is Kind.VALUE:
            cases.append((f"{name} is nothing", converted))
        otherwise = [f"_{number} = {name}"]
    lines = [f"{'elif' if place else 'if'} {test}: _{number} = {value}" for place, (test, value) in enumerate(cases)]
    return [*lines, "else:", *codegen.indent(otherwise)] if cases else []


def _key_line(argument: Argument, value: str) -> str | None:
    if argument.is_list:
        return f"for each in {value} or (): keys |= " + (
            "each._keys" if argument.kind is Kind.TENSORS else "0 if each is None else each._keys"
        )
    tests = [f"{value} is not None"] * argument.is_optional
    tests += [f"type({value}) not in NUMBERS"] * (argument.kind is Kind.OPERAND)
    return None if argument.kind is Kind.VALUE else f"if {' and '.join(tests) or True}: keys |= {value}._keys"
