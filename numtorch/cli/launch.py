"""`numtorch run --nproc-per-node N`: start this machine's ranks of a job, and end them all if any fails.

Node 0's launcher serves the store. Launchers use it too, to number their ranks and to learn of failures.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
import urllib.parse
from datetime import timedelta
from typing import NoReturn

from numtorch import cuda
from numtorch.distributed import DistError, DistNetworkError, PrefixStore, Store, TCPStore, _environment
from numtorch.distributed._monitor import ALL_LEFT, Monitor
from numtorch.distributed._rendezvous import LOOPBACK
from numtorch.kernels.cpu import resources
from numtorch.multiprocessing._spawn import end_with_parent, ending

_GRACE = 5  # seconds for ranks to report a failure in their own words, and then from SIGTERM to SIGKILL
_STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT


class Settings:
    def __init__(self, arguments: argparse.Namespace, program: list[str]) -> None:
        """Raises ValueError."""
        fewest, _, most = (arguments.nnodes or "1").partition(":")
        if not fewest.isdecimal() or most not in ("", fewest) or not int(fewest):
            raise ValueError(f"--nnodes must be one positive number, got {arguments.nnodes!r}: jobs are not elastic")
        self.nodes, self.processes = int(fewest), _process_count(arguments.nproc_per_node or "1")
        if arguments.rdzv_backend not in (None, "static", "c10d"):
            raise ValueError(f"--rdzv-backend must be 'static' or 'c10d', got {arguments.rdzv_backend!r}")
        if arguments.standalone and self.nodes > 1:
            raise ValueError("--standalone is for one machine")
        is_numbered = arguments.rdzv_backend != "c10d" or self.nodes == 1
        self.node = (arguments.node_rank or 0) if is_numbered else None
        if not 0 <= (self.node or 0) < self.nodes:
            raise ValueError(f"--node-rank must be below --nnodes, got {self.node} of {self.nodes}")
        endpoint = urllib.parse.urlsplit(f"//{arguments.rdzv_endpoint or ''}")
        port = endpoint.port if arguments.rdzv_endpoint else arguments.master_port
        self.host = endpoint.hostname or arguments.master_addr or LOOPBACK
        self.port = (0 if self.nodes == 1 else 29400 if arguments.rdzv_endpoint else 29500) if port is None else port
        if arguments.standalone:
            self.host, self.port = LOOPBACK, 0
        if not 0 <= self.port < 65536 or (self.nodes > 1 and not self.port):
            raise ValueError(f"the port must be between 1 and 65535, got {self.port}")
        options = dict(each.partition("=")[::2] for each in (arguments.rdzv_conf or "").split(",") if each)
        if unknown := options.keys() - {"timeout", "join_timeout"}:
            raise ValueError(f"--rdzv-conf takes only 'timeout', got {min(unknown)!r}")
        self.timeout = float(next(iter(options.values()), 600))
        self.name, self.restarts = arguments.rdzv_id or "none", max(arguments.max_restarts or 0, 0)
        self.exits: dict[int, tuple[int, int, int]] = {}  # for the ranks that failed: local rank, pid and exit code
        self._program, self._kind = program, [arguments.kind] if arguments.kind else []
        self._passes_local_rank = bool(os.environ.pop(_environment.PASSES_LOCAL_RANK, ""))

    def command(self, local_rank: int) -> list[str]:
        script, *rest = self._program
        own = [f"--local-rank={local_rank}"] * self._passes_local_rank
        return [sys.executable, "-u", "-m", "numtorch", "run", *self._kind, "--", script, *own, *rest]


def _process_count(text: str) -> int:
    cores = resources.core_count()
    count = int(text) if text.isdecimal() else cores * (text == "cpu")
    if text in ("gpu", "auto"):
        count = cuda.device_count() or cores * (text == "auto")
    if not count:
        raise ValueError(
            f"--nproc-per-node must be a positive number, 'cpu', 'auto', or 'gpu' if there is one; got {text!r}"
        )
    return count


def _meet(settings: Settings) -> tuple[TCPStore, int]:
    """The store, and this machine's number. Unless one was given, the machine that can listen there is node 0."""
    timeout = timedelta(seconds=settings.timeout)
    if not settings.node:
        with contextlib.suppress(*[DistNetworkError] * (settings.node is None)):
            return TCPStore(settings.host, settings.port, is_master=True, timeout=timeout), 0
    store = TCPStore(settings.host, settings.port, timeout=timeout)
    node = settings.node or store.add(f"launcher/{settings.name}/numbered", 1)
    if node >= settings.nodes or store.add(f"launcher/{settings.name}/node {node}", 1) > 1:
        raise DistError(f"the job at {settings.host}:{settings.port} has its node {node} already, or has no such node")
    return store, node


_die_with_launcher = functools.partial(end_with_parent, signal.SIGKILL)


class Attempt:
    """One start of all ranks."""

    def __init__(self, settings: Settings, store: TCPStore, node: int, number: int) -> None:
        self._settings, self._store, self._node, self._number = settings, store, node, number
        own = PrefixStore(f"launcher/{settings.name}/{number}", store)
        self._launchers = Monitor(own, node, settings.nodes, "the launcher of node 0", role="node")
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}

    def start(self) -> None:
        settings, store = self._settings, self._store
        counts = self._launchers.gather("launch", range(settings.nodes), settings.timeout, "counts", settings.processes)
        shared = {name: each for name, each in os.environ.items() if not name.startswith(_environment.MPI_PREFIXES)}
        shared |= {
            "MASTER_ADDR": store.host, "MASTER_PORT": str(store.port),
            _environment.LAUNCHERS_STORE: f"{store.host}:{store.port}",
            "GROUP_RANK": str(self._node), "GROUP_WORLD_SIZE": str(settings.nodes), "ROLE_NAME": "default",
            "ROLE_WORLD_SIZE": str(sum(counts)), "TORCHELASTIC_RUN_ID": settings.name,
            "TORCHELASTIC_RESTART_COUNT": str(self._number), "TORCHELASTIC_MAX_RESTARTS": str(settings.restarts),
        }  # fmt: skip
        for local_rank in range(settings.processes):
            rank = sum(counts[: self._node]) + local_rank
            place = _environment.Place(rank, sum(counts), local_rank, settings.processes)
            variables = shared | _environment.variables_of(place) | {"ROLE_RANK": str(rank)}
            # In a session of its own, so that what it starts can be ended with it.
            self._ranks[rank] = subprocess.Popen(
                settings.command(local_rank), env=variables, start_new_session=True, preexec_fn=_die_with_launcher
            )

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(each.poll() is None for each in self._ranks.values()) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _outcomes(self) -> Store:
        return PrefixStore(f"numtorch/{self._number}/0", self._store)

    def watch(self) -> str | None:
        """Until the ranks of all machines have ended well, or else returns what went wrong."""
        launchers = self._launchers
        while not launchers.ended.wait(0.02):
            codes = {rank: each.poll() for rank, each in self._ranks.items()}
            # Those that only heard of a failure take longer to exit than one that was killed.
            if failed := sorted((code > 0, rank, code) for rank, code in codes.items() if code):
                _, rank, code = failed[0]
                self._settings.exits = {rank: (rank - min(self._ranks), self._ranks[rank].pid, code)}
                launchers.fail(self._first_failure(f"rank {rank} {ending(code)}"))
            elif None not in codes.values():
                launchers.leave()
        if launchers.failure is not None:
            self._first_failure(launchers.failure)
            self._wait(_GRACE)
        return launchers.failure

    def _first_failure(self, text: str) -> str:
        """Tell the ranks, some of which may still wait for this one to join. They may know of an earlier failure."""
        with contextlib.suppress(DistError):
            earlier = self._outcomes().compare_set("outcome", "", text).decode(errors="replace")
            is_the_same = earlier in (ALL_LEFT, text, f"rank {text.split()[1]} died")
            return text if is_the_same else f"{earlier}; then {text}"
        return text

    def stop(self, first: int) -> None:
        for number in first, signal.SIGKILL:
            for each in self._ranks.values():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(each.pid, number)
            self._wait(_GRACE)


class Stopped(BaseException):
    pass


def _stop(number: int, _: object) -> NoReturn:
    for each in _STOPPING:
        signal.signal(each, signal.SIG_IGN)
    raise Stopped(number)


def _run(settings: Settings) -> str | None:
    store, node = _meet(settings)
    for number in range(settings.restarts + 1):
        attempt, first_signal = Attempt(settings, store, node, number), int(signal.SIGTERM)
        try:
            attempt.start()
            failure = attempt.watch()
        except Stopped as stopped:
            first_signal = stopped.args[0]
            raise
        finally:
            attempt.stop(first_signal)
        if failure is None:
            break
        if number < settings.restarts:
            print(f"numtorch run: {failure}. Starting again.", file=sys.stderr)
    time.sleep(0.2 * (settings.nodes > 1 and not node))  # for the other launchers to read the outcome
    return failure


def run(settings: Settings) -> str | None:
    """What went wrong, if anything. A signal ends the ranks, and raises `Stopped`."""
    handlers = {number: signal.getsignal(number) for number in _STOPPING}
    try:
        for number, handler in handlers.items():
            if handler is not signal.SIG_IGN:  # as under nohup
                signal.signal(number, _stop)
        return _run(settings)
    except DistError as error:
        return str(error)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def main(arguments: argparse.Namespace, program: list[str]) -> NoReturn:
    try:
        settings = Settings(arguments, program)
    except ValueError as error:
        arguments.error(str(error))
    try:
        failure = run(settings)
    except Stopped as stopped:
        sys.exit(128 + stopped.args[0])
    sys.exit(failure and f"numtorch run: {failure}")
