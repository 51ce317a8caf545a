"""The symbols of one trace. A size's text is a Python expression in them: see `compiler/_symbolic.py`."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from numtorch.compiler._symbolic import ShapeEnvironment, SymbolicNumber

Point = dict[str, int]  # a value for each symbol
_OPERATORS = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.Not: operator.not_,
    "abs": operator.abs, "math.floor": math.floor, "math.ceil": math.ceil, "math.trunc": math.trunc,
}  # fmt: skip
_LARGE = 1 << 16  # stands for a size that has no bound


@functools.lru_cache(4096)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def fold(text: str, symbol: Callable[[str], Any], apply: Callable[..., Any] = operator.call) -> Any:
    """An expression's value, from those of its symbols, with `apply(function, *operands)` for each step."""

    def value(node: Any) -> Any:
        match node:
            case ast.Name():
                return symbol(node.id)
            case ast.Constant():
                return node.value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.UnaryOp():
                return apply(_OPERATORS[type(node.op)], value(node.operand))
            case ast.BinOp():
                return apply(_OPERATORS[type(node.op)], value(node.left), value(node.right))
            case ast.Compare():
                return apply(_OPERATORS[type(node.ops[0])], value(node.left), value(node.comparators[0]))
        if ast.unparse(node.func) == "float":
            return float(node.args[0].value)
        return apply(_OPERATORS[ast.unparse(node.func)], value(node.args[0]))

    return value(_parsed(text))


def at(point: Point, value: Any) -> Any:
    return fold(value.text, point.__getitem__) if isinstance(value, SymbolicNumber) else value


def names_in(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\b[su]\d+\b", text)))


def as_linear(size: Any) -> tuple[str, int, int] | None:
    """(name, a, b), if the size is `a * name + b`."""
    terms = dict(getattr(size, "terms", {}))
    shift = terms.pop((), 0)
    if len(terms) == 1 and len(atoms := next(iter(terms))) == 1 and atoms[0].isidentifier():
        return atoms[0], terms[atoms], shift
    return None


@dataclasses.dataclass
class Symbol:
    """Its kind is NAMED, DYNAMIC or AUTO for an input's; RESULT if only an op knows it; DATA if elements decide it."""

    kind: str
    label: str
    hint: int
    lower: int = 0
    upper: float = math.inf
    key: Any = None  # what it is called in the next trace


class Sizes(ShapeEnvironment):
    """A size is taken to be at least 2, so that a graph has no special case for 0 and 1. It is never made constant."""

    keeps_symbols = True

    def __init__(self, require: Callable[[str], None] = lambda text: None) -> None:
        super().__init__(require)
        self.is_in_meta_rule = True
        self.symbols: dict[str, Symbol] = {}
        self._counterexamples: dict[str, list[Point]] = {}

    def new(self, symbol: Symbol, name: str | None = None) -> Any:
        name = name or f"{'su'[symbol.kind == 'DATA']}{len(self.symbols)}"
        self.symbols[name] = symbol
        return self.symbol(name, symbol.hint, max(symbol.lower, 2))

    @property
    def hints(self) -> Point:
        return {name: each.hint for name, each in self.symbols.items()}

    def labelled(self, text: str) -> str:
        return re.sub(r"\b[su]\d+\b", lambda match: self.symbols[match[0]].label, text)

    def near(self, name: str, *more: int) -> list[Point]:
        """Some points in range, at which this symbol alone is not its hint."""
        symbol, hints = self.symbols[name], self.hints
        values = [symbol.hint + 1, 2 * symbol.hint, *more, max(symbol.lower, 2), int(min(symbol.upper, _LARGE))]
        fit = (each for each in dict.fromkeys(values) if max(symbol.lower, 2) <= each <= symbol.upper)
        return [hints | {name: each} for each in fit if each != symbol.hint]

    def counterexamples(self, guard: str) -> list[Point]:
        """A few points at which the guard fails. It may fail elsewhere even if there are none."""

        def fails(point: Point) -> bool:
            try:
                return not fold(guard, point.__getitem__)
            except ArithmeticError:
                return False

        if guard not in self._counterexamples:
            edges = [int(each) + step for each in re.findall(r"\b\d{1,7}\b", guard) for step in (-1, 0, 1)]
            tried = (self.near(name, *edges, *range(3, 10)) for name in names_in(guard))
            self._counterexamples[guard] = [each for points in tried for each in [*filter(fails, points)][:2]]
        return [self.hints | point for point in self._counterexamples[guard]]
