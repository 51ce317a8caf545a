"""A loss's reduction, as a name and as ATen's number for it."""

from __future__ import annotations

import warnings

_NAMES = "none", "mean", "sum"


def get_enum(reduction: str) -> int:
    if reduction not in _NAMES:
        raise ValueError(f"{reduction!r} is not a valid value for reduction: expected one of {_NAMES}")
    return _NAMES.index(reduction)


def legacy_get_string(size_average: bool | None, reduce: bool | None, emit_warning: bool = True) -> str:
    """The reduction that the two deprecated flags stand for."""
    reduction = "none" if reduce not in (None, True) else "mean" if size_average in (None, True) else "sum"
    if emit_warning:
        warnings.warn(f"size_average and reduce are deprecated; use reduction={reduction!r}", stacklevel=4)
    return reduction


def legacy_get_enum(size_average: bool | None, reduce: bool | None, emit_warning: bool = True) -> int:
    return get_enum(legacy_get_string(size_average, reduce, emit_warning))
