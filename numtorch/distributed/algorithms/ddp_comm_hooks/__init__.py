"""Hooks for `DistributedDataParallel.register_comm_hook`."""

from numtorch.distributed.algorithms.ddp_comm_hooks import default_hooks

__all__ = ["default_hooks"]
