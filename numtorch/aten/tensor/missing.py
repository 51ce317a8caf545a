"""The members of PyTorch's Tensor that numtorch lacks, so that reading one can say so.

A `Tensor.__getattr__` would need no list, but would slow the reading of every attribute.
"""

from __future__ import annotations

from typing import Any, NoReturn

from numtorch.core import shapes
from numtorch.core.formats import MemoryFormat, channels_last, channels_last_3d, strided
from numtorch.core.tensor import Tensor, tensor_method
from numtorch.errors import lacking

MISSING = {
    "block-sparse layouts": "resize_as_sparse_ to_sparse_bsc to_sparse_bsr",
    "quantised tensors": """
        dequantize int_repr q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point
        qscheme
    """,
    "nested tensors": "to_padded_tensor",
    "that device": "ipu is_ipu is_maia is_mtia is_vulkan mtia to_mkldnn xpu",
    "it": """
        eig grad_dtype hash_tensor index lstsq reinforce slice_inverse solve symeig
    """,
}


class MissingMember:
    """`hasattr` stays false, and a tensor may still be given an attribute of this name."""

    def __init__(self, name: str, feature: str) -> None:
        self._message = f"'Tensor' object has no attribute {name!r}: {lacking(feature)}"

    def __get__(self, instance: object, owner: object = None) -> NoReturn:
        raise AttributeError(self._message)


for _feature, _names in MISSING.items():
    for _name in _names.split():
        setattr(Tensor, _name, MissingMember(_name, _feature))


@tensor_method
def dim_order(self: Tensor, *, ambiguity_check: Any = False) -> tuple[int, ...]:
    """The dimensions as they lie in memory, from the slowest to the fastest.

    `ambiguity_check` raises if another order would fit too: any other if it is True, or another of a list of formats.
    """
    formats = [] if isinstance(ambiguity_check, bool) else ambiguity_check
    if not isinstance(formats, list) or not all(isinstance(each, MemoryFormat) for each in formats):
        raise TypeError("dim_order(): 'ambiguity_check' must be a bool or a list of memory formats")
    is_open = ambiguity_check is True and (1 in self.shape or len(set(self.stride())) < self.ndim)
    if is_open or sum(self.is_contiguous(memory_format=each) for each in formats) > 1:
        raise RuntimeError(f"dim_order(): several orders fit shape {list(self.shape)} and strides {self.stride()}")
    if self.is_contiguous():
        return tuple(range(self.ndim))
    if any(self.is_contiguous(memory_format=each) for each in (channels_last, channels_last_3d)):
        return (0, *range(2, self.ndim), 1)
    return tuple(reversed(shapes.memory_order(self.shape, [self.stride()])))


@tensor_method
def is_distributed(self: Tensor) -> bool:
    """Always False."""
    return False


@tensor_method
def const_data_ptr(self: Tensor) -> int:
    """`data_ptr`"""
    return self.data_ptr()


@tensor_method
def _is_view(self: Tensor) -> bool:
    return self._base is not None


class _Identity:
    """A number that tells one tensor from another. A class has none: that is how PyTorch's classes are told apart."""

    def __get__(self, instance: object, owner: object = None) -> int:
        if instance is None:
            raise AttributeError("only a tensor has '_cdata', and not its class")
        return id(instance)


Tensor._cdata = _Identity()  # type: ignore[attr-defined]
Tensor.name, Tensor.volatile = None, False  # type: ignore[attr-defined]  # from the time of Variables
Tensor.layout = property(lambda self: strided, doc="`strided`, unless the tensor is sparse.")  # type: ignore[attr-defined]
for _kind in ("sparse", "sparse_csr", "nested", "quantized", "mkldnn", "mps", "xla", "xpu"):
    setattr(Tensor, f"is_{_kind}", property(lambda self: False, doc="Whether the tensor is of that kind."))
