"""The names of `kernels.cpu.templates`, for one GPU."""

from __future__ import annotations

import functools

from numtorch import dtypes
from numtorch.kernels.cuda import convolution, cublas, layer_norm, map, matmul, reduce, scan, softmax, sort
from numtorch.kernels.cuda.launch import Target

_PLANS = (
    map.plan_map, reduce.plan_reduce, scan.plan_scan, sort.plan_sort, sort.plan_search, matmul.plan_matmul,
    softmax.plan_softmax, softmax.plan_cross_entropy, layer_norm.plan_layer_norm, layer_norm.plan_layer_norm_gradient,
    convolution.uses_cudnn, convolution.plan_convolution,
)  # fmt: skip


class Templates:
    MATMUL_DTYPES = tuple(cublas.DATA_TYPES)
    FUSED_DTYPES = (*dtypes.HALVES, dtypes.float32, dtypes.float64)
    # Most GPUs are very slow at float64, and a tree of short sums is accurate without it.
    ACCUMULATES_IN_FLOAT64 = False

    def __init__(self, target: Target) -> None:
        self.target = target
        vars(self).update({plan.__name__: functools.partial(plan, target) for plan in _PLANS})
