"""Differences, derivatives and integrals of sampled functions."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define import composite, in_float32
from numtorch.aten.shape.cat import cat
from numtorch.core import Dims, Tensor
from numtorch.core.shapes import wrap_dim, wrap_dims
from numtorch.core.spec import check_same_device
from numtorch.dtypes import Category, Number


def _part(tensor: Tensor, dim: int, start: int | None, stop: int | None) -> Tensor:
    return tensor[(slice(None),) * (dim % tensor.ndim) + (slice(start, stop),)]


@composite(out=True)
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Each element less the one before along `dim`, `n` times over. For bools, whether they differ."""
    if not input.ndim or n < 0:
        raise RuntimeError(f"diff(): expected at least one dimension and n >= 0, got shape {list(input.shape)}, n={n}")
    dim = wrap_dim("diff", dim, input.ndim)
    if n and (prepend is not None or append is not None):
        input = cat([part for part in (prepend, input, append) if part is not None], dim)
    if not n or not input.shape[dim]:
        return input.clone()
    for _ in range(min(n, input.shape[dim])):
        later, earlier = _part(input, dim, 1, None), _part(input, dim, None, -1)
        input = later ^ earlier if input.dtype is dtypes.bool else later - earlier
    return input


def _along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    return vector.reshape([len(vector) if d == dim else 1 for d in range(ndim)])


def _derivative(values: Tensor, dim: int, spacing: Tensor | Number, edge_order: int) -> Tensor:
    """The slope of the parabola through each point and its neighbours, from divided differences."""
    is_even = not isinstance(spacing, Tensor)
    steps: Any = _along(diff(spacing), dim, values.ndim) if isinstance(spacing, Tensor) else spacing

    def slope(start: int, stop: int | None) -> Tensor:
        return diff(_part(values, dim, start, stop), 1, dim) / steps

    if is_even:
        inner = (_part(values, dim, 2, None) - _part(values, dim, None, -2)) / (2 * steps)
        first, last = slope(0, 2), slope(-2, None)
    else:
        slopes, before = slope(0, None), _part(steps, dim, None, -1)
        inner = _part(slopes, dim, None, -1) + diff(slopes, 1, dim) * (before / (before + _part(steps, dim, 1, None)))
        first, last = _part(slopes, dim, None, 1), _part(slopes, dim, -1, None)
    if edge_order == 2:  # a chord's slope is the mean of the parabola's at its ends
        first, last = 2 * first - _part(inner, dim, None, 1), 2 * last - _part(inner, dim, -1, None)
    return cat([first, inner, last], dim)


@composite(
    method=False,
    is_linear=True,
    overloads="scalarint; scalararray; array; scalarrayint; scalarrayarray; tensorarrayint; tensorarray",
)
def gradient(input: Tensor, *, spacing: Any = None, dim: Dims | None = None, edge_order: int = 1) -> tuple[Tensor, ...]:
    """Derivatives along each of `dim`, by central differences.

    `spacing` is the step; or for each dimension, its step or a vector of its coordinates.
    """
    if input.dtype in (dtypes.uint8, dtypes.bool):
        raise RuntimeError(f"gradient() is not implemented for {input.dtype}")
    if edge_order not in (1, 2):
        raise RuntimeError(f"gradient(): edge_order must be 1 or 2, got {edge_order}")
    dims = range(input.ndim) if dim is None else wrap_dims("gradient", dim, input.ndim)
    if isinstance(spacing, Tensor) and spacing.ndim:
        raise TypeError("gradient(): coordinates must be given as a list, with a vector for each dimension")
    if not isinstance(spacing, list | tuple):
        spacing = [1 if spacing is None else spacing.item() if isinstance(spacing, Tensor) else spacing] * len(dims)
    if len(spacing) != len(dims):
        raise RuntimeError(f"gradient(): got {len(spacing)} spacings for {len(dims)} dimensions")
    for d, each in zip(dims, spacing, strict=True):
        if input.size(d) <= edge_order:
            raise RuntimeError(f"gradient(): dimension {d} of shape {list(input.shape)} is too short for {edge_order=}")
        if isinstance(each, Tensor):
            check_same_device("gradient", input._spec, each._spec)
            if each.shape != (input.shape[d],):
                raise RuntimeError(f"gradient(): expected {input.shape[d]} coordinates, got shape {list(each.shape)}")
    return tuple(_derivative(input, d, each, edge_order) for d, each in zip(dims, spacing, strict=True))


def _doubled_areas(op: str, y: Tensor, x: Tensor | None, dx: Number | None, dim: int) -> tuple[Tensor, int, Any]:
    """Twice each trapezoid's area; `dim` from the front; and the factor that turns their sum into the integral."""
    if x is not None and dx is not None:
        raise TypeError(f"{op}(): give 'x' or 'dx', not both")
    if not y.ndim:
        raise IndexError(f"{op}(): a 0-dim tensor has no dimension {dim}")
    if y.dtype is dtypes.bool or (x is not None and x.dtype is dtypes.bool):
        raise RuntimeError(f"{op}() is not implemented for {dtypes.bool}")
    if isinstance(dx, bool | complex):
        raise RuntimeError(f"{op}(): dx must be a real number, got {dx}")
    dim = wrap_dim(op, dim, y.ndim)
    sides = _part(y, dim, None, -1) + _part(y, dim, 1, None)
    if x is None:
        return sides, dim, 0.5 if dx is None else dx / 2
    if x.ndim == 1 and len(x) != y.shape[dim]:
        raise RuntimeError(f"{op}(): got {len(x)} values of x for {y.shape[dim]} samples")
    x = _along(x, dim, y.ndim) if x.ndim == 1 else x.reshape((1,) * (y.ndim - x.ndim) + x.shape)
    return sides * diff(x, 1, dim), dim, 0.5


def _integral(op: str, y: Tensor, x: Tensor | None, dx: Number | None, dim: int) -> Tensor:
    is_even = op == "trapezoid" and x is None and not isinstance(dx, bool | complex)
    if is_even and y.dtype.is_floating_point and y.ndim and y.size(dim) > 2:  # each inner sample counts once
        dim = wrap_dim(op, dim, y.ndim)
        ends, inner = (
            each.sum(dim, dtype=dtypes.float64)
            for each in (y[(*[slice(None)] * dim, slice(None, None, y.size(dim) - 1))], _part(y, dim, 1, -1))
        )
        return (inner.add(ends, alpha=0.5) * (1 if dx is None else dx)).to(y.dtype)
    if y.dtype in dtypes.HALVES:
        return in_float32(lambda y, x: _integral(op, y, x, dx, dim), y, x)
    if y.dtype is dtypes.float32 and (x is None or x.dtype is y.dtype):  # a sum may overflow before it is halved
        return _integral(op, y.double(), x if x is None else x.double(), dx, dim).float()
    areas, dim, factor = _doubled_areas(op, y, x, dx, dim)
    if op != "trapezoid":
        return areas.cumsum(dim) * factor
    return areas.sum(dim) * factor if y.shape[dim] else y.new_zeros(y.shape[:dim] + y.shape[dim + 1 :])


_INTEGRAL: Any = {
    "is_linear": lambda y, x, dx, dim: x is None,
    "overloads": "x(y, x: Tensor, *, dim); dx(y, *, dx, dim)",
}


@composite(method=False, aliases=("trapz",), **_INTEGRAL)
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Number | None = None, dim: int = -1) -> Tensor:
    """The integral along `dim` by the trapezoidal rule. Samples lie at `x`, or `dx` apart, which is 1 by default."""
    return _integral("trapezoid", y, x, dx, dim)


@composite(method=False, **_INTEGRAL)
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Number | None = None, dim: int = -1) -> Tensor:
    """`trapezoid` up to each sample but the first."""
    return _integral("cumulative_trapezoid", y, x, dx, dim)


@composite(method=False)
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """The first `N` powers of each element of a vector, in a row. By default it is square, the highest power first."""
    if x.ndim != 1 or (N is not None and N < 0):
        raise RuntimeError(f"vander(): expected a vector and N >= 0, got shape {list(x.shape)} and N={N}")
    count = len(x) if N is None else N
    x = x.long() if x.dtype._category < Category.FLOATING else x
    powers = cat([x.new_ones(len(x), min(count, 1)), x.unsqueeze(1).expand(-1, max(count - 1, 0))], 1).cumprod(1)
    return powers if increasing else powers.flip(1)
