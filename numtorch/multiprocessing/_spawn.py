"""One function in several processes, which fail together."""

from __future__ import annotations

import ctypes
import multiprocessing
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import connection
from typing import Any

from numtorch.core.shared_files import SharedFile

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl  # looked up now, since that is not safe just after a fork
_PATIENCE = 30  # seconds from SIGTERM to SIGKILL


class ProcessException(Exception):
    """Process number `error_index` failed."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.error_pid, self.pid = msg, error_index, error_pid, error_pid

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.msg, self.error_index, self.error_pid)


class ProcessRaisedException(ProcessException):
    """It raised an exception, whose traceback is in the message."""


class ProcessExitedException(ProcessException):
    """It was ended by a signal, or exited with a code other than 0."""

    def __init__(
        self, msg: str, error_index: int, error_pid: int, exit_code: int, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.exit_code, self.signal_name = exit_code, signal_name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.msg, self.error_index, self.error_pid, self.exit_code, self.signal_name)


def signal_name(exit_code: int) -> str | None:
    names = {-each.value: each.name for each in signal.Signals}
    return names.get(exit_code, str(-exit_code)) if exit_code < 0 else None


def ending(exit_code: int) -> str:
    return f"terminated with {f'signal {signal_name(exit_code)}' if exit_code < 0 else f'exit code {exit_code}'}"


def join_all(processes: Iterable[Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))


def kill_all(processes: list[Any]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def end_with_parent(number: int) -> None:
    """Have this process sent a signal when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def _run(function: Callable[..., Any], index: int, args: Iterable[Any], report: SharedFile) -> None:
    end_with_parent(signal.SIGINT)
    try:
        function(index, *args)
    except KeyboardInterrupt:
        pass  # the parent has had it too, or is gone
    except Exception as error:
        sys.last_value = error  # as Python notes an uncaught one. A process group then tells the other ranks.
        report.write(traceback.format_exc().encode(errors="backslashreplace"), 0)
        sys.exit(1)


class ProcessContext:
    """The running processes of `spawn(..., join=False)`."""

    def __init__(self, processes: list[Any], error_files: list[SharedFile]) -> None:
        self.processes, self._reports = processes, error_files
        self.sentinels = {process.sentinel: index for index, process in enumerate(processes)}

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for one or more to end, and say whether all have. If one failed, end the others and raise its error.

        The others get `grace_period` seconds before SIGTERM, and as many again, or by default 30, before SIGKILL.
        """
        for sentinel in connection.wait(self.sentinels, timeout) if self.sentinels else ():
            process = self.processes[index := self.sentinels.pop(sentinel)]
            process.join()
            if process.exitcode:
                join_all(self.processes, grace_period or 0)
                for other in self.processes:
                    other.terminate()
                join_all(self.processes, _PATIENCE if grace_period is None else grace_period)
                kill_all(self.processes)
                raise self._failure(index)
        return not self.sentinels

    def _failure(self, index: int) -> ProcessException:
        pid, code, report = self.processes[index].pid, self.processes[index].exitcode, self._reports[index]
        if text := report.read_into(bytearray(report.size()), 0).decode():
            return ProcessRaisedException(f"process {index} raised an exception:\n\n{text}", index, pid)
        return ProcessExitedException(f"process {index} {ending(code)}", index, pid, code, signal_name(code))


SpawnContext = ProcessContext  # the older name


def start_processes(
    fn: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Call `fn(i, *args)` in each of `nprocs` new processes. With `join`, wait for all; without, return their context.

    If one fails, the others are ended, and a ProcessException says why.
    """
    context: Any = multiprocessing.get_context(start_method)
    processes, reports = [], [SharedFile() for _ in range(nprocs)]
    try:
        for index, report in enumerate(reports):
            process = context.Process(target=_run, args=(fn, index, args, report), daemon=daemon)
            process.start()
            processes.append(process)
    except BaseException:
        kill_all(processes)  # they might wait for their peers for ever
        raise
    running = ProcessContext(processes, reports)
    while join and not running.join():
        pass
    return None if join else running


def spawn(
    fn: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """`start_processes` in fresh interpreters, whatever `start_method` says. They import `fn` by its name."""
    return start_processes(fn, args, nprocs, join, daemon, "spawn")
