"""Variations on data parallelism."""

from numtorch.distributed.algorithms import ddp_comm_hooks

__all__ = ["ddp_comm_hooks"]
