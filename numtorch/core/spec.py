"""Everything about a tensor but its address.

Specs are immutable and shared, and hash by identity. So what an op works out from its arguments' specs (checks, result
specs, a prepared launch) is cached under a key that costs almost nothing to build: see `planned`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from numtorch import dtypes
from numtorch.core import shapes
from numtorch.core.backend import BACKENDS
from numtorch.core.device import CPU, Device
from numtorch.core.dispatch_keys import AUTOGRAD, CONJUGATE
from numtorch.core.plan_cache import planned as planned
from numtorch.core.shapes import Shape, Size
from numtorch.dtypes import Category, DType
from numtorch.kernels.traced import Unhashable, terms_of

_LIMIT = 2**63
CONJ, NEG = 1, 2  # the bits of `Spec.math_bits`


class Kind:
    """What the specs have in common that one template of a plan can serve: a dtype and rank, on the CPU."""

    def __init__(self, dtype: DType, ndim: int, math_bits: int, is_row_major: bool) -> None:
        self.dtype, self.ndim, self.math_bits = dtype, ndim, math_bits
        self.is_row_major = is_row_major  # whether the shape gives the strides


_kind = functools.cache(Kind)


class Spec:
    """Get one from `make_spec`. Equal specs are nearly always the same object, so `is` serves as a fast path only."""

    __slots__ = (
        "shape", "size", "strides", "dtype", "device", "ndim", "numel", "nbytes", "math_bits",
        "is_contiguous", "is_dense", "repeats", "is_differentiable", "keys", "view_keys", "allocator", "templates",
        "kind",
    )  # fmt: skip

    def __init__(self, shape: Shape, strides: Shape, dtype: DType, device: Device, math_bits: int = 0) -> None:
        self.shape = tuple(shape)
        self.size = tuple.__new__(Size, shape)  # for users; a plain tuple is faster to index
        self.strides = strides
        self.dtype = dtype
        self.device = device
        self.math_bits = math_bits  # whether elements are the conjugates, or the negatives, of what memory holds
        self.ndim = len(shape)
        self.numel = math.prod(shape)
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self.nbytes = (reach + 1) * dtype.itemsize if self.numel else 0  # from the first element to past the last
        self._check()
        self.is_contiguous = not self.numel or shapes.fills_in_order(shape, strides, reversed(range(self.ndim)))
        # No gaps and no overlaps, in some order of dimensions.
        self.is_dense = self.is_contiguous or shapes.fills_in_order(
            shape, strides, sorted(range(self.ndim), key=strides.__getitem__)
        )
        self.repeats = self.numel > 0 and any(
            size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)
        )
        self.is_differentiable = dtype.is_floating_point or dtype.is_complex
        key, self.allocator, self.templates = BACKENDS[device]
        self.keys = int(key) | CONJUGATE * bool(math_bits)
        # A view starts to require grad when its base does, without being told. So it always visits autograd.
        self.view_keys = self.keys | AUTOGRAD if self.is_differentiable else self.keys
        is_row_major = device is CPU and self.is_contiguous and strides == shapes.contiguous_strides(shape)
        self.kind: Any = _kind(dtype, self.ndim, math_bits, is_row_major) if device is CPU else None

    def _check(self) -> None:
        if self.ndim > shapes.MAX_DIMS:
            raise RuntimeError(f"a tensor has at most {shapes.MAX_DIMS} dimensions, got {self.ndim}")
        if any(size < 0 for size in self.shape):
            raise RuntimeError(f"a tensor cannot have a negative size, got {list(self.shape)}")
        if any(stride < 0 for stride in self.strides):
            raise RuntimeError(f"a tensor cannot have a negative stride, got {list(self.strides)}")
        if any(count >= _LIMIT for count in (self.numel, self.nbytes, *self.shape, *self.strides)):
            raise RuntimeError(
                f"a tensor of shape {list(self.shape)} and strides {list(self.strides)} overflows 64 bits"
            )

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> Spec:
        """Another view of the same memory."""
        return make_spec(tuple(shape), tuple(strides), self.dtype, self.device, self.math_bits)

    def with_math_bits(self, bits: int) -> Spec:
        if bits == self.math_bits:
            return self
        return make_spec(self.shape, self.strides, self.dtype, self.device, bits)

    def reshaped(self, shape: Sequence[int], dtype: DType | None = None) -> Spec:
        """A contiguous tensor on the same device."""
        return contiguous_spec(tuple(shape), dtype or self.dtype, self.device)

    def like(self, dtype: DType | None = None, device: Device | None = None) -> Spec:
        """A dense tensor of the same shape, with its dimensions in the same order in memory."""
        strides = self.strides
        if not self.is_dense:
            strides = shapes.dense_strides(self.shape, shapes.memory_order(self.shape, [strides]))
        return make_spec(self.shape, strides, dtype or self.dtype, device or self.device)

    def accumulator(self, dtype: DType) -> DType:
        """What this device sums numbers of `dtype` in."""
        if dtype in dtypes.FLOAT8:
            raise NotImplementedError(f"sums and products are not implemented for {dtype}; convert it with float()")
        if dtype._category < Category.FLOATING:
            return dtype if dtype is dtypes.uint64 else dtypes.int64
        return dtypes.promote_types(dtype, dtypes.float64 if self.templates.ACCUMULATES_IN_FLOAT64 else dtypes.float32)

    def __repr__(self) -> str:
        bits = ", conjugated" * bool(self.math_bits & CONJ) + ", negated" * bool(self.math_bits & NEG)
        return f"Spec({list(self.shape)}, strides={self.strides}, {self.dtype}, {self.device}{bits})"


class TracedSpec(Spec):
    """One with traced sizes: see `plan_templates`. It has no kind, so that a plan which is given one is traced too."""

    __slots__ = ()

    def __init__(self, *fields: Any) -> None:
        super().__init__(*fields)
        self.kind = None


SPECS: dict[tuple[Any, ...], Spec] = {}
MAX_SPECS = 1 << 13


def make_spec(shape: Shape, strides: Shape, dtype: DType, device: Device, math_bits: int = 0) -> Spec:
    try:
        spec = SPECS.get(key := (shape, strides, dtype, device, math_bits))
    except Unhashable as error:
        known, terms = error.args[0].trace.specs, (*map(terms_of, shape + strides), dtype, device, math_bits)
        return known.get(terms) or known.setdefault(terms, TracedSpec(shape, strides, dtype, device, math_bits))
    if spec is None:
        if len(SPECS) >= MAX_SPECS:
            SPECS.clear()
        spec = SPECS[key] = Spec(*key)
    return spec


def contiguous_spec(shape: Shape, dtype: DType, device: Device) -> Spec:
    try:
        return _contiguous_spec(shape, dtype, device)
    except Unhashable:
        return make_spec(shape, shapes.contiguous_strides(shape), dtype, device)


@planned
def _contiguous_spec(shape: Shape, dtype: DType, device: Device) -> Spec:
    return make_spec(shape, shapes.contiguous_strides(shape), dtype, device)


def check_same_device(op: str, *specs: Spec | None) -> None:
    devices = {str(spec.device) for spec in specs if spec is not None}
    if len(devices) > 1:
        raise RuntimeError(f"{op}(): expected all tensors on one device, but found {' and '.join(sorted(devices))}")


def check_shape(op: str, name: str, spec: Spec, shape: tuple[int, ...]) -> None:
    if spec.shape != shape:
        raise RuntimeError(f"{op}(): expected {name} of shape {list(shape)}, got {list(spec.shape)}")


def check_same_dtype(op: str, *specs: Spec | None) -> None:
    found = dict.fromkeys(str(spec.dtype) for spec in specs if spec is not None)
    if len(found) > 1:
        raise RuntimeError(f"{op}(): expected all tensors to have one dtype, but found {' and '.join(found)}")
