"""`repr` of a tensor, laid out as PyTorch lays it out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numtorch import dtypes
from numtorch.aten.define import export
from numtorch.core.interception import Audience
from numtorch.core.tensor import Tensor, tensor_method
from numtorch.dtypes import DType

Format = Callable[[Any], str]


@dataclasses.dataclass(frozen=True)
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {"default": _Options(), "short": _Options(precision=2, edgeitems=2), "full": _Options(threshold=math.inf)}
_options = _PROFILES["default"]


@export(audience=Audience.NOBODY)
def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Set how tensors print.

    Floats get `precision` decimals. A tensor of more than `threshold` elements shows only `edgeitems` at each end of
    each dimension. `profile` is "default", "short" or "full"; the other arguments override it. `sci_mode` forces or
    forbids scientific notation until the next call.
    """
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions(): profile must be one of {', '.join(_PROFILES)}; got {profile!r}")
    given: dict[str, Any] = {
        "precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth
    }  # fmt: skip
    changes = {name: value for name, value in given.items() if value is not None}
    _options = dataclasses.replace(_PROFILES[profile] if profile else _options, sci_mode=sci_mode, **changes)


def _summary(tensor: Tensor) -> Any:
    """Like `tolist`, with Ellipsis in the place of each long dimension's middle."""
    edge = _options.edgeitems
    if max(tensor.shape, default=0) <= 2 * edge:
        return tensor.tolist()
    if len(tensor) <= 2 * edge:
        return [_summary(row) for row in tensor]
    return [*_summary(tensor[:edge]), ..., *_summary(tensor[-edge:])] if edge else [...]


def _numbers(values: Any) -> Iterator[Any]:
    if isinstance(values, list):
        for value in values:
            yield from _numbers(value)
    elif values is not ...:
        yield values


def _real_format(numbers: list[float]) -> tuple[Format, int]:
    """The notation and width that all the numbers share. Zeros, infinities and NaN have no say."""
    telling = [number for number in numbers if number and math.isfinite(number)]
    whole, scientific = all(number.is_integer() for number in telling), _options.sci_mode
    if not telling:
        scientific = False
    elif scientific is None:
        least, greatest = min(map(abs, telling)), max(map(abs, telling))
        scientific = greatest / least > 1000 or greatest > 1e8 or least < 1e-4
    pattern = f".{_options.precision}e" if scientific else "#.0f" if whole else f".{_options.precision}f"
    width = max((len(format(number, pattern)) for number in telling), default=1)
    return lambda number: format(number, pattern).rjust(width), width


def _format(numbers: list[Any], dtype: DType) -> tuple[Format, int]:
    if dtype.is_floating_point:
        return _real_format(numbers)
    if not dtype.is_complex:
        width = max(map(len, map(str, numbers)), default=1)
        return lambda number: str(number).rjust(width), width
    real, real_width = _real_format([number.real for number in numbers])
    imag, imag_width = _real_format([number.imag for number in numbers])

    def show(number: complex) -> str:
        imaginary = imag(number.imag).lstrip()
        return f"{real(number.real)}{'' if imaginary.startswith('-') else '+'}{imaginary}j"

    return show, real_width + imag_width + 1


def _bracketed(values: Any, ndim: int, indent: int, show: Format, width: int) -> str:
    if not ndim:
        return show(values)
    if ndim > 1:
        rows = ["..." if row is ... else _bracketed(row, ndim - 1, indent + 1, show, width) for row in values]
    else:
        cells = [("..." if len(values) == 1 else " ...") if value is ... else show(value) for value in values]
        per_line = max(1, (_options.linewidth - indent) // (width + 2))
        rows = [", ".join(cells[start : start + per_line]) for start in range(0, len(cells), per_line)]
    return "[" + ("," + "\n" * max(ndim - 1, 1) + " " * (indent + 1)).join(rows) + "]"


def _contents(tensor: Tensor, indent: int) -> str:
    if tensor.is_meta or not tensor.numel():
        return "..." if tensor.is_meta else "[]"
    values = _summary(tensor.detach()) if tensor.numel() > _options.threshold else tensor.tolist()
    return _bracketed(values, tensor.ndim, indent, *_format(list(_numbers(values)), tensor.dtype))


def type_suffixes(tensor: Tensor, shows_values: bool = True) -> Iterator[str]:
    if tensor.dtype is not dtypes.default_for(tensor.dtype._category if shows_values else dtypes.Category.FLOATING):
        yield f"dtype={tensor.dtype}"


def history_suffixes(tensor: Tensor) -> Iterator[str]:
    if tensor.grad_fn is not None:
        yield f"grad_fn=<{type(tensor.grad_fn).__name__}>"
    elif tensor.requires_grad:
        yield "requires_grad=True"


def _suffixes(tensor: Tensor) -> Iterator[str]:
    """What the printed values do not tell."""
    shows_values = not tensor.is_meta and bool(tensor.numel())
    if not tensor.is_cpu:
        yield f"device='{tensor.device}'"
    if tensor.is_meta or (not _options.edgeitems if shows_values else tensor.ndim != 1):
        yield f"size={tuple(tensor.shape)}"
    yield from type_suffixes(tensor, shows_values)
    yield from history_suffixes(tensor)


def as_member(name: str, tensor: Tensor, indent: int) -> str:
    """One of the tensors that a sparse one is made of."""
    start = f"{name}=tensor("
    size = f", size={tuple(tensor.shape)}" if tensor.is_meta or not tensor.numel() else ""
    return f"{start}{_contents(tensor, indent + len(start))}{size})"


def with_suffixes(text: str, suffixes: Iterable[str], indent: int, starts_line: bool = False) -> str:
    used = _options.linewidth if starts_line else len(text.rpartition("\n")[2]) + 2
    for suffix in suffixes:
        if used + len(suffix) + 2 > _options.linewidth:
            text, used = f"{text},\n{' ' * indent}{suffix}", indent + len(suffix)
        else:
            text, used = f"{text}, {suffix}", used + len(suffix) + 2
    return text + ")"


@tensor_method
def __repr__(self: Tensor) -> str:
    is_ours = type(self).__module__.startswith("numtorch.")  # Tensor and Parameter
    text = "tensor(" if is_ours else type(self).__name__ + "("
    return with_suffixes(text + _contents(self, len(text)), _suffixes(self), len(text))
