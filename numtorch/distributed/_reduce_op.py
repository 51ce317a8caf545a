"""How a reduction combines the ranks' elements."""

from __future__ import annotations

import enum
import warnings

from numtorch import dtypes
from numtorch.dtypes import DType


class ReduceOp(enum.Enum):
    SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR = range(8)


class _OlderName:
    """`reduce_op`"""

    def __getattr__(self, name: str) -> ReduceOp:
        if name not in ReduceOp.__members__:
            raise AttributeError(f"reduce_op has no attribute {name!r}")
        warnings.warn("distributed.reduce_op is deprecated: use distributed.ReduceOp", FutureWarning, stacklevel=2)
        return ReduceOp[name]


reduce_op = _OlderName()
ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]  # in PyTorch, the class of the members
ReduceOp.__module__ = "numtorch.distributed"
_BITWISE = ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR
_OF_BOOLS = {ReduceOp.SUM: ReduceOp.MAX, ReduceOp.PRODUCT: ReduceOp.MIN}


def on_real_numbers(what: str, op: ReduceOp, dtype: DType) -> tuple[ReduceOp, DType]:
    """The same reduction, in the terms that MPI and NCCL have: bools are bytes, and complex numbers are pairs."""
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{what}(): op must be a ReduceOp, not {type(op).__name__}")
    is_inexact = dtype.is_floating_point or dtype.is_complex
    is_linear = op in (ReduceOp.SUM, ReduceOp.AVG)
    if (
        (op in _BITWISE and is_inexact)
        or (dtype.is_complex and not is_linear)
        or (op is ReduceOp.AVG and not is_inexact)
    ):
        raise ValueError(f"{what}(): {op} is not defined for {dtype}")
    return (_OF_BOOLS.get(op, op), dtypes.uint8) if dtype is dtypes.bool else (op, dtype.to_real())
