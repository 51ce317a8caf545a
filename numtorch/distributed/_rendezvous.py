"""From the arguments of `init_process_group` to a store, a rank and a world size."""

from __future__ import annotations

import functools
import os
import urllib.parse
from datetime import timedelta
from typing import NamedTuple

from numtorch.distributed import _environment, _mpi_runtime
from numtorch.distributed._errors import DistNetworkError
from numtorch.distributed._file_store import FileStore
from numtorch.distributed._mpi_store import MpiStore
from numtorch.distributed._store import Store
from numtorch.distributed._tcp_store import TCPStore

LOOPBACK = "127.0.0.1"
_served: dict[tuple[str, int], TCPStore] = {}  # for as long as the process lives: others may be later than it


class Rendezvous(NamedTuple):
    store: Store
    rank: int
    size: int
    host: str = "the store"  # who serves it


@functools.cache
def mpi_store(place: _environment.Place) -> MpiStore:
    return MpiStore(_mpi_runtime.start_as_launched(place))


def _integer(name: str, text: str | None, why: str) -> int:
    if text is None or not text.strip().isdecimal():
        found = "it is not set" if text is None else f"got {text!r}"
        raise ValueError(f"init_process_group(): {why}, so {name} must be an integer, but {found}")
    return int(text)


def _over_tcp(host: str, port: int, rank: int, size: int, timeout: timedelta) -> Rendezvous:
    if not 0 < port < 65536:
        raise ValueError(f"init_process_group(): expected a port between 1 and 65535, got {port}")
    is_launchers = os.environ.get(_environment.LAUNCHERS_STORE) == f"{host}:{port}"
    if rank == 0 and not is_launchers:
        if (host, port) not in _served:
            _served[host, port] = TCPStore(host, port, is_master=True, timeout=timeout)
        return Rendezvous(_served[host, port], rank, size)
    server = "the launcher of node 0" if is_launchers else "rank 0"
    try:
        return Rendezvous(TCPStore(host, port, timeout=timeout), rank, size, server)
    except DistNetworkError as error:
        raise DistNetworkError(f"init_process_group(): {server} did not come in {timeout}: {error}") from None


def rendezvous(method: str | None, store: Store | None, rank: int, size: int, timeout: timedelta) -> Rendezvous:
    if store is not None and method is not None:
        raise ValueError("init_process_group(): give either init_method or store, not both")
    if not isinstance(store, Store | None):
        raise TypeError(f"init_process_group(): store must be a Store, not {type(store).__name__}")
    url, launched = urllib.parse.urlsplit(method or "env://"), _environment.place_from_mpi()
    if url.scheme not in ("env", "tcp", "file"):
        raise ValueError(f"init_process_group(): init_method must start with env://, tcp:// or file://, got {method!r}")

    query, given = dict(urllib.parse.parse_qsl(url.query)), []
    for name, value, from_mpi in (
        ("rank", rank, launched and launched.rank),
        ("world_size", size, launched and launched.size),
    ):
        text = query.get(name, os.environ.get(name.upper(), None if from_mpi is None else str(from_mpi)))
        given.append(value if value >= 0 else _integer(name.upper(), text, f"no {name} was given"))
    rank, size = given
    if not 0 <= rank < size:
        raise ValueError(f"init_process_group(): there is no rank {rank} in a world of {size}")

    if launched and (rank, size) == launched[:2]:
        return Rendezvous(mpi_store(launched), rank, size, "rank 0")
    if store is not None:
        return Rendezvous(store, rank, size, "the process that serves the store")
    if url.scheme == "file":
        return Rendezvous(FileStore(urllib.parse.unquote(url.netloc + url.path)), rank, size)
    if url.scheme == "tcp":
        if url.port is None:
            raise ValueError(f"init_process_group(): {method!r} has no port")
        return _over_tcp(url.hostname or LOOPBACK, url.port, rank, size, timeout)
    port = _integer("MASTER_PORT", os.environ.get("MASTER_PORT"), "the method is env://")
    return _over_tcp(os.environ.get("MASTER_ADDR") or LOOPBACK, port, rank, size, timeout)
