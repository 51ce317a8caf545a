"""Questions about sizes, for code that must also run where they are symbolic. In numtorch a program sees plain ints."""

from __future__ import annotations

from typing import Any

from numtorch.errors import explain_missing_names as _explain_missing_names


class GuardOnDataDependentSymNode(RuntimeError):
    """PyTorch raises this for a condition that it cannot decide, so programs catch it."""


def guard_bool(a: Any) -> bool:
    """The condition's value. It is always known, so the forms with a fallback are this same function."""
    if not isinstance(a, bool):
        raise AssertionError(f"expected a bool, got {type(a).__name__}")
    return a


guard_or_false = guard_or_true = guard_size_oblivious = statically_known_true = expect_true = guard_bool


def statically_known_false(x: Any) -> bool:
    return not guard_bool(x)


def guard_scalar(a: Any) -> Any:
    """The number's value."""
    if not isinstance(a, int | float):
        raise AssertionError(f"expected a number, got {type(a).__name__}")
    return a


guard_int = guard_float = guard_scalar


def is_concrete_int(a: Any) -> bool:
    return isinstance(a, int)


def has_static_value(a: Any) -> bool:
    return isinstance(a, int | float)


def sym_eq(x: Any, y: Any) -> bool:
    """Whether two sizes, or two sequences of them, are equal."""
    if isinstance(x, list | tuple) and isinstance(y, list | tuple):
        return len(x) == len(y) and all(map(sym_eq, x, y))
    return x == y


def sym_and(x: bool, *others: bool) -> bool:
    return all((x, *others))


def sym_or(x: bool, *others: bool) -> bool:
    return any((x, *others))


def free_symbols(val: Any) -> set[Any]:
    """The symbols in a size or in a tensor's sizes: none."""
    return set()


def has_free_symbols(val: Any) -> bool:
    return bool(free_symbols(val))


free_unbacked_symbols, has_free_unbacked_symbols = free_symbols, has_free_symbols

_explain_missing_names(__name__)
