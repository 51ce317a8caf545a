"""How long a process group waits, unless it is told otherwise."""

from numtorch.distributed._world import default_pg_timeout

default_pg_nccl_timeout = default_pg_timeout

__all__ = ["default_pg_timeout"]
