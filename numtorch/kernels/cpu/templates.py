"""The loop templates that every device provides. Each returns a prepared launch."""

from numtorch.kernels.cpu.gemm import plan_matmul
from numtorch.kernels.cpu.map import plan_map
from numtorch.kernels.cpu.reduce import plan_reduce

__all__ = ["plan_map", "plan_matmul", "plan_reduce"]
