"""Fully sharded data parallelism: each rank keeps a part of the parameters, gradients and optimizer state."""

from numtorch.distributed.fsdp import wrap
from numtorch.distributed.fsdp._module import FSDPModule, UnshardHandle, fully_shard, register_fsdp_forward_method
from numtorch.distributed.fsdp._policies import (
    BackwardPrefetch,
    CPUOffload,
    CPUOffloadPolicy,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    MixedPrecision,
    MixedPrecisionPolicy,
    OffloadPolicy,
    OptimStateDictConfig,
    ShardedOptimStateDictConfig,
    ShardedStateDictConfig,
    ShardingStrategy,
    StateDictConfig,
    StateDictSettings,
    StateDictType,
)
from numtorch.distributed.fsdp.fully_sharded_data_parallel import FullyShardedDataParallel

__all__ = [
    "fully_shard", "FSDPModule", "UnshardHandle", "register_fsdp_forward_method", "MixedPrecisionPolicy",
    "OffloadPolicy", "CPUOffloadPolicy", "FullyShardedDataParallel", "BackwardPrefetch", "CPUOffload", "MixedPrecision",
    "ShardingStrategy", "StateDictType", "StateDictSettings", "StateDictConfig", "FullStateDictConfig",
    "ShardedStateDictConfig", "OptimStateDictConfig", "FullOptimStateDictConfig", "ShardedOptimStateDictConfig", "wrap",
]  # fmt: skip
