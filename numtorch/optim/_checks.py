"""Checks of the options that optimizers and schedules take."""

from __future__ import annotations

import math
from typing import Any

from numtorch.core import Tensor


def check_within(owner: object, interval: str, **options: Any) -> None:
    """`interval` is written as in "[0, 1)"."""
    low, high = map(float, interval[1:-1].split(","))
    where = f"{type(owner).__name__}()"
    for name, value in options.items():
        if isinstance(value, str):  # as YAML reads 1e-3
            raise TypeError(f"{where}: {name} must be a number, got the string {value!r}")
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"{where}: a tensor {name} must have one element")
        number = value.item() if isinstance(value, Tensor) else value
        if not low <= number <= high or (number, interval[0]) == (low, "(") or (number, interval[-1]) == (high, ")"):
            wanted = f"at least {low:g}" if (interval[0], high) == ("[", math.inf) else f"in {interval}"
            raise ValueError(f"{where}: {name} must be {wanted}, got {value}")


def check_not_negative(owner: object, **options: Any) -> None:
    check_within(owner, "[0, inf]", **options)


def check_betas(owner: object, betas: Any) -> None:
    if len(betas) != 2:
        raise ValueError(f"{type(owner).__name__}(): betas must be two numbers, got {betas}")
    check_within(owner, "[0, 1)", **{"betas[0]": betas[0], "betas[1]": betas[1]})


def check_choice(owner: object, name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{type(owner).__name__}(): {name} must be one of {list(choices)}, got {value!r}")
