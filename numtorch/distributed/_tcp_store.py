"""A store that one process serves to the others. It listens on the address that it is given, and on no other."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from datetime import timedelta

from numtorch.distributed import _table
from numtorch.distributed._errors import DistNetworkError, DistStoreError
from numtorch.distributed._store import DEFAULT_TIMEOUT, HashStore, Store

_LONGEST_WAIT = 10.0  # seconds for one request, so that a server's thread outlives its client by no more
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked worker must not keep a dead rank's connection open."""
    for each in list(_sockets):
        if (descriptor := each.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_inherited)


def _tuned(connection: socket.socket) -> socket.socket:
    """A machine that loses power closes nothing. Probes find that out within a minute."""
    _sockets.add(connection)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 6}
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def _serve(connection: socket.socket, store: HashStore) -> None:
    wills: dict[bytes, bytes] = {}
    with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError, EOFError, ValueError):
        while True:
            operation, key, value, expected = _table.read_frame(stream.read)
            if operation == _table.GET and value:
                answer = store._await(key, min(_LONGEST_WAIT, float(value)))
            elif operation == _table.WILL:
                wills[key], answer = value, None
            else:
                answer = store._ask(operation, key, value, expected)
            connection.sendall(_table.packed_answer(answer))
    for key, value in wills.items():
        if value:
            store._ask(_table.COMPARE_SET, key, value)


def _accept(listener: socket.socket, store: HashStore) -> None:
    with listener, contextlib.suppress(OSError):
        while True:
            connection = _tuned(listener.accept()[0])
            threading.Thread(target=_serve, args=(connection, store), name="numtorch store", daemon=True).start()


def _close_all(connections: list[socket.socket]) -> None:
    for each in connections:
        each.close()


def _stop_listening(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread in `accept`


def _listen(host: str, port: int) -> socket.socket:
    try:
        # A name with addresses of both kinds is reached by either, and clients try them all.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise DistNetworkError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    _sockets.add(listener)
    return listener


class TCPStore(Store):
    """The master serves it, and waits for `world_size` processes in all if it is to `wait_for_workers`.

    With port 0 the master takes a free one, which `port` then has. `use_libuv` names one of PyTorch's two servers.
    """

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        *,
        use_libuv: bool = True,
    ) -> None:
        if not host_name or not 0 <= port < 65536:
            raise ValueError(f"TCPStore(): expected a host and a port below 65536, got {host_name!r} and {port}")
        self.host, self.port, self.timeout = host_name, port, timeout
        self._served: HashStore | None = None
        self._idle: list[socket.socket] = []
        self._testament: socket.socket | None = None  # the connection whose end shows that of this process
        weakref.finalize(self, _close_all, self._idle).atexit = False
        if is_master:
            listener, self._served = _listen(host_name, port), HashStore()
            self.port = listener.getsockname()[1]
            weakref.finalize(self, _stop_listening, listener).atexit = False
            threading.Thread(target=_accept, args=(listener, self._served), name="numtorch store", daemon=True).start()
        else:
            self._idle.append(self._connect(timeout.total_seconds()))
        if world_size is not None and world_size > 0:
            self._count_in(world_size, is_master and wait_for_workers)

    def _count_in(self, world_size: int, waits: bool) -> None:
        deadline, count = time.monotonic() + self.timeout.total_seconds(), self.add("init/", 1)
        while waits and count < world_size:
            if time.monotonic() > deadline:
                raise DistStoreError(f"TCPStore(): only {count} of {world_size} processes joined in {self.timeout}")
            time.sleep(0.01)
            count = self.add("init/", 0)

    def _connect(self, patience: float) -> socket.socket:
        deadline = time.monotonic() + patience
        while True:
            try:
                connection = socket.create_connection((self.host, self.port), max(deadline - time.monotonic(), 5))
                if connection.getsockname() != connection.getpeername():  # TCP lets a port that nobody has find itself
                    return _tuned(connection)
                connection.close()
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise DistNetworkError(f"cannot reach the store at {self.host}:{self.port}: {error}") from None
                time.sleep(0.05)

    @contextlib.contextmanager
    def _connection(self, is_will: bool) -> Iterator[socket.socket]:
        if is_will:
            self._testament = self._testament or self._connect(0)
            yield self._testament
            return
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect(0)
        try:
            yield connection
        except BaseException:  # its answer may still come
            connection.close()
            raise
        self._idle.append(connection)

    def _ask(self, operation: bytes, key: bytes, value: bytes = b"", expected: bytes = b"") -> bytes | None:
        if self._served is not None:
            return self._served._ask(operation, key, value, expected)
        request = _table.packed(operation, key, value, expected)
        try:
            with self._connection(operation == _table.WILL) as connection, connection.makefile("rb") as stream:
                connection.settimeout(self.timeout.total_seconds() + _LONGEST_WAIT)
                connection.sendall(request)
                mark, answer, *_ = _table.read_frame(stream.read)
        except (OSError, EOFError, ValueError) as error:
            reason = str(error) or "it closed the connection"
            raise DistNetworkError(f"lost the store at {self.host}:{self.port}: {reason}") from None
        return answer if mark == _table.FOUND else None

    def _await(self, key: bytes, seconds: float) -> bytes | None:
        if self._served is not None:
            return self._served._await(key, seconds)
        deadline = time.monotonic() + seconds
        while (value := self._ask(_table.GET, key, b"%f" % max(deadline - time.monotonic(), 0))) is None:
            if time.monotonic() >= deadline:
                break
        return value
