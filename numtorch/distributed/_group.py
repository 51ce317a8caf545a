"""Some ranks that communicate, and the engines by which they do."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from numtorch import cuda
from numtorch.core import CPU, Device, as_device
from numtorch.distributed._backend import Backend, by_device
from numtorch.distributed._engine import Engine, Members
from numtorch.distributed._mpi import MpiEngine
from numtorch.distributed._nccl import NcclEngine


class ProcessGroup:
    """`init_process_group` and `new_group` make these."""

    def __init__(self, members: Members, backend: Backend, mpi_world: Callable[[], Any], what: str) -> None:
        self._members, self._backend, self._backends = members, backend, by_device(backend)
        self._engines: dict[Any, Engine] = {}
        self._is_destroyed, self._process = False, os.getpid()
        self._mpi_world = mpi_world
        # With no backend named, a job that turns out to use only GPUs does not need MPI.
        may_be_on_gpus = backend == Backend.UNDEFINED and cuda.is_available()
        if set(self._backends.values()) != {Backend.NCCL} and not may_be_on_gpus:
            self._engines["mpi"] = MpiEngine(members, mpi_world(), what)
        else:
            members.gather(what, "arrive")

    def rank(self) -> int:
        return self._members.rank

    def size(self) -> int:
        return len(self._members.ranks)

    def name(self) -> str:
        return self._backend

    @property
    def group_name(self) -> str:
        return str(self._members.number)

    def __repr__(self) -> str:
        return f"<ProcessGroup {self.group_name}: rank {self.rank()} of {self.size()}, on {self._backend}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> ProcessGroup:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a ProcessGroup cannot be pickled")

    def _own_device(self) -> Device:
        """Where objects and barriers go."""
        is_gpus = "cpu" not in self._backends or (self._backend == Backend.UNDEFINED and "mpi" not in self._engines)
        return as_device(cuda.current_device()) if is_gpus else CPU

    def _engine(self, what: str, device: Device, peer: int | None = None) -> Engine:
        """NCCL's connect on first use, which all of their ranks must come to. So one for a `peer` has just two."""
        if self._is_destroyed:
            raise RuntimeError(f"{what}(): the process group has been destroyed")
        if self._process != os.getpid():
            raise RuntimeError(f"{what}(): the process group belongs to the process that this one was forked from")
        if device.type not in self._backends:
            raise RuntimeError(f"{what}(): the backend {str(self._backend)!r} does not serve tensors on {device}")
        key = "mpi" if self._backends[device.type] != Backend.NCCL else (device, peer)
        if key not in self._engines:
            members = self._members
            if key != "mpi" and peer is not None:
                pair = sorted({members.ranks[peer], members.monitor.rank})
                members = members._replace(ranks=pair, rank=pair.index(members.monitor.rank), part=f" {pair}")
            is_mpi = key == "mpi"
            self._engines[key] = (
                MpiEngine(members, self._mpi_world(), what) if is_mpi else NcclEngine(members, device, what)
            )
        return self._engines[key]

    def _close(self) -> None:
        self._is_destroyed = True
        while self._engines:
            self._engines.popitem()[1].close()


ProcessGroup.__module__ = "numtorch.distributed"
