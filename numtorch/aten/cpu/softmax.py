"""The CPU's own kernels for softmax: along columns, and over rows that may be all -inf."""

from __future__ import annotations

import math

from numtorch import dtypes
from numtorch.aten.define.tuned import Runner, can_fuse, contiguous_like, launcher, tuned
from numtorch.aten.nn.softmax import _safe_softmax, tuned_softmax
from numtorch.core import DispatchKey, DType, Spec
from numtorch.kernels.cpu.column_softmax import plan_column_softmax
from numtorch.kernels.cpu.softmax import plan_safe_softmax
from numtorch.kernels.space import Launch

FEWEST_COLUMNS = 4  # fewer would leave most of the kernel's lanes idle


def _along_columns(spec: Spec, outer: int, length: int, inner: int, is_log: bool, is_gradient: bool) -> Launch | None:
    return (
        plan_column_softmax(spec.dtype, outer, length, inner, is_log, is_gradient)
        if inner >= FEWEST_COLUMNS and spec.dtype not in dtypes.HALVES
        else None
    )


tuned_softmax(_along_columns, DispatchKey.CPU)


@tuned(_safe_softmax, DispatchKey.CPU)
def safe_rows(input: Spec, dim: int, dtype: DType | None) -> Runner | None:
    if dtype or not (input.ndim and can_fuse(input)) or dim not in (-1, input.ndim - 1):
        return None
    spec = contiguous_like(input)
    run = launcher(plan_safe_softmax(spec.dtype, math.prod(spec.shape[:-1]), spec.shape[-1]), [spec], [spec])
    return lambda input, *_: run(input)
