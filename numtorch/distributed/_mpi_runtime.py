"""Starting and ending MPI, which a process can do only once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import re
import socket
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numtorch.distributed import _environment, _mpi_copy, _pmi
from numtorch.distributed._errors import DistBackendError
from numtorch.distributed._monitor import Monitor
from numtorch.errors import install_extra

INSTALL_EXTRA = f"numtorch.distributed needs MPI for tensors on the CPU: {install_extra('distributed')}"
_sockets: list[socket.socket] = []  # MPICH has only the number of its end


@functools.cache
def library() -> Any:
    """`mpi4py.MPI`, which is not started by this; or a copy, if the program has started that as a world of its own."""
    try:
        settings: Any = importlib.import_module("mpi4py").rc
        settings.initialize = settings.finalize = False  # an import reads them once, as it starts
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second when it finds no MPI
        raise DistBackendError(f"{INSTALL_EXTRA} ({str(error).splitlines()[0]})") from None
    is_taken = mpi.Is_initialized() and _environment.place_from_mpi() is None and mpi.get_vendor()[0] != "Open MPI"
    return _mpi_copy.load(mpi) if is_taken else mpi


@contextlib.contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _for_one_machine() -> dict[str, str]:
    """Otherwise MPICH's transport listens on every network interface."""
    return {"UCX_TLS": os.environ.get("UCX_TLS", "self,sm")}


def _initialise() -> None:
    """Through ctypes, which lets go of the GIL: another thread may have to answer MPI's questions."""
    mpi = library()
    ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))


def unlink_shared_memory() -> None:
    """MPICH removes its files only when it ends well. Once all ranks have mapped them, they need no names."""
    for path in set(re.findall(r" (/dev/shm/mpich_\w+)\n", Path("/proc/self/maps").read_text())):
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def _machine() -> str:
    """The same for processes that can share memory and a loopback interface."""
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "ipc", "pid")]
    return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), *spaces])


def _checked_world(rank: int, size: int) -> Any:
    mpi = library()
    world = mpi.COMM_WORLD
    if (world.rank, world.size) != (rank, size):
        raise DistBackendError(
            f"init_process_group(): this is to be rank {rank} of {size}, but MPI, which a process can start only once, "
            f"has it as rank {world.rank} of {world.size}"
        )
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
        raise DistBackendError("init_process_group(): this MPI does not provide MPI_THREAD_MULTIPLE")
    world.Set_errhandler(mpi.ERRORS_RETURN)
    return world


def start_as_launched(place: _environment.Place) -> Any:
    """The world that `mpiexec` made."""
    if not library().Is_initialized():
        with _variables(_for_one_machine() if place.local_size == place.size else {}):
            _initialise()
        library().COMM_WORLD.Barrier()
        unlink_shared_memory()
    return _checked_world(place.rank, place.size)


def start_through_store(monitor: Monitor, timeout: float) -> Any:
    """A world of processes that know each other only through a store."""
    mpi, ranks = library(), range(monitor.size)
    if mpi.Is_initialized():
        return _checked_world(monitor.rank, monitor.size)
    if monitor.size > 1 and (vendor := mpi.get_vendor()[0]) == "Open MPI":
        raise DistBackendError(f"init_process_group(): start a job on {vendor} with `mpiexec`, or install MPICH")

    def gather(value: Any) -> list[Any]:
        return monitor.gather("init_process_group", ranks, timeout, "mpi", value)

    machines, jobs = zip(*gather([_machine(), uuid.uuid4().hex]), strict=True)
    _sockets.extend(socket.socketpair())
    variables = {"PMI_FD": str(_sockets[-1].fileno()), "PMI_RANK": str(monitor.rank), "PMI_SIZE": str(monitor.size)}
    answering = threading.Thread(target=_pmi.answer, args=(_sockets[-2], jobs[0], machines, gather), daemon=True)
    starting = threading.Thread(target=_initialise, daemon=True)  # which never ends if another rank has died
    try:
        with _variables(variables | (_for_one_machine() if len(set(machines)) == 1 else {})):
            answering.start()
            starting.start()
            meeting = monitor.meeting("init_process_group", ranks, 2 * timeout, "start")
            monitor.wait(meeting, lambda: not starting.is_alive())
        gather(None)
    finally:
        unlink_shared_memory()
    return _checked_world(monitor.rank, monitor.size)


def make_progress() -> None:
    """Let MPI send what it still holds for other ranks."""
    if library.cache_info().currsize and library().Is_initialized() and not library().Is_finalized():
        library().COMM_WORLD.Iprobe()
