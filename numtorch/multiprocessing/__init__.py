"""Python's `multiprocessing`, with tensors passed through shared memory, and `spawn`.

A tensor that is sent moves to shared memory, so each process sees what the other writes. One that goes through a queue
or a pipe must be received while its sender is alive.
"""

import multiprocessing as _standard
import resource as _resource
from multiprocessing import *  # noqa: F403

from numtorch.multiprocessing._spawn import (
    ProcessContext,
    ProcessException,
    ProcessExitedException,
    ProcessRaisedException,
    SpawnContext,
    spawn,
    start_processes,
)

__all__ = [
    "ProcessContext", "ProcessException", "ProcessExitedException", "ProcessRaisedException", "SpawnContext",
    "get_all_sharing_strategies", "get_sharing_strategy", "set_sharing_strategy", "spawn", "start_processes",
]  # fmt: skip
__all__ += _standard.__all__

_strategy = "file_descriptor"


def get_all_sharing_strategies() -> set[str]:
    """What `set_sharing_strategy` takes."""
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    """What `set_sharing_strategy` was last given."""
    return _strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Under either, each shared storage holds a file descriptor.

    Programs choose "file_system" to escape the limit on those, so it raises that limit as far as the system allows.
    """
    global _strategy
    if new_strategy not in (known := sorted(get_all_sharing_strategies())):
        raise AssertionError(f"set_sharing_strategy(): expected one of {known}, got {new_strategy!r}")
    if new_strategy == "file_system":
        _, most = _resource.getrlimit(_resource.RLIMIT_NOFILE)
        _resource.setrlimit(_resource.RLIMIT_NOFILE, (most, most))
    _strategy = new_strategy
