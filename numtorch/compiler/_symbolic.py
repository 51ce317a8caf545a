"""Symbolic numbers. They compute as Python's do, and a question about one is answered by its hint, under a guard.

An integer is a polynomial in atoms, each a Python expression. So `n * 4 // 2` is `2*n`, and what follows from the least
values of the atoms, such as `n * 4 > n`, needs no guard.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from numtorch.core.shapes import Symbolic

Polynomial = dict[tuple[str, ...], int]  # from sorted atoms to their coefficient, which is not zero
_UNREACHABLE = 2**62  # no size gets there
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip


class ShapeEnvironment:
    keeps_symbols = False  # whether an op may be given one for a number

    def __init__(self, require: Callable[[str], None]) -> None:
        self.require = require
        self.least: dict[str, int] = {}
        self.is_in_meta_rule = False
        self.refused: SymbolicNumber | None = None  # the last one whose value a meta rule asked for
        self.settled: set[str] = set()  # those whose values are guarded, which a meta rule may therefore have

    def symbol(self, name: str, hint: Any, least: int | None = None) -> Any:
        if type(hint) is float:
            return SymFloat(self, name, hint)
        if least is not None:
            self.least[name] = least
        return SymInt(self, {(name,): 1}, hint)

    def least_of(self, terms: Polynomial) -> int | None:
        """With each atom as its least value plus something, if the whole can then only grow."""
        shifted: Counter[tuple[str, ...]] = Counter()
        for atoms, coefficient in terms.items():
            if not all(atom in self.least for atom in atoms):
                return None
            for choice in itertools.product((False, True), repeat=len(atoms)):
                fixed = (self.least[atom] for atom, varies in zip(atoms, choice, strict=True) if not varies)
                shifted[tuple(itertools.compress(atoms, choice))] += coefficient * math.prod(fixed)
        return shifted[()] if all(each >= 0 for atoms, each in shifted.items() if atoms) else None


def hint_of(value: Any) -> Any:
    return value.hint if isinstance(value, SymbolicNumber) else value


def _text_of(value: Any) -> str:
    if isinstance(value, SymbolicNumber):
        return value.text
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _bracketed(value: Any) -> str:
    text = _text_of(value)
    return text if text.isidentifier() or text.isdecimal() else f"({text})"


class SymbolicNumber(Symbolic):
    __slots__ = ("_environment", "text", "hint")
    ndim, imag = 0, 0
    text: str
    hint: Any

    def __init__(self, environment: ShapeEnvironment, text: str, hint: Any) -> None:
        self._environment, self.text, self.hint = environment, text, hint

    def __hash__(self) -> int:
        return hash((id(self._environment), self.text))

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.through(abs, "abs")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __int__(self) -> int:
        return int(self.specialised())

    def __float__(self) -> float:
        return float(self.specialised())

    def __trunc__(self) -> Any:
        return self if type(self.hint) is int else self.through(math.trunc, "math.trunc")

    def __floor__(self) -> Any:
        return self if type(self.hint) is int else self.through(math.floor, "math.floor")

    def __ceil__(self) -> Any:
        return self if type(self.hint) is int else self.through(math.ceil, "math.ceil")

    def specialised(self) -> Any:
        """Its value, which from now on it must have. A meta rule is refused it, so that it may try another way."""
        if self._environment.is_in_meta_rule and self.text not in self._environment.settled:
            self._environment.refused = self
            raise TypeError(f"{self.text} is symbolic")
        self._environment.require(
            f"repr({self.text}) == '{self.hint}'" if type(self.hint) is float else f"{self.text} == {self.hint}"
        )
        self._environment.settled.add(self.text)
        return self.hint

    def item(self) -> Any:
        """What an op takes as a number. It is not the hint, so a result's shape that depends on it comes out wrong."""
        if self._environment.keeps_symbols:
            return self
        if self.text in self._environment.settled:
            return self.hint
        self._environment.refused = self
        return 2 * self.hint + 1 if type(self.hint) is int else self.hint / 2 + 0.25

    def through(self, function: Callable[[Any], Any], name: str) -> Any:
        """`function(self)`, where generated code knows the function by that name."""
        return self._opaque(f"{name}({self.text})", function(self.hint))

    def summed(self, numbers: list[Any]) -> Any:
        """Python's `sum` of these, of which it is one."""
        rest, start = ", ".join(map(_text_of, numbers[1:])), _text_of(numbers[0])
        return self._opaque(f"sum([{rest}], {start})", sum(map(hint_of, numbers[1:]), hint_of(numbers[0])))

    def _opaque(self, text: str, hint: Any) -> Any:
        self._environment.require(f"type({text}) is {type(hint).__name__}")  # and that computing it does not raise
        if type(hint) not in (int, float):
            self._environment.require(f"{text} == {hint!r}")
            return hint
        return self._environment.symbol(f"({text})", hint)

    def _binary(self, name: str, a: Any, b: Any) -> Any:
        if not all(isinstance(each, int | float | SymbolicNumber) for each in (a, b)):
            return NotImplemented
        text = f"{_bracketed(a)} {_SYMBOLS[name]} {_bracketed(b)}"
        if name in ("truediv", "floordiv", "mod"):
            bool(b)  # for the guard on whether it is zero
        hint = getattr(operator, name)(hint_of(a), hint_of(b))
        if type(hint) is not bool:
            return self._opaque(text, hint)
        self._environment.require(text if hint else f"not {text}")
        return hint


class SymFloat(SymbolicNumber):
    """A float that may differ from call to call."""

    __slots__ = ()


def _terms(value: Any) -> Polynomial:
    return value.terms if isinstance(value, SymInt) else {(): int(value)} if value else {}


def _sum(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    totals = {atoms: a.get(atoms, 0) + sign * b.get(atoms, 0) for atoms in a | b}
    return {atoms: total for atoms, total in totals.items() if total}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for atoms, coefficient in a.items():
        total = _sum(total, {tuple(sorted(atoms + others)): coefficient * each for others, each in b.items()})
    return total


def _divided(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient, and the terms that it leaves over."""
    quotient: Polynomial = {}
    leading = max(b, key=lambda atoms: (len(atoms), atoms))
    for atoms in sorted(a, key=lambda atoms: (len(atoms), atoms), reverse=True):
        if atoms in a and not Counter(leading) - Counter(atoms) and a[atoms] % b[leading] == 0:
            term = {tuple(sorted((Counter(atoms) - Counter(leading)).elements())): a[atoms] // b[leading]}
            quotient, a = _sum(quotient, term), _sum(a, _product(term, b), -1)
    return quotient, a


def _printed(terms: Polynomial) -> str:
    ordered = sorted(terms.items(), key=lambda term: (-len(term[0]), term[0]))
    products = ["*".join([str(each)] * (each != 1 or not atoms) + [*atoms]) for atoms, each in ordered]
    return " + ".join(products).replace("+ -", "- ") or "0"


class SymInt(SymbolicNumber):
    """An int that may differ from call to call, such as the size of a dynamic dimension."""

    __slots__ = ("terms",)

    def __init__(self, environment: ShapeEnvironment, terms: Polynomial, hint: int) -> None:
        super().__init__(environment, _printed(terms), hint)
        self.terms = terms

    def __index__(self) -> int:
        return self.specialised()

    def __abs__(self) -> Any:
        least = self._environment.least_of(self.terms)
        return self if least is not None and least >= 0 else super().__abs__()

    def _of(self, terms: Polynomial, hint: int) -> Any:
        return SymInt(self._environment, terms, hint) if any(terms) else hint

    def _floor_quotient(self, a: Any, b: Any) -> Any:
        if not b:
            raise ZeroDivisionError("integer division or modulo by zero")
        environment, hint = self._environment, hint_of(a) // hint_of(b)
        quotient, rest = _divided(_terms(a), _terms(b))
        if type(b) is int and not any(rest):
            return self._of(_sum(quotient, _terms(rest.get((), 0) // b)), hint)
        if rest:
            atom, least = f"(({_printed(rest)}) // {_bracketed(b)})", environment.least_of(rest)
            if least is not None and (environment.least_of(_terms(b)) or 0) > 0 and (type(b) is int or least >= 0):
                environment.least[atom] = least // b if type(b) is int else 0
            quotient = _sum(quotient, {(atom,): 1})
        return self._of(quotient, hint)

    def _is_decided(self, name: str, difference: Polynomial) -> bool:
        if not any(difference) or abs(difference.get((), 0)) >= _UNREACHABLE:
            return True
        above, below = (self._environment.least_of(each) for each in (difference, _sum({}, difference, -1)))
        is_above = above is not None and above >= (name not in ("ge", "lt"))
        return is_above or (below is not None and below >= (name not in ("le", "gt")))

    def _binary(self, name: str, a: Any, b: Any) -> Any:
        if not (isinstance(a, int | SymInt) and isinstance(b, int | SymInt)) or name == "truediv":
            return super()._binary(name, a, b)
        if name == "pow":
            return math.prod([a] * b) if type(b) is int and 0 <= b <= 4 else super()._binary(name, a, b)
        if name in ("floordiv", "mod"):
            quotient = self._floor_quotient(a, b)
            return quotient if name == "floordiv" else a - b * quotient
        hint, left, right = getattr(operator, name)(hint_of(a), hint_of(b)), _terms(a), _terms(b)
        if type(hint) is not bool:
            return self._of(
                _product(left, right) if name == "mul" else _sum(left, right, 1 if name == "add" else -1), hint
            )
        return hint if self._is_decided(name, _sum(left, right, -1)) else super()._binary(name, a, b)


def _add_operator(name: str) -> None:
    setattr(SymbolicNumber, f"__{name}__", lambda self, other: self._binary(name, self, other))
    if len(name) > 2:
        setattr(SymbolicNumber, f"__r{name}__", lambda self, other: self._binary(name, other, self))


for _name in _SYMBOLS:
    _add_operator(_name)
