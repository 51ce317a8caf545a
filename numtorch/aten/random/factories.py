"""Factories of random tensors. With `out=`, its dtype is the default, since that decides what is drawn."""

from __future__ import annotations

from typing import Any

from numtorch import dtypes
from numtorch.aten.define.decorators import composite, primitive
from numtorch.aten.define.out import write_out
from numtorch.aten.factories.options import as_leaf, fresh_spec, like_spec
from numtorch.aten.memory.checks import expect
from numtorch.aten.pointwise.arithmetic import zero_gradient
from numtorch.aten.random import streams
from numtorch.aten.random.distributions import _random_, last_exact_integer, normal_, uniform_
from numtorch.core import shapes
from numtorch.core.device import CPU, Device
from numtorch.core.formats import Layout, MemoryFormat
from numtorch.core.generator import Generator, generator_or_default
from numtorch.core.iterator import Positions, TensorIterator
from numtorch.core.schema import Dims, Sizes
from numtorch.core.spec import Spec, planned
from numtorch.core.tensor import Tensor, allocate
from numtorch.dtypes import DType, Number
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch

_LONG_PERMUTATION = (2**32 - 1) // 20  # from here on, remainders of 32-bit draws would be too uneven


def _dtype(dtype: DType | None, out: Tensor | None) -> DType | None:
    return dtype if dtype or out is None else out.dtype


def _deliver(op: str, result: Tensor, out: Tensor | None, requires_grad: bool, pin_memory: bool) -> Tensor:
    return as_leaf(
        result if out is None else write_out(op, result, out, (), result.dtype),
        requires_grad,
        pin_memory and out is None,
    )


@composite()
def rand(
    size: Sizes,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Numbers spread evenly over [0, 1)."""
    result = allocate(fresh_spec("rand", size, _dtype(dtype, out), layout, device))
    return _deliver("rand", uniform_(result, generator=generator), out, requires_grad, pin_memory)


@composite(method=False)
def rand_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`rand`, by default with all the properties of `input`."""
    result = allocate(like_spec("rand_like", input._spec, dtype, layout, device, memory_format))
    return as_leaf(uniform_(result, generator=generator), requires_grad, pin_memory)


@composite()
def randn(
    size: Sizes,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Normally distributed numbers, of mean 0 and variance 1."""
    result = allocate(fresh_spec("randn", size, _dtype(dtype, out), layout, device))
    return _deliver("randn", normal_(result, generator=generator), out, requires_grad, pin_memory)


@composite(method=False)
def randn_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`randn`, by default with all the properties of `input`."""
    result = allocate(like_spec("randn_like", input._spec, dtype, layout, device, memory_format))
    return as_leaf(normal_(result, generator=generator), requires_grad, pin_memory)


def _ends(op: str, low: int | None, high: Any) -> tuple[int, Any]:
    """One end alone is the upper one."""
    if low is None and high is None:
        raise TypeError(f"{op}(): argument 'high' is missing")
    return (0, low) if high is None else (low or 0, high)


@composite()
def randint(
    low: int | None = None,
    high: Any = None,
    size: Dims | None = None,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`: whole numbers spread evenly over [low, high)."""
    if size is None:
        if not isinstance(high, list | tuple):
            raise TypeError(f"randint(): the last argument must be a tuple of sizes, not {type(high).__name__}")
        high, size = None, shapes.as_ints(high)
    result = allocate(fresh_spec("randint", size, _dtype(dtype, out) or dtypes.int64, layout, device))
    return _deliver(
        "randint", _random_(result, *_ends("randint", low, high), generator), out, requires_grad, pin_memory
    )


@composite(method=False)
def randint_like(
    input: Tensor,
    low: int | None = None,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """`randint`, by default with all the properties of `input`."""
    result = allocate(like_spec("randint_like", input._spec, dtype, layout, device, memory_format))
    return as_leaf(_random_(result, *_ends("randint_like", low, high), generator), requires_grad, pin_memory)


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
        return _random_(items, -(2**63), None, generator).argsort()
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


@composite()
def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """0 to n - 1, in a random order."""
    spec = fresh_spec("randperm", (n,), _dtype(dtype, out) or dtypes.int64, layout, device)
    if spec.dtype is dtypes.bool or spec.dtype.is_complex:
        raise NotImplementedError(f"randperm() is not implemented for {spec.dtype}")
    if n - 1 > last_exact_integer(spec.dtype):
        raise RuntimeError(f"randperm(): {spec.dtype} does not hold every whole number below n={n}")
    generator = generator_or_default("randperm", generator, spec.device)
    result = _permutation(spec.like(dtypes.int64), generator).to(spec.dtype)
    return _deliver("randperm", result, out, requires_grad, pin_memory)


@primitive({"mean": zero_gradient, "std": zero_gradient})
def _normal(mean: Tensor | Number, std: Tensor | Number, generator: Generator | None) -> Tensor:
    specs = [value._spec for value in (mean, std) if isinstance(value, Tensor)]
    result = allocate(specs[0].reshaped(shapes.broadcast("normal", *(spec.shape for spec in specs))))
    if not isinstance(std, Tensor):
        return normal_(result, 0.0, std, generator=generator).add_(mean)
    if std.is_complex():
        raise RuntimeError(f"normal(): expected a real std, got {std.dtype}")
    expect(std >= 0, "normal(): expected every element of std to be at least 0", std)
    return normal_(result, generator=generator).mul_(std).add_(mean)


@composite(method=False)
def normal(
    mean: Tensor | Number = 0.0,
    std: Tensor | Number = 1.0,
    size: Dims | None = None,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Device | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Normally distributed numbers. Either `mean` and `std` are numbers and there is a `size`, or one is a tensor."""
    if isinstance(mean, Tensor) or isinstance(std, Tensor):
        if (size, dtype, layout, device) != (None,) * 4 or requires_grad or pin_memory:
            raise TypeError("normal(): with a tensor for 'mean' or 'std', the only options are 'generator' and 'out'")
        result = _normal(mean, std, generator)
        return result if out is None else write_out("normal", result, out)
    if size is None:
        raise TypeError("normal(): with numbers for 'mean' and 'std', 'size' is needed")
    result = allocate(fresh_spec("normal", size, _dtype(dtype, out), layout, device))
    return _deliver("normal", normal_(result, mean, std, generator=generator), out, requires_grad, pin_memory)
