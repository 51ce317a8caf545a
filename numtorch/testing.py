"""Comparing tensors in tests."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from numtorch import dtypes
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import Tensor

__all__ = ["assert_close"]

# (rtol, atol), by the dtype of the real part. Integers and bools must be equal.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5), dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5), dtypes.float64: (1e-7, 1e-7),
}  # fmt: skip


def _kind(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        return numpy.ndarray
    if isinstance(value, bool) or (numpy and isinstance(value, numpy.bool_)):
        return bool
    kinds = Tensor, Number, Mapping, Sequence, type(None)
    return None if isinstance(value, str | bytes) else next((kind for kind in kinds if isinstance(value, kind)), None)


def _pairs(actual: Any, expected: Any, path: str, allow_subclasses: bool) -> Iterator[tuple[Any, Any, str]]:
    kind, place = _kind(actual), path and f" at item {path}"
    is_related = isinstance(actual, type(expected)) or isinstance(expected, type(actual))
    has_fitting_type = type(actual) is type(expected) or (allow_subclasses and (is_related or kind is not Tensor))
    if (actual is None) != (expected is None):
        raise AssertionError(f"Only one of the two values{place} is None.")
    if kind is None or kind is not _kind(expected) or not (has_fitting_type or kind in (Mapping, Sequence)):
        raise TypeError(f"assert_close(): cannot compare {type(actual).__name__} with {type(expected).__name__}{place}")
    if kind not in (Mapping, Sequence):
        yield from [(actual, expected, path)] * (actual is not None)
        return
    keys, others = (each.keys() if kind is Mapping else range(len(each)) for each in (actual, expected))
    if keys != others:
        what = (
            f"keys {sorted(map(repr, set(keys) ^ set(others)))}"
            if kind is Mapping
            else f"lengths {len(keys)} and {len(others)}"
        )
        raise AssertionError(f"The containers{place} differ in their {what}.")
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]", allow_subclasses)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    value = value.item() if isinstance(value, Number) and hasattr(value, "item") else value
    return as_tensor(value, dtype=dtypes.OF_NUMBER.get(type(value)), device="cpu")


def _index(place: int, shape: Sequence[int]) -> tuple[int, ...]:
    return (*_index(place // shape[-1], shape[:-1]), place % shape[-1]) if shape else ()


def _difference(actual: Tensor, expected: Tensor, rtol: float, atol: float, equal_nan: bool) -> str | None:
    common = dtypes.promote_types(actual.dtype, expected.dtype)
    is_exact = not (rtol or atol or common.is_floating_point or common.is_complex)
    wide = dtypes.int64 if is_exact else dtypes.promote_types(common, dtypes.float64)
    actual, expected = actual.to("cpu", wide), expected.to("cpu", wide)
    matches = actual == expected if is_exact else actual.isclose(expected, rtol, atol, equal_nan)
    if not (count := int((~matches).sum())):
        return None
    distance, quality = (actual - expected).abs(), "close" if rtol or atol else "equal"
    lines = [f"{'Tensor-likes' if actual.ndim else 'Scalars'} are not {quality}!", ""]
    lines += [f"Mismatched elements: {count} / {actual.numel()} ({count / actual.numel():.1%})"] * bool(actual.ndim)
    lines += [] if actual.ndim else [f"Expected {expected.item()} but got {actual.item()}."]
    for name, errors, bound in (("absolute", distance, atol), ("relative", distance / expected.abs(), rtol)):
        worst, place = errors.masked_fill(matches, 0).flatten().max(0)
        where = f" at index {_index(int(place), actual.shape)}" * bool(actual.ndim)
        lines.append(f"Greatest {name} difference: {worst.item()}{where}" + f" (up to {bound} allowed)" * bool(bound))
    return "\n".join(lines)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless `abs(actual - expected) <= atol + rtol * abs(expected)` for every element.

    It takes tensors, arrays, numbers, and sequences and mappings of them. The default tolerances follow the dtype.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close(): give both rtol and atol, or neither")
    for one, other, path in _pairs(actual, expected, "", allow_subclasses):
        a, b = _as_tensor(one), _as_tensor(other)
        checks = {"shape": True, "stride": check_stride, "device": check_device, "dtype": check_dtype}
        found = {name: [x.stride() if name == "stride" else getattr(x, name) for x in (a, b)] for name in checks}
        problems = [
            f"The values for attribute '{k}' do not match: {x} != {y}."
            for k, (x, y) in found.items()
            if checks[k] and x != y
        ]
        problem = problems[0] if problems else None
        if not (problem or a.is_meta or b.is_meta):
            defaults = map(max, *(_TOLERANCES.get(each.dtype.to_real(), (0, 0)) for each in (a, b)))
            problem = _difference(a, b, *(defaults if rtol is None else (rtol, atol)), equal_nan)  # type: ignore[call-arg]
        if problem:
            problem += f"\n\nThe failure occurred for item {path}" * bool(path)
            raise AssertionError(problem if msg is None else msg if isinstance(msg, str) else msg(problem))
