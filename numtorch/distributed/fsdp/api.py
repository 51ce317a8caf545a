"""The settings of `FullyShardedDataParallel`, under the other name that programs import them by."""

from numtorch.distributed.fsdp._policies import (
    BackwardPrefetch,
    CPUOffload,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    MixedPrecision,
    OptimStateDictConfig,
    ShardedOptimStateDictConfig,
    ShardedStateDictConfig,
    ShardingStrategy,
    StateDictConfig,
    StateDictSettings,
    StateDictType,
)

__all__ = [
    "BackwardPrefetch", "CPUOffload", "MixedPrecision", "ShardingStrategy", "StateDictType", "StateDictSettings",
    "StateDictConfig", "FullStateDictConfig", "ShardedStateDictConfig", "OptimStateDictConfig",
    "FullOptimStateDictConfig", "ShardedOptimStateDictConfig",
]  # fmt: skip
