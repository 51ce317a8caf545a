"""The specs of an op's results, for any sizes.

The op runs on meta, with symbols in its operands' specs. Its code may ask questions of them, which are answered by
their hints. So it runs again on numbers for which the answers are otherwise, and a size that then differs from its
formula gets a symbol of its own, which the graph reads from the result. That also serves an op that takes no symbols.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from numtorch.compiler._symbolic import SymbolicNumber, hint_of
from numtorch.core import CPU, META, Device, Spec, Tensor, allocate, make_spec, shapes
from numtorch.core.dispatch_keys import AUTOCAST, AUTOGRAD, PYTHON, local_keys
from numtorch.core.dispatcher import OperatorEntry
from numtorch.core.levels import Arguments, dispatch
from numtorch.core.pytree import leaves, map_leaves
from numtorch.core.schema import Kind
from numtorch.export._sizes import Point, Sizes, Symbol, at, names_in

IS_OPERAND, IS_VIEW = "the first operand itself", "a view of it"


class Result(NamedTuple):
    spec: Spec
    alias: str | None


def _run(op: OperatorEntry, arguments: Arguments, number: Callable[[Any], Any]) -> Any:
    """The op's results, with a `Result` for each tensor."""

    def twin(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return META if isinstance(value, Device) else number(value)
        spec = value._spec
        shape, strides = tuple(map(number, spec.shape)), tuple(map(number, spec.strides))
        return allocate(make_spec(shape, strides, spec.dtype, META, spec.math_bits))

    given = list(map_leaves(twin, list(arguments)))
    for place, argument in enumerate(op.schema.arguments):
        if argument.name == "device":
            given[place] = META
        elif (argument.kind is Kind.OPERAND or argument.type in ("Number", "float")) and op.name != "arange":
            given[place] = hint_of(given[place])  # no size depends on it
    if op.name == "arange" and any(isinstance(each, SymbolicNumber) for each in given[:3]):
        start, end, step = (0, given[0], given[2]) if given[1] is None else (given[0] or 0, *given[1:3])
        if all(type(hint_of(each)) is int for each in (start, end, step)):
            length = -((start - end) // step) if step != 1 else end - start
        else:
            length = math.ceil((end - start) / step)
        found = dispatch(op, *map(hint_of, given)).new_empty(length)
    else:
        found = dispatch(op, *given)
    first = given[0] if given and isinstance(given[0], Tensor) else None

    def described(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_view = first is not None and value._storage._root() is first._storage._root()
        return Result(value._spec, IS_OPERAND if value is first else IS_VIEW if is_view else None)

    return described(found) if not isinstance(found, tuple | list) else list(map(described, found))


def _flat(found: Any) -> list[Any]:
    return found if type(found) is list else [found]


def _device_of(op: OperatorEntry, arguments: Arguments) -> Device:
    devices = [each._spec.device for each in leaves(list(arguments)) if isinstance(each, Tensor)]
    named = dict(zip(op.argument_names, arguments, strict=True)).get("device")
    return named or next((each for each in devices if each is not CPU), CPU)


class Results:
    def __init__(self, sizes: Sizes, must_hold: Callable[[str], None]) -> None:
        """`must_hold` is told of each equation without which an op raises."""
        self._sizes, self._must_hold = sizes, must_hold
        self._known: dict[Any, Any] = {}
        self.guards: list[str] | None = None  # while an op's code runs

    def of(self, op: OperatorEntry, arguments: Arguments) -> Any:
        key = op, repr(map_leaves(lambda x: x._spec if isinstance(x, Tensor) else x, list(arguments)))
        if key not in self._known:
            with local_keys(exclude=AUTOCAST | AUTOGRAD | PYTHON), META, warnings.catch_warnings(action="ignore"):
                self.guards = []
                try:
                    self._known[key] = self._inferred(op, arguments)
                finally:
                    self.guards = None
        return self._known[key]

    def _at(self, point: Point, op: OperatorEntry, arguments: Arguments) -> list[Any] | None:
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError):
            return _flat(_run(op, arguments, lambda value: at(point, value)))
        return None

    def _inferred(self, op: OperatorEntry, arguments: Arguments) -> Any:
        numbers = [n for x in leaves(list(arguments)) for n in (x._spec.shape if isinstance(x, Tensor) else [x])]
        symbols = {each.text: each for each in numbers if isinstance(each, SymbolicNumber)}
        sizes, guards = self._sizes, self.guards
        assert guards is not None
        try:
            found = _run(op, arguments, lambda value: value)
            trials = {guard: sizes.counterexamples(guard) for guard in dict.fromkeys(guards)}
        except Exception:
            found = _run(op, arguments, hint_of)  # which raises the op's own error, if it has one
            trials = {f"{name} == {sizes.symbols[name].hint}": sizes.near(name) for name in names_in(" ".join(symbols))}
        samples: list[tuple[Point, list[Any]]] = []
        for guard, points in trials.items():
            tried = [(point, self._at(point, op, arguments)) for point in points]
            fitting = [(point, each) for point, each in tried if each is not None and len(each) == len(_flat(found))]
            varies = any(each is not None and len(each) != len(_flat(found)) for _, each in tried)
            if varies or (points and not fitting and "==" in guard.replace("not ", "").replace("!=", "==")):
                self._must_hold(guard)
            samples += fitting
        device = _device_of(op, arguments)

        def settled(number: int, result: Any) -> Any:
            if not isinstance(result, Result):
                return result
            spec, shape = result.spec, list[Any]()
            for dim, size in enumerate(spec.shape):
                seen = [(point, each[number].spec.shape[dim : dim + 1]) for point, each in samples]
                seen.append((sizes.hints, (hint_of(size),)))
                fits = (x for x in (size, *symbols.values()) if all((at(point, x),) == got for point, got in seen))
                formula = next(fits, None)
                shape.append(
                    sizes.new(Symbol("RESULT", "a result's size", hint_of(size))) if formula is None else formula
                )
            strides = spec.strides
            if any(new is not old for new, old in zip(shape, spec.shape, strict=True)):
                order = shapes.memory_order(tuple(map(hint_of, shape)), [tuple(map(hint_of, strides))])
                strides = shapes.dense_strides(tuple(shape), order)
            return result._replace(spec=make_spec(tuple(shape), strides, spec.dtype, device, spec.math_bits))

        results = [settled(*pair) for pair in enumerate(_flat(found))]
        return results if type(found) is list else results[0]
