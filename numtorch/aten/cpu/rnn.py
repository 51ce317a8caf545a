"""A recurrent layer's hidden weights, packed once for all its steps."""

from __future__ import annotations

from typing import Any

from numtorch.aten.define.tuned import Runner, launcher, tuned
from numtorch.aten.nn.rnn_layer import plan_step_product, step_product
from numtorch.core import DispatchKey, Spec, planned
from numtorch.kernels.cpu import packed_gemm


@planned
def _packing(matrix: Spec) -> Runner:
    size, launch = packed_gemm.plan_packing(matrix.dtype, step_product(matrix, 0, None))
    return launcher(launch, [matrix.reshaped((size,))], [matrix])


@tuned(plan_step_product, DispatchKey.CPU)
def packed(matrix: Spec, is_reused: bool, rows: int, addend_row: int | None) -> Any:
    return is_reused and (
        _packing(matrix),
        packed_gemm.plan_matmul(matrix.dtype, step_product(matrix, rows, addend_row)),
    )
