"""The job that this process is a rank of: joining it, its groups, and leaving it."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import multiprocessing.util
import os
import sys
import textwrap
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from numtorch import cuda
from numtorch.core import DeviceLike, as_device
from numtorch.distributed import _mpi_runtime, _orphans
from numtorch.distributed._backend import Backend, by_device
from numtorch.distributed._debug import get_debug_level
from numtorch.distributed._engine import Members
from numtorch.distributed._errors import DistStoreError
from numtorch.distributed._file_store import FileStore
from numtorch.distributed._group import ProcessGroup
from numtorch.distributed._monitor import Monitor
from numtorch.distributed._mpi_store import MpiStore
from numtorch.distributed._rendezvous import Rendezvous, rendezvous
from numtorch.distributed._store import PrefixStore, Store
from numtorch.errors import not_supported

default_pg_timeout = timedelta(minutes=30)
NON_GROUP_MEMBER = -100
_LINGER = 0.5  # seconds in which other ranks can read why this one failed, before a launcher ends them


def _seconds(what: str, timeout: timedelta) -> float:
    if not isinstance(timeout, timedelta):
        raise TypeError(f"{what}(): timeout must be a datetime.timedelta, not {type(timeout).__name__}")
    if timeout <= timedelta(0):
        raise ValueError(f"{what}(): timeout must be positive, got {timeout}")
    return timeout.total_seconds()


class Job:
    def __init__(self, met: Rendezvous, timeout: float) -> None:
        self.store, self.timeout, self.groups = met.store, timeout, list[ProcessGroup]()
        own = PrefixStore(f"numtorch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{len(_jobs)}", met.store)
        if own.add(f"joined/{met.rank}", 1) > 1:
            where = f"{met.store.path} is" if isinstance(met.store, FileStore) else "the store is"
            raise DistStoreError(
                f"init_process_group(): rank {met.rank} has joined already. Either two processes have that rank, "
                f"or {where} left from an earlier run."
            )
        if (size := int(own.compare_set("size", "", str(met.size)))) != met.size:
            problem = f"rank {met.rank} has a world size of {met.size}, and another has {size}"
            own.compare_set("outcome", "", problem)
            raise ValueError(f"init_process_group(): {problem}")
        self.monitor, self._numbers = Monitor(own, met.rank, met.size, met.host), itertools.count()
        self._old_error = getattr(sys, "last_value", None)

    def new_group(self, what: str, ranks: list[int], backend: Backend, timeout: float) -> Any:
        number = next(self._numbers)
        if self.monitor.rank not in ranks:
            return NON_GROUP_MEMBER
        members = Members(self.monitor, number, ranks, ranks.index(self.monitor.rank), timeout)
        self.groups.append(ProcessGroup(members, backend, self._mpi_world, what))
        return self.groups[-1]

    def _mpi_world(self) -> Any:
        return _mpi_runtime.start_through_store(self.monitor, self.timeout)

    def report(self, error: BaseException | None) -> None:
        if not (error is None or (isinstance(error, SystemExit) and not error.code) or self.monitor.has_left):
            self.monitor.fail(f"rank {self.monitor.rank} raised {type(error).__name__}: {str(error)[:1000]}")

    def leave(self) -> None:
        while self.groups:
            self.groups.pop()._close()
        self.monitor.leave()

    def end_with_process(self) -> None:
        """Others may still need what MPI holds here, or the store. So a rank that ends well waits for them."""
        if (error := getattr(sys, "last_value", None)) is not self._old_error and not hasattr(sys, "ps1"):
            self.report(error)
        self.leave()
        has_raised = error is not self._old_error
        with contextlib.suppress(KeyboardInterrupt):
            while self.monitor.failure is None and not has_raised and not self.monitor.ended.wait(0.01):
                _mpi_runtime.make_progress()
        if self.monitor.failure is not None:
            time.sleep(_LINGER)
        if isinstance(self.store, FileStore) and (self.monitor.ended.is_set() or self.monitor.failure is not None):
            self.store._remove()


_jobs: list[Job] = []  # all that this process has joined. It may destroy its group, and make another.
_successes = [0]  # of `init_process_group`


def _end(process: int) -> None:
    if process == os.getpid():
        for job in _jobs:
            job.end_with_process()
        ended_well = all(job.monitor.ended.is_set() and job.monitor.failure is None for job in _jobs)
        if ended_well and isinstance(store := _jobs[0].store, MpiStore):
            store.finish()


def _print_as_rank(print_error: Any, *error: Any) -> None:
    """In one write, or the tracebacks of ranks that fail together would be mixed up."""
    with contextlib.redirect_stderr(io.StringIO()) as text:
        print_error(*error)
    sys.stderr.write(textwrap.indent(text.getvalue(), f"[rank{_jobs[-1].monitor.rank}]: "))


@functools.cache
def _prepare_exit(process: int) -> None:
    # Unlike `atexit`, this also runs in the children of `multiprocessing`.
    multiprocessing.util.Finalize(None, _end, (process,), exitpriority=-10)
    sys.excepthook = functools.partial(_print_as_rank, sys.excepthook)


def is_initialized() -> bool:
    return bool(_jobs and _jobs[-1].groups)


def current_job(what: str) -> Job:
    if not is_initialized():
        raise ValueError(f"{what}(): the default process group has not been initialized. Call init_process_group().")
    return _jobs[-1]


def group_or_default(what: str, group: Any) -> Any:
    """NON_GROUP_MEMBER stays as it is."""
    if group is None:
        return current_job(what).groups[0]
    if not isinstance(group, ProcessGroup) and group != NON_GROUP_MEMBER:
        raise TypeError(f"{what}(): expected a ProcessGroup, not {type(group).__name__}")
    return group


def _rank_not_in_group(group: Any) -> bool:
    return group == NON_GROUP_MEMBER


def own_group(what: str, group: Any) -> ProcessGroup:
    if (found := group_or_default(what, group)) == NON_GROUP_MEMBER:
        raise ValueError(f"{what}(): rank {get_rank()} is not in this group")
    return found


class _Groups(type):
    NON_GROUP_MEMBER = NON_GROUP_MEMBER

    @property
    def WORLD(cls) -> ProcessGroup | None:
        return _jobs[-1].groups[0] if is_initialized() else None


class GroupMember(metaclass=_Groups):
    """`WORLD` is the default group. `NON_GROUP_MEMBER` is what `new_group` gives the ranks that it leaves out."""


def _refuse_options(what: str, options: Any) -> None:
    if options is not None:
        raise not_supported(f"{what}(): pg_options")


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Store | None = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: DeviceLike | None = None,
) -> None:
    """Join a job, and wait for its other ranks. `timeout` limits that wait, and each later one.

    `init_method` is "env://", "tcp://HOST:PORT" or "file://PATH". Under `mpiexec`, ranks meet through MPI instead.
    """
    if is_initialized():
        raise ValueError("init_process_group(): the default process group is initialized already")
    try:
        _join(backend, init_method, timeout, world_size, rank, store, pg_options, device_id)
    except BaseException:
        # After `_end`, which lets the ranks that have joined say what they heard.
        multiprocessing.util.Finalize(None, _end_unless_joined, (_successes[0],), exitpriority=-11)
        raise
    _successes[0] += 1


def _end_unless_joined(successes: int) -> None:
    if _successes[0] == successes:
        _orphans.end_own_ranks()


def _join(
    backend: str | None,
    init_method: str | None,
    timeout: timedelta | None,
    world_size: int,
    rank: int,
    store: Store | None,
    pg_options: Any,
    device_id: DeviceLike | None,
) -> None:
    what = "init_process_group"
    name, timeout = Backend(backend or Backend.UNDEFINED), default_pg_timeout if timeout is None else timeout
    seconds, libraries = _seconds(what, timeout), set(by_device(name).values())
    _refuse_options(what, pg_options)
    get_debug_level()
    if libraries == {Backend.NCCL} or (device_id is not None and as_device(device_id).type == "cuda"):
        cuda.set_device(cuda.current_device() if device_id is None else device_id)  # which says if there is no GPU
    elif name != Backend.UNDEFINED or not cuda.is_available():
        _mpi_runtime.library()
    _jobs.append(job := Job(rendezvous(init_method, store, rank, world_size, timeout), seconds))
    _prepare_exit(os.getpid())
    try:
        job.new_group(what, list(range(job.monitor.size)), name, seconds)
    except BaseException as error:
        job.report(error)
        raise


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Finish what is under way in a group, and free it. Without the default group, all are destroyed."""
    job = current_job("destroy_process_group")
    if (group := group_or_default("destroy_process_group", group)) is job.groups[0]:
        job.report(sys.exception())  # as in `finally`
        job.leave()
    elif group in job.groups:
        job.groups.remove(group)
        group._close()


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: DeviceLike | None = None,
) -> Any:
    """A group of some of the world's ranks. All ranks must make all groups, in one order, though only members wait."""
    job = current_job("new_group")
    _refuse_options("new_group", pg_options)
    if use_local_synchronization:
        raise not_supported("new_group(): use_local_synchronization")
    listed = sorted(map(int, range(job.monitor.size) if ranks is None else ranks))
    if len(set(listed)) < len(listed) or not all(0 <= rank < job.monitor.size for rank in listed):
        raise ValueError(f"new_group(): expected distinct ranks below {job.monitor.size}, got {listed}")
    seconds = job.timeout if timeout is None else _seconds("new_group", timeout)
    return job.new_group("new_group", listed, Backend(backend or job.groups[0]._backend), seconds)


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Iterable[Iterable[int]], **options: Any
) -> tuple[Any, list[Any]]:
    """This rank's group, or None, and all of them. The options are those of `new_group`."""
    lists = [list(ranks) for ranks in ranks_per_subgroup_list]
    if not lists or len({rank for ranks in lists for rank in ranks}) < sum(map(len, lists)):
        raise ValueError(f"new_subgroups_by_enumeration(): expected lists that share no rank, got {lists}")
    groups = [new_group(ranks, **options) for ranks in lists]
    return next((each for each in groups if each != NON_GROUP_MEMBER), None), groups


def new_subgroups(group_size: int | None = None, group: Any = None, **options: Any) -> tuple[Any, list[Any]]:
    """The same for runs of `group_size` ranks; by default, of as many as a machine has GPUs."""
    ranks, size = get_process_group_ranks(group), cuda.device_count() if group_size is None else group_size
    if size <= 0 or len(ranks) % size:
        raise ValueError(f"new_subgroups(): group_size must divide {len(ranks)}, got {size}")
    return new_subgroups_by_enumeration(
        [ranks[start : start + size] for start in range(0, len(ranks), size)], **options
    )


def get_rank(group: ProcessGroup | None = None) -> int:
    """-1 if this process is not in the group."""
    return -1 if (found := group_or_default("get_rank", group)) == NON_GROUP_MEMBER else found.rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """-1 if this process is not in the group."""
    return -1 if (found := group_or_default("get_world_size", group)) == NON_GROUP_MEMBER else found.size()


def get_backend(group: ProcessGroup | None = None) -> Backend:
    return own_group("get_backend", group)._backend


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    """In the world."""
    return list(own_group("get_process_group_ranks", group)._members.ranks)


def get_group_rank(group: ProcessGroup, global_rank: int) -> int:
    if global_rank not in (ranks := get_process_group_ranks(group)):
        raise ValueError(f"rank {global_rank} is not in the group, whose ranks are {ranks}")
    return ranks.index(global_rank)


def get_global_rank(group: ProcessGroup, group_rank: int) -> int:
    if not 0 <= group_rank < len(ranks := get_process_group_ranks(group)):
        raise ValueError(f"there is no rank {group_rank} in a group of {len(ranks)}")
    return ranks[group_rank]


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """Among the ranks on this machine, as the launcher said."""
    if "LOCAL_RANK" not in os.environ and fallback_rank is None:
        raise RuntimeError("get_node_local_rank(): LOCAL_RANK is not set, and there is no fallback_rank")
    return int(os.environ.get("LOCAL_RANK", fallback_rank or 0))


def is_torchelastic_launched() -> bool:
    """Whether `numtorch run --nproc-per-node` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ
