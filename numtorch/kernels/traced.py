"""Sizes that note what is done with them, so that a plan for one shape can be turned into a template for many.

A traced number has a value, so the code that it passes through runs as usual. Arithmetic builds an expression of the
trace's symbols. A comparison gives a plain bool, and leaves a *guard*: the condition under which that bool is right.
`core/plan_templates.py` prints both as Python.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T", bound=tuple[Any, ...])
Polynomial = tuple[tuple[tuple[int, ...], int], ...]  # sorted terms: the atoms that are multiplied, and a coefficient
Interval = tuple[float, float]
EVERYTHING = (-math.inf, math.inf)
# Of a symbol. 0 and 1 change how tensors broadcast and merge, and past the upper end the op dwarfs its planning.
SIZES = (2, 2**24)


class Unhashable(TypeError):
    """A traced number was used as a key. No guard can say what else would have been equal to it."""


class Atom(NamedTuple):
    """A symbol, or an expression that is no polynomial. `form` is Python, with a `{}` for each operand."""

    form: str
    operands: tuple[Polynomial, ...]


def _sorted(terms: dict[tuple[int, ...], int]) -> Polynomial:
    return tuple(sorted(term for term in terms.items() if term[1]))


def _product(a: Interval, b: Interval) -> Interval:
    ends = [x * y if x and y else 0 for x in a for y in b]
    return min(ends), max(ends)


class Trace:
    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.bounds: dict[int, Interval] = {}  # of each symbol
        self.guards: dict[Polynomial, Interval] = {}  # in the order in which they were met
        self.specs: dict[Any, Any] = {}
        self._numbers: dict[Atom, int] = {}

    def symbol(self, value: int) -> TracedInt:
        self.bounds[len(self.atoms)] = SIZES
        return self.atom(value, f"n{len(self.atoms)}")

    def atom(self, value: Any, form: str, *operands: Any) -> Any:
        polynomials = tuple(
            self.atom(each, f"float('{each}')").terms if type(each) is float else terms_of(each) for each in operands
        )
        number = self._numbers.setdefault(atom := Atom(form, polynomials), len(self.atoms))
        self.atoms += [atom] * (number == len(self.atoms))
        return (TracedFloat if type(value) is float else TracedInt)(self, (((number,), 1),), value)

    def interval(self, terms: Polynomial) -> Interval:
        """What follows from the symbols' bounds alone."""
        low = high = 0
        for atoms, coefficient in terms:
            term: Any = (coefficient, coefficient)
            for atom in atoms:
                term = _product(term, self._interval_of(atom))
            low, high = low + term[0], high + term[1]
        return low, high

    def _interval_of(self, number: int) -> Interval:
        form, operands = self.atoms[number]
        if form == "{}":
            return self.interval(operands[0])
        if form in ("{} // {}", "{} % {}") and (divisor := self.interval(operands[1]))[0] > 0:
            if "%" in form:
                return 0, divisor[1] - 1
            if math.inf not in map(abs, (*(dividend := self.interval(operands[0])), *divisor)):
                ends = [x // y for x in dividend for y in divisor]
                return min(ends), max(ends)
        return self.bounds.get(number, EVERYTHING)

    def require(self, terms: Polynomial, low: float, high: float) -> None:
        """Guard that low <= terms <= high, as bounds on a symbol where that is all that it says."""
        constant, terms = dict(terms).get((), 0), tuple(term for term in terms if term[0])
        factor = math.gcd(*(coefficient for _, coefficient in terms)) * (1 if terms[0][1] > 0 else -1)
        low, high = (low - constant, high - constant) if factor > 0 else (constant - high, constant - low)
        low = -(-low // abs(factor)) if low > -math.inf else low
        high = high // abs(factor) if high < math.inf else high
        terms = tuple((atoms, coefficient // factor) for atoms, coefficient in terms)
        known: Any = self.guards
        key: Any = terms
        if len(terms) == len(terms[0][0]) == 1:
            form, operands = self.atoms[number := terms[0][0][0]]
            if form == "{} // {}" and not operands[1][-1][0] and (divisor := operands[1][0][1]) > 0:
                return self.require(operands[0], low * divisor, (high + 1) * divisor - 1)
            if number in self.bounds:
                known, key = self.bounds, number
        former = known.get(key, EVERYTHING)
        known[key] = max(former[0], low), min(former[1], high)

    def symbols_in(self, terms: Polynomial) -> set[int]:
        atoms = {atom for product, _ in terms for atom in product}
        inner = (self.symbols_in(operand) for atom in atoms for operand in self.atoms[atom].operands)
        return (atoms & self.bounds.keys()).union(*inner)


def terms_of(number: Any) -> Polynomial:
    return number.terms if isinstance(number, Traced) else (((), int(number)),) * bool(number)


def value_of(number: Any) -> Any:
    return number.value if isinstance(number, Traced) else number


class Traced:
    """What ints and floats share: any operator can be an atom, and any comparison a guard."""

    __slots__ = ("trace", "terms", "value")

    def __init__(self, trace: Trace, terms: Polynomial, value: Any) -> None:
        self.trace, self.terms, self.value = trace, terms, value

    def _apply(self, function: Callable[[Any, Any], Any], sign: str, a: Any, b: Any) -> Any:
        if not isinstance(a, Traced | int | float) or not isinstance(b, Traced | int | float):
            return NotImplemented
        result = function(value_of(a), value_of(b))
        if type(result) is not bool:
            return self.trace.atom(result, f"{{}} {sign} {{}}", a, b)
        self.trace.require(self.trace.atom(0, f"{{}} {sign} {{}}", a, b).terms, int(result), int(result))
        return result

    def __hash__(self) -> int:
        raise Unhashable(self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def pinned(self) -> Any:
        """The value, which then must be this one."""
        assert self == self.value
        return self.value

    def __int__(self) -> int:
        return self.trace.atom(int(self.value), "int({})", self).pinned()

    def __float__(self) -> float:
        return float(self.pinned())

    def __repr__(self) -> str:
        return "?"  # for an error's message that is made ready, and then dropped


class TracedFloat(Traced):
    __slots__ = ()


class TracedInt(Traced):
    """Sums and products are kept as polynomials, so that a stride is known to be a product of sizes with no guard."""

    __slots__ = ()

    def __index__(self) -> int:
        return self.pinned()

    __int__ = __index__

    def bit_length(self) -> int:
        return self.trace.atom(self.value.bit_length(), "({}).bit_length()", self)

    def _made(self, terms: dict[tuple[int, ...], int], value: int) -> Any:
        low, high = self.trace.interval(polynomial := _sorted(terms))
        return value if low == high else TracedInt(self.trace, polynomial, value)

    def _apply(self, function: Callable[[Any, Any], Any], sign: str, a: Any, b: Any) -> Any:
        if not isinstance(a, TracedInt | int) or not isinstance(b, TracedInt | int):
            return super()._apply(function, sign, a, b)
        result, left, right = function(value_of(a), value_of(b)), terms_of(a), terms_of(b)
        terms: dict[tuple[int, ...], int] = {}
        if sign == "*":
            if len(left) > 1 < len(right):  # multiplied out, it would take longer to compute
                left, right = (self.trace.atom(0, "{}", each).terms for each in (a, b))
            for atoms, coefficient in ((tuple(sorted(x + y)), p * q) for x, p in left for y, q in right):
                terms[atoms] = terms.get(atoms, 0) + coefficient
        elif sign in ("+", "-"):
            terms = dict(left)
            for atoms, coefficient in right:
                terms[atoms] = function(terms.get(atoms, 0), coefficient)
        elif type(result) is bool:
            self._guard_sign(operator.sub(a, b), function)
            return result
        elif sign in ("//", "%") and len(right) == 1 and (quotient := _exact_quotient(left, *right[0])) is not None:
            terms = quotient if sign == "//" else {}
        elif type(general := super()._apply(function, sign, a, b)) is TracedFloat:
            return general
        else:
            terms = dict(general.terms)
        return self._made(terms, result)

    def _guard_sign(self, difference: Any, compare: Callable[[int, int], bool]) -> None:
        if not isinstance(difference, Traced):
            return
        sign = (difference.value > 0) - (difference.value < 0)
        alike = [each for each in (-1, 0, 1) if compare(each, 0) == compare(sign, 0)]
        low, high = self.trace.interval(difference.terms)
        if alike != [-1, 1]:
            self.trace.require(
                difference.terms, alike[0] if alike[0] >= 0 else -math.inf, alike[-1] if alike[-1] <= 0 else math.inf
            )
        elif low <= 0 <= high:
            self.trace.require(self.trace.atom(0, "{} == 0", difference).terms, 0, 0)


def _exact_quotient(terms: Polynomial, atoms: tuple[int, ...], divisor: int) -> dict[tuple[int, ...], int] | None:
    quotient = {}
    for own, coefficient in terms:
        rest = list(own)
        if coefficient % divisor or any(atom not in rest or rest.remove(atom) for atom in atoms):  # type: ignore[func-returns-value]
            return None
        quotient[tuple(rest)] = coefficient // divisor
    return quotient


def _define(name: str, sign: str) -> None:
    function, special = getattr(operator, name), name.rstrip("_")
    setattr(Traced, f"__{special}__", lambda self, other: self._apply(function, sign, self, other))
    setattr(Traced, f"__r{special}__", lambda self, other: self._apply(function, sign, other, self))


_SIGNS = "add + sub - mul * floordiv // mod % truediv / pow ** lshift << rshift >> and_ & or_ |"
_SIGNS += " lt < le <= gt > ge >= eq == ne !="
for _name, _sign in zip(_SIGNS.split()[::2], _SIGNS.split()[1::2], strict=True):
    _define(_name, _sign)


def cheapest(candidates: Sequence[T], cost: Callable[[T], Any]) -> T:
    """`min` of named tuples of ints. A template makes the choice anew, where guards would split it by each winner."""
    costs = [cost(each) for each in candidates]
    place = min(range(len(costs)), key=lambda place: value_of(costs[place]))
    trace = next((each.trace for each in costs if isinstance(each, Traced)), None)
    if trace is None:
        return candidates[place]
    listed = "(" + "{}, " * len(costs) + ")"
    chosen = trace.atom(place, f"(costs := {listed}).index(min(costs))", *costs)
    fields = (
        trace.atom(value_of(each[place]), listed + "[{}]", *each, chosen)
        if len(set(map(terms_of, each))) > 1
        else each[0]
        for each in zip(*candidates, strict=True)
    )
    return type(candidates[0])(*fields)
