"""What programs ask of a tensor to tell it from the kinds that numtorch lacks: sparse, nested and quantised ones."""

from __future__ import annotations

from typing import Any

from numtorch.core import shapes
from numtorch.core.formats import strided
from numtorch.core.tensor import Tensor, tensor_method
from numtorch.dtypes import DType
from numtorch.ops.define import unsupported


@tensor_method
def to_dense(self: Tensor, dtype: DType | None = None, *, masked_grad: bool | None = None) -> Tensor:
    """The tensor itself, or converted to `dtype`. `masked_grad` concerns sparse tensors alone."""
    return self if dtype is None else self.to(dtype)


@tensor_method
def dense_dim(self: Tensor) -> int:
    """All dimensions are dense."""
    return self.ndim


@tensor_method
def sparse_dim(self: Tensor) -> int:
    """No dimension is sparse."""
    return 0


@tensor_method
def dim_order(self: Tensor, *, ambiguity_check: Any = False) -> tuple[int, ...]:
    """The dimensions as they lie in memory, from the slowest to the fastest."""
    unsupported("dim_order", ambiguity_check=(ambiguity_check, False))
    if self.is_contiguous():
        return tuple(range(self.ndim))
    return tuple(reversed(shapes.memory_order(self.shape, [self.stride()])))


Tensor.layout = property(lambda self: strided, doc="Always `strided`.")  # type: ignore[attr-defined]
for _kind in ("sparse", "sparse_csr", "nested", "quantized", "mkldnn", "mps", "xla", "xpu"):
    setattr(Tensor, f"is_{_kind}", property(lambda self: False, doc="Always False."))
