"""The older name of `distributed.tensor.experimental`."""

from numtorch.distributed.tensor.experimental import implicit_replication

__all__ = ["implicit_replication"]
