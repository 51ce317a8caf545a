"""Calls from before coefficients became keywords, such as `add(a, alpha, b)`.

An op's decorator lists them, as in `older_forms="input alpha other"`, with a semicolon between two.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numtorch.core.schema import Kind, Schema
from numtorch.core.warning import warn_once


def rearranged(
    name: str, forms: str, schema: Schema, given: Sequence[Any], named: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The args and kwargs of today's call, from the first form that the arguments fit."""
    placed = [each for each in schema.arguments if not each.is_keyword_only]
    for form in (each.split() for each in forms.split("; ") if len(each.split()) == len(given)):
        values = dict(zip(form, given, strict=True))
        args = [values.pop(each.name) for each in placed]
        has_tensors = all(hasattr(x, "ndim") or each.kind is Kind.OPERAND for each, x in zip(placed, args, strict=True))
        if has_tensors and not any(getattr(each, "ndim", 0) for each in values.values()) and not values.keys() & named:
            warn_once(f"This overload of {name} is deprecated: pass {' and '.join(values)} by keyword", 4)
            return args, named | values
    raise TypeError(f"{name}() takes {len(placed)} positional arguments but {len(given)} were given")
