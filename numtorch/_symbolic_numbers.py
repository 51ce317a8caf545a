"""Arithmetic on sizes that means the same for Python's numbers and for the compiler's symbolic ones."""

from __future__ import annotations

import math
from typing import Any


class SymBool:
    """For `isinstance` and annotations. The compiler answers each comparison of sizes with a bool, under a guard."""

    def __init__(self, node: Any) -> None:
        raise TypeError("a SymBool cannot be made: in numtorch, a comparison of symbolic numbers is a bool")


def _is_float(number: Any) -> bool:
    return isinstance(getattr(number, "hint", number), float)


def sym_int(a: Any) -> Any:
    """`int(a)`"""
    return a if type(getattr(a, "hint", None)) is int else int(a)


def sym_float(a: Any) -> Any:
    """`float(a)`"""
    return a * 1.0 if hasattr(a, "hint") else float(a)


def sym_max(a: Any, b: Any) -> Any:
    """The greater number, as a float if either is one."""
    return sym_float(max(a, b)) if _is_float(a) or _is_float(b) else max(a, b)


def sym_min(a: Any, b: Any) -> Any:
    """The lesser number, as a float if either is one."""
    return sym_float(min(a, b)) if _is_float(a) or _is_float(b) else min(a, b)


def sym_not(a: Any) -> bool:
    """`not a`"""
    return not a


def sym_ite(b: bool, t: Any, f: Any) -> Any:
    """`t if b else f`, for two values of one type."""
    if not isinstance(b, bool) or type(getattr(t, "hint", t)) is not type(getattr(f, "hint", f)):
        raise AssertionError(f"sym_ite(): expected a bool and two values of one type, got {b!r}, {t!r} and {f!r}")
    return t if b else f


def sym_sqrt(a: Any) -> Any:
    """`math.sqrt(a)`"""
    return math.sqrt(a)


def sym_sum(*args: Any) -> Any:
    """The sum of the arguments, or of the one list."""
    return sum(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)


def sym_fresh_size(expr: Any) -> Any:
    """The number as a size about which nothing else is known."""
    return sym_int(expr)


def sym_constrain_range(size: Any, *, min: int | None = None, max: int | None = None) -> None:
    """Raise unless the number lies within the bounds."""
    if (min is not None and size < min) or (max is not None and size > max):
        raise RuntimeError(f"sym_constrain_range(): {size} is outside the range [{min}, {max}]")


def sym_constrain_range_for_size(size: Any, *, min: int | None = None, max: int | None = None) -> None:
    """`sym_constrain_range`, where the number is at least 0 by default."""
    sym_constrain_range(size, min=min or 0, max=max)
