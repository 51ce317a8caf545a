"""Optimizers for data parallelism."""

from numtorch.distributed.optim.post_localSGD_optimizer import PostLocalSGDOptimizer
from numtorch.distributed.optim.zero_redundancy_optimizer import ZeroRedundancyOptimizer

__all__ = ["PostLocalSGDOptimizer", "ZeroRedundancyOptimizer"]
