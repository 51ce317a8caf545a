"""Layouts and memory formats."""

from __future__ import annotations

from numtorch.core import shapes
from numtorch.core.device import Device
from numtorch.core.spec import Spec, make_spec, planned
from numtorch.dtypes import DType


class _Named:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"torch.{self._name}"

    def __reduce__(self) -> str:
        return self._name


class Layout(_Named):
    """How elements are stored."""


class MemoryFormat(_Named):
    """The order of a dense tensor's dimensions in memory."""


strided, sparse_coo, sparse_csr, sparse_csc = map(Layout, ("strided", "sparse_coo", "sparse_csr", "sparse_csc"))
contiguous_format, preserve_format = MemoryFormat("contiguous_format"), MemoryFormat("preserve_format")
channels_last, channels_last_3d = MemoryFormat("channels_last"), MemoryFormat("channels_last_3d")
_CHANNELS_LAST_ORDERS = {channels_last: (1, 3, 2, 0), channels_last_3d: (1, 4, 3, 2, 0)}


def _check(memory_format: object) -> None:
    if not isinstance(memory_format, MemoryFormat):
        raise TypeError(f"argument 'memory_format' must be a memory_format, not {type(memory_format).__name__}")


def has_format(spec: Spec, memory_format: MemoryFormat) -> bool:
    _check(memory_format)
    order = _CHANNELS_LAST_ORDERS.get(memory_format)
    if order is None:
        return spec.is_contiguous
    return spec.ndim == len(order) and shapes.fills_in_order(spec.shape, spec.strides, order)


@planned
def suggested_format(spec: Spec) -> MemoryFormat:
    """The format for a result of another shape: channels last if the strides, gaps aside, lie in that order."""
    for memory_format, order in _CHANNELS_LAST_ORDERS.items():
        if len(order) == spec.ndim and spec.numel and spec.strides[1]:
            reaches = [spec.strides[dim] * spec.shape[dim] for dim in order]
            is_ambiguous = reaches[-2] == spec.strides[1]  # each sample is one element
            if not is_ambiguous and all(
                spec.strides[dim] >= reach for dim, reach in zip(order[1:], reaches, strict=False)
            ):
                return memory_format
    return contiguous_format


@planned
def in_format(
    spec: Spec, memory_format: MemoryFormat | None, dtype: DType | None = None, device: Device | None = None
) -> Spec:
    """The spec of a new tensor like `spec`. No format preserves its order of dimensions."""
    if memory_format is None or memory_format is preserve_format:
        return spec.like(dtype, device)
    _check(memory_format)
    order = _CHANNELS_LAST_ORDERS.get(memory_format, range(spec.ndim)[::-1])
    if len(order) != spec.ndim:
        raise RuntimeError(f"{memory_format} needs a {len(order)}-dim tensor, got shape {list(spec.shape)}")
    return make_spec(spec.shape, shapes.dense_strides(spec.shape, order), dtype or spec.dtype, device or spec.device)
