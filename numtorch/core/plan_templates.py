"""The second level of a plan's cache: templates, which make the plan for a new shape by filling in numbers.

The planning function is run once more on traced sizes (`kernels/traced.py`). Its result is then printed as Python
that checks the guards and builds the same objects from other sizes. So no op has a second planner to keep in step.
For `x + y`, in essence:

    def fill(writes, x, y):
        (n0,) = x.shape
        if y is not x or not 2 <= n0 <= 8191: return MISS
        return x, bind(Launch(pack(kernel, 1, 0, 1, ..., n0, -(-n0 // 64) * 64, n0)))

The traced result is walked beside the plain one. What the two share is a constant, and what differs in any way that
the walk does not know leaves the plan without a template. A plan that holds tensors is one such.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType
from typing import Any

from numtorch.core import spec as specs
from numtorch.core.codegen import indent
from numtorch.core.plan_cache import MISS
from numtorch.core.shapes import Size
from numtorch.core.spec import Spec, TracedSpec
from numtorch.kernels.cpu import launch
from numtorch.kernels.scalar import Program
from numtorch.kernels.traced import SIZES, Polynomial, Trace, Traced, Unhashable, terms_of, value_of

Template = Callable[..., Any]


class Unsupported(Exception):
    """This plan cannot have a template."""


def outline(value: Any, numbers: list[int]) -> Any:
    """What is left of a plan's arguments without their sizes and strides, which go to `numbers`."""
    if isinstance(value, Spec):
        if value.kind is None:
            raise Unsupported
        numbers += value.shape + value.strides
        return value.kind
    if type(value) is int and value >= SIZES[0]:
        numbers.append(value)
        return int
    return (type(value), *(outline(each, numbers) for each in value)) if isinstance(value, tuple) else value


class _Source:
    """The lines of one generated function, in which each expression is computed once."""

    def __init__(self, trace: Trace, namespace: dict[str, Any]) -> None:
        self.trace, self.namespace = trace, namespace
        self.lines: list[str] = []
        self.objects: dict[int, str | None] = {}  # by the identity of the traced ones
        self._variables: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        if type(value) in (int, bool) or value is None:
            return repr(value)
        self.namespace[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def variable(self, expression: str) -> str:
        if expression.isidentifier() or expression.lstrip("-").isdigit():
            return expression
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self.lines)}"
            self.lines.append(f"v{len(self.lines)} = {expression}")
        return self._variables[expression]

    def fresh(self, expression: str) -> str:
        """A variable for an object that may change, so that two equal ones stay two."""
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def number(self, terms: Polynomial) -> str:
        low, high = self.trace.interval(terms)
        if low == high:
            return f"({low})" if low < 0 else str(low)
        if len(terms) == len(terms[0][0]) == terms[0][1] == 1:
            form, operands = self.trace.atoms[terms[0][0][0]]
            return self.variable(form.format(*map(self.number, operands)))
        products = (
            [str(coefficient)] * (coefficient != 1 or not atoms) + [self.number((((atom,), 1),)) for atom in atoms]
            for atoms, coefficient in terms
        )
        return self.variable(" + ".join(map(" * ".join, products)))

    def guard(self, terms: Any, low: float, high: float, known: tuple[float, float]) -> None:
        if low > known[0] or high < known[1]:
            value = terms if isinstance(terms, str) else self.number(terms)
            tests = [f"{value} < {low}"] * (low > known[0]) + [f"{value} > {high}"] * (high < known[1])
            self.lines.append(f"if {f'{value} != {low}' if low == high else ' or '.join(tests)}: return MISS")

    def all_of(self, traced: Any, plain: Any, *, are_all_needed: bool = False) -> list[str] | None:
        """An expression for each member, or None if all are constants."""
        if len(traced) != len(plain):
            raise Unsupported
        found = list(map(self.rebuilt, traced, plain))
        if are_all_needed or any(found):
            return [each or self.constant(value) for each, value in zip(found, plain, strict=True)]
        return None

    def rebuilt(self, traced: Any, plain: Any) -> str | None:
        """An expression for the object at any sizes, or None if `plain` will do for all."""
        if traced is plain:
            return None
        if isinstance(traced, Traced):
            if (type(traced.value), traced.value) != (type(plain), plain):
                raise Unsupported
            return self.number(traced.terms)
        if id(traced) not in self.objects:
            self.objects[id(traced)] = self._rebuilt(traced, plain)
            self.namespace["alive"].append(traced)  # lest another take its identity
        return self.objects[id(traced)]

    def _rebuilt(self, traced: Any, plain: Any) -> str | None:
        kind = type(plain)
        if not isinstance(traced, kind):
            raise Unsupported
        if kind in (int, float, str, range, frozenset, Program) and traced == plain:
            return None
        if kind is Spec:
            return self._spec(traced, plain)
        if issubclass(kind, tuple):
            members = self.all_of(traced, plain)
            listed = f"({', '.join(members)},)" if members else None
            return listed and self.variable(listed if kind is tuple else f"new_tuple({self.constant(kind)}, {listed})")
        if kind is BuiltinFunctionType and isinstance(plain.__self__, launch.Prepared):
            return self._launch(traced.__self__, plain.__self__)
        if kind is FunctionType and traced.__code__ is plain.__code__ and not plain.__kwdefaults__:
            parts = self.all_of((traced.__defaults__, traced.__closure__), (plain.__defaults__, plain.__closure__))
            made = f"{self.constant(plain.__code__)}, {self.constant(plain.__globals__)}, None"
            return parts and self.variable(f"Function({made}, {', '.join(parts)})")  # type: ignore[return-value]
        if kind is CellType:
            content = self.rebuilt(traced.cell_contents, plain.cell_contents)
            return content and self.fresh(f"Cell({content})")
        if kind is functools.partial and not plain.keywords:
            parts = self.all_of((traced.func, *traced.args), (plain.func, *plain.args))
            return parts and self.variable(f"partial({', '.join(parts)})")  # type: ignore[return-value]
        if kind is list:
            return self.fresh(f"[{', '.join(self.all_of(traced, plain, are_all_needed=True) or ())}]")
        if kind is dict:
            return self.fresh(f"dict({self._rebuilt(list(traced.items()), list(plain.items()))})")
        raise Unsupported(kind)

    def _spec(self, traced: Spec, plain: Spec) -> str | None:
        names = [name for name in Spec.__slots__ if name not in ("size", "kind")]
        found = self.all_of(*map(operator.attrgetter(*names), (traced, plain)))
        if found is None:
            return None
        fields = dict(zip(names, found, strict=True)) | {"kind": self.constant(plain.kind)}
        key = self.variable("({shape}, {strides}, {dtype}, {device}, {math_bits})".format(**fields))
        spec, fields["size"] = self.fresh(f"find_spec({key})"), f"new_tuple(Size, {fields['shape']})"
        self.lines += [
            f"if {spec} is None:",
            "    if len(SPECS) >= MAX_SPECS: SPECS.clear()",
            f"    {spec} = new(Spec)",
        ]
        self.lines += indent(
            [*(f"{spec}.{name} = {value}" for name, value in fields.items()), f"SPECS[{key}] = {spec}"]
        )
        return spec

    def _launch(self, traced: launch.Prepared, plain: launch.Prepared) -> str | None:
        if traced != plain or traced.code != plain.code or plain.kept:
            raise Unsupported
        meaning = _Source(self.trace, self.namespace)  # only the compiler asks for it
        described = meaning.rebuilt(traced.meaning, plain.meaning)
        if not described and not traced.words:
            return None
        words = traced.words or memoryview(plain).cast("q").tolist()
        words[launch.KERNEL] = plain.word(launch.KERNEL)
        pack = struct.Struct("".join("qd"[isinstance(value_of(word), float)] for word in words)).pack
        symbols = "".join(f"n{number}, " for number in self.trace.bounds)
        describe = _compiled(
            f"{symbols[:-2]}", [*meaning.lines, f"return {described or self.constant(plain.meaning)}"], self.namespace
        )
        filled = launch.filled_kind(plain, describe)
        values = (self.number(word.terms) if isinstance(word, Traced) else self.constant(word) for word in words)
        prepared = self.fresh(f"{self.constant(filled)}({self.constant(pack)}({', '.join(values)}))")
        self.lines.append(f"{prepared}.sizes = {self.variable(f'({symbols})')}")
        return self.fresh(f"{self.constant(launch.binder())}({prepared})")


def _compiled(parameters: str, lines: list[str], namespace: dict[str, Any]) -> Any:
    defined: dict[str, Any] = {}
    exec("\n".join([f"def fill({parameters}):", *indent(lines)]), namespace, defined)
    return defined["fill"]


class _Arguments:
    """Traced copies of a plan's arguments, and the lines that take other ones apart."""

    def __init__(self, source: _Source, varying: set[int]) -> None:
        self.source, self.varying = source, varying
        self.symbols: dict[int, Any] = {}  # sizes that are equal now are taken to be so always
        self.comparisons: list[tuple[str, Any]] = []
        self._specs: dict[int, tuple[str, Spec]] = {}

    def _number(self, name: str, value: int) -> Any:
        if value in self.varying and value not in self.symbols:
            self.source.lines.append(f"n{len(self.source.trace.atoms)} = {name}")
            self.symbols[value] = self.source.trace.symbol(value)
        else:
            self.comparisons.append((name, self.symbols.get(value, value)))
        return self.symbols.get(value, value)

    def _members(self, name: str, count: int) -> Iterator[str]:
        names = [f"m{len(self.source.lines)}_{place}" for place in range(count)]
        self.source.lines += [f"{', '.join(names)}, = {name}"] * bool(names)
        return iter(names)

    def traced(self, name: str, value: Any, is_matched: bool = False) -> Any:
        """`is_matched` says that the key of the templates has seen to its class, or to the kind of a spec."""
        lines, constant = self.source.lines, self.source.constant
        if type(value) is Spec and id(value) in self._specs:
            lines.append(f"if {name} is not {self._specs[id(value)][0]}: return MISS")
            return self._specs[id(value)][1]
        if type(value) is Spec:
            lines += [f"if type({name}) is not Spec or {name}.kind is not {constant(value.kind)}: return MISS"] * (
                not is_matched
            )
            return self._specs.setdefault(id(value), (name, self._spec(name, value)))[1]
        if isinstance(value, tuple):
            lines.append(f"if type({name}) is not {constant(type(value))} or len({name}) != {len(value)}: return MISS")
            return tuple.__new__(type(value), list(map(self.traced, self._members(name, len(value)), value)))
        lines += [f"if type({name}) is not {constant(type(value))}: return MISS"] * (not is_matched)
        if type(value) is int:
            return self._number(name, value)
        lines += [f"if {name} != {constant(value)}: return MISS"] * (not is_matched)
        return value

    def _spec(self, name: str, spec: Spec) -> Spec:
        shape = tuple(map(self._number, self._members(f"{name}.shape", spec.ndim), spec.shape))
        strides, reach = list(spec.strides), {1: 1}  # the strides at which a dimension may follow the faster ones
        names = list(self._members(f"{name}.strides", spec.ndim * (not spec.kind.is_row_major)))
        for dim in sorted(range(spec.ndim), key=lambda dim: (spec.strides[dim], -dim)):
            if (stride := spec.strides[dim]) not in reach:
                strides[dim] = self._number(names[dim], stride)
            else:
                strides[dim] = reach[stride]
                self.comparisons += [(names[dim], strides[dim])] if names else []
            reach[stride * (spec.shape[dim] or 1)] = strides[dim] * (shape[dim] or 1)
        traced = specs.make_spec(shape, tuple(strides), spec.dtype, spec.device, spec.math_bits)
        if type(traced) is not TracedSpec:
            return spec
        self.source.objects.setdefault(id(traced), name)
        return traced


def _template(plan: Callable[..., Any], arguments: tuple[Any, ...], result: Any, varying: set[int]) -> Template:
    namespace = {"MISS": MISS, "Spec": Spec, "Size": Size, "Function": FunctionType, "Cell": CellType, "alive": []}
    namespace |= {"partial": functools.partial, "new": object.__new__, "new_tuple": tuple.__new__}
    namespace |= {"SPECS": specs.SPECS, "MAX_SPECS": specs.MAX_SPECS, "find_spec": specs.SPECS.get}
    source, names = _Source(trace := Trace(), namespace), [f"a{place}" for place in range(len(arguments))]
    given = _Arguments(source, varying)
    try:
        traced = plan(*[given.traced(name, each, True) for name, each in zip(names, arguments, strict=True)])
    except Unhashable as error:
        values = dict(zip(trace.bounds, given.symbols, strict=True))
        fixed = {values[symbol] for symbol in trace.symbols_in(error.args[0].terms)}
        return _template(plan, arguments, result, varying - fixed)
    if all(low == high for low, high in trace.bounds.values()):
        raise Unsupported("nothing may vary")
    for number, bounds in trace.bounds.items():
        source.guard(f"n{number}", *bounds, (-math.inf, math.inf))
    for name, value in given.comparisons:
        source.lines.append(f"if {name} != {source.number(terms_of(value))}: return MISS")
    for terms, bounds in trace.guards.items():
        source.guard(terms, *bounds, trace.interval(terms))
    made = source.rebuilt(traced, result) or source.constant(result)
    del namespace["alive"]
    return _compiled(", ".join(names), [*source.lines, f"return {made}"], namespace)


def template(plan: Callable[..., Any], arguments: tuple[Any, ...], result: Any, varying: set[int]) -> Template | None:
    """For arguments like these, which gave `result`, in which the numbers in `varying` may be others."""
    try:
        return _template(plan, arguments, result, {value for value in varying if SIZES[0] <= value <= SIZES[1]})
    except Exception:  # a planner need not bear traced sizes: it has just run on plain ones, and will again
        return None
