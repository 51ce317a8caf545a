"""Factories of random tensors. With `out=`, its dtype is the default, since that decides what is drawn."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define import RANDOM, batching, primitive
from numtorch.aten.define.factory import factory, fresh_spec, with_generator
from numtorch.aten.factories.constants import empty, empty_strided
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import zero_gradient
from numtorch.aten.random import streams
from numtorch.aten.random.distributions import _random_, last_exact_integer, normal_, uniform_
from numtorch.core import CPU, Device, Dims, DType, Number, Spec, Tensor, allocate, planned, shapes
from numtorch.core.generator import Generator, generator_or_default
from numtorch.core.iterator import Positions, TensorIterator
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch

_LONG_PERMUTATION = (2**32 - 1) // 20  # from here on, remainders of 32-bit draws would be too uneven


@factory(forms="{} {}_like", overloads=with_generator("size"), out=True, **RANDOM)
def rand(spec: Spec, *, generator: Generator | None = None) -> Tensor:
    """Numbers spread evenly over [0, 1)."""
    return uniform_(allocate(spec), generator=generator)


@factory(forms="{} {}_like", overloads=with_generator("size"), out=True, **RANDOM)
def randn(spec: Spec, *, generator: Generator | None = None) -> Tensor:
    """Normally distributed numbers, of mean 0 and variance 1."""
    return normal_(allocate(spec), generator=generator)


def _ends(op: str, low: int | None, high: Any) -> tuple[int, Any]:
    """The two ends of a range. One alone is the upper one."""
    if low is None and high is None:
        raise TypeError(f"{op}(): argument 'high' is missing")
    return (0, low) if high is None else (low or 0, high)


@factory(is_composite=True, overloads="default; generator; low; low_generator", out=True, **RANDOM)
def randint(
    low: int | None = None, high: Any = None, size: Dims | None = None, *, generator: Generator | None = None,
    dtype: DType | None, device: Device | None,
) -> Tensor:  # fmt: skip
    """`randint(high, size)` or `randint(low, high, size)`: whole numbers spread evenly over [low, high)."""
    if size is None:
        if not isinstance(high, list | tuple):
            raise TypeError(f"randint(): the last argument must be a tuple of sizes, not {type(high).__name__}")
        high, size = None, shapes.as_ints(high)
    result = batching.for_draws(empty(size, dtype=dtype or dtypes.int64, device=device))
    return _random_(result, *_ends("randint", low, high), generator=generator)


@factory(name="randint", forms="{}_like", is_composite=True, overloads="default; low_dtype; generator", **RANDOM)
def randint_like(
    spec: Spec, low: int | None = None, high: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Whole numbers spread evenly over [low, high). One end alone is the upper one."""
    result = batching.for_draws(empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device))
    return _random_(result, *_ends("randint_like", low, high), generator=generator)


@planned
def _plan_identity(items: Spec) -> Launch:
    return TensorIterator("randperm", Positions(items.shape, (1,))).plan_map(lambda place: place, items)


@planned
def _plan_shuffle(items: Spec, count: int, source: DType) -> tuple[Spec, Launch, Launch]:
    """Fisher and Yates's shuffle: each item swaps with one from itself on; or, for 64-bit draws, up to itself."""

    def partner(bits: Scalar, step: Scalar, start: Scalar, length: Scalar) -> Scalar:
        place = start + step
        if source is dtypes.int64:
            return streams.as_remainder(bits, place + 1)
        return place + streams.as_remainder(bits, length - place)

    partners = items.reshaped((count,))
    iterator = TensorIterator("randperm", items.reshaped((count,), source), Positions((count,), (1,)), int, int)
    return partners, iterator.plan_map(partner, partners), items.templates.plan_swaps(count)


def _permutation(spec: Spec, generator: Generator) -> Tensor:
    items, n = allocate(spec), spec.numel
    if spec.device is not CPU:  # two of 64 random bits are almost never equal
        return _random_(items, -(2**63), None, generator=generator).argsort()
    _plan_identity(spec)(items._ptr)
    source, swaps = (streams.BITS_32, n - 1) if n < _LONG_PERMUTATION else (streams.BITS_64, n)
    with generator._lock:
        for start in range(0, swaps, streams.PIECE):
            count = min(streams.PIECE, swaps - start)
            partners_spec, pick, swap = _plan_shuffle(spec, count, source.dtype)
            bits, partners = source.draw(generator, count), allocate(partners_spec)
            pick(partners._ptr, bits._ptr, start, n)
            swap(items._ptr, partners._ptr, start)
    return items


@factory(overloads=with_generator("n"), out=True, **RANDOM)
def randperm(n: int, *, generator: Generator | None = None, dtype: DType | None, device: Device | None) -> Tensor:
    """0 to n - 1, in a random order."""
    spec = fresh_spec("randperm", (n,), dtype or dtypes.int64, device)
    if spec.dtype is dtypes.bool or spec.dtype.is_complex:
        raise NotImplementedError(f"randperm() is not implemented for {spec.dtype}")
    if n - 1 > last_exact_integer(spec.dtype):
        raise RuntimeError(f"randperm(): {spec.dtype} does not hold every whole number below n={n}")
    return _permutation(spec.like(dtypes.int64), generator_or_default("randperm", generator, spec.device)).to(
        spec.dtype
    )


@primitive(
    {"mean": zero_gradient, "std": zero_gradient},
    name="normal.Tensor_Tensor",
    overloads="Tensor_float(mean, std: float = 1.0, ...); float_Tensor(mean: float, ...); Tensor_Tensor",
    **RANDOM,
)
def _normal(mean: Tensor | Number, std: Tensor | Number, *, generator: Generator | None = None) -> Tensor:
    specs = [value._spec for value in (mean, std) if isinstance(value, Tensor)]
    result = allocate(specs[0].reshaped(shapes.broadcast("normal", *(spec.shape for spec in specs))))
    if not isinstance(std, Tensor):
        return normal_(result, 0.0, std, generator=generator).add_(mean)
    if std.is_complex():
        raise RuntimeError(f"normal(): expected a real std, got {std.dtype}")
    expect(std >= 0, "normal(): expected every element of std to be at least 0", std)
    return normal_(result, generator=generator).mul_(std).add_(mean)


@factory(is_composite=True, overloads="float_float(mean: float, std: float, size: Dims, ...)", out=True, **RANDOM)
def normal(
    mean: Tensor | Number = 0.0, std: Tensor | Number = 1.0, size: Dims | None = None, *,
    generator: Generator | None = None, dtype: DType | None, device: Device | None,
) -> Tensor:  # fmt: skip
    """Normally distributed numbers. Either `mean` and `std` are numbers and there is a `size`, or one is a tensor."""
    if size is not None:  # then a 0-dim tensor stands for its number
        mean, std = (x.item() if isinstance(x, Tensor) and not (x.ndim or x.requires_grad) else x for x in (mean, std))
    if isinstance(mean, Tensor) or isinstance(std, Tensor):
        result = _normal(mean, std, generator=generator)
        if size is not None or dtype not in (None, result.dtype) or device not in (None, result.device):
            raise TypeError("normal(): a tensor for 'mean' or 'std' decides the result's size, dtype and device")
        return result
    if size is None:
        raise TypeError("normal(): with numbers for 'mean' and 'std', 'size' is needed")
    return normal_(batching.for_draws(empty(size, dtype=dtype, device=device)), mean, std, generator=generator)
