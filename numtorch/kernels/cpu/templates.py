"""The loop templates that every device provides. Each returns a prepared launch."""

from numtorch.kernels.cpu.gemm import plan_matmul
from numtorch.kernels.cpu.map import plan_map
from numtorch.kernels.cpu.reduce import plan_reduce
from numtorch.kernels.cpu.scan import plan_compress, plan_scan
from numtorch.kernels.cpu.sort import plan_search, plan_sort
from numtorch.kernels.cpu.twister import plan_swaps, plan_words

__all__ = [
    "plan_map",
    "plan_matmul",
    "plan_reduce",
    "plan_scan",
    "plan_compress",
    "plan_sort",
    "plan_search",
    "plan_words",
    "plan_swaps",
]
