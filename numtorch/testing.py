"""Making and comparing tensors in tests."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

from numtorch import dtypes
from numtorch.aten.factories.constants import empty
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import DeviceLike, Tensor
from numtorch.core.formats import strided

__all__ = ["assert_allclose", "assert_close", "make_tensor"]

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
    wide = dtypes.int64 if is_exact else dtypes.complex128 if common.is_complex else dtypes.float64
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


def _comparable(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Sparse tensors with the same entries are compared by their values, as they may be too large to be dense."""
    if a.layout is b.layout is not strided:
        a, b = (each.to_sparse().coalesce() for each in (a, b))
        if a.indices().equal(b.indices().to(a.device)):
            return a.values(), b.values()
    return (a if a.layout is strided else a.to_dense()), (b if b.layout is strided else b.to_dense())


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
        checks["layout"] = check_layout
        found = {name: [x.stride() if name == "stride" else getattr(x, name) for x in (a, b)] for name in checks}
        problems = [
            f"The values for attribute '{k}' do not match: {x} != {y}."
            for k, (x, y) in found.items()
            if checks[k] and x != y
        ]
        problem = problems[0] if problems else None
        if not (problem or a.is_meta or b.is_meta):
            defaults = map(max, *(_TOLERANCES.get(each.dtype.to_real(), (0, 0)) for each in (a, b)))
            problem = _difference(*_comparable(a, b), *(defaults if rtol is None else (rtol, atol)), equal_nan)  # type: ignore[call-arg]
        if problem:
            problem += f"\n\nThe failure occurred for item {path}" * bool(path)
            raise AssertionError(problem if msg is None else msg if isinstance(msg, str) else msg(problem))


_OLDER_TOLERANCES = {dtypes.float16: (1e-3, 1e-3), dtypes.float32: (1e-4, 1e-5), dtypes.float64: (1e-5, 1e-8)}


def assert_allclose(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    msg: str = "",
) -> None:
    """The forerunner of `assert_close`. Its tolerances are wider, and dtypes may differ."""
    warnings.warn("testing.assert_allclose() is deprecated: use testing.assert_close()", FutureWarning, stacklevel=2)
    actual = as_tensor(actual)
    expected = expected if isinstance(expected, Tensor) else as_tensor(expected, dtype=actual.dtype)
    if rtol is None and atol is None:
        rtol, atol = map(max, *(_OLDER_TOLERANCES.get(each.dtype, (0, 0)) for each in (actual, expected)))
    assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan, check_dtype=False, msg=msg or None)


def _bounds(low: float | None, high: float | None, dtype: dtypes.DType) -> tuple[Any, Any]:
    """Those that were asked for, within what the dtype holds. The upper one is left out."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    limits: Any = None if dtype is dtypes.bool else (dtypes.finfo if is_inexact else dtypes.iinfo)(dtype)
    least, most = (limits.min, limits.max + (not is_inexact and dtype.itemsize < 8)) if limits else (0, 2)
    low, high = -9 if low is None else low, 10 - is_inexact if high is None else high
    if math.isnan(low) or math.isnan(high):
        raise ValueError(f"`low` and `high` cannot be NaN, but got {low=} and {high=}")
    if low > high or (low == high and not is_inexact):
        raise ValueError(f"`low` must be less than `high`, but got {low} >= {high}")
    if high < least or low >= most:
        raise ValueError(f"The value interval [{low}, {high}) lies outside [{least}, {most}), which {dtype} holds")
    low, high = max(low, least), min(high, most)
    return (low, high) if is_inexact else (math.ceil(low), math.ceil(high))


def make_tensor(
    *shape: Any,
    dtype: dtypes.DType,
    device: DeviceLike,
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    noncontiguous: bool = False,
    exclude_zero: bool = False,
    memory_format: Any = None,
) -> Tensor:
    """Uniform values from `low` up to `high`: by default from -9 to 9, as far as the dtype holds them.

    `noncontiguous` leaves a gap after each element. `exclude_zero` puts the dtype's least normal value in zero's place.
    """
    sizes = [*(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)]
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if noncontiguous and memory_format is not None:
        raise ValueError("The parameters `noncontiguous` and `memory_format` are mutually exclusive")
    if requires_grad and not is_inexact:
        raise ValueError(f"`requires_grad=True` is not supported for boolean and integral dtypes, but got {dtype=}")
    low, high = _bounds(low, high, dtype)
    if has_gaps := noncontiguous and math.prod(sizes) > 1:
        sizes[-1] *= 2
    real = dtypes.float32 if dtype.is_floating_point and dtype.itemsize == 1 else dtype.to_real()
    result = empty([*sizes, *[2] * dtype.is_complex], dtype=real, device=device)
    if not is_inexact:
        result.random_(low, high)
    elif high - low > dtypes.finfo(real).max:
        result.uniform_(low / 2, high / 2).mul_(2)
    else:
        result.uniform_(low, high)
    result = result.view(dtype).squeeze(-1) if dtype.is_complex else result.to(dtype)
    if has_gaps:
        result = result[..., 1::2]
    elif memory_format is not None:
        result = result.clone(memory_format=memory_format)
    if exclude_zero:
        result[result == 0] = dtypes.finfo(dtype).tiny if is_inexact else 1
    return result.detach().requires_grad_(requires_grad)
